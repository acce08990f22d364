//! Notices a device that has stopped, and makes sure that it copies nothing late.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::open_device::{Health, OpenDevice};
use super::{Counter, Histogram};
use crate::device::{Error, ErrorKind};

/// Time is counted in ticks rather than read, so a stopped or suspended process blames no device.
const TICKS_TO_HANG: u32 = 40;
const TICKS_TO_HALT: u32 = 20;

fn tick() -> Duration {
    Duration::from_millis(if crate::hooks::on("short-timeouts") { 40 } else { 250 })
}

/// How long a device may make no progress.
pub fn patience() -> Duration {
    tick() * TICKS_TO_HANG
}

/// What the owner of the devices is told, before any request fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The driver reported an error.
    Reported,
    Hung,
    /// It hangs and its context cannot be destroyed, so only the end of the process stops it.
    Unstoppable,
}

/// Signs of life from one user of a device, and its traffic.
#[derive(Default)]
#[repr(align(128))]
pub struct Pulse {
    /// Odd during a driver call.
    calls: AtomicU64,
    pub waiting: AtomicBool,
    pub jobs: Counter,
    pub pinned_bytes: Counter,
    pub staged_bytes: Counter,
    pub cpu_bytes: Counter,
    /// Of a sample of the jobs.
    pub latencies: Histogram,
    // The watchdog's own notes.
    last_calls: AtomicU64,
    last_jobs: AtomicU64,
    stalled_ticks: AtomicU32,
}

impl Pulse {
    /// Makes a driver call, unless the context is being destroyed.
    #[inline]
    pub fn call<T>(&self, slot: &OpenDevice, call: impl FnOnce() -> T) -> Option<T> {
        let calls = self.calls.load(Relaxed);
        self.calls.store(calls + 1, SeqCst);
        let result = (slot.health() < Health::Halting).then(call);
        self.calls.store(calls + 2, Release);
        result
    }

    fn in_call(&self) -> bool {
        self.calls.load(SeqCst) % 2 == 1
    }

    /// A thread that is held up outside the driver, perhaps by its front end, does not count.
    fn hung_after_tick(&self) -> bool {
        let (calls, jobs) = (self.calls.load(Relaxed), self.jobs.get());
        let asking = self.last_calls.swap(calls, Relaxed) != calls || calls % 2 == 1;
        let progress = self.last_jobs.swap(jobs, Relaxed) != jobs;
        let stalled = self.waiting.load(Relaxed) && asking && !progress;
        let ticks = if stalled { self.stalled_ticks.load(Relaxed) + 1 } else { 0 };
        self.stalled_ticks.store(ticks, Relaxed);
        ticks >= TICKS_TO_HANG
    }
}

/// Watches a device until it is closed or has hung.
pub fn watch(slot: &Weak<OpenDevice>) {
    let tick = tick();
    loop {
        std::thread::sleep(tick);
        let Some(slot) = slot.upgrade() else { return };
        slot.device.tick();
        if slot.pulses().iter().filter(|pulse| pulse.hung_after_tick()).count() > 0 {
            return halt(&slot, tick);
        }
    }
}

fn halt(slot: &Arc<OpenDevice>, tick: Duration) {
    let error = Error::new(ErrorKind::Lost, format!("no copy finished in {:?}", patience()));
    slot.fail(&error, Fault::Hung);
    slot.set_health(Health::Halting);
    let doomed = slot.clone();
    // On a thread of its own, since a driver in this state may never return.
    let halting = crate::sys::spawn("halt", move || {
        while doomed.pulses().iter().any(|pulse| pulse.in_call()) {
            std::thread::sleep(tick / 8);
        }
        // SAFETY: no call is in progress, `Pulse::call` starts none, and lanes are now leaked.
        if unsafe { doomed.device.halt() } {
            doomed.set_health(Health::Halted);
        }
    });
    for _ in 0..TICKS_TO_HALT {
        if halting.as_ref().is_ok_and(|thread| !thread.is_finished()) {
            std::thread::sleep(tick);
        }
    }
    if slot.health() != Health::Halted {
        slot.report(&error, Fault::Unstoppable);
    }
}
