//! The handle that ties a driver to its device queues, health, proofs and card.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::room::{Room, RoomGauge};
use crate::device::drm::{Card, KeepAwake};
use crate::device::{
    CpuAccess, Device, DeviceQueue, Engine, Error, ErrorKind, Info, Mover, Result, Spec, Traits,
    numbering,
};
use crate::transfer::codec::DeviceCodec;
use crate::transfer::device_queues::{DeviceQueuePool, IdleDeviceQueue};
use crate::transfer::health::{Fault, Health, State};
use crate::transfer::monitor::{Monitors, Traffic};
use crate::transfer::proof::{CopyMethod, CopyMethods, Proof, ProvedDevice};

pub struct OpenDevice {
    pub spec: Spec,
    pub info: Info,
    /// The driver's own, less what the proofs have ruled out.
    pub traits: Traits,
    /// The driver's name and version.
    pub driver_version: Option<String>,
    /// How many resets had wiped the card's VRAM when this context began, if the driver counts them.
    /// One more ends the context, so all of its data was written under this count.
    pub vram_losses: Option<u32>,
    pub(in crate::transfer) device_queues: DeviceQueuePool,
    pub(in crate::transfer) codec: DeviceCodec,
    pub(in crate::transfer) driver: Arc<dyn Device>,
    pub(in crate::transfer) health: Health,
    pub(in crate::transfer) monitors: Monitors,
    proof: Proof,
    card: Option<Card>,
    room: Arc<RoomGauge>,
    awake: Option<KeepAwake>,
    /// The length of all its extents.
    pub(in crate::transfer) extent_bytes: AtomicU64,
    /// Dropped last, so it tells the pool when the driver has let the device go.
    pub(in crate::transfer) context: Arc<()>,
}

fn keep_awake(spec: &Spec, card: Option<&Card>) -> Option<KeepAwake> {
    let card = card.filter(|card| card.evicts_when_idle())?;
    let started = KeepAwake::start(card);
    if let Err(error) = &started {
        log::warn!(
            "cannot keep {spec} awake, so Linux may move the disk to host RAM while it is idle: \
             {error}; join the render group"
        );
    }
    started.ok()
}

impl OpenDevice {
    pub(in crate::transfer) fn new(info: Info, proved: ProvedDevice, health: Health) -> Self {
        let ProvedDevice { driver, device_queue, proof } = proved;
        let mut traits = driver.traits();
        if !proof.ways.allows(CopyMethod::Pinned) {
            traits.pin_from = None;
        }
        let card = Card::behind(&info);
        let device = Self {
            spec: info.spec(),
            traits,
            driver_version: driver.driver(),
            vram_losses: card.as_ref().and_then(Card::vram_losses),
            room: Arc::default(),
            device_queues: DeviceQueuePool::default(),
            codec: DeviceCodec::default(),
            driver,
            health,
            monitors: Monitors::default(),
            proof,
            awake: keep_awake(&info.spec(), card.as_ref()),
            card,
            info,
            extent_bytes: 0.into(),
            context: Arc::default(),
        };
        // With one device queue in hand, the disk works even after others have filled the card.
        if let Some(device_queue) = device_queue {
            let device_queue = Some(device.prepare(device_queue));
            device.device_queues.put_back(IdleDeviceQueue {
                device_queue,
                monitor: device.monitors.add_for_device_queue(),
            });
        }
        device
    }

    /// A name by which a process that lacks the daemon's records finds this device.
    pub fn portable_name(&self) -> Spec {
        numbering::portable_name(&self.info)
    }

    /// How data moves right now under `engine`, and why.
    pub fn describe(&self, engine: Engine) -> String {
        match self.ways().only_mover() {
            Some(Mover::Kernel) => "the kernel only (the copy engine is ruled out)".into(),
            Some(Mover::CopyEngine) => "the copy engine only (the kernel is ruled out)".into(),
            None => self.driver.describe(engine),
        }
    }

    pub fn ways(&self) -> &CopyMethods {
        &self.proof.ways
    }

    pub fn proof_time(&self) -> Duration {
        self.proof.took
    }

    /// What it costs to keep the device open while nothing moves, if that is worth saying.
    pub fn idle_cost(&self) -> Option<String> {
        let awake = "The card is kept from powering down, which would move the disk to host RAM. \
                     On battery, `park` the disk";
        self.driver.idle_cost().or_else(|| self.awake.as_ref().map(|_| awake.into()))
    }

    /// For a card that nothing keeps from powering down: what that costs, and how to prevent it.
    pub fn sleep_cost(&self) -> Option<String> {
        let card = self.card.as_ref().filter(|card| card.sleeps_when_idle())?;
        // A device that has an idle cost has it because the card stays awake.
        self.idle_cost().is_none().then(|| {
            format!(
                "The card powers down while the disk is idle, and the next request waits for it to \
                 wake. To keep it awake: {}",
                card.command_to_stay_awake()
            )
        })
    }

    /// What is left after all programs' use, or `None` if nothing tells.
    pub fn free_memory(&self) -> Option<u64> {
        let from_api = self.call(|driver| Ok(driver.free_memory())).ok()?;
        match &self.card {
            Some(card) => card.honest_free_memory(from_api),
            None => from_api,
        }
    }

    /// Like [`Self::free_memory`], but it gives an earlier figure rather than wait for the driver.
    pub fn recent_free_memory(self: &Arc<Self>) -> Option<u64> {
        let device = self.clone();
        match self.room.read(move || device.free_memory()) {
            Room::Free(bytes) => Some(bytes),
            Room::Unknown | Room::Unanswered => None,
        }
    }

    /// Whether the last look at the free memory found that nothing tells it.
    pub fn room_is_unknown(&self) -> bool {
        self.failure().is_none() && self.room.last() == Room::Unknown
    }

    /// How much of our memory is in the card's own right now, or `None` if nothing tells.
    pub fn resident_memory(&self) -> Option<u64> {
        if self.failure().is_some() {
            return None;
        }
        let allocated = self.extent_bytes.load(Relaxed);
        if self.driver.never_evicts() {
            return Some(allocated);
        }
        self.driver.resident_memory().or_else(|| self.card.as_ref()?.resident_bytes(allocated))
    }

    pub fn failure(&self) -> Option<&Error> {
        self.health.failure()
    }

    pub fn traffic(&self) -> Traffic {
        self.monitors.traffic()
    }

    pub(in crate::transfer) fn count_errors(&self, transfers: u64) {
        self.monitors.count_errors(transfers);
    }

    pub(in crate::transfer) fn holds_data(&self) -> bool {
        self.extent_bytes.load(Relaxed) > 0 && self.failure().is_none()
    }

    /// Whether any thread is inside the driver on this device's behalf.
    pub(in crate::transfer) fn is_in_call(&self) -> bool {
        self.monitors.any_in_call() || self.proof.is_running()
    }

    /// Runs something that calls the driver and should be quick, even on a failed device. `None`
    /// if the context is being destroyed.
    pub(in crate::transfer) fn under_watchdog<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let monitor = self.monitors.add_for_call();
        monitor.waiting.store(true, Relaxed);
        monitor.call(&self.health, call)
    }

    /// Calls a device that has not failed, under the watchdog's eye. An error that means the end
    /// of the context or of the data takes the device out of use.
    pub(in crate::transfer) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Device) -> Result<T>,
    ) -> Result<T> {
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

    /// An idle device queue, or else a new one. If the card has no room for one, this asks the queues
    /// that hold device queues to take turns.
    pub(in crate::transfer) fn take_device_queue(&self) -> Result<IdleDeviceQueue> {
        if let Some(idle) = self.device_queues.take() {
            return Ok(idle);
        }
        let device_queue = match self.traits.cpu {
            CpuAccess::Always => None,
            _ => Some(self.open_device_queue().inspect_err(|_| self.device_queues.request_one())?),
        };
        Ok(IdleDeviceQueue { device_queue, monitor: self.monitors.add_for_device_queue() })
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(self.prepare(self.call(|driver| driver.open_device_queue())?))
    }

    /// Fits a new device queue for service.
    fn prepare(&self, device_queue: Box<dyn DeviceQueue>) -> Box<dyn DeviceQueue> {
        let device_queue = self.ways().confine(device_queue);
        #[cfg(feature = "test-hooks")]
        let device_queue = crate::device::sabotage(device_queue, &self.info);
        device_queue
    }

    /// Drops a reference without waiting for the device to close, which can take 100 ms.
    pub(in crate::transfer) fn let_go(self: Arc<Self>) {
        if let Some(last) = Arc::into_inner(self) {
            let _ = crate::sys::spawn("close", move || drop(last));
        }
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        self.codec.close(&self.health);
        if self.health.state() >= State::Halting {
            self.device_queues.leak();
        }
    }
}
