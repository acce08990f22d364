//! A front end's memory: its regions, checked and mapped.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::data::Segment;
use super::region::{Region, RegionSpec};
use crate::text::size::Size;

/// What KVM offered for years, and what front ends expect.
pub const MAX_REGIONS: usize = 509;
const MAX_TOTAL: Size = Size(8 << 40);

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
                Some(at) => {
                    self.check(spec)?;
                    self.insert(old.remove(at).1);
                }
                None => self.add(spec, file)?,
            }
        }
        for (_, region) in old {
            region.removed.store(true, Relaxed);
        }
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

    pub(super) fn mapped_regions(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.regions.iter().map(|(_, region)| region)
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
            region.mapping.bytes().subslice(region.start + offset as usize, len.min(room as usize));
        Some(Segment { bytes: bytes.ok()?, region: Some(region) })
    }

    /// Exactly `len` bytes at a guest address, in one region.
    #[inline]
    pub fn whole(&self, address: u64, len: usize) -> Option<Segment<'_>> {
        self.segment(address, len).filter(|segment| segment.len() == len)
    }
}
