//! Saving a disk to an image file, for `save` and for `--save-on-exit`.
//!
//! A confined serving process has the file broker do each step that needs a path. The broker and
//! the `save` subcommand call the same functions, and do the work themselves.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::api::status::StartedFrom;
use crate::api::{Description, DiskSpec, GuestNote, Saved};
use crate::disk::{Disk, ImageGuest};
use crate::image;
use crate::image::Attribute;
use crate::records::{Record, RecordStore, Records};
use crate::store::{NO_REPORT, Report};
use crate::sys::broker::{BrokerCall, BrokerSession};
use crate::sys::file::{
    self, FileVersion, Lock, NewFile, Readers, folder_of, follow_links, is_same_file,
};
use crate::sys::{open_without_waiting, process, systemd, test_switch};
use crate::text::quote::shown;

/// The folder of the records that keep an exit image's claim.
const CLAIM: &str = "claim";

/// Carries out `save`. With an `attached` file, it is the client that puts the image at `path`
/// afterwards, with a note of what the result says.
pub fn save(
    disk: &Disk,
    exit_image: &Option<ExitImage>,
    path: &Path,
    attached: Option<File>,
    report: Report<'_>,
) -> Result<Saved> {
    disk.ensure_whole()?;
    let (bytes, block_size) = (disk.store.size(), Some(disk.settings.block_size.into()));
    let mut guest = None;
    if let Some(file) = attached {
        guest = save_to(disk, &file, path, report)?;
    } else if let Some(image) = exit_image.as_ref().filter(|image| image.is_at(path)) {
        image.replace(disk, Occasion::Command, report)?;
    } else {
        check_lasts(path)?;
        let replacement = Replacement::begin(path)?;
        guest = save_to(disk, replacement.file(), path, report)?;
        replacement.commit(guest, block_size)?;
    }
    log::info!("{}: saved to {}", disk.name(), shown(path));
    Ok(Saved { bytes, block_size, guest })
}

/// Fails if an image at `path` would end with the daemon.
fn check_lasts(path: &Path) -> Result<()> {
    ensure!(
        !follow_links(path).is_ok_and(|file| systemd::is_private_tmp(folder_of(&file))),
        "{}: the service has a /tmp and a /var/tmp of its own, which systemd deletes when it \
         stops. Choose a file in its state folder, such as /var/lib/vhost-user-vram",
        cannot_save(path)
    );
    Ok(())
}

/// Fills the new `file` that is meant for `path`. Returns the guest that may carry on with it.
fn save_to(disk: &Disk, file: &File, path: &Path, report: Report) -> Result<Option<ImageGuest>> {
    let began = disk.presence();
    image::save(&disk.store, file, report).with_context(|| cannot_save(path))?;
    Ok(disk.guest_of_image(began))
}

fn cannot_save(path: &Path) -> String {
    format!("cannot save to {}", shown(path))
}

pub fn open_image(path: &Path) -> io::Result<File> {
    match BrokerSession::open()? {
        Some(broker) => broker.ask_for_file(&BrokerCall::OpenImage(path.into()), None),
        None => open_without_waiting(path),
    }
}

/// Keeps other disks from saving to `path`, until the result is closed.
pub fn claim(path: &Path) -> io::Result<File> {
    match BrokerSession::open()? {
        Some(broker) => broker.ask_for_file(&BrokerCall::ClaimImage(path.into()), None),
        None => file::claim(path),
    }
}

pub fn set_in_use(path: &Path, is_in_use: bool) -> io::Result<()> {
    if let Some(broker) = BrokerSession::open()? {
        return broker.ask(&BrokerCall::SetInUse { image: path.into(), is_in_use });
    }
    let image = open_without_waiting(path)?;
    match is_in_use {
        true => Attribute::InUse.set(&image),
        false => Attribute::InUse.clear(&image),
    }
    // The attribute must outlast a power cut, and so must its removal.
    image.sync_all()
}

/// An exclusive lock on the file that a path leads to, if there is one.
#[derive(Default)]
struct PathLock(Option<File>);

impl PathLock {
    /// Moves the lock to the file that is at `path` now.
    fn renew(&mut self, path: &Path) -> io::Result<()> {
        let present = path.metadata().ok().filter(Metadata::is_file);
        if let (Some(locked), Some(present)) = (&self.0, &present)
            && is_same_file(&locked.metadata()?, present)
        {
            return Ok(());
        }
        self.0 = None;
        if present.is_some() {
            let file = open_image(path)?;
            file::lock(&file, Lock::Exclusive)?;
            self.0 = Some(file);
        }
        Ok(())
    }
}

/// An image that is being written, and replaces the file of its name only once it is whole.
/// Dropping it leaves nothing behind.
pub enum NewImage {
    Here(NewFile),
    AtBroker(File, BrokerSession),
}

impl NewImage {
    /// The only copy of a disk that is ending is saved even if the old file has meanwhile been
    /// write-protected or given to another user.
    pub fn create(path: &Path, is_only_copy: bool) -> io::Result<Self> {
        if let Some(broker) = BrokerSession::open()? {
            let call = BrokerCall::NewImage { path: path.into(), is_only_copy };
            return Ok(Self::AtBroker(broker.ask_for_file(&call, None)?, broker));
        }
        let new = NewFile::create(path)?;
        if !is_only_copy {
            new.check_may_replace()?;
        }
        Ok(Self::Here(new))
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Here(new) => &new.file,
            Self::AtBroker(file, _) => file,
        }
    }

    /// Puts the image and its note in place. A kill at any step leaves the old image or the new
    /// one, with a note that describes it.
    pub fn commit(self, description: Description) -> Result<()> {
        self.file().sync_all()?;
        let new = match self {
            Self::Here(new) => new,
            Self::AtBroker(_, broker) => return Ok(broker.ask(&description)?),
        };
        let (path, image) = (new.target().to_owned(), new.file.try_clone()?);
        Attribute::Raw.set(&image);
        let is_private = description.guest.is_private;
        if is_private {
            Attribute::Private.set(&image);
        }
        new.inherit(if is_private { Readers::OnlyTheOwner } else { Readers::AsBefore })?;
        // Writing in place would keep the links, and a kill would then leave half an image.
        if path.metadata().is_ok_and(|old| old.nlink() > 1) {
            log::warn!("the other hard links to {} keep the old image", shown(&path));
        }
        GuestNote::during_replacement(&path, description).write(&path, &image)?;
        exit_if_a_test_asks("exit-before-image");
        new.commit()?;
        exit_if_a_test_asks("exit-after-image");
        // If this fails, the note that stays describes the new image too.
        let _ = GuestNote::of(description).write(&path, &image);
        Ok(())
    }
}

fn exit_if_a_test_asks(switch: &str) {
    if test_switch::on(switch) {
        process::exit_now(1);
    }
}

/// A `save`: the new image, with the locks that keep others from the old one.
pub struct Replacement {
    path: PathBuf,
    image: NewImage,
    old: PathLock,
    _claim: File,
}

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        let begin = || {
            let (claim, mut old) = (claim(path)?, PathLock::default());
            old.renew(path)?;
            let image = NewImage::create(path, false)?;
            io::Result::Ok(Self { path: path.into(), image, old, _claim: claim })
        };
        begin().with_context(|| cannot_save(path))
    }

    pub fn file(&self) -> &File {
        self.image.file()
    }

    pub fn commit(mut self, guest: Option<ImageGuest>, block_size: Option<u64>) -> Result<()> {
        let failed = || cannot_save(&self.path);
        let described = Description::of(self.file(), guest, block_size).with_context(failed)?;
        self.old.renew(&self.path).with_context(failed)?;
        self.image.commit(described).with_context(failed)
    }
}

impl AsFd for Replacement {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}

/// The record's descriptor is the locked image.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ExitRecord {
    own: Vec<FileVersion>,
    started_from: Option<StartedFrom>,
}

impl Record for ExitRecord {
    const KEY: &str = "exit-image";
}

/// What keeps other disks and programs from an exit image.
#[derive(Default)]
struct Exclusion {
    claim: Vec<OwnedFd>,
    lock: PathLock,
    /// The images that the disk started from or saved, and so may replace. There are two during a
    /// save. `None` until the file has been looked at.
    own: Option<Vec<FileVersion>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Exit,
    /// The user has named the file in a `save`, and so wants it replaced whatever it holds.
    Command,
}

/// The file of `--save-on-exit`, which a disk holds for all its life.
///
/// The name is claimed, since a disk that shared it would come back with the other's data. The file
/// is locked, since it is out of date while the disk runs. The parent holds both too, so they
/// outlast the serving process.
pub struct ExitImage {
    disk: String,
    path: PathBuf,
    pub started_from: Option<StartedFrom>,
    exclusion: Mutex<Exclusion>,
    record_store: RecordStore,
}

impl ExitImage {
    /// For a new disk. Fails unless the file can be replaced, and is this disk's alone.
    pub fn create(spec: &DiskSpec, record_store: &RecordStore) -> Result<Option<Self>> {
        let image = Self::restore(spec, &mut Records::default(), record_store)?;
        if let Some(image @ Self { path, .. }) = &image {
            check_lasts(path)?;
            image.exclude_others(&mut image.exclusion.lock()).with_context(|| cannot_save(path))?;
            NewImage::create(path, false).with_context(|| cannot_save(path))?;
        }
        Ok(image)
    }

    /// Takes over what an earlier process recorded, and writes no record.
    pub fn restore(
        spec: &DiskSpec,
        records: &mut Records,
        record_store: &RecordStore,
    ) -> Result<Option<Self>> {
        let Some(path) = spec.save_on_exit.clone() else { return Ok(None) };
        let claim = records.take_folder(CLAIM).0.into_values().filter_map(|(_, fd)| fd).collect();
        let (mut exclusion, mut started_from) = (Exclusion { claim, ..Exclusion::default() }, None);
        if let Some((record, file)) = records.take_record::<ExitRecord>()? {
            (exclusion.own, started_from) = (Some(record.own), record.started_from);
            exclusion.lock = PathLock(file.map(File::from));
        }
        let (disk, record_store) = (spec.settings.name.clone(), record_store.clone());
        Ok(Some(Self { disk, path, started_from, exclusion: Mutex::new(exclusion), record_store }))
    }

    /// Takes the claim and the lock, if the earlier process was of a release that did not, or was
    /// killed during a save.
    pub fn finish_takeover(&self) -> Result<()> {
        self.exclude_others(&mut self.exclusion.lock()).with_context(|| cannot_save(&self.path))?;
        check_lasts(&self.path)
    }

    /// The file, if it exists. This descriptor is the one that has the lock.
    pub fn file(&self) -> io::Result<Option<File>> {
        self.exclusion.lock().lock.0.as_ref().map(File::try_clone).transpose()
    }

    /// The new disk has been filled from `file`, which is this image.
    pub fn note_loaded(&mut self, file: &File) -> Result<()> {
        let saved_at = file.metadata()?.mtime().max(0) as u64;
        let is_stale = Attribute::InUse.is_on(file);
        let from = StartedFrom { path: self.path.clone(), saved_at, is_stale };
        let level = if is_stale { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{}: loaded from {from}", self.disk);
        self.started_from = Some(from);
        self.record(&self.exclusion.lock())?;
        let _ = set_in_use(&self.path, true);
        Ok(())
    }

    fn exclude_others(&self, exclusion: &mut Exclusion) -> Result<()> {
        exclusion
            .own
            .get_or_insert_with(|| Vec::from_iter(self.path.metadata().map(FileVersion::from)));
        if exclusion.claim.is_empty() {
            let claim = claim(&self.path)?;
            self.record_store.folder(CLAIM).put("0", &(), Some(claim.as_fd()))?;
            exclusion.claim.push(claim.into());
        }
        let locked = exclusion.lock.renew(&self.path);
        self.record(exclusion)?;
        Ok(locked?)
    }

    fn record(&self, exclusion: &Exclusion) -> Result<()> {
        let own = exclusion.own.clone().unwrap_or_default();
        let record = ExitRecord { own, started_from: self.started_from.clone() };
        self.record_store.persist(&record, exclusion.lock.0.as_ref().map(File::as_fd))
    }

    /// Whether `path` names this file, which need not exist.
    pub fn is_at(&self, path: &Path) -> bool {
        let place = |path: &Path| {
            let file = follow_links(path).ok()?;
            Some((folder_of(&file).metadata().ok()?, file.file_name()?.to_owned()))
        };
        let places = place(&self.path).zip(place(path));
        places.is_some_and(|(ours, theirs)| is_same_file(&ours.0, &theirs.0) && ours.1 == theirs.1)
    }

    /// Saves a disk that is ending. After an error the disk and the file are as they were, and this
    /// may be called again.
    pub fn save_on_exit(&self, disk: &Disk) -> Result<()> {
        let (name, path) = (&self.disk, shown(&self.path));
        if disk.ownership_status().is_incomplete {
            log::warn!("{name}: holds only part of a mirror's copy, so {path} stays as it was");
        } else {
            self.replace(disk, Occasion::Exit, NO_REPORT)?;
            log::info!("{name}: saved to {path}");
        }
        Ok(())
    }

    fn replace(&self, disk: &Disk, occasion: Occasion, report: Report<'_>) -> Result<()> {
        let path = &self.path;
        check_lasts(path)?;
        let failed = || cannot_save(path);
        let exclusion = &mut *self.exclusion.lock();
        self.make_ready(exclusion, occasion).with_context(failed)?;
        let image = NewImage::create(path, occasion == Occasion::Exit).with_context(failed)?;
        let guest = save_to(disk, image.file(), path, report)?;
        let commit = || {
            let block_size = Some(disk.settings.block_size.into());
            let description = Description::of(image.file(), guest, block_size)?;
            // A file server sets the time of a write when the data arrives.
            image.file().sync_all()?;
            self.make_ready(exclusion, occasion)?;
            let present = path.metadata().ok().map(FileVersion::from);
            let own = exclusion.own.get_or_insert_default();
            own.retain(|&version| Some(version) == present);
            own.push(image.file().metadata()?.into());
            // The disk must be saved even if the parent has gone, so this record may fail.
            let _ = self.record(exclusion);
            image.commit(description)
        };
        commit().with_context(failed)?;
        let _ = self.exclude_others(exclusion);
        let _ = set_in_use(path, true);
        Ok(())
    }

    /// Fails unless the file that is at the path now may be replaced.
    fn make_ready(&self, exclusion: &mut Exclusion, occasion: Occasion) -> Result<()> {
        let present = self.path.metadata().ok().filter(|file| file.is_file() && file.len() > 0);
        let is_own = |file: FileVersion| exclusion.own.iter().flatten().any(|own| *own == file);
        ensure!(
            occasion == Occasion::Command || present.map(FileVersion::from).is_none_or(is_own),
            "the file was written or replaced while the disk ran, so it is not the image that \
             '{}' started from: move it away, or replace it with `save`",
            self.disk
        );
        let locked = exclusion.lock.renew(&self.path);
        // This makes the parent close a file that the user has deleted to make room.
        let _ = self.record(exclusion);
        Ok(locked?)
    }

    /// Closes this process's copies of the claim and the lock. The parent's go with the records.
    pub fn release(&self) {
        let exclusion = std::mem::take(&mut *self.exclusion.lock());
        if exclusion.lock.0.is_some() {
            let _ = set_in_use(&self.path, false);
        }
    }
}
