//! The memory to which the kernel copies a write's data, and from which it takes a read's.

use std::fs::File;

use anyhow::{Context, Result};

use super::control::Info;
use crate::disk::Disk;
use crate::sys::mapping::Mapping;
use crate::transfer::{GuestMemory, Pinner, RegionSpec, Segment};

/// The most bytes in a request. The kernel splits longer ones.
pub const LONGEST_REQUEST: u32 = 128 << 10;

/// One buffer for each tag of each queue. To a GPU they are like a guest's memory that never has a
/// hole, so they are pinned once.
pub struct Buffers {
    pub pinner: Option<Pinner>,
    memory: GuestMemory,
    /// `--lock-memory` exempts a guest's memory, but not this second mapping of it.
    _locked: Mapping,
    depth: usize,
    each: usize,
}

impl Buffers {
    pub fn new(disk: &Disk, device: &Info) -> Result<Self> {
        let depth = usize::from(device.queue_depth);
        let each = device.max_io_buf_bytes as usize;
        let len = usize::from(device.nr_hw_queues) * depth * each;
        let file = File::from(crate::device::guest_like_file(len)?);
        let locked = Mapping::shared(&file, 0, len)?;
        let mut memory = GuestMemory::default();
        let size = len as u64;
        memory.add(RegionSpec { guest_address: 0, size, user_address: 0, file_offset: 0 }, file)?;
        // The first touch of a page makes its entry in the page table, which may need memory.
        let all = memory.whole(0, len).context("the buffers are not mapped")?;
        for offset in (0..len).step_by(rustix::param::page_size()) {
            all.bytes.offset(offset)?.copy_from(&[0u8]);
        }
        let pinner = Pinner::start_for_own_memory(&disk.pinning, &disk.store.grace)?;
        if let Some(pinner) = &pinner {
            for device in disk.store.usage().into_iter().filter_map(|usage| usage.open) {
                pinner.pin_ahead(&memory, &device);
            }
        }
        Ok(Self { pinner, memory, _locked: locked, depth, each })
    }

    /// The first `len` bytes of a tag's buffer. `None` if it is shorter.
    #[inline]
    pub fn of(&self, queue: u16, tag: u16, len: usize) -> Option<Segment<'_>> {
        let offset = (usize::from(queue) * self.depth + usize::from(tag)) * self.each;
        self.memory.whole(offset as u64, len).filter(|_| len <= self.each)
    }
}
