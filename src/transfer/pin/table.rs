//! The table of a region's pins, in windows of 2 MiB.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use super::guest_pin::GuestPin;
use crate::transfer::grace::{Rcu, Reader, Retired};
use crate::transfer::open_device::OpenDevice;

pub const WINDOW: usize = 2 << 20;
const WINDOWS_PER_CHUNK: usize = 512;

/// A window's pins, at most one for each device.
pub struct WindowPins {
    /// Most disks have one device. Its pin is kept out of the list, which would cost every request
    /// another cache miss.
    first: Arc<GuestPin>,
    others: Vec<Arc<GuestPin>>,
}

impl WindowPins {
    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Arc<GuestPin>> {
        std::iter::once(&self.first).chain(&self.others)
    }

    #[inline]
    fn of(&self, device: &Arc<OpenDevice>) -> Option<&Arc<GuestPin>> {
        self.iter().find(|pin| Arc::ptr_eq(&pin.device, device))
    }
}

#[derive(Default)]
pub struct Window {
    pins: Rcu<WindowPins>,
    /// The bytes that were staged for want of a pin.
    pub heat: AtomicU32,
}

impl Window {
    #[inline]
    pub fn pin<'a>(&'a self, reader: &'a Reader, device: &Arc<OpenDevice>) -> Option<&'a GuestPin> {
        self.pins.get(reader)?.of(device).map(Arc::as_ref)
    }

    /// How many bytes are pinned for `device`.
    pub fn pinned_len(&self, device: &Arc<OpenDevice>) -> usize {
        self.pins.snapshot().and_then(|pins| Some(pins.of(device)?.range.len())).unwrap_or(0)
    }

    /// Replaces the pin for `device`. Only the pinner calls this, so no two calls overlap.
    pub fn publish(
        &self,
        device: &Arc<OpenDevice>,
        pin: Option<Arc<GuestPin>>,
    ) -> Retired<WindowPins> {
        let old = self.pins.snapshot();
        let kept = old.iter().flat_map(|old| old.iter());
        let mut pins = kept.filter(|it| !Arc::ptr_eq(&it.device, device)).cloned().chain(pin);
        let new = pins.next().map(|first| Arc::new(WindowPins { first, others: pins.collect() }));
        self.pins.replace(new)
    }
}

/// A region's windows, made a chunk at a time as I/O reaches them.
pub struct Windows(Box<[OnceLock<Box<[Window]>>]>);

impl Windows {
    pub fn new(len: usize) -> Self {
        Self((0..len.div_ceil(WINDOW * WINDOWS_PER_CHUNK)).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Window {
        let fresh = || (0..WINDOWS_PER_CHUNK).map(|_| Window::default()).collect();
        &self.0[index / WINDOWS_PER_CHUNK].get_or_init(fresh)[index % WINDOWS_PER_CHUNK]
    }
}
