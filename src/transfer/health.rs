//! Whether a device may still be used, and the rules for calling its driver.
//!
//! Each driver call is made through a [`Monitor`], so that the watchdog can notice a hang, and can
//! destroy the context while no call is in progress.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::stats::{Counter, Histogram, Latencies};
use crate::device::{Error, Result, Spec};

/// What the owner of the devices is told, before any request fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The driver has reported an error, or the device has hung.
    Failed,
    /// The device hangs and its context cannot be destroyed, so the process has to end.
    Unstoppable,
}

/// A device only ever moves down this list.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum State {
    Good,
    /// It gets no new jobs. Those that are running may still finish.
    Failed,
    /// Its context is being destroyed, and nothing may call the driver.
    Halting,
    /// No job can touch memory any more.
    Halted,
}

pub type FaultHandler = Arc<dyn Fn(&Spec, &Error, Fault) + Send + Sync>;

/// One device's state and monitors.
pub struct Health {
    spec: Spec,
    state: AtomicU8,
    /// The error that took the device out of use.
    pub failure: OnceLock<Error>,
    on_fault: Option<FaultHandler>,
    monitors: Mutex<Vec<Arc<Monitor>>>,
    /// How many transfers have failed.
    pub errors: AtomicU64,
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

impl Health {
    pub fn new(spec: Spec, on_fault: Option<FaultHandler>) -> Self {
        let (state, failure) = (AtomicU8::new(State::Good as u8), OnceLock::new());
        Self { spec, state, failure, on_fault, monitors: Mutex::default(), errors: 0.into() }
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(SeqCst) {
            0 => State::Good,
            1 => State::Failed,
            2 => State::Halting,
            _ => State::Halted,
        }
    }

    /// Moves on to `state`, unless the device is already beyond it.
    pub fn advance_to(&self, state: State) {
        self.state.fetch_max(state as u8, SeqCst);
    }

    /// Returns the failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The error to give for work that the device has refused or dropped.
    pub fn last_error(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| Error::lost("the device is out of use"))
    }

    /// Tells the handler of a fault. Without a handler, the fault is only logged.
    pub fn report(&self, error: &Error, fault: Fault) {
        match &self.on_fault {
            Some(on_fault) => on_fault(&self.spec, error, fault),
            None => log::error!("{} has failed: {error}", self.spec),
        }
    }

    /// Takes the device out of use. The handler hears of the first error only. Every caller waits
    /// for the handler, because it may end the process so that a new one retries the requests, and
    /// then no request must have failed.
    pub fn fail(&self, error: &Error) {
        self.failure.get_or_init(|| {
            self.report(error, Fault::Failed);
            error.clone()
        });
        self.advance_to(State::Failed);
    }

    /// Takes the device out of use because a reset marker has not read back, and returns the error.
    #[cold]
    pub fn note_lost_contents(&self) -> Error {
        let error = Error::lost("memory has lost its contents, as after a reset");
        self.fail(&error);
        error
    }

    /// A monitor that `counts_traffic` stays for the device's life, so that its counts outlast its
    /// queue. Any other monitor is forgotten once the caller has dropped it.
    pub fn add_monitor(&self, counts_traffic: bool) -> Arc<Monitor> {
        let mut monitors = self.monitors.lock();
        monitors.retain(|it| it.counts_traffic || Arc::strong_count(it) > 1);
        monitors.push_mut(Arc::new(Monitor { counts_traffic, ..Monitor::default() })).clone()
    }

    pub fn is_in_call(&self) -> bool {
        self.monitors.lock().iter().any(|monitor| monitor.calls.load(SeqCst) % 2 == 1)
    }

    /// Notes a tick of the watchdog on each monitor in use. Returns the longest stall, in ticks.
    pub fn tick(&self) -> u32 {
        let monitors = self.monitors.lock();
        let in_use = monitors.iter().filter(|it| Arc::strong_count(it) > 1);
        in_use.map(|monitor| monitor.tick()).max().unwrap_or(0)
    }

    pub fn traffic(&self) -> Traffic {
        let monitors = self.monitors.lock();
        let counted = monitors.iter().filter(|it| it.counts_traffic);
        let sum = |count: fn(&Monitor) -> &Counter| counted.clone().map(|it| count(it).get()).sum();
        Traffic {
            transfers: sum(|it| &it.jobs),
            pinned_bytes: sum(|it| &it.pinned_bytes),
            staged_bytes: sum(|it| &it.staged_bytes),
            cpu_bytes: sum(|it| &it.cpu_bytes),
            errors: self.errors.load(Relaxed),
            latencies: Latencies::of(counted.clone().map(|it| &it.latencies)),
        }
    }
}

/// The progress and traffic of one queue, or of a single driver call. One thread writes it, so it
/// has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Monitor {
    /// Counts up before and after each driver call, so it is odd during one.
    calls: AtomicU64,
    /// The thread has work that the device has not finished.
    pub waiting: AtomicBool,
    counts_traffic: bool,
    pub jobs: Counter,
    pub pinned_bytes: Counter,
    pub staged_bytes: Counter,
    pub cpu_bytes: Counter,
    /// The latencies of a sample of the jobs.
    pub latencies: Histogram,
    // What the watchdog saw at its last tick. Nobody else touches these.
    last_calls: AtomicU64,
    last_jobs: AtomicU64,
    stalled_ticks: AtomicU32,
}

impl Monitor {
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

    /// Notes one tick of the watchdog, and returns for how many ticks the work has stalled.
    fn tick(&self) -> u32 {
        let (calls, jobs) = (self.calls.load(Relaxed), self.jobs.get());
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

/// A device queue, compressor or decompressor, with its monitor. Freeing one calls the driver, so
/// its owner must end with [`Self::take`] or [`Self::close`].
pub struct Watched<T: ?Sized> {
    /// `None` on a device that the CPU copies for. Use it only for what does not reach the driver.
    pub inner: Option<Box<T>>,
    pub monitor: Arc<Monitor>,
    /// After an error, this blocks until no job can touch memory any more.
    settle: fn(&mut T),
    /// It has failed, and none of its jobs can touch memory any more.
    pub broken: bool,
}

impl<T: ?Sized> Watched<T> {
    pub fn new(inner: Option<Box<T>>, monitor: Arc<Monitor>, settle: fn(&mut T)) -> Self {
        Self { inner, monitor, settle, broken: false }
    }

    /// Calls the driver. An error takes the device out of use. After `None`, jobs may still be
    /// running until `broken` is set, so the caller has to keep calling.
    #[inline]
    pub fn call<R>(&mut self, health: &Health, run: impl FnOnce(&mut T) -> Result<R>) -> Option<R> {
        let inner = self.inner.as_deref_mut().filter(|_| !self.broken)?;
        match self.monitor.call(health, || run(inner)) {
            Some(Ok(result)) => return Some(result),
            Some(Err(error)) => {
                health.fail(&error);
                self.broken = self.monitor.call(health, || (self.settle)(inner)).is_some();
            }
            None => self.broken = health.state() == State::Halted,
        }
        None
    }

    /// Moves it out for another thread to use. If it is broken it is leaked, since freeing it would
    /// call a driver that has just failed. No job may be running.
    pub fn take(&mut self) -> Option<Self> {
        if self.broken {
            std::mem::forget(self.inner.take());
            return None;
        }
        Some(Self::new(self.inner.take(), self.monitor.clone(), self.settle))
    }

    /// Frees it, or leaks it if it is broken or the device is halting. No job may be running.
    pub fn close(&mut self, health: &Health) {
        let inner = ManuallyDrop::new(self.inner.take());
        if !self.broken {
            self.monitor.call(health, || drop(ManuallyDrop::into_inner(inner)));
        }
    }
}
