//! A file that replaces another in one step, or not at all.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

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

/// Where `path` leads if it is a symbolic link, whether or not anything is there yet.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match path.read_link() {
            Ok(next) => path = folder_of(&path).join(next),
            Err(_) => return Ok(path),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// A file that only its descriptors lead to, and that only its owner could open anyway.
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE | libc::O_EXCL);
    match options.open(folder) {
        // Such a file system has the file under a name for a moment, while it is still empty.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Ok(tempfile::NamedTempFile::new_in(folder)?.into_file())
        }
        result => result,
    }
}

impl NewFile {
    pub fn create(target: &Path) -> io::Result<Self> {
        let target = follow_links(target)?;
        if target.metadata().is_ok_and(|old| !old.is_file()) {
            return Err(io::Error::other("it exists and is not an ordinary file"));
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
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
