//! The locks by which programs keep each other from an image.
//!
//! They belong to an open file, so the kernel keeps them for as long as any process holds a copy of
//! the descriptor. All are read locks, which exclude nobody. So each party takes its locks first and
//! then looks for another's: of two that race, at least one sees the other.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::new_file::{folder_of, follow_links};

/// QEMU locks this byte plus a permission's number for each permission that it uses
/// (`block/file-posix.c`).
const USED: i64 = 100;
/// And this byte plus the number for each permission that it denies to others.
const DENIED: i64 = 200;
const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

#[derive(Clone, Copy)]
pub enum Lock {
    /// Others may read the image too, and nobody may change it.
    Shared,
    /// Nobody else may use the image. A reader would be left with a deleted file.
    Exclusive,
}

/// Sets or tests a lock of `kind` on one byte, and returns the kind that the kernel answers with.
fn fcntl(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    byte: i64,
) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands that are passed here take a pointer to a `flock`, which is live.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}

fn is_locked_by_another(file: &File, byte: i64) -> io::Result<bool> {
    Ok(fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)? != libc::F_UNLCK)
}

/// Locks the first byte of each pair. False if another party has locked the second byte of any.
fn lock_bytes(file: &File, pairs: &[(i64, i64)]) -> io::Result<bool> {
    for &(ours, _) in pairs {
        match fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, ours)
            .map_err(|it| (it.raw_os_error(), it))
        {
            Ok(_) => {}
            // Some program has locked the whole file for writing.
            Err((Some(libc::EAGAIN | libc::EACCES), _)) => return Ok(false),
            Err((Some(libc::ENOLCK | libc::EOPNOTSUPP), _)) => {
                log::warn!("an image's file system has no locks: see that nothing else uses it");
                return Ok(true);
            }
            Err((_, error)) => return Err(error),
        }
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
    byte_in_folder(path)
        .and_then(|(folder, byte)| is_locked_by_another(&folder, byte))
        .unwrap_or(false)
}
