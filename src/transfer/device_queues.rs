//! The device queues of a device that no thread is using.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::monitor::DeviceQueueMonitor;
use crate::device::DeviceQueue;

/// A device queue with no job running, and its counts.
pub struct IdleDeviceQueue {
    /// `None` on a device that the CPU copies for.
    pub device_queue: Option<Box<dyn DeviceQueue>>,
    pub monitor: Arc<DeviceQueueMonitor>,
}

/// Device queues are kept for the next queue, because making and freeing one stalls the device's other
/// work, and because a full card may not give another.
#[derive(Default)]
pub struct DeviceQueuePool {
    idle: Mutex<Vec<IdleDeviceQueue>>,
    requested: AtomicBool,
}

impl DeviceQueuePool {
    pub fn take(&self) -> Option<IdleDeviceQueue> {
        self.idle.lock().pop()
    }

    pub fn put_back(&self, device_queue: IdleDeviceQueue) {
        self.idle.lock().push(device_queue);
    }

    /// Asks the queues that hold a device queue to give one up, since no new one can be had.
    pub fn request_one(&self) {
        self.requested.store(true, Relaxed);
    }

    /// Whether a device queue was asked for. The caller that gets `true` is to give its own up.
    pub fn take_request(&self) -> bool {
        self.requested.swap(false, Relaxed)
    }

    /// Forgets the device queues without freeing them, which would call a driver that is being halted.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(self.idle.get_mut()));
    }
}
