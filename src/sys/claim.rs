//! Claiming a file against other users of this program, even if it does not exist yet.
//!
//! A file that is replaced by renaming cannot hold a lock itself, and a lock file beside it would
//! outlast a crash. So the lock is on one byte of its *folder*, chosen by the file's name. The
//! kernel keeps it for as long as any process holds a copy of the descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::new_file::{folder_of, follow_links};

/// Far from the bytes that QEMU locks in an image.
const BYTE_IN_A_FILE: i64 = 1 << 62;

/// FNV-1a, because every release must choose the same byte.
fn byte_for(name: &[u8]) -> i64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for &byte in name {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    (hash >> 2) as i64
}

/// Sets or tests a lock of `kind` on one byte, and returns the kind that the kernel answers with.
fn lock(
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

/// A folder can only be locked for reading, which excludes nobody. So each claimant takes its
/// lock first and then looks for another's: of two that race, at least one sees the other.
fn claim_byte(path: &Path, byte: i64) -> io::Result<Option<OwnedFd>> {
    let file = File::open(path)?;
    lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, byte)?;
    let alone = lock(&file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)? == libc::F_UNLCK;
    Ok(alone.then(|| file.into()))
}

/// The descriptors that hold the claim, or `None` if someone else has it.
pub fn claim(path: &Path) -> io::Result<Option<Vec<OwnedFd>>> {
    let path = follow_links(path)?;
    let name = path.file_name().unwrap_or_default();
    let mut claims = vec![claim_byte(folder_of(&path), byte_for(name.as_bytes()))?];
    // Holding a file open would keep its space once it is replaced, so that is done only for one
    // that has other names.
    if path.metadata().is_ok_and(|file| file.is_file() && file.nlink() > 1) {
        claims.push(claim_byte(&path, BYTE_IN_A_FILE)?);
    }
    Ok(claims.into_iter().collect())
}
