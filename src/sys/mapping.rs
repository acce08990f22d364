//! Memory mappings.

use std::io;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::VolatileSlice;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping that is left out of core dumps and forks, and removed on drop.
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Zeroed private memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Ok(Self::own(address?, len))
    }

    /// A shared, writable mapping of a file.
    pub fn shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe { mm::mmap(null_mut(), len, READ_WRITE, flags, file, offset) };
        Ok(Self::own(address?, len))
    }

    /// Like [`Self::shared`], and exempt from `mlockall`: a guest's memory is not ours to lock.
    pub fn foreign(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let mapping = Self::shared(file, offset, len)?;
        // SAFETY: the range is the mapping just made.
        unsafe { mm::munlock(mapping.as_ptr().cast(), len) }?;
        Ok(mapping)
    }

    fn own(address: *mut std::ffi::c_void, len: usize) -> Self {
        for advice in [Advice::LinuxDontDump, Advice::LinuxDontFork] {
            // SAFETY: this advice leaves the contents alone.
            let _ = unsafe { mm::madvise(address, len, advice) };
        }
        Self { address: address as usize, len }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: the range stays mapped while `self` is borrowed, and no reference to it exists.
        unsafe { VolatileSlice::new(self.as_ptr(), self.len) }
    }

    /// Enters every page in the page table without touching it. Needs Linux 5.14.
    pub fn populate(&self) -> io::Result<()> {
        // In steps, since each call holds a lock that other threads may need.
        const STEP: usize = 2 << 20;
        for offset in (0..self.len).step_by(STEP) {
            let (start, len) = (self.as_ptr().wrapping_add(offset), STEP.min(self.len - offset));
            // SAFETY: this advice leaves the contents alone.
            unsafe { mm::madvise(start.cast(), len, Advice::LinuxPopulateRead) }?;
        }
        Ok(())
    }

    /// Makes the mapping read-only, so that nothing may use `bytes` any more. Linux then never
    /// joins it with a writable neighbour, whose faults would fill in its page table too.
    pub fn set_apart(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        Ok(unsafe { mm::mprotect(self.as_ptr().cast(), self.len, mm::MprotectFlags::READ) }?)
    }

    /// Whether each page is in memory.
    pub fn resident(&self) -> io::Result<Vec<bool>> {
        let mut pages = vec![0u8; self.len.div_ceil(rustix::param::page_size())];
        // SAFETY: the range is this mapping, and `pages` has a byte for each of its pages.
        if unsafe { libc::mincore(self.as_ptr().cast(), self.len, pages.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(pages.into_iter().map(|page| page & 1 != 0).collect())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
    }
}
