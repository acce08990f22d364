//! An open device, shared by every disk that uses it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::Latencies;
use super::health::{self, Fault, Pulse};
use crate::device::{
    CpuAccess, Device, Engine, Error, ErrorKind, Info, Lane, Result, Spec, Traits,
};

pub type FaultHandler = Arc<dyn Fn(&OpenDevice, &Error, Fault) + Send + Sync>;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Health {
    Good,
    /// It gets no new jobs. Those that are running may still finish.
    Failed,
    /// Its context is being destroyed, and nothing may call the driver.
    Halting,
    /// No job can touch memory any more.
    Halted,
}

/// A lane and its counts. A device that the CPU copies for has no lane.
pub(super) struct Berth {
    pub lane: Option<Box<dyn Lane>>,
    pub pulse: Arc<Pulse>,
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

pub struct OpenDevice {
    pub spec: Spec,
    pub info: Info,
    pub traits: Traits,
    /// Lanes are kept for the next queue: making and freeing them stalls other work.
    idle: Mutex<Vec<Berth>>,
    pub(super) device: Box<dyn Device>,
    health: AtomicU8,
    failure: OnceLock<Error>,
    pulses: Mutex<Vec<Weak<Pulse>>>,
    /// The pulses of all berths, whose counts outlast them.
    counted: Mutex<Vec<Arc<Pulse>>>,
    pub(super) errors: AtomicU64,
    pub(super) extents: AtomicUsize,
    pub(super) lane_wanted: AtomicBool,
    on_fault: FaultHandler,
    /// Dropped last, so it tells the pool when the device is closed.
    pub(super) context: Arc<()>,
}

impl OpenDevice {
    pub(super) fn open(info: Info, on_fault: FaultHandler) -> Result<Arc<Self>> {
        let device = crate::device::catalog::open(&info)?;
        let slot = Arc::new(Self {
            spec: info.spec(),
            info,
            traits: device.traits(),
            idle: Mutex::default(),
            device,
            health: AtomicU8::new(Health::Good as u8),
            failure: OnceLock::new(),
            pulses: Mutex::default(),
            counted: Mutex::default(),
            errors: 0.into(),
            extents: 0.into(),
            lane_wanted: false.into(),
            on_fault,
            context: Arc::default(),
        });
        if slot.traits.cpu != CpuAccess::Always {
            let watched = Arc::downgrade(&slot);
            crate::sys::spawn("watchdog", move || health::watch(&watched))?;
        }
        // With one lane in hand, the disk works even after others have filled the card.
        slot.put_back(slot.berth()?);
        Ok(slot)
    }

    pub fn describe(&self, engine: Engine) -> String {
        self.device.describe(engine)
    }

    pub fn free_memory(&self) -> Option<u64> {
        self.call(|device| Ok(device.free_memory())).ok().flatten()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    pub(super) fn holds_data(&self) -> bool {
        self.extents.load(Relaxed) > 0 && self.failure().is_none()
    }

    pub fn traffic(&self) -> Traffic {
        let pulses = self.counted.lock();
        let sum = |count: fn(&Pulse) -> u64| pulses.iter().map(|pulse| count(pulse)).sum();
        Traffic {
            transfers: sum(|pulse| pulse.jobs.get()),
            pinned_bytes: sum(|pulse| pulse.pinned_bytes.get()),
            staged_bytes: sum(|pulse| pulse.staged_bytes.get()),
            cpu_bytes: sum(|pulse| pulse.cpu_bytes.get()),
            errors: self.errors.load(Relaxed),
            latencies: Latencies::of(pulses.iter().map(|pulse| &pulse.latencies)),
        }
    }

    #[inline]
    pub(super) fn health(&self) -> Health {
        [Health::Good, Health::Failed, Health::Halting, Health::Halted]
            [usize::from(self.health.load(SeqCst) & 3)]
    }

    pub(super) fn set_health(&self, health: Health) {
        self.health.fetch_max(health as u8, SeqCst);
    }

    /// Takes the device out of use. Every caller waits for the handler, which may end the process.
    pub(super) fn fail(&self, error: &Error, fault: Fault) {
        self.failure.get_or_init(|| {
            self.report(error, fault);
            error.clone()
        });
        self.set_health(Health::Failed);
    }

    pub(super) fn report(&self, error: &Error, fault: Fault) {
        (self.on_fault)(self, error, fault);
    }

    pub(super) fn last_error(&self) -> Error {
        let unknown = || Error::new(ErrorKind::Lost, "the device is out of use");
        self.failure().cloned().unwrap_or_else(unknown)
    }

    pub(super) fn pulses(&self) -> Vec<Arc<Pulse>> {
        self.pulses.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn new_pulse(&self) -> Arc<Pulse> {
        let (pulse, mut pulses) = (Arc::default(), self.pulses.lock());
        pulses.retain(|pulse| pulse.strong_count() > 0);
        pulses.push(Arc::downgrade(&pulse));
        pulse
    }

    /// Runs something that calls the driver and should be quick, even on a failed device.
    pub(super) fn under_watchdog<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let pulse = self.new_pulse();
        pulse.waiting.store(true, Relaxed);
        pulse.call(self, call)
    }

    /// Calls a device that has not failed, under the watchdog's eye.
    pub(super) fn call<T>(&self, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        if let Some(error) = self.failure() {
            return Err(error.clone());
        }
        let result =
            self.under_watchdog(|| call(&*self.device)).unwrap_or_else(|| Err(self.last_error()));
        result.inspect_err(|error| {
            if matches!(error.kind, ErrorKind::Lost | ErrorKind::Ecc) {
                self.fail(error, Fault::Reported);
            }
        })
    }

    pub(super) fn berth(&self) -> Result<Berth> {
        if let Some(berth) = self.idle.lock().pop() {
            return Ok(berth);
        }
        let needs_lane = self.traits.cpu != CpuAccess::Always;
        let lane = needs_lane.then(|| self.call(|device| device.open_lane())).transpose()?;
        #[cfg(feature = "test-hooks")]
        let lane = lane.map(|lane| crate::device::sabotage(lane, &self.info));
        let pulse = self.new_pulse();
        self.counted.lock().push(pulse.clone());
        Ok(Berth { lane, pulse })
    }

    /// Drops a reference without waiting for the device to close, which can take 100 ms.
    pub(super) fn let_go(self: Arc<Self>) {
        if let Some(last) = Arc::into_inner(self) {
            let _ = crate::sys::spawn("close", move || drop(last));
        }
    }

    /// The lane must have no job running.
    pub(super) fn put_back(&self, berth: Berth) {
        self.idle.lock().push(berth);
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        if self.health() >= Health::Halting {
            std::mem::forget(std::mem::take(self.idle.get_mut()));
        }
    }
}
