//! Stowing: disks wait in files for the daemon's next start, since their guests outlast the daemon.
//!
//! A *stow* is the records of those disks, whose data has been moved to the state folder. The data
//! files there are encrypted, and stowing gives them names. All else is in the runtime folder,
//! which a reboot empties: a manifest, copies of the memory files, and the key. Every later release
//! must be able to read a stow.
//!
//! A stow is written and restored by a serving process that has not heard from any guest, and may
//! still open files. It must not log before it has confined itself.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io::{BufReader, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::broker::{Grant, Grants};
use super::host_files;
use crate::api::DiskSpec;
use crate::api::link::{self, News, ParentLink, VERSION_KEY};
use crate::disk::{DependentGuest, Process};
use crate::records::{Persistence, Record, Records, read_record};
use crate::sys::file::{self, FileVersion, Lock};
use crate::sys::{folders, memory_file, path_of, process, socket};
use crate::text::quote::shown;
use crate::upgrade;

/// Why the last process could not write the stow.
pub const FAILURE_KEY: &str = "stow-failure";
/// The stow that the records came from, until it has been deleted.
const RESTORED_KEY: &str = "restored-from";
/// How the names of a stow's two folders begin.
const PREFIX: &str = "stowed-";
const MANIFEST: &str = "manifest.json";
/// In the state folder, a link to the stow's other folder.
const LINK: &str = "manifest";
/// The daemon's own records that go with the disks.
const SHARED_KEYS: [&str; 3] = ["holds", "file-key", "cards"];
/// A disk's records that the next daemon makes anew.
const LEFT_OUT: [&str; 5] = ["connection", "socket", "claim", "ublk", "in-flight"];
/// This record is stowed without its locked file, which is opened again.
const EXIT_IMAGE: &str = "exit-image";

/// The disks to stow, each with the process after whose end nobody needs it, if there is one.
pub type Plan = BTreeMap<String, Option<Process>>;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Manifest {
    format: u64,
    /// Sockets and the config file. A daemon that is started with any of these restores the stow.
    addresses: Vec<PathBuf>,
    disks: Plan,
    /// The images of `--save-on-exit`, which the operator has named to the last daemon.
    exit_images: Vec<PathBuf>,
    data_folder: PathBuf,
    records: BTreeMap<String, (Value, Option<Stored>)>,
}

/// What has become of a record's descriptor.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Stored {
    /// A file of this name in the state folder.
    Data(String),
    /// A memory file, whose copy has this name in the runtime folder.
    Memory(String),
    /// A socket in which these bytes wait.
    Waiting(Vec<u8>),
    /// A backing file, which is opened again.
    Written(PathBuf),
    /// A file that is opened again for reading, and must not have changed.
    Read(PathBuf, FileVersion),
}

/// What a stow knows a disk by: its socket, or the name of a host disk.
pub fn address_of(socket_path: Option<PathBuf>, name: &str) -> PathBuf {
    socket_path.unwrap_or_else(|| Path::new("/dev/vram").join(name))
}

/// The disk that a record belongs to, and the first part of its key there.
fn disk_and_part(key: &str) -> Option<(&str, &str)> {
    let mut parts = key.strip_prefix(link::DISKS_KEY)?.strip_prefix('/')?.split('/');
    parts.next().zip(parts.next())
}

/// A stow's folder in the runtime folder. While this lives, no other process touches the stow.
struct Stow {
    path: PathBuf,
    _lock: File,
}

impl Stow {
    fn lock(path: PathBuf) -> Option<Self> {
        let folder = File::open(&path).ok()?;
        folder.lock().ok()?;
        Some(Self { path, _lock: folder })
    }

    fn all() -> impl Iterator<Item = Self> {
        let folder = Some(folders::runtime()).filter(|it| folders::is_ours_alone(it));
        folder.into_iter().flat_map(|folder| stows_in(&folder)).filter_map(Self::lock)
    }

    /// `None` if the stow was never finished. The disks that nobody needs any more are left out.
    fn manifest(&self) -> Result<Option<Manifest>> {
        let path = self.path.join(MANIFEST);
        let Ok(file) = File::open(&path) else { return Ok(None) };
        let read = serde_json::from_reader(BufReader::new(file));
        let mut manifest: Manifest = read.with_context(|| shown(&path))?;
        manifest.disks.retain(|_, process| !process.is_some_and(Process::has_ended));
        Ok(Some(manifest))
    }

    /// The manifest goes first, since without the key in it the data is noise.
    fn delete(self) {
        let _ = fs::remove_file(self.path.join(MANIFEST));
        let _ = fs::remove_dir_all(&self.path);
        delete_orphaned_data();
    }
}

fn stows_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let stows = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    stows.map(|entry| entry.path()).collect()
}

/// Deletes the data whose key has gone, as at a reboot.
fn delete_orphaned_data() {
    for folder in folders::state().iter().flat_map(|folder| stows_in(folder)) {
        let link = folder.join(LINK);
        if link.is_symlink() && link.try_exists().is_ok_and(|exists| !exists) {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

/// Deletes what stopped daemons have kept for guests that have gone since. True if some guest's end
/// is still to be waited for.
pub fn delete_unneeded() -> bool {
    DependentGuest::delete_ended();
    delete_orphaned_data();
    let mut is_waiting = false;
    for stow in Stow::all() {
        match stow.manifest() {
            Ok(Some(Manifest { disks, .. })) if !disks.is_empty() => {
                is_waiting |= disks.values().all(Option::is_some);
            }
            Ok(_) => stow.delete(),
            // A later release may have written it.
            Err(_) => {}
        }
    }
    is_waiting
}

/// Writes the stow and ends the daemon. If that fails there is no stow, and the next serving
/// process serves on.
pub fn write_and_exit(
    plan: Plan,
    mut records: Records,
    config_file: Option<PathBuf>,
    parent: &ParentLink,
    grants: Option<&File>,
) -> ! {
    let control = records.0.remove("control").and_then(|(_, socket)| socket::bound_path(socket?));
    let addresses = control.into_iter().chain(config_file).collect();
    let manifest = Manifest { addresses, disks: plan.clone(), ..Manifest::default() };
    if let Err(error) = manifest.write(records, grants) {
        let _ = parent.put(FAILURE_KEY.into(), format!("{error:#}").into(), None);
        let _ = parent.delete(link::STOW_KEY.into());
        parent.tell(News::Leaving(link::RESTART_ASKED.into()));
    } else {
        for disk in plan.keys() {
            log::info!("{disk}: kept for its guest until the daemon's next start");
        }
        parent.tell(News::Finished(None));
    }
    process::exit_now(0)
}

impl Manifest {
    fn write(mut self, records: Records, grants: Option<&File>) -> Result<()> {
        let name = format!("{PREFIX}{:016x}", fastrand::u64(..));
        let path = folders::create_runtime()?.join(&name);
        self.data_folder = folders::create_state()?.join(name);
        DirBuilder::new().mode(0o700).create(&path).with_context(|| shown(&path))?;
        let stow = Stow::lock(path).context("cannot lock the runtime folder")?;
        let written = self.fill(&stow.path, records, grants).and_then(|()| {
            let mut file = tempfile::NamedTempFile::new_in(&stow.path)?;
            file.write_all(&serde_json::to_vec(&self)?)?;
            Ok(file.persist(stow.path.join(MANIFEST)).map(drop)?)
        });
        written.inspect_err(|_| stow.delete())
    }

    fn fill(&mut self, folder: &Path, mut records: Records, grants: Option<&File>) -> Result<()> {
        self.format = records.take_value(VERSION_KEY)?.context("there are no records")?;
        DirBuilder::new().mode(0o700).create(&self.data_folder)?;
        std::os::unix::fs::symlink(folder, self.data_folder.join(LINK))?;
        // Two records may have one file, and must still have one afterwards.
        let mut by_inode = HashMap::new();
        for (key, (value, mut fd)) in records.0 {
            if let Some((disk, part)) = disk_and_part(&key) {
                if !self.disks.contains_key(disk) || LEFT_OUT.contains(&part) {
                    continue;
                }
                fd.take_if(|_| part == EXIT_IMAGE);
                if let Some(file) = fd.take_if(|_| part == host_files::FILES) {
                    let stored =
                        by_name(&file.into()).with_context(|| format!("cannot keep '{disk}'"))?;
                    self.records.insert(key, (value, Some(stored)));
                    continue;
                }
                if part == DiskSpec::KEY {
                    self.note_disk(read_record(value.clone())?, grants)?;
                }
            } else if !SHARED_KEYS.contains(&key.as_str()) {
                continue;
            }
            let mut stored = None;
            if let Some(file) = fd.map(File::from) {
                let inode = file.metadata().map(|it| (it.dev(), it.ino()))?;
                if !by_inode.contains_key(&inode) {
                    let new = self.store(&file, by_inode.len().to_string(), folder);
                    by_inode.insert(inode, new.with_context(|| format!("cannot keep '{key}'"))?);
                }
                stored = by_inode.get(&inode).cloned();
            }
            self.records.insert(key, (value, stored));
        }
        Ok(())
    }

    fn note_disk(&mut self, spec: DiskSpec, grants: Option<&File>) -> Result<()> {
        self.addresses.push(address_of(spec.socket_path, &spec.settings.name));
        let Some(image) = spec.save_on_exit else { return Ok(()) };
        // A process that has heard from guests wrote the record, so the record is not trusted. With
        // no grants, that process could open any file anyway.
        let grants = grants.map(Grants::read).transpose()?;
        if grants.is_none_or(|grants| grants.is_lasting(&Grant::SaveOnExit(image.clone()))) {
            self.exit_images.push(image);
        }
        Ok(())
    }

    fn store(&self, file: &File, name: String, folder: &Path) -> Result<Stored> {
        let kind = file.metadata()?.file_type();
        if kind.is_socket() {
            let mut bytes = vec![0; 256];
            let (len, _) = recv(file, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
            bytes.truncate(len);
            return Ok(Stored::Waiting(bytes));
        }
        ensure!(kind.is_file(), "it is still on a GPU");
        let own_path = path_of(file);
        if fs::read_link(&own_path)?.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") {
            copy_data(file, &new_file(&folder.join(&name))?)?;
            return Ok(Stored::Memory(name));
        }
        let path = self.data_folder.join(&name);
        // Linux links no file that has had a name before, or that is on another file system.
        if rustix::fs::linkat(CWD, own_path, CWD, &path, AtFlags::SYMLINK_FOLLOW).is_err() {
            let copy = new_file(&path)?;
            match rustix::fs::fallocate(&copy, FallocateFlags::empty(), 0, file.metadata()?.len()) {
                Ok(()) | Err(Errno::OPNOTSUPP) => copy_data(file, &copy)?,
                Err(error) => bail!("cannot preallocate space for {}: {error}", shown(&path)),
            }
            copy.sync_data()?;
        }
        Ok(Stored::Data(name))
    }

    fn put_records(&self, folder: &Path, parent: &ParentLink, grants: Option<&File>) -> Result<()> {
        upgrade::check_format(self.format)?;
        for (key, (value, stored)) in &self.records {
            if disk_and_part(key).is_none_or(|(disk, _)| self.disks.contains_key(disk)) {
                let fd = stored.as_ref().map(|stored| self.open(stored, folder)).transpose()?;
                parent.put(key.clone(), value.clone(), fd.as_ref().map(AsFd::as_fd))?;
            }
        }
        if let Some(mut grants) = grants.map(Grants::read).transpose()? {
            for image in &self.exit_images {
                grants.make_lasting(Grant::SaveOnExit(image.clone()))?;
            }
        }
        parent.put(RESTORED_KEY.into(), serde_json::to_value(folder)?, None)?;
        // With this record the parent keeps the disks, whatever becomes of this process.
        parent.put(VERSION_KEY.into(), self.format.into(), None)?;
        ensure!(parent.is_there(), "the parent process has gone");
        Ok(())
    }

    fn open(&self, stored: &Stored, folder: &Path) -> Result<OwnedFd> {
        match stored {
            Stored::Data(name) => {
                let path = self.data_folder.join(name);
                let file = File::options().read(true).write(true).open(&path);
                Ok(file.with_context(|| shown(&path))?.into())
            }
            Stored::Memory(name) => {
                let file = memory_file::create("vram-stowed", 0)?;
                copy_data(&File::open(folder.join(name))?, &file).map(|()| file.into())
            }
            Stored::Written(path) => {
                Ok(file::open_for_writing(path).with_context(|| shown(path))?.into())
            }
            Stored::Read(path, version) => {
                let file = File::open(path).with_context(|| shown(path))?;
                file::lock(&file, Lock::Shared).with_context(|| shown(path))?;
                ensure!(
                    FileVersion::from(file.metadata()?) == *version,
                    "{} has changed",
                    shown(path)
                );
                Ok(file.into())
            }
            Stored::Waiting(bytes) => {
                let (mut sender, socket) = UnixStream::pair()?;
                sender.write_all(bytes)?;
                Ok(socket.into())
            }
        }
    }
}

/// How to open a user's own file again. The kernel gives its path, since no record is trusted.
fn by_name(file: &File) -> Result<Stored> {
    let path = fs::read_link(path_of(file))?;
    let is_written = rustix::fs::fcntl_getfl(file)?.contains(OFlags::RDWR);
    let again = File::options().read(true).write(is_written).open(&path);
    let again = again.with_context(|| format!("the daemon cannot open {} itself", shown(&path)))?;
    let metadata = file.metadata()?;
    ensure!(file::is_same_file(&metadata, &again.metadata()?), "{} was replaced", shown(&path));
    Ok(if is_written { Stored::Written(path) } else { Stored::Read(path, metadata.into()) })
}

fn new_file(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Copies all but the holes.
fn copy_data(mut from: &File, mut to: &File) -> Result<()> {
    to.set_len(from.metadata()?.len())?;
    let mut offset = 0;
    loop {
        let start = match rustix::fs::seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        offset = rustix::fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(std::io::SeekFrom::Start(start))?;
        to.seek(std::io::SeekFrom::Start(start))?;
        std::io::copy(&mut from.take(offset - start), &mut to)?;
    }
}

/// Gives `parent` the records of the stow that has one of these `addresses`, and deletes that stow.
/// Returns the names of its disks. After an error the stow is as it was.
pub fn restore(
    addresses: &[PathBuf],
    parent: &ParentLink,
    grants: Option<&File>,
) -> Result<Vec<String>> {
    delete_unneeded();
    for stow in Stow::all() {
        if let Ok(Some(manifest)) = stow.manifest()
            && manifest.addresses.iter().any(|address| addresses.contains(address))
        {
            manifest.put_records(&stow.path, parent, grants).with_context(|| {
                let folder = shown(&stow.path);
                format!("cannot take up the disks in {folder}: delete that folder to give them up")
            })?;
            stow.delete();
            parent.delete(RESTORED_KEY.into())?;
            return Ok(manifest.disks.into_keys().collect());
        }
    }
    Ok(Vec::new())
}

/// Deletes the stow that a killed process had restored. Its records are out of date once a guest is
/// served.
pub fn finish_restoring(records: &mut Records, parent: &ParentLink) -> Result<()> {
    let Some(path) = records.take_value::<PathBuf>(RESTORED_KEY)? else { return Ok(()) };
    // A process that has heard from guests can write any record, so this deletes nothing else.
    Stow::all().filter(|stow| stow.path == path).for_each(Stow::delete);
    parent.delete(RESTORED_KEY.into())
}
