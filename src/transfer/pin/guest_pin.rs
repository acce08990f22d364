//! Part of one window, pinned for one device.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::canary::Canary;
use crate::device::{HostRange, Pin, Place, Result};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::Untrusted;
use crate::transfer::open_device::OpenDevice;

pub struct GuestPin {
    // This comes first, so that the driver lets go before the mapping is removed.
    _pin: Box<dyn Pin>,
    /// The pin has a mapping of its own, because drivers refuse to pin one address twice.
    mapping: Untrusted,
    pub canary: Canary,
    pub device: Arc<OpenDevice>,
    pub place: Place,
    /// In the region's mapping.
    pub range: Range<usize>,
    /// A transfer has gone through it since the pinner last looked.
    pub used: AtomicBool,
}

impl GuestPin {
    /// Pins `range`, which starts at `offset` in `file`. `truncated` is set if the file shrinks.
    /// It also returns how long the driver took.
    pub fn new(
        device: &Arc<OpenDevice>,
        (file, offset): (&File, u64),
        range: Range<usize>,
        page_size: usize,
        truncated: &Arc<AtomicBool>,
    ) -> Result<(Self, Duration)> {
        let len = range.len();
        let canary = Canary::new(file, offset, len, page_size)?;
        let mapping = Untrusted::new(Mapping::foreign(file, offset, len)?, truncated)?;
        // Left to the driver, each page would take a write fault, under the driver's locks. That
        // is several times slower, and it moves the file's stamp.
        mapping.populate()?;
        let host = HostRange { address: mapping.as_ptr(), len, file: Some((file.as_fd(), offset)) };
        let began = Instant::now();
        // SAFETY: the mapping is new, and is dropped after the pin.
        let pin = device.call(|driver| unsafe { driver.pin(host) })?;
        let place = pin.place();
        let device = device.clone();
        let pin = Self { _pin: pin, mapping, canary, device, place, range, used: true.into() };
        Ok((pin, began.elapsed()))
    }

    /// Whether the driver has faulted punched pages back in, which undoes a balloon's work. Drivers
    /// that follow the page tables do that. Nothing else uses this mapping of a punched page, so a
    /// page that the canary has lost and this mapping has is the driver's doing.
    pub fn was_refilled(&self) -> bool {
        // In this order, since a punch between the two would otherwise look like a refill.
        let (Some(canary), Ok(ours)) = (self.canary.entries(), self.mapping.entries()) else {
            return false;
        };
        canary.into_iter().zip(ours).any(|(in_canary, in_ours)| in_ours && !in_canary)
    }
}
