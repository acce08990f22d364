//! The client's memory, which stands in for a guest's, and what a guest does to it besides I/O.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use blkio::MemoryRegion;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::device::HostRange;
use crate::sys::cpus;
use crate::sys::mapping::Mapping;

pub const PAGE: usize = 4096;
/// The start of the file holds no buffers. Holes are punched there, and fresh pages touched.
const SPARE: usize = 256 << 20;
const BETWEEN_HOLES: Duration = Duration::from_millis(10);

/// What happens to the memory file while requests run.
#[derive(Clone, Copy, PartialEq)]
pub enum Churn {
    None,
    /// 100 holes a second, as from a balloon or free page reporting.
    Holes,
    /// First touches of pages without pause, as in a guest that has just booted.
    FreshPages,
}

/// Data that nothing can compress.
pub fn noise() -> Vec<u8> {
    let mut data = vec![0; 1 << 20];
    fastrand::fill(&mut data);
    data
}

pub struct GuestRam {
    file: File,
    mapping: Mapping,
    /// How many bytes of buffers exist so far.
    filled: usize,
}

impl GuestRam {
    /// Reserves addresses for up to `most` bytes of buffers. It takes no memory yet.
    pub fn new(most: usize) -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("bench-guest", flags)?);
        file.set_len((SPARE + most) as u64)?;
        // QEMU seals its memory in the same way, and some drivers pin only such files.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let mapping = Mapping::shared(&file, 0, SPARE + most).context("cannot map the buffers")?;
        Ok(Self { file, mapping, filled: 0 })
    }

    /// Makes sure that the first `len` bytes of buffers exist. New ones get random data.
    pub fn fill(&mut self, len: usize) {
        self.repeat(&noise(), self.filled..len);
    }

    /// Puts `data` in a range of the buffers over and over, on all cores.
    pub fn repeat(&mut self, data: &[u8], range: Range<usize>) {
        let threads = cpus::count();
        let fill_share = |thread: usize| {
            for offset in range.clone().step_by(data.len()).skip(thread).step_by(threads) {
                let len = data.len().min(range.end - offset);
                let part = self.mapping.bytes().subslice(SPARE + offset, len);
                part.expect("the mapping was made for the largest row").copy_from(data);
            }
        };
        std::thread::scope(|scope| {
            for thread in 0..threads {
                scope.spawn(move || fill_share(thread));
            }
        });
        self.filled = self.filled.max(range.end);
    }

    /// The address of the first buffer.
    pub fn buffers(&self) -> usize {
        self.mapping.as_ptr() as usize + SPARE
    }

    /// Some of the buffers, for a device in this process to pin.
    pub fn host_range(&self, offset: usize, len: usize) -> HostRange<'_> {
        let file = Some((self.file.as_fd(), (SPARE + offset) as u64));
        HostRange { address: (self.buffers() + offset) as *mut u8, len, file }
    }

    /// The spare pages and `len` bytes of buffers, as the back end is to map them.
    pub fn region(&self, len: usize) -> MemoryRegion {
        MemoryRegion {
            addr: self.mapping.as_ptr() as usize,
            iova: 0,
            len: SPARE + len,
            fd: self.file.as_raw_fd(),
            fd_offset: 0,
            flags: 0,
        }
    }

    /// Churns the spare pages while `go_on` says so, and then gives them back.
    pub fn churn(&self, churn: Churn, go_on: impl Fn() -> bool) -> Result<()> {
        let mut next_hole = Instant::now();
        for offset in (0..SPARE).step_by(PAGE).cycle().take_while(|_| go_on()) {
            match churn {
                Churn::None => return Ok(()),
                Churn::Holes => {
                    self.touch(offset);
                    self.punch(offset, PAGE)?;
                    next_hole += BETWEEN_HOLES;
                    std::thread::sleep(next_hole.saturating_duration_since(Instant::now()));
                }
                Churn::FreshPages => {
                    // Each lap needs pages that are fresh again. Small holes keep the pauses short.
                    if offset.is_multiple_of(1 << 20) {
                        self.punch(offset, 1 << 20)?;
                    }
                    self.touch(offset);
                }
            }
        }
        self.punch(0, SPARE)
    }

    fn touch(&self, offset: usize) {
        // SAFETY: the offset lies in the spare pages, which are mapped and hold nothing.
        unsafe { self.mapping.as_ptr().add(offset).write_volatile(1) };
    }

    fn punch(&self, offset: usize, len: usize) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, flags, offset as u64, len as u64)
            .context("cannot punch a hole in the buffers' file")
    }
}
