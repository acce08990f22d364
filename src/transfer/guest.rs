//! A front end's memory: its regions, checked and mapped, and the segments that requests use.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vm_memory::VolatileSlice;

use super::open_device::OpenDevice;
use super::pin::{Canary, GuestPin, Stamp, WINDOW, Windows};
use crate::device::{Error, HostRange};
use crate::sys::mapping::{Mapping, pages_in_file};
use crate::sys::sigbus::Untrusted;
use crate::text::size::Size;

/// What KVM offered for years, and what front ends expect.
pub const MAX_REGIONS: usize = 509;
const MAX_TOTAL: Size = Size(8 << 40);

/// All regions, in order of guest address. Queues run on a clone, and restart when it changes.
#[derive(Clone, Default)]
pub struct GuestMemory {
    pub(super) regions: Vec<(RegionSpec, Arc<Region>)>,
    truncated: Arc<AtomicBool>,
}

impl GuestMemory {
    pub fn add(&mut self, spec: RegionSpec, file: File) -> Result<()> {
        let at = self.slot_for(spec)?;
        self.regions.insert(at, (spec, Arc::new(Region::new(spec, file, &self.truncated)?)));
        Ok(())
    }

    /// Checks a new region, and returns where it belongs in the list.
    fn slot_for(&self, spec: RegionSpec) -> Result<usize> {
        let end = spec.guest_address.checked_add(spec.size).filter(|_| spec.size > 0);
        let end = end.context("a region is empty or wraps around")?;
        ensure!(self.regions.len() < MAX_REGIONS, "more than {MAX_REGIONS} memory regions");
        let specs = || self.regions.iter().map(|(spec, _)| spec);
        let total = specs().fold(spec.size, |total, other| total.saturating_add(other.size));
        ensure!(total <= MAX_TOTAL.0, "more than {MAX_TOTAL} of guest memory");
        let apart = |other: &RegionSpec| {
            end <= other.guest_address || other.guest_address + other.size <= spec.guest_address
        };
        ensure!(specs().all(apart), "memory regions overlap at {:#x}", spec.guest_address);
        Ok(self.regions.partition_point(|(it, _)| it.guest_address < spec.guest_address))
    }

    pub fn remove(&mut self, guest_address: u64, size: u64) -> Result<()> {
        let same = |spec: &RegionSpec| (spec.guest_address, spec.size) == (guest_address, size);
        let missing = || format!("there is no region to remove at {guest_address:#x}");
        let at = self.regions.iter().position(|(spec, _)| same(spec)).with_context(missing)?;
        self.regions.remove(at).1.removed.store(true, Relaxed);
        Ok(())
    }

    /// Takes a whole new table. Regions that stay keep their pins.
    pub fn replace(&mut self, table: impl Iterator<Item = (RegionSpec, File)>) -> Result<()> {
        let mut old = std::mem::take(&mut self.regions);
        for (spec, file) in table {
            let id = file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))?;
            match old.iter().position(|(it, region)| *it == spec && region.id == id) {
                Some(at) => self.regions.insert(self.slot_for(spec)?, old.remove(at)),
                None => self.add(spec, file)?,
            }
        }
        old.iter().for_each(|(_, region)| region.removed.store(true, Relaxed));
        Ok(())
    }

    /// Whether a file has shrunk under us. What was read from it since is not the guest's data.
    #[inline]
    pub fn truncated(&self) -> bool {
        self.truncated.load(Relaxed)
    }

    /// Every region, with the file that it lies in.
    pub fn regions(&self) -> impl Iterator<Item = (RegionSpec, &File)> {
        self.regions.iter().map(|(spec, region)| (*spec, &region.file))
    }

    pub fn guest_address_of(&self, user_address: u64) -> Option<u64> {
        self.regions.iter().find_map(|(spec, _)| {
            let offset = user_address.checked_sub(spec.user_address)?;
            (offset < spec.size).then(|| spec.guest_address + offset)
        })
    }

    /// Up to `len` bytes at a guest address: fewer where its region ends.
    #[inline]
    pub fn segment(&self, address: u64, len: usize) -> Option<Segment<'_>> {
        let after = self.regions.partition_point(|(spec, _)| spec.guest_address <= address);
        let (spec, region) = self.regions.get(after.checked_sub(1)?)?;
        let offset = address - spec.guest_address;
        let room = spec.size.checked_sub(offset).filter(|&room| room > 0)?;
        let start = region.start + offset as usize;
        let bytes = region.mapping.bytes().subslice(start, len.min(room as usize)).ok()?;
        Some(Segment { bytes, region: Some(region) })
    }

    /// Exactly `len` bytes at a guest address, in one region.
    #[inline]
    pub fn whole(&self, address: u64, len: usize) -> Option<Segment<'_>> {
        self.segment(address, len).filter(|segment| segment.len() == len)
    }
}

/// Contiguous host memory: a guest's, or our own if it has no region.
#[derive(Clone, Copy)]
pub struct Segment<'m> {
    pub bytes: VolatileSlice<'m>,
    pub(super) region: Option<&'m Arc<Region>>,
}

impl<'m> Segment<'m> {
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.ptr_guard_mut().as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Prefetches the cache lines that will decide whether a transfer here can use a pin. Each
    /// may take a walk of the page tables, so call this for many segments in one short loop, where
    /// the walks overlap.
    #[inline]
    pub fn prefetch_pin(&self) {
        if let Some(region) = self.region {
            region.windows.prefetch(self.as_ptr() as usize - region.mapping.as_ptr() as usize);
        }
    }

    /// The part from `start` to `end`, cut down to what there is.
    #[inline]
    pub(super) fn part(&self, start: usize, end: usize) -> Self {
        let end = end.min(self.len());
        let start = start.min(end);
        // SAFETY: the range lies within the segment.
        let bytes = unsafe { VolatileSlice::new(self.as_ptr().add(start), end - start) };
        Self { bytes, region: self.region }
    }
}

/// A file's device and inode.
pub type FileId = (u64, u64);

/// A region as the front end describes it, and as it is persisted.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RegionSpec {
    pub guest_address: u64,
    pub size: u64,
    /// Its address in the front end's process. Ring addresses are given in these terms.
    pub user_address: u64,
    pub file_offset: u64,
}

pub struct Region {
    file: File,
    pub id: FileId,
    is_tmpfs: bool,
    page_size: usize,
    /// It starts at `mapping_offset` in the file, which is a multiple of the pin window.
    pub mapping: Untrusted,
    mapping_offset: u64,
    /// Where the region starts in the mapping.
    start: usize,
    pub windows: Windows,
    pub removed: AtomicBool,
    truncated: Arc<AtomicBool>,
}

impl Region {
    /// `truncated` is set if the file ever shrinks under the mapping.
    fn new(spec: RegionSpec, file: File, truncated: &Arc<AtomicBool>) -> Result<Self> {
        let metadata = file.metadata()?;
        let system = rustix::fs::fstatfs(&file)?;
        // A character device, such as /dev/zero or a DAX device, has no length to check against.
        let is_device = metadata.file_type().is_char_device();
        let end = spec.file_offset.checked_add(spec.size);
        let end = end.filter(|&end| is_device || end <= metadata.len());
        let end = end.with_context(|| {
            let (size, offset, len) = (spec.size, spec.file_offset, metadata.len());
            format!("a region of {size} bytes at offset {offset} exceeds its {len}-byte file")
        })?;
        // A device's node lies on a tmpfs, but its pages do not.
        let is_tmpfs = !is_device && system.f_type == libc::TMPFS_MAGIC;
        let is_huge = !is_device && system.f_type == libc::HUGETLBFS_MAGIC;
        let page_size = if is_huge { system.f_bsize as usize } else { rustix::param::page_size() };
        let start = spec.file_offset % page_size.max(WINDOW) as u64;
        let mapping_offset = spec.file_offset - start;
        let len = ((end - mapping_offset) as usize).next_multiple_of(page_size);
        let mapped = Mapping::foreign(&file, mapping_offset, len).context("cannot map a region")?;
        Ok(Self {
            id: (metadata.dev(), metadata.ino()),
            file,
            is_tmpfs,
            page_size,
            mapping: Untrusted::new(mapped, truncated)?,
            mapping_offset,
            start: start as usize,
            windows: Windows::new(len),
            removed: AtomicBool::new(false),
            truncated: truncated.clone(),
        })
    }

    /// `None` except on tmpfs, where the stamp moves with every punch.
    pub fn stamp(&self) -> Option<Stamp> {
        if self.is_tmpfs { Stamp::of(&self.file) } else { None }
    }

    /// The longest run of a window that the guest has pages for. Pinning more would commit pages
    /// that it has never used, or has given to its balloon.
    pub fn pinnable(&self, window: usize) -> Result<Range<usize>, Error> {
        let first_page = self.start - self.start % self.page_size;
        let start = (window * WINDOW).max(first_page);
        let end = ((window + 1) * WINDOW).min(self.mapping.len());
        if self.page_size == WINDOW {
            // The window is one huge page.
            return Ok(start..end);
        } else if !self.is_tmpfs {
            // A file's pages may be under writeback, and the guard cannot watch a device file.
            return Err(Error::unsupported("guest memory is not on tmpfs or in 2 MiB huge pages"));
        }
        let pages = pages_in_file(&self.file, self.mapping_offset + start as u64, end - start)?;
        let mut best = start..start;
        let mut run_start = start;
        for run in pages.chunk_by(|a, b| a == b) {
            let range = run_start..run_start + run.len() * self.page_size;
            run_start = range.end;
            if run[0] && range.len() > best.len() {
                best = range;
            }
        }
        Ok(best)
    }

    /// Pins a range that [`Self::pinnable`] gave, and says how long the driver took.
    pub fn pin(
        &self,
        range: Range<usize>,
        device: &Arc<OpenDevice>,
    ) -> Result<(GuestPin, Duration), Error> {
        let (file, len) = (&self.file, range.len());
        let offset = self.mapping_offset + range.start as u64;
        // The guard's argument needs the canary to be older than the pin.
        let canary = Canary::new(file, offset, len, self.page_size)?;
        let mapping = Untrusted::new(Mapping::foreign(file, offset, len)?, &self.truncated)?;
        // Left to the driver, each page would take a write fault, under the driver's locks. That
        // is several times slower, and it moves the file's stamp.
        mapping.populate()?;
        let host = HostRange { address: mapping.as_ptr(), len, file: Some((file.as_fd(), offset)) };
        let began = Instant::now();
        // SAFETY: the mapping is new, and `GuestPin` drops it after the pin.
        let _pin = device.call(|driver| unsafe { driver.pin(host) })?;
        let (place, device) = (_pin.place(), device.clone());
        let pin = GuestPin { _pin, mapping, canary, device, place, range, used: true.into() };
        Ok((pin, began.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_device_is_never_pinned() {
        let file = File::options().read(true).write(true).open("/dev/zero").unwrap();
        let spec = RegionSpec { guest_address: 0, size: 2 << 20, user_address: 0, file_offset: 0 };
        let region = Region::new(spec, file, &Arc::default()).unwrap();
        assert_eq!(region.pinnable(0).unwrap_err().kind, crate::device::ErrorKind::Unsupported);
    }
}
