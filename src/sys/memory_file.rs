//! Memory files (memfds): memory that has a descriptor, and so can outlive a process.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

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
#[allow(dead_code)] // SHIM
pub fn create_sealed(name: &str, len: u64) -> io::Result<File> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}

/// Frees a range, which then reads as zeros.
pub fn punch_hole(file: impl AsFd, offset: u64, len: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, flags, offset, len)?)
}
