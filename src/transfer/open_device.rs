//! An open device, which all disks on it share: its driver, its idle queues and its watchdog.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::health::{Fault, Health, State, Watched};
use super::proof::{CopyMethod, Proof, Proved};
use super::timing::{tick, ticks_to_hang};
use crate::device::drm::{DrmCard, KeepAwake, amdgpu_vram_losses};
use crate::device::{
    Api, Capabilities, Class, Codec, CopyUnit, Decompressor, Device, DeviceQueue, Engine, Error,
    ErrorKind, Info, Spec,
};
use crate::sys::{now_ns, spawn};

/// How long `status` waits for the driver to tell the free memory.
const FREE_MEMORY_TIMEOUT: Duration = Duration::from_millis(200);
/// How long destroying a context may take.
const TICKS_TO_HALT: u32 = 20;

pub struct OpenDevice {
    pub spec: Spec,
    pub info: Info,
    /// The driver's capabilities, less what the proofs have ruled out.
    pub capabilities: Capabilities,
    /// The driver's name and version.
    pub driver_version: Option<String>,
    /// How many resets had wiped the card's VRAM when this context began, if the driver counts
    /// them. One more reset ends the context, so all of its data was written under this count.
    pub vram_losses: Option<u32>,
    /// Idle queues and decompressors are kept for the next thread, because making or freeing one
    /// stalls the device's other work, and because a full card may not give another.
    pub(super) idle_queues: Mutex<Vec<Watched<dyn DeviceQueue>>>,
    pub(super) idle_decompressors: Mutex<Vec<Watched<dyn Decompressor>>>,
    /// The card had no room for a new device queue. The thread that clears this gives up its own.
    pub(super) queue_wanted: AtomicBool,
    pub(super) codec: CodecState,
    pub(super) driver: Arc<dyn Device>,
    pub health: Health,
    pub proof: Proof,
    card: Option<DrmCard>,
    /// Stays open once [`Self::has_lost_vram`] has needed it, since opening it is slow.
    render_node: OnceLock<Option<File>>,
    /// The last answer of [`Self::free_memory`] to `status`. `None` until there has been one.
    last_free_memory: Mutex<Option<Option<u64>>>,
    /// Locked while a thread asks the driver for that figure.
    asking_free_memory: Arc<Mutex<()>>,
    awake: Option<KeepAwake>,
    pub(super) allocated_bytes: AtomicU64,
    /// Dropped last, so it tells the pool when the driver has let the device go.
    pub(super) context: Arc<()>,
}

/// How far `codec/` has come in loading and proving the device's codec.
#[derive(Default)]
pub struct CodecState {
    /// The codec once it is proved, or why it is never used.
    pub verdict: OnceLock<Result<Box<dyn Codec>, String>>,
    /// A codec that has not passed stays here, since a device loads it only once. This is locked
    /// for the whole of a proof.
    pub loaded: Mutex<Option<Box<dyn Codec>>>,
    /// When to try again after a proof that could not run. Until then it is 0.
    pub not_before: AtomicU64,
    /// When a queue may next start a thread for the proof.
    pub next_thread: AtomicU64,
}

impl OpenDevice {
    pub(super) fn new(info: Info, proved: Proved, health: Health) -> Self {
        let Proved { driver, queue, proof } = proved;
        let mut capabilities = driver.capabilities();
        capabilities.pin_from.take_if(|_| !proof.methods.allows(CopyMethod::Pinned));
        capabilities.maps &= proof.methods.allows(CopyMethod::Mapped);
        let card = DrmCard::behind(&info);
        let awake = card.as_ref().filter(|card| card.evicts_when_idle()).map(KeepAwake::start);
        if let Some(Err(error)) = &awake {
            log::warn!(
                "cannot keep {} awake, so Linux may move the disk to host RAM while it is idle: \
                 {error}; join the render group",
                info.spec()
            );
        }
        let device = Self {
            spec: info.spec(),
            info,
            capabilities,
            driver_version: driver.driver(),
            vram_losses: card.as_ref().and_then(DrmCard::vram_losses),
            idle_queues: Mutex::default(),
            idle_decompressors: Mutex::default(),
            queue_wanted: false.into(),
            codec: CodecState::default(),
            driver,
            health,
            proof,
            card,
            render_node: OnceLock::new(),
            last_free_memory: Mutex::default(),
            asking_free_memory: Arc::default(),
            awake: awake.and_then(Result::ok),
            allocated_bytes: 0.into(),
            context: Arc::default(),
        };
        // With one device queue open, the disk works even after others have filled the card.
        if queue.is_some() {
            let queue = device.prepare(queue);
            device.idle_queues.lock().push(queue);
        }
        device
    }

    /// How data moves right now under `engine`, and why.
    pub fn describe(&self, engine: Engine) -> String {
        match self.proof.methods.only_unit() {
            Some(CopyUnit::Kernel) => "the kernel only (the copy engine is ruled out)".into(),
            Some(CopyUnit::CopyEngine) => "the copy engine only (the kernel is ruled out)".into(),
            None => self.driver.describe(engine),
        }
    }

    /// What it costs to keep the device open while nothing moves, if that is worth saying.
    pub fn idle_cost(&self) -> Option<String> {
        let awake = "The card is kept from powering down, which would move the disk to host RAM. \
                     On battery, `park` the disk";
        self.driver.idle_cost().or_else(|| self.awake.as_ref().map(|_| awake.into()))
    }

    /// For a card that nothing keeps from powering down: what that costs, and how to prevent it.
    pub fn sleep_cost(&self) -> Option<String> {
        // An idle cost means that something already keeps the card awake.
        let sleeps = |card: &&DrmCard| card.sleeps_when_idle() && self.idle_cost().is_none();
        let command = self.card.as_ref().filter(sleeps)?.command_to_stay_awake();
        Some(format!(
            "The card powers down while the disk is idle, and the next request waits for it to \
             wake. To keep it awake: {command}"
        ))
    }

    /// What is left after all programs' use, or `None` if nothing tells.
    pub fn free_memory(&self) -> Option<u64> {
        let from_api = self.call(|driver| Ok(driver.free_memory())).ok()?;
        self.card.as_ref().map_or(from_api, |card| card.honest_free_memory(from_api))
    }

    /// Like [`Self::free_memory`], but for `status`, which must answer even while the driver does
    /// not. One thread at a time asks the driver, and if that is slow the last figure is given.
    pub fn recent_free_memory(self: &Arc<Self>) -> Option<u64> {
        if let Some(turn) = self.asking_free_memory.try_lock_arc() {
            // The wait ends when the sender is dropped, also if the thread cannot start.
            let (sender, wait) = mpsc::channel::<()>();
            let device = self.clone();
            let _ = spawn("room", move || {
                let free = device.free_memory();
                *device.last_free_memory.lock() = Some(free);
                drop((turn, device, sender));
            });
            let _ = wait.recv_timeout(FREE_MEMORY_TIMEOUT);
        }
        self.last_free_memory.lock().flatten()
    }

    /// Whether [`Self::recent_free_memory`] last found that nothing tells the free memory.
    pub fn free_memory_is_unknown(&self) -> bool {
        self.failure().is_none() && *self.last_free_memory.lock() == Some(None)
    }

    /// How much of our memory is in the card's own right now, or `None` if nothing tells.
    pub fn resident_memory(&self) -> Option<u64> {
        self.health.check().ok()?;
        let allocated = self.allocated_bytes.load(Relaxed);
        if self.capabilities.never_evicts {
            return Some(allocated);
        }
        self.driver.resident_memory().or_else(|| self.card.as_ref()?.resident_bytes(allocated))
    }

    /// Whether the driver has counted a reset that wiped the VRAM since this context began. A reset
    /// marker can outlast one.
    pub(super) fn has_lost_vram(&self) -> bool {
        let (Some(losses), Some(card)) = (self.vram_losses, &self.card) else { return false };
        let node = self.render_node.get_or_init(|| card.open_render_node().ok());
        node.as_ref().and_then(|node| amdgpu_vram_losses(node).ok()) != Some(losses)
    }

    /// The error that took the device out of use.
    pub fn failure(&self) -> Option<&Error> {
        self.health.failure.get()
    }

    pub(super) fn holds_data(&self) -> bool {
        self.allocated_bytes.load(Relaxed) > 0 && self.failure().is_none()
    }

    /// Whether the codec has passed its proof, or why it is not used. `None` until a disk wants it.
    pub fn codec_verdict(&self) -> Option<Result<(), &str>> {
        Some(self.codec.verdict.get()?.as_ref().map(drop).map_err(String::as_str))
    }

    /// The codec, if it is proved and is to be used right now.
    #[inline]
    pub(super) fn usable_codec(&self, engine: Engine) -> Option<&dyn Codec> {
        let codec = self.codec.verdict.get()?.as_deref().ok()?;
        let yields = engine == Engine::Auto && codec.has_neighbour(now_ns());
        (self.wants_codec(engine) && !yields).then_some(codec)
    }

    #[inline]
    pub(super) fn wants_codec(&self, engine: Engine) -> bool {
        // A software driver runs shaders on the CPU, a hundred times slower than the CPU's codec.
        let is_software = self.info.api == Api::Vulkan && self.info.class == Class::Host;
        (engine == Engine::Kernel || (engine == Engine::Auto && !is_software))
            && self.health.state() == State::Good
    }

    /// Runs something that calls the driver and should be quick, even on a failed device. `None`
    /// if the context is being destroyed.
    pub(super) fn under_watchdog<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let monitor = self.health.add_monitor(false);
        monitor.waiting.store(true, Relaxed);
        monitor.call(&self.health, call)
    }

    /// Calls the driver under the watchdog, unless the device has failed. An error that means the
    /// end of the context or of the data takes the device out of use.
    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Device) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.health.check()?;
        let result = self.under_watchdog(|| call(&*self.driver));
        result.ok_or_else(|| self.health.last_error())?.inspect_err(|error| {
            if matches!(error.kind, ErrorKind::Lost | ErrorKind::Ecc) {
                self.health.fail(error);
            }
        })
    }

    /// An idle device queue, or else a new one. If the card has no room for one, this asks the
    /// threads that have one to take turns.
    pub(super) fn take_queue(&self) -> Result<Watched<dyn DeviceQueue>, Error> {
        if let Some(idle) = self.idle_queues.lock().pop() {
            return Ok(idle);
        }
        if self.capabilities.cpu_copies {
            return Ok(self.prepare(None));
        }
        let queue = self.call(|driver| driver.open_device_queue());
        Ok(self.prepare(Some(queue.inspect_err(|_| self.queue_wanted.store(true, Relaxed))?)))
    }

    /// Keeps a new device queue to the proved copy methods, and gives it a monitor.
    fn prepare(&self, queue: Option<Box<dyn DeviceQueue>>) -> Watched<dyn DeviceQueue> {
        let queue = queue.map(|queue| self.proof.methods.confine(queue));
        #[cfg(feature = "test-hooks")]
        let queue = queue.map(|queue| crate::device::sabotage(queue, &self.info));
        Watched::new(queue, self.health.add_monitor(true), |it| it.settle())
    }

    /// Drops a reference without waiting for the device to close, which can take 100 ms.
    pub(super) fn drop_in_background(self: Arc<Self>) {
        if let Some(last) = Arc::into_inner(self) {
            let _ = spawn("close", move || drop(last));
        }
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        log::debug!("closing {}", self.spec);
        self.idle_decompressors.get_mut().drain(..).for_each(|mut it| it.close(&self.health));
        self.idle_queues.get_mut().drain(..).for_each(|mut it| it.close(&self.health));
        if self.health.state() >= State::Halting {
            // Freeing the codec would call a driver that is being halted.
            std::mem::forget(std::mem::take(&mut self.codec));
        }
    }
}

/// The watchdog's thread. It ends when the device has closed or has hung.
pub fn watchdog(device: &Weak<OpenDevice>) {
    loop {
        std::thread::sleep(tick());
        let Some(device) = device.upgrade() else { return };
        device.driver.tick();
        if device.health.tick() >= ticks_to_hang(device.capabilities) {
            return halt(&device);
        }
    }
}

/// A hung job could still write to guest memory after its request has failed. So the requests wait
/// until the context is destroyed or, if it cannot be, until the process has ended and the next one
/// has waited for the jobs that outlive it.
fn halt(device: &Arc<OpenDevice>) {
    let waited = tick() * ticks_to_hang(device.capabilities);
    let error = Error::lost(format!("no copy finished in {waited:?}"));
    device.health.fail(&error);
    device.health.advance_to(State::Halting);
    // This gets a thread of its own, since a driver in this state may never return.
    let hung = device.clone();
    if let Ok(halting) = spawn("halt", move || destroy_context(&hung)) {
        for _ in (0..TICKS_TO_HALT).take_while(|_| !halting.is_finished()) {
            std::thread::sleep(tick());
        }
    }
    if device.health.state() != State::Halted {
        device.health.report(&error, Fault::Unstoppable);
    }
}

fn destroy_context(device: &OpenDevice) {
    let is_proving = || device.proof.late.as_ref().is_some_and(|thread| !thread.is_finished());
    // A call to storage may never return, and must not cost the other disks their process.
    while !device.capabilities.is_storage && (device.health.is_in_call() || is_proving()) {
        std::thread::sleep(tick() / 8);
    }
    // SAFETY: no call is in progress where that matters, `Monitor::call` starts none in this
    // state, and device queues are leaked from here on.
    if unsafe { device.driver.halt() } {
        device.health.advance_to(State::Halted);
    }
}
