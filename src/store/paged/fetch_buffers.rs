//! Host memory that blocks are read into, for the CPU to decompress.

use std::io;

use parking_lot::Mutex;
use vm_memory::VolatileSlice;

use crate::device::block::PAGE;
use crate::sys::mapping::Mapping;

/// One for each queue, and some for saves and mirrors. Only those in use take memory.
const SETS: usize = 96;
const PAGES_A_SET: usize = 64;

/// They belong to the disk, since a job's buffers must outlive the queue that has started it.
pub struct FetchBuffers {
    memory: Mapping,
    free_sets: Mutex<Vec<usize>>,
}

/// One queue's buffers.
pub struct BufferSet<'m> {
    owner: &'m FetchBuffers,
    number: usize,
    pub free: Vec<VolatileSlice<'m>>,
}

impl FetchBuffers {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            memory: Mapping::anonymous(SETS * PAGES_A_SET * PAGE)?,
            free_sets: Mutex::new((0..SETS).rev().collect()),
        })
    }

    pub fn take_set(&self) -> Option<BufferSet<'_>> {
        let number = self.free_sets.lock().pop()?;
        let pages = number * PAGES_A_SET..(number + 1) * PAGES_A_SET;
        let free = pages.filter_map(|page| self.memory.bytes().subslice(page * PAGE, PAGE).ok());
        Some(BufferSet { owner: self, number, free: free.collect() })
    }
}

impl Drop for BufferSet<'_> {
    fn drop(&mut self) {
        self.owner.free_sets.lock().push(self.number);
    }
}
