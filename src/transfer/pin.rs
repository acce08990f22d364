//! The table of pinned guest memory, in windows of 2 MiB.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use super::canary::Canary;
use super::grace::Rcu;
use super::guest::{FileSystem, Region};
use super::open_device::OpenDevice;
use crate::device::{Error, HostRange, Pin, Place, Result};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::Untrusted;

pub const WINDOW: usize = 2 << 20;
const CHUNK: usize = 512;

#[derive(Default)]
pub struct Window {
    /// At most one for each device.
    pub pins: Rcu<Vec<Arc<GuestPin>>>,
    /// Bytes staged for want of a pin.
    pub heat: AtomicU32,
}

/// A region's windows, made a chunk at a time as I/O reaches them.
pub struct Windows(Box<[OnceLock<Box<[Window]>>]>);

impl Windows {
    pub fn new(len: usize) -> Self {
        Self((0..len.div_ceil(WINDOW * CHUNK)).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Window {
        let fresh = || (0..CHUNK).map(|_| Window::default()).collect();
        &self.0[index / CHUNK].get_or_init(fresh)[index % CHUNK]
    }
}

/// Part of one window, pinned for one device.
pub struct GuestPin {
    // Dropped in this order.
    _pin: Box<dyn Pin>,
    /// The pin's own mapping: drivers refuse to pin one address twice.
    _mapping: Untrusted,
    pub canary: Canary,
    pub slot: Arc<OpenDevice>,
    pub place: Place,
    /// In the region's mapping.
    pub range: Range<usize>,
    pub used: AtomicBool,
}

impl GuestPin {
    pub fn new(region: &Region, range: Range<usize>, slot: &Arc<OpenDevice>) -> Result<Self> {
        let (offset, len) = (region.mapping_offset + range.start as u64, range.len());
        let canary = Canary::new(region, offset, len)?;
        let mapping =
            Untrusted::new(Mapping::foreign(&region.file, offset, len)?, &region.truncated)?;
        let host =
            HostRange { address: mapping.as_ptr(), len, file: Some((region.file.as_fd(), offset)) };
        // SAFETY: the mapping is new, and is dropped after the pin.
        let pin = slot.call(|device| unsafe { device.pin(host) })?;
        let (place, slot) = (pin.place(), slot.clone());
        Ok(Self { _pin: pin, _mapping: mapping, canary, slot, place, range, used: true.into() })
    }
}

/// The longest run of a window that is in memory. Pinning more would commit pages that the guest
/// has never used, or has given to its balloon.
pub fn pinnable(region: &Region, window: usize) -> Result<Range<usize>> {
    let start = (window * WINDOW).max(region.first_page());
    let end = ((window + 1) * WINDOW).min(region.mapping.len());
    match region.file_system {
        FileSystem::Tmpfs => {}
        FileSystem::Hugetlb if region.page_size == WINDOW => return Ok(start..end),
        _ => return Err(Error::unsupported("guest memory is not on tmpfs or in 2 MiB huge pages")),
    }
    let offset = region.mapping_offset + start as u64;
    let pages = Mapping::foreign(&region.file, offset, end - start)?.resident()?;
    let (mut best, mut at) = (start..start, start);
    for run in pages.chunk_by(|a, b| a == b) {
        let range = at..at + run.len() * region.page_size;
        at = range.end;
        if run[0] && range.len() > best.len() {
            best = range;
        }
    }
    Ok(best)
}
