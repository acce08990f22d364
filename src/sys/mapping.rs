//! Memory mappings.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::VolatileSlice;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The bit of an entry in `/proc/self/pagemap` that says that the page is mapped.
const PRESENT: u64 = 1 << 63;

/// Opens the page map. An unprivileged process must do so before it stops being dumpable.
pub fn open_pagemap() -> Option<&'static File> {
    static PAGEMAP: OnceLock<Option<File>> = OnceLock::new();
    PAGEMAP.get_or_init(|| File::open("/proc/self/pagemap").ok()).as_ref()
}

/// For each page in a range of a file on tmpfs, whether it exists rather than being a hole.
pub fn pages_in_file(file: &File, offset: u64, len: usize) -> io::Result<Vec<bool>> {
    let page = rustix::param::page_size();
    // To a user who neither owns the file nor may write it by name, `mincore` calls every page
    // resident. A page beyond the file's end shows whether we are such a user.
    let end = file.metadata()?.len().next_multiple_of(page as u64);
    if !Mapping::shared(file, end, page)?.resident()?[0] {
        return Mapping::shared(file, offset, len)?.resident();
    }
    // `SEEK_HOLE` would take fewer calls, but each may walk the whole file.
    let has_data = |start: u64| match rustix::fs::seek(file, SeekFrom::Data(start)) {
        Ok(found) => Ok(found == start),
        Err(Errno::NXIO) => Ok(false),
        Err(error) => Err(error.into()),
    };
    (offset..offset + len as u64).step_by(page).map(has_data).collect()
}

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

    /// A shared mapping of a file, whose [`Self::bytes`] must not be written.
    pub fn read_only(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address =
            unsafe { mm::mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, offset) };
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

    /// For a mapping that is never used in any other way.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range starts on a page, and stays mapped while `self` is borrowed. Any bytes
        // are a valid atomic, and may change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len / size_of::<u64>()) }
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

    /// Makes the mapping read-only, so that nothing may write to `bytes` any more. Linux then never
    /// joins it with a writable neighbour, whose faults would fill in its page table too.
    pub fn set_apart(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        Ok(unsafe { mm::mprotect(self.as_ptr().cast(), self.len, mm::MprotectFlags::READ) }?)
    }

    /// Whether the page table has an entry for every page of a range. False if it cannot be told.
    pub fn has_entries(&self, offset: usize, len: usize) -> bool {
        let mut all = true;
        self.read_page_map(offset..offset + len, |present| all &= present).is_ok() && all
    }

    /// For each page, whether the page table has an entry for it.
    pub fn entries(&self) -> io::Result<Vec<bool>> {
        let mut entries = Vec::new();
        self.read_page_map(0..self.len, |present| entries.push(present))?;
        Ok(entries)
    }

    fn read_page_map(&self, bytes: Range<usize>, mut each: impl FnMut(bool)) -> io::Result<()> {
        const AT_ONCE: usize = 512;
        let pagemap = open_pagemap().ok_or(io::ErrorKind::PermissionDenied)?;
        let page = rustix::param::page_size();
        let start_page = (self.address + bytes.start) / page;
        let end_page = (self.address + bytes.end).div_ceil(page);
        let mut entries = [[0u8; 8]; AT_ONCE];
        for first_page in (start_page..end_page).step_by(AT_ONCE) {
            let entries = &mut entries[..(end_page - first_page).min(AT_ONCE)];
            pagemap.read_exact_at(entries.as_flattened_mut(), first_page as u64 * 8)?;
            for entry in entries {
                each(u64::from_ne_bytes(*entry) & PRESENT != 0);
            }
        }
        Ok(())
    }

    /// Whether each page is in memory, if `mincore` will tell.
    fn resident(&self) -> io::Result<Vec<bool>> {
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
