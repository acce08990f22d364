//! Image files on the host's storage: replacing one in a single step, and locking one.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    Access, AtFlags, CWD, Mode, OFlags, XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use super::broker::{BrokerCall, BrokerSession};
use super::{open_without_waiting, path_of};

const PREFIX: &str = ".vhost-user-vram-";
/// The most symbolic links in a row that are followed, as in Linux.
const MAX_LINKS: usize = 40;

/// A private file that replaces another in one step, or not at all. Until then it has no name, if
/// the file system allows, so that even a kill leaves nothing behind.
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
    Err(Errno::LOOP.into())
}

/// A file that only its descriptors lead to, and that only its owner could open anyway.
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    if let Some(broker) = BrokerSession::open()? {
        return broker.ask_for_file(&BrokerCall::UnnamedFile(folder.into()), None);
    }
    // Any temporary name goes at once, while the file is still empty.
    Ok(create_private(folder)?.0)
}

/// A file with no name or, where the file system cannot do that, with a temporary name.
fn create_private(folder: &Path) -> io::Result<(File, Option<TempPath>)> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    match rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR) {
        Err(Errno::OPNOTSUPP) => {
            let (file, path) = NamedTempFile::with_prefix_in(PREFIX, folder)?.into_parts();
            Ok((file, Some(path)))
        }
        opened => Ok((opened?.into(), None)),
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
        let (file, temporary) = create_private(folder_of(&target))?;
        Ok(Self { file, temporary, target })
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
        let problem = if copy_owner(&old, &self.file).is_err() {
            "it belongs to another user or group, who would lose it: use `chown`"
        } else if old.metadata()?.permissions().readonly()
            || rustix::fs::access(&self.target, Access::WRITE_OK) == Err(Errno::ACCESS)
        {
            "it is write-protected: use `chmod`"
        } else {
            return Ok(());
        };
        Err(io::Error::other(format!("{problem}, or choose another file")))
    }

    /// Takes the owner, the permissions and the extended attributes of the file that it replaces.
    pub fn inherit(&self, readers: Readers) -> io::Result<()> {
        let Ok(Some(old)) = self.open_old() else { return Ok(()) };
        copy_attributes(&old, &self.file, readers)
    }

    /// Makes the contents durable, then puts them in the target's place.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let unnamed = path_of(&self.file);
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

/// Linux's limit on the list of a file's extended attributes, and on each attribute's value.
const XATTR_MAX: usize = 64 << 10;
/// Access control lists of all kinds begin with this.
const ACL: &[u8] = b"system.";
/// These attributes describe the old contents, and would be wrong for the new.
const CONTENT_ATTRIBUTES: [&[u8]; 4] =
    [b"user.vhost-user-vram.", b"security.capability", b"security.ima", b"security.evm"];

/// Who may use a new file.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    AsBefore,
    OnlyTheOwner,
}

fn copy_owner(old: &File, new: &File) -> io::Result<()> {
    let owner = |file: &File| file.metadata().map(|it| (it.uid(), it.gid()));
    let (user, group) = owner(old)?;
    if owner(new)? == (user, group) {
        return Ok(());
    }
    std::os::unix::fs::fchown(new, Some(user), Some(group))
}

/// Copies the extended attributes. False if `new` has not got the ACL of `old`.
fn copy_extended(old: &File, new: &File, readers: Readers) -> bool {
    // The folder's default list would take effect with the old file's mode.
    let _ = fremovexattr(new, "system.posix_acl_access");
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let len = match flistxattr(old, &mut names[..]) {
        Ok(len) => len,
        Err(error) => return error == Errno::OPNOTSUPP,
    };
    let mut has_acl = true;
    for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let is_acl = name.starts_with(ACL);
        if CONTENT_ATTRIBUTES.iter().any(|start| name.starts_with(start))
            || (is_acl && readers == Readers::OnlyTheOwner)
        {
            continue;
        }
        let copied = fgetxattr(old, name, &mut value[..])
            .and_then(|len| fsetxattr(new, name, &value[..len], XattrFlags::empty()));
        has_acl &= copied.is_ok() || !is_acl;
    }
    has_acl
}

/// Copies the owner, the permissions and the extended attributes, as far as it can. Where the
/// permissions would then apply to other people than before, `new` stays for its owner alone.
pub fn copy_attributes(old: &File, new: &File, readers: Readers) -> io::Result<()> {
    let readers = if copy_owner(old, new).is_ok() { readers } else { Readers::OnlyTheOwner };
    let has_acl = copy_extended(old, new, readers);
    let kept = if has_acl && readers == Readers::AsBefore { 0o777 } else { 0o700 };
    // Some file systems have no modes.
    let _ = new.set_permissions(Permissions::from_mode(old.metadata()?.mode() & kept));
    Ok(())
}

/// QEMU locks this byte plus a permission's number for each permission that it uses
/// (`block/file-posix.c`).
const USED: i64 = 100;
/// QEMU locks this byte plus a permission's number for each permission that it denies others.
const DENIED: i64 = 200;
const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

#[derive(Clone, Copy)]
pub enum Lock {
    /// Others may read the image too, and nobody may change it.
    Shared,
    /// Nobody else may change the image, or rely on it not changing.
    Writer,
    /// Nobody else may use the image. A reader would be left with a deleted file.
    Exclusive,
}

/// Sets or tests a lock of `kind` on one byte, and returns the kind that the kernel answers with.
fn fcntl(file: &File, command: i32, kind: i32, byte: i64) -> Result<i32, Errno> {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: both commands that are passed here take a pointer to a `flock`, which is live.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    Ok(lock.l_type.into())
}

fn is_locked_by_another(file: &File, byte: i64) -> io::Result<bool> {
    Ok(fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)? != libc::F_UNLCK)
}

/// Locks the first byte of each pair. False if another party has locked the second byte of any.
///
/// The locks belong to the open file, so they last while any process has a copy of the descriptor.
/// All are read locks, which exclude nobody. So each party takes its locks first and then looks for
/// another's: of two that race, at least one sees the other.
fn lock_bytes(file: &File, pairs: &[(i64, i64)]) -> io::Result<bool> {
    for &(ours, _) in pairs {
        match fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, ours) {
            // Some program has locked the whole file for writing.
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(false),
            Err(Errno::NOLCK | Errno::OPNOTSUPP) => {
                log::warn!("an image's file system has no locks: see that nothing else uses it");
                return Ok(true);
            }
            outcome => outcome?,
        };
    }
    for &(_, theirs) in pairs {
        if is_locked_by_another(file, theirs)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Locks an open image as QEMU does, until the file is closed.
pub fn lock(image: &File, lock: Lock) -> io::Result<()> {
    let (used, denied): (&[i64], &[i64]) = match lock {
        Lock::Shared => (&[READ], &[WRITE, RESIZE]),
        Lock::Writer => (&[READ, WRITE], &[WRITE, RESIZE]),
        Lock::Exclusive => (&[READ, WRITE, RESIZE], &[READ, WRITE, RESIZE]),
    };
    let used = used.iter().map(|number| (USED + number, DENIED + number));
    let denied = denied.iter().map(|number| (DENIED + number, USED + number));
    if lock_bytes(image, &used.chain(denied).collect::<Vec<_>>())? {
        return Ok(());
    }
    Err(io::Error::other(
        "it is in use by a running VM, another disk or a tool such as qemu-img: stop that first, \
         or choose another file",
    ))
}

/// Opens an image that a guest is to write to, and locks it.
pub fn open_for_writing(path: &Path) -> io::Result<File> {
    // Without `O_CREAT`, this flag refuses a block device that is mounted, and affects no file.
    let flags = OFlags::RDWR | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    lock(&file, Lock::Writer).map(|()| file)
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Changes whenever a file is replaced or written to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileVersion {
    inode: u64,
    len: u64,
    modified: (i64, i64),
}

impl From<Metadata> for FileVersion {
    fn from(file: Metadata) -> Self {
        Self { inode: file.ino(), len: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

/// The folder of the file that `path` leads to, and the folder's byte that stands for the file.
fn byte_in_folder(path: &Path) -> io::Result<(File, i64)> {
    let path = follow_links(path)?;
    // FNV-1a, because every release must choose the same byte.
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for &byte in path.file_name().unwrap_or_default().as_bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    Ok((File::open(folder_of(&path))?, (hash >> 2) as i64))
}

/// Claims a file's name against other users of this program, until the result is closed.
///
/// The file may not exist yet, and a lock file beside it would outlast a crash. So the lock is on
/// one byte of the file's *folder*.
pub fn claim(path: &Path) -> io::Result<File> {
    let (folder, byte) = byte_in_folder(path)?;
    if lock_bytes(&folder, &[(byte, byte)])? {
        return Ok(folder);
    }
    Err(io::Error::other("another disk is saved to that file already, so choose another"))
}

pub fn is_claimed(path: &Path) -> bool {
    let found = byte_in_folder(path);
    found.and_then(|(folder, byte)| is_locked_by_another(&folder, byte)).unwrap_or(false)
}
