//! What the users of a device show to the watchdog and to `status`.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::counter::Counter;
use super::health::{Health, State};
use super::latency::{Histogram, Latencies};

/// Signs of life from one device queue, or from one call outside the device queues, and its traffic. One thread
/// writes it, so it has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct DeviceQueueMonitor {
    /// Counts up before and after each driver call, so it is odd during one.
    calls: AtomicU64,
    /// The thread has work that the device has not finished.
    pub waiting: AtomicBool,
    pub jobs: Counter,
    pub pinned_bytes: Counter,
    pub staged_bytes: Counter,
    pub cpu_bytes: Counter,
    /// Of a sample of the jobs.
    pub latencies: Histogram,
    // What the watchdog saw at its last tick. Nobody else touches these.
    last_calls: AtomicU64,
    last_jobs: AtomicU64,
    stalled_ticks: AtomicU32,
}

impl DeviceQueueMonitor {
    /// Makes a driver call, unless the context is being destroyed.
    ///
    /// The call is announced before the state is read, and the watchdog sets the state before it
    /// looks for calls. So either this sees `Halting`, or the watchdog sees the call and waits.
    #[inline]
    pub fn call<T>(&self, health: &Health, call: impl FnOnce() -> T) -> Option<T> {
        let calls = self.calls.load(Relaxed);
        self.calls.store(calls + 1, SeqCst);
        let result = (health.state() < State::Halting).then(call);
        self.calls.store(calls + 2, Release);
        result
    }

    fn is_in_call(&self) -> bool {
        self.calls.load(SeqCst) % 2 == 1
    }

    /// Notes one tick of the watchdog, and says for how many the device queue has now stalled.
    fn tick(&self) -> u32 {
        let calls = self.calls.load(Relaxed);
        let jobs = self.jobs.get();
        // A thread that makes no calls is held up outside the driver, perhaps by its front end.
        // That is not the device's fault.
        let is_calling = self.last_calls.swap(calls, Relaxed) != calls || calls % 2 == 1;
        let made_progress = self.last_jobs.swap(jobs, Relaxed) != jobs;
        let stalled = self.waiting.load(Relaxed) && is_calling && !made_progress;
        let ticks = if stalled { self.stalled_ticks.load(Relaxed) + 1 } else { 0 };
        self.stalled_ticks.store(ticks, Relaxed);
        ticks
    }
}

/// What a device has done, for all disks.
pub struct Traffic {
    pub transfers: u64,
    pub pinned_bytes: u64,
    pub staged_bytes: u64,
    pub cpu_bytes: u64,
    pub errors: u64,
    pub latencies: Latencies,
}

/// All the monitors of one device.
#[derive(Default)]
pub struct Monitors {
    /// Those that the watchdog looks at.
    watched: Mutex<Vec<Weak<DeviceQueueMonitor>>>,
    /// Those of device queues, which are kept so that a device queue's counts outlast it.
    counted: Mutex<Vec<Arc<DeviceQueueMonitor>>>,
    errors: AtomicU64,
}

impl Monitors {
    /// A monitor that is watched until it is dropped.
    pub fn add_for_call(&self) -> Arc<DeviceQueueMonitor> {
        let monitor = Arc::default();
        let mut watched = self.watched.lock();
        watched.retain(|other| other.strong_count() > 0);
        watched.push(Arc::downgrade(&monitor));
        monitor
    }

    /// A monitor that is watched, and counts towards the device's traffic.
    pub fn add_for_device_queue(&self) -> Arc<DeviceQueueMonitor> {
        let monitor = self.add_for_call();
        self.counted.lock().push(monitor.clone());
        monitor
    }

    pub fn count_errors(&self, transfers: u64) {
        self.errors.fetch_add(transfers, Relaxed);
    }

    pub fn any_in_call(&self) -> bool {
        self.watched.lock().iter().filter_map(Weak::upgrade).any(|monitor| monitor.is_in_call())
    }

    /// Notes one tick of the watchdog on every monitor, and returns the longest stall, in ticks.
    pub fn tick(&self) -> u32 {
        let watched = self.watched.lock();
        watched.iter().filter_map(Weak::upgrade).map(|monitor| monitor.tick()).max().unwrap_or(0)
    }

    pub fn traffic(&self) -> Traffic {
        let device_queues = self.counted.lock();
        let sum = |count: fn(&DeviceQueueMonitor) -> u64| {
            device_queues.iter().map(|device_queue| count(device_queue)).sum()
        };
        Traffic {
            transfers: sum(|device_queue| device_queue.jobs.get()),
            pinned_bytes: sum(|device_queue| device_queue.pinned_bytes.get()),
            staged_bytes: sum(|device_queue| device_queue.staged_bytes.get()),
            cpu_bytes: sum(|device_queue| device_queue.cpu_bytes.get()),
            errors: self.errors.load(Relaxed),
            latencies: Latencies::of(
                device_queues.iter().map(|device_queue| &device_queue.latencies),
            ),
        }
    }
}
