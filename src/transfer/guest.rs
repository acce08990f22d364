//! A front end's memory: its regions, checked and mapped.

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::data::Segment;
use super::pin::{WINDOW, Windows};
use crate::size::Size;
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::Untrusted;

/// What KVM offered for years, and what front ends expect.
pub const MAX_REGIONS: usize = 509;
const MAX_TOTAL: Size = Size(8 << 40);

/// A file's device and inode.
pub type FileId = (u64, u64);

/// A region as the front end describes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RegionSpec {
    pub guest_address: u64,
    pub size: u64,
    /// Where the front end has it. Ring addresses come in these terms.
    pub user_address: u64,
    pub file_offset: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileSystem {
    /// Its change time moves with every punched hole.
    Tmpfs,
    Hugetlb,
    /// Pages under writeback must not be pinned.
    Other,
}

pub(super) struct Region {
    spec: RegionSpec,
    pub file: File,
    pub id: FileId,
    pub file_system: FileSystem,
    pub page_size: usize,
    /// It starts at `mapping_offset` in the file, a multiple of the pin window.
    pub mapping: Untrusted,
    pub mapping_offset: u64,
    /// Where the region starts in the mapping.
    skew: usize,
    pub windows: Windows,
    pub removed: AtomicBool,
    pub truncated: Arc<AtomicBool>,
}

impl Region {
    fn new(spec: RegionSpec, file: File, truncated: &Arc<AtomicBool>) -> Result<Self> {
        let (metadata, system) = (file.metadata()?, rustix::fs::fstatfs(&file)?);
        // A character device, such as /dev/zero or a DAX device, has no length to check against.
        let is_device = metadata.file_type().is_char_device();
        let end = spec.file_offset.checked_add(spec.size);
        let end = end.filter(|&end| is_device || end <= metadata.len());
        let end = end.with_context(|| {
            let (size, offset, len) = (spec.size, spec.file_offset, metadata.len());
            format!("a region of {size} bytes at offset {offset} exceeds its {len}-byte file")
        })?;
        let (file_system, page_size) = match system.f_type {
            // Its node lies on a tmpfs, but its pages do not.
            _ if is_device => (FileSystem::Other, rustix::param::page_size()),
            libc::TMPFS_MAGIC => (FileSystem::Tmpfs, rustix::param::page_size()),
            libc::HUGETLBFS_MAGIC => (FileSystem::Hugetlb, system.f_bsize as usize),
            _ => (FileSystem::Other, rustix::param::page_size()),
        };
        let skew = spec.file_offset % page_size.max(WINDOW) as u64;
        let mapping_offset = spec.file_offset - skew;
        let len = ((end - mapping_offset) as usize).next_multiple_of(page_size);
        let mapping =
            Mapping::foreign(&file, mapping_offset, len).context("cannot map a region")?;
        Ok(Self {
            spec,
            id: (metadata.dev(), metadata.ino()),
            file,
            file_system,
            page_size,
            mapping: Untrusted::new(mapping, truncated)?,
            mapping_offset,
            skew: skew as usize,
            windows: Windows::new(len),
            removed: AtomicBool::new(false),
            truncated: truncated.clone(),
        })
    }

    /// The mapping's first page that belongs to the region.
    pub fn first_page(&self) -> usize {
        self.skew - self.skew % self.page_size
    }
}

/// All regions, in order of guest address. Queues run on a clone, and restart when it changes.
#[derive(Clone, Default)]
pub struct GuestMemory {
    regions: Vec<(RegionSpec, Arc<Region>)>,
    truncated: Arc<AtomicBool>,
}

impl GuestMemory {
    pub fn add(&mut self, spec: RegionSpec, file: File) -> Result<()> {
        self.check(spec)?;
        self.insert(Arc::new(Region::new(spec, file, &self.truncated)?));
        Ok(())
    }

    fn check(&self, spec: RegionSpec) -> Result<()> {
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
        Ok(())
    }

    fn insert(&mut self, region: Arc<Region>) {
        let at =
            self.regions.partition_point(|(it, _)| it.guest_address < region.spec.guest_address);
        self.regions.insert(at, (region.spec, region));
    }

    pub fn remove(&mut self, guest_address: u64, size: u64) -> Result<()> {
        let same = |spec: &RegionSpec| (spec.guest_address, spec.size) == (guest_address, size);
        let at = self.regions.iter().position(|(spec, _)| same(spec));
        let at =
            at.with_context(|| format!("there is no region to remove at {guest_address:#x}"))?;
        self.regions.remove(at).1.removed.store(true, Relaxed);
        Ok(())
    }

    /// Takes a whole new table. Regions that stay keep their pins.
    pub fn replace(&mut self, table: impl Iterator<Item = (RegionSpec, File)>) -> Result<()> {
        let mut old = std::mem::take(&mut self.regions);
        for (spec, file) in table {
            let id = file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))?;
            match old.iter().position(|(it, region)| *it == spec && region.id == id) {
                Some(at) => self.check(spec).map(|()| self.insert(old.remove(at).1))?,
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

    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.regions.iter().map(|(_, region)| region.id)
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
        let bytes =
            region.mapping.bytes().subslice(region.skew + offset as usize, len.min(room as usize));
        Some(Segment { bytes: bytes.ok()?, region: Some(region) })
    }

    /// Exactly `len` bytes at a guest address, in one region.
    #[inline]
    pub fn whole(&self, address: u64, len: usize) -> Option<Segment<'_>> {
        self.segment(address, len).filter(|segment| segment.len() == len)
    }
}
