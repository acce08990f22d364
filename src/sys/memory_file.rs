//! Memory files (memfds): memory that has a descriptor, and so can outlive a process.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate};
use rustix::io::retry_on_intr;

use super::mapping::Mapping;

/// `len` zeros, which take no memory yet. The `name` only shows in `/proc`.
pub fn create(name: &str, len: u64) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.set_len(len)?;
    Ok(file)
}

/// Like [`create`], with a shared mapping of the whole file.
pub fn create_mapped(name: &str, len: usize) -> io::Result<(File, Mapping)> {
    let file = create(name, len as u64)?;
    let mapping = Mapping::shared(&file, 0, len)?;
    Ok((file, mapping))
}

/// Its length is sealed, as QEMU seals a guest's memory. Some drivers pin only such files.
pub fn create_sealed(name: &str, len: u64) -> io::Result<File> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}

/// A sealed file with all of its memory, like the one in which QEMU keeps a running guest's.
pub fn create_guest_like(len: usize) -> io::Result<File> {
    let file = create_sealed("vram-proof", len as u64)?;
    allocate(&file, 0, len as u64)?;
    Ok(file)
}

/// Makes the file at least `len` bytes long, and returns its length. Mappings stay valid.
pub fn lengthen(file: &File, len: u64) -> io::Result<u64> {
    let old = file.metadata()?.len();
    if len > old {
        file.set_len(len)?;
    }
    Ok(len.max(old))
}

/// Gives a range memory, and leaves its contents as they are.
pub fn allocate(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(retry_on_intr(|| fallocate(file, FallocateFlags::empty(), offset, len))?)
}

/// Frees a range, which then reads as zeros. A memory file refuses only if it is sealed for writes.
pub fn punch_hole(file: impl AsFd, offset: u64, len: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(retry_on_intr(|| fallocate(&file, flags, offset, len))?)
}
