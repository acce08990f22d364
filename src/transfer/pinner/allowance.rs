//! How much may be pinned.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;

/// Each pin takes two mappings, and Linux allows a process 65530.
const MAX_PINS: usize = 16384;
static PINS_IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// One disk's allowance for pins, and what became of it.
pub struct Pinning {
    /// 0 stages everything.
    pub limit: u64,
    pinned: AtomicU64,
    refusal: Mutex<Option<String>>,
}

impl Pinning {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, pinned: 0.into(), refusal: None.into() })
    }

    pub fn pinned(&self) -> u64 {
        self.pinned.load(Relaxed)
    }

    /// Why a pin was last refused during this connection.
    pub fn refusal(&self) -> Option<String> {
        self.refusal.lock().clone()
    }

    pub(super) fn forget_refusal(&self) {
        *self.refusal.lock() = None;
    }

    /// Only a connection's first refusal is logged.
    pub(super) fn note_refusal(&self, why: String) {
        if self.refusal.lock().replace(why.clone()).is_none() {
            warn_throttled!("guest memory is staged, not pinned: {why}");
        }
    }

    /// Why a pin of `len` bytes does not fit, on a device that can hold `max_pins`.
    pub(super) fn shortage(&self, len: usize, max_pins: usize) -> Option<String> {
        if self.pinned() + len as u64 > self.limit {
            Some(format!("the pin limit of {} is reached", Size(self.limit)))
        } else if PINS_IN_PROCESS.load(Relaxed) >= MAX_PINS.min(max_pins) {
            Some("the most pins that the process can hold are in use".into())
        } else {
            None
        }
    }

    pub(super) fn add_pin(&self, len: usize) {
        self.pinned.fetch_add(len as u64, Relaxed);
        PINS_IN_PROCESS.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_pin(&self, len: usize) {
        self.pinned.fetch_sub(len as u64, Relaxed);
        PINS_IN_PROCESS.fetch_sub(1, Relaxed);
    }
}
