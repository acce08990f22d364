//! A file that replaces another in one step, or not at all.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

use super::attributes::{self, Readers};
use super::broker::{Call, Session};
use super::open_without_waiting;

const PREFIX: &str = ".vhost-user-vram-";
/// As in Linux.
const MAX_LINKS: usize = 40;

/// A private file with no name yet, so that even a kill leaves nothing behind. Where the file
/// system cannot do that, it has a temporary name.
pub struct NewFile {
    pub file: File,
    temporary: Option<TempPath>,
    target: PathBuf,
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// Whether another user has put the entry at `path` in a folder such as `/tmp`, perhaps to be given
/// what we write there. Linux has the same rule for programs that write in place.
fn is_planted(path: &Path, entry: &Metadata) -> bool {
    let is_shared = |folder: &Metadata| folder.mode() & 0o1002 == 0o1002;
    entry.uid() != rustix::process::geteuid().as_raw()
        && folder_of(path).metadata().is_ok_and(|it| is_shared(&it) && it.uid() != entry.uid())
}

fn planted() -> io::Error {
    io::Error::other("another user has put it into a shared folder, so choose another file")
}

/// Where `path` leads if it is a symbolic link, whether or not anything is there yet.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match path.read_link() {
            Ok(_) if is_planted(&path, &path.symlink_metadata()?) => return Err(planted()),
            Ok(next) => path = folder_of(&path).join(next),
            Err(_) => return Ok(path),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// A file that only its descriptors lead to, and that only its owner could open anyway.
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    if let Some(broker) = Session::open()? {
        return broker.ask_for_file(&Call::UnnamedFile(folder.into()), None);
    }
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    match options.open(folder) {
        // Such a file system has the file under a name for a moment, while it is still empty.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Ok(tempfile::NamedTempFile::new_in(folder)?.into_file())
        }
        result => result,
    }
}

impl NewFile {
    /// For the file that `target` leads to.
    pub fn create(target: &Path) -> io::Result<Self> {
        let target = follow_links(target)?;
        if target.metadata().is_ok_and(|old| !old.is_file()) {
            return Err(io::Error::other("it exists and is not an ordinary file"));
        }
        Self::in_place_of(target)
    }

    /// A link at `target` is replaced, and not followed.
    pub fn in_place_of(target: PathBuf) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        match rustix::fs::open(folder_of(&target), flags, Mode::RUSR | Mode::WUSR) {
            Ok(fd) => Ok(Self { file: fd.into(), temporary: None, target }),
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let named =
                    tempfile::Builder::new().prefix(PREFIX).tempfile_in(folder_of(&target))?;
                let (file, path) = named.into_parts();
                Ok(Self { file, temporary: Some(path), target })
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    fn open_old(&self) -> io::Result<Option<File>> {
        match open_without_waiting(&self.target) {
            Ok(old) if is_planted(&self.target, &old.metadata()?) => Err(planted()),
            Ok(old) => Ok(Some(old)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Renaming needs no right to the old file. This fails if that file is protected from us, or if
    /// its owner would lose it.
    pub fn check_may_replace(&self) -> io::Result<()> {
        let Some(old) = self.open_old()? else { return Ok(()) };
        attributes::copy_owner(&old, &self.file).map_err(|_| {
            io::Error::other(
                "it belongs to another user or group, who would lose it: use `chown`, or choose \
                 another file",
            )
        })?;
        if old.metadata()?.permissions().readonly()
            || rustix::fs::access(&self.target, Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS)
        {
            return Err(io::Error::other(
                "it is write-protected: use `chmod`, or choose another file",
            ));
        }
        Ok(())
    }

    /// Takes the owner, the permissions and the extended attributes of the file that it replaces.
    pub fn inherit(&self, readers: Readers) -> io::Result<()> {
        match self.open_old() {
            Ok(Some(old)) => attributes::copy(&old, &self.file, readers),
            Ok(None) | Err(_) => Ok(()),
        }
    }

    /// Makes the contents durable, then puts them in the target's place.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let folder = folder_of(&self.target);
        let temporary = match self.temporary {
            Some(path) => path,
            None => tempfile::Builder::new().prefix(PREFIX).make_in(folder, link)?.into_temp_path(),
        };
        temporary.persist(&self.target)?;
        File::open(folder)?.sync_all()
    }
}
