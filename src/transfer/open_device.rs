//! An open device, shared by every disk that uses it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(super) use super::health::State as Health;
use super::health::{self, Fault, State};
use super::lanes::{IdleLane, LanePool};
use super::monitor::{LaneMonitor, Monitors, Traffic};
use crate::device::{
    CpuAccess, Device, Engine, Error, ErrorKind, Info, Lane, Result, Spec, Traits,
};

pub struct OpenDevice {
    pub spec: Spec,
    pub info: Info,
    pub traits: Traits,
    pub(super) lanes: LanePool,
    pub(super) driver: Box<dyn Device>,
    pub(super) health: health::Health,
    pub(super) monitors: Monitors,
    /// The length of all its extents.
    pub(super) extent_bytes: AtomicU64,
    pub(super) errors: AtomicU64,
    pub(super) lane_wanted: AtomicBool,
    /// Dropped last, so it tells the pool when the driver has let the device go.
    pub(super) context: Arc<()>,
}

impl OpenDevice {
    pub(super) fn new(info: Info, driver: Box<dyn Device>, health: health::Health) -> Self {
        Self {
            spec: info.spec(),
            info,
            traits: driver.traits(),
            lanes: LanePool::default(),
            driver,
            health,
            monitors: Monitors::default(),
            extent_bytes: 0.into(),
            errors: 0.into(),
            lane_wanted: false.into(),
            context: Arc::default(),
        }
    }

    pub fn describe(&self, engine: Engine) -> String {
        self.driver.describe(engine)
    }

    pub fn free_memory(&self) -> Option<u64> {
        self.call(|driver| Ok(driver.free_memory())).ok().flatten()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.health.failure()
    }

    pub fn traffic(&self) -> Traffic {
        self.count_errors(self.errors.swap(0, Relaxed));
        self.monitors.traffic()
    }

    pub(super) fn count_errors(&self, transfers: u64) {
        self.monitors.count_errors(transfers);
    }

    pub(super) fn holds_data(&self) -> bool {
        self.extent_bytes.load(Relaxed) > 0 && self.failure().is_none()
    }

    /// Whether any thread is inside the driver on this device's behalf.
    pub(super) fn is_in_call(&self) -> bool {
        self.monitors.any_in_call()
    }

    /// Runs something that calls the driver and should be quick, even on a failed device. `None`
    /// if the context is being destroyed.
    pub(super) fn under_watchdog<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let monitor = self.monitors.add_for_call();
        monitor.waiting.store(true, Relaxed);
        monitor.call(&self.health, call)
    }

    /// Calls a device that has not failed, under the watchdog's eye. An error that means the end
    /// of the context or of the data takes the device out of use.
    pub(super) fn call<T>(&self, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        if let Some(error) = self.failure() {
            return Err(error.clone());
        }
        let Some(result) = self.under_watchdog(|| call(&*self.driver)) else {
            return Err(self.health.last_error());
        };
        if let Err(error) = &result
            && matches!(error.kind, ErrorKind::Lost | ErrorKind::Ecc)
        {
            self.health.fail(error, Fault::Reported);
        }
        result
    }

    /// An idle lane, or else a new one. If the card has no room for one, this asks the queues
    /// that hold lanes to take turns.
    pub(super) fn take_lane(&self) -> Result<IdleLane> {
        if let Some(idle) = self.lanes.take() {
            return Ok(idle);
        }
        let lane = match self.traits.cpu {
            CpuAccess::Always => None,
            _ => Some(self.open_lane().inspect_err(|_| self.lanes.request_one())?),
        };
        Ok(IdleLane { lane, monitor: self.monitors.add_for_lane() })
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        let lane = self.call(|driver| driver.open_lane())?;
        #[cfg(feature = "test-hooks")]
        let lane = crate::device::sabotage(lane, &self.info);
        Ok(lane)
    }

    /// Drops a reference without waiting for the device to close, which can take 100 ms.
    pub(super) fn let_go(self: Arc<Self>) {
        if let Some(last) = Arc::into_inner(self) {
            let _ = crate::sys::spawn("close", move || drop(last));
        }
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        if self.health.state() >= State::Halting {
            self.lanes.leak();
        }
    }
}

// The older names, for the callers that still use them.
pub(super) struct Berth {
    pub lane: Option<Box<dyn Lane>>,
    pub pulse: Arc<LaneMonitor>,
}

impl AsRef<health::Health> for Arc<OpenDevice> {
    fn as_ref(&self) -> &health::Health {
        &self.health
    }
}

impl OpenDevice {
    #[inline]
    pub(super) fn health(&self) -> State {
        self.health.state()
    }

    pub(super) fn fail(&self, error: &Error, fault: Fault) {
        self.health.fail(error, fault);
    }

    pub(super) fn berth(&self) -> Result<Berth> {
        self.take_lane().map(|idle| Berth { lane: idle.lane, pulse: idle.monitor })
    }

    pub(super) fn put_back(&self, berth: Berth) {
        self.lanes.put_back(IdleLane { lane: berth.lane, monitor: berth.pulse });
    }
}
