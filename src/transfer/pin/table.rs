//! A region's pins, in a table of *windows*: the aligned 2 MiB ranges of its mapping.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::Canary;
use crate::device::{Pin, Place};
use crate::sys::cache::{LINE, prefetch};
use crate::sys::sigbus::Untrusted;
use crate::transfer::grace::{Rcu, Reader, Retired};
use crate::transfer::open_device::OpenDevice;

pub const WINDOW: usize = 2 << 20;
const WINDOWS_PER_CHUNK: usize = 512;

/// Part of one window, pinned for one device.
pub struct GuestPin {
    // This comes first, so that the driver lets go before the mapping is removed.
    pub _pin: Box<dyn Pin>,
    /// The pin has a mapping of its own, because drivers refuse to pin one address twice.
    pub mapping: Untrusted,
    pub canary: Canary,
    pub device: Arc<OpenDevice>,
    pub place: Place,
    /// What is pinned, as offsets in the region's mapping.
    pub range: Range<usize>,
    /// A transfer has gone through it since the pinner last looked.
    pub used: AtomicBool,
}

impl GuestPin {
    /// Whether the driver has faulted punched pages back in, which undoes a balloon's work. Drivers
    /// that follow the page tables do that. Nothing else uses the pin's mapping of a punched page,
    /// so a page that the canary has lost and that mapping has is the driver's doing.
    pub fn was_refilled(&self) -> bool {
        // The canary comes first, since a punch between the two would otherwise look like a refill.
        let Ok(canary) = self.canary.mapping.entries() else { return false };
        // Once the tripwire has had the canary replaced, there is nothing to tell by.
        if self.canary.mapping.was_replaced() {
            return false;
        }
        let Ok(ours) = self.mapping.entries() else { return false };
        canary.into_iter().zip(ours).any(|(in_canary, in_ours)| in_ours && !in_canary)
    }
}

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

/// The addresses that a transfer through a window's first pin will read. They are only ever
/// prefetched, so it does no harm if they are out of date.
#[derive(Default)]
struct Hints {
    pin: AtomicUsize,
    dead_flag: AtomicUsize,
    /// Adding an offset in the region's mapping gives the same byte in the canary.
    canary_origin: AtomicUsize,
}

#[derive(Default)]
#[repr(align(64))]
pub struct Window {
    pins: Rcu<WindowPins>,
    hints: Hints,
    /// The bytes that were staged for lack of a pin.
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
    pub fn set(&self, device: &Arc<OpenDevice>, pin: Option<Arc<GuestPin>>) -> Retired<WindowPins> {
        let old = self.pins.snapshot();
        let kept = old.iter().flat_map(|old| old.iter());
        let mut pins = kept.filter(|it| !Arc::ptr_eq(&it.device, device)).cloned().chain(pin);
        let new = pins.next().map(|first| Arc::new(WindowPins { first, others: pins.collect() }));
        if let Some(WindowPins { first, .. }) = new.as_deref() {
            let canary = first.canary.mapping.as_ptr() as usize;
            self.hints.pin.store(Arc::as_ptr(first) as usize, Relaxed);
            self.hints.dead_flag.store(Arc::as_ptr(&first.canary.dead) as usize, Relaxed);
            self.hints.canary_origin.store(canary.wrapping_sub(first.range.start), Relaxed);
        }
        self.pins.replace(new)
    }
}

/// A region's windows, made a chunk at a time as I/O reaches them.
pub struct Windows {
    chunks: Box<[OnceLock<Box<[Window]>>]>,
    /// Queues have lately had to look at canaries, so those are worth prefetching.
    reads_canaries: AtomicBool,
}

impl Windows {
    pub fn new(len: usize) -> Self {
        let chunks = (0..len.div_ceil(WINDOW * WINDOWS_PER_CHUNK)).map(|_| OnceLock::new());
        Self { chunks: chunks.collect(), reads_canaries: AtomicBool::new(false) }
    }

    /// Queues set this whenever a pin's stamp is out of date, and each sweep clears it.
    #[inline]
    pub fn set_reads_canaries(&self, reads_canaries: bool) {
        // Storing only a change keeps the cache line shared between queues.
        if self.reads_canaries.load(Relaxed) != reads_canaries {
            self.reads_canaries.store(reads_canaries, Relaxed);
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Window {
        let fresh = || (0..WINDOWS_PER_CHUNK).map(|_| Window::default()).collect();
        &self.chunks[index / WINDOWS_PER_CHUNK].get_or_init(fresh)[index % WINDOWS_PER_CHUNK]
    }

    /// Prefetches what a transfer at `offset` in the region's mapping will read. A prefetch never
    /// faults, so it neither trips a canary nor fills an entry in.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        let index = offset / WINDOW;
        let Some(chunk) = self.chunks.get(index / WINDOWS_PER_CHUNK).and_then(OnceLock::get) else {
            return;
        };
        let Window { pins, hints, .. } = &chunk[index % WINDOWS_PER_CHUNK];
        let entry = pins.address();
        if entry == 0 {
            return;
        }
        prefetch(entry as *const u8);
        let pin = hints.pin.load(Relaxed);
        for line in (0..size_of::<GuestPin>() + LINE - 1).step_by(LINE) {
            prefetch(pin.wrapping_add(line) as *const u8);
        }
        if self.reads_canaries.load(Relaxed) {
            prefetch(hints.dead_flag.load(Relaxed) as *const u8);
            prefetch(hints.canary_origin.load(Relaxed).wrapping_add(offset) as *const u8);
        }
    }
}
