//! The lanes of a device that no thread is using.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::monitor::LaneMonitor;
use crate::device::Lane;

/// A lane with no job running, and its counts.
pub struct IdleLane {
    /// `None` on a device that the CPU copies for.
    pub lane: Option<Box<dyn Lane>>,
    pub monitor: Arc<LaneMonitor>,
}

/// Lanes are kept for the next queue, because making and freeing one stalls the device's other
/// work, and because a full card may not give another.
#[derive(Default)]
pub struct LanePool {
    idle: Mutex<Vec<IdleLane>>,
    requested: AtomicBool,
}

impl LanePool {
    pub fn take(&self) -> Option<IdleLane> {
        self.idle.lock().pop()
    }

    pub fn put_back(&self, lane: IdleLane) {
        self.idle.lock().push(lane);
    }

    /// Asks the queues that hold a lane to give one up, since no new one can be had.
    pub fn request_one(&self) {
        self.requested.store(true, Relaxed);
    }

    /// Whether a lane was asked for. The caller that gets `true` is to give its own up.
    pub fn take_request(&self) -> bool {
        self.requested.swap(false, Relaxed)
    }

    /// Forgets the lanes without freeing them, which would call a driver that is being halted.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(self.idle.get_mut()));
    }
}
