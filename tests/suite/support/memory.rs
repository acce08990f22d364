//! A test front end's guest memory.

use std::fs::File;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{FallocateFlags, MemfdFlags};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

/// One file. Guest addresses are offsets in it.
pub struct Memory {
    pub file: File,
    pub size: u64,
    map: MmapRegion,
}

impl Memory {
    pub fn new(size: u64) -> Self {
        Self::in_file(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC).unwrap().into(), size)
    }

    pub fn in_file(file: File, size: u64) -> Self {
        file.set_len(size).unwrap();
        let map =
            MmapRegion::from_file(FileOffset::new(file.try_clone().unwrap(), 0), size as usize)
                .unwrap();
        Self { file, size, map }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.map.get_slice(address as usize, bytes.len()).unwrap().copy_from(bytes);
    }

    pub fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.map.get_slice(address as usize, bytes.len()).unwrap().copy_to(&mut bytes);
        bytes
    }

    pub fn fill(&self, address: u64, len: u64, byte: u8) {
        self.write(address, &vec![byte; len as usize]);
    }

    pub fn load(&self, address: u64) -> u16 {
        self.map.as_volatile_slice().load(address as usize, SeqCst).unwrap()
    }

    pub fn store(&self, address: u64, value: u16) {
        self.map.as_volatile_slice().store(value, address as usize, SeqCst).unwrap();
    }

    /// Takes this as a dirty log: clears it, and returns the addresses of the pages that were marked.
    pub fn take_marks(&self) -> Vec<u64> {
        let mut pages = Vec::new();
        for byte in 0..self.size {
            let bits = self.map.get_atomic_ref::<AtomicU8>(byte as usize).unwrap().swap(0, SeqCst);
            let marked = (0..8).filter(|bit| bits & 1 << bit != 0);
            pages.extend(marked.map(|bit| (byte * 8 + bit) * 4096));
        }
        pages
    }

    /// What a balloon does.
    pub fn punch(&self, address: u64, len: u64) {
        rustix::fs::fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            address,
            len,
        )
        .unwrap();
    }

    /// The bytes that have pages.
    pub fn committed(&self) -> u64 {
        std::os::unix::fs::MetadataExt::blocks(&self.file.metadata().unwrap()) * 512
    }
}
