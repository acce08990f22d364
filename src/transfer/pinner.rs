//! The thread that pins what I/O touches, and unpins what is punched, idle or gone.
//!
//! Queues never wait for it. They stage what is not pinned, and a window through which enough was
//! staged has grown *hot* and asks for a pin. Once a second, a *sweep* checks all pins.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, ptr};

use parking_lot::Mutex;

use super::guest::Region;
use super::pacing::Pacing;
use super::pin::{GuestPin, WINDOW, Window};
use super::{Grace, GuestMemory, OpenDevice};
use crate::device::{Error, ErrorKind};
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;

const BETWEEN_SWEEPS: Duration = Duration::from_secs(1);
/// A pin that no transfer has used for this many sweeps is released.
const IDLE_SWEEPS: u32 = 8;
/// A window asks for a pin once this much has been staged through it.
const HOT: u32 = 64 << 10;
/// The most windows that wait for an answer. Others cool down and ask later.
const MAX_ASKING: usize = 1024;
/// Once nothing has wanted a pin for this long, the windows that still wait get none. Pinning them
/// would only hold up the light load that has followed.
const LOAD_IS_OVER: Duration = Duration::from_millis(30);
/// Each pin takes two mappings, and Linux allows a process 65530.
const MAX_PINS: usize = 16384;
static PINS_IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// How many bytes one disk may pin, and has pinned.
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

    /// Only a connection's first refusal is logged.
    fn note_refusal(&self, why: String) {
        if self.refusal.lock().replace(why.clone()).is_none() {
            warn_throttled!("guest memory is staged, not pinned: {why}");
        }
    }

    /// Whether a pin of `len` bytes fits. If not, the reason is noted.
    fn has_room(&self, len: usize, device: &OpenDevice) -> bool {
        if self.pinned() + len as u64 > self.limit {
            self.note_refusal(format!("the pin limit of {} is reached", Size(self.limit)));
        } else if PINS_IN_PROCESS.load(Relaxed) >= MAX_PINS.min(device.capabilities.max_pins) {
            self.note_refusal("the most pins that the process can hold are in use".into());
        } else {
            return true;
        }
        false
    }
}

/// One window of one region.
#[derive(Clone)]
struct WindowRef {
    region: Arc<Region>,
    index: usize,
}

impl WindowRef {
    fn get(&self) -> &Window {
        self.region.windows.get(self.index)
    }

    /// Resets the window's heat, so that it asks for a pin when it next grows hot.
    fn cool(self) {
        self.get().heat.store(0, Relaxed);
    }

    fn is_gone(&self) -> bool {
        self.region.removed.load(Relaxed)
    }
}

enum Message {
    Pin(WindowRef, Arc<OpenDevice>),
    /// No load has asked for this window yet.
    PinAhead(WindowRef, Arc<OpenDevice>),
    RegionsChanged,
}

#[derive(Default)]
struct Shared {
    closing: AtomicBool,
    keeps_idle_pins: AtomicBool,
    /// The number of windows in the inbox.
    asking: AtomicUsize,
    /// Something was staged for lack of a pin since the thread last looked.
    wanted: AtomicBool,
}

/// Lives as long as a connection. Dropping it unpins everything, so no queue may be running.
pub struct Pinner {
    messages: SyncSender<Message>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Pinner {
    /// `None` if nothing may be pinned.
    pub fn start(pinning: &Arc<Pinning>, grace: &Arc<Grace>) -> io::Result<Option<Self>> {
        if pinning.limit == 0 {
            return Ok(None);
        }
        *pinning.refusal.lock() = None;
        let pins = Pins {
            pinning: pinning.clone(),
            grace: grace.clone(),
            pins: Vec::new(),
            refusals: Vec::new(),
            pacing: Pacing::new(),
            waiting_for_sweep: Vec::new(),
            waiting_for_room: Vec::new(),
        };
        let (messages, inbox) = sync_channel(MAX_ASKING);
        let shared = Arc::new(Shared::default());
        let for_thread = shared.clone();
        let thread = crate::sys::spawn("pinner", move || pins.run(&inbox, &for_thread))?;
        Ok(Some(Self { messages, shared, thread: Some(thread) }))
    }

    /// For buffers of our own, which no balloon wants back: pins stay however idle they are.
    pub fn keep_idle_pins(&self) {
        self.shared.keeps_idle_pins.store(true, Relaxed);
    }

    /// Has all of `memory` pinned for `device`, without waiting for a load to ask for it.
    pub fn pin_ahead(&self, memory: &GuestMemory, device: &Arc<OpenDevice>) {
        if device.capabilities.pin_from.is_none() {
            return;
        }
        for (_, region) in &memory.regions {
            for index in 0..region.mapping.len().div_ceil(WINDOW) {
                let window = WindowRef { region: region.clone(), index };
                // It is asking already, so a load must not make it ask again.
                window.get().heat.store(HOT, Relaxed);
                let _ = self.messages.send(Message::PinAhead(window, device.clone()));
            }
        }
    }

    /// Notes that `len` bytes of a window are being staged for lack of a pin. It never blocks.
    #[inline]
    pub(super) fn note_staged(
        &self,
        region: &Arc<Region>,
        index: usize,
        device: &Arc<OpenDevice>,
        len: usize,
    ) {
        // Each of these reads first, so that queues do not fight over cache lines for nothing.
        if !self.shared.wanted.load(Relaxed) {
            self.shared.wanted.store(true, Relaxed);
        }
        let heat = &region.windows.get(index).heat;
        if heat.load(Relaxed) >= HOT || self.shared.asking.load(Relaxed) >= MAX_ASKING {
            return;
        }
        let len = len.min(HOT as usize) as u32;
        let before = heat.fetch_add(len, Relaxed);
        if before < HOT && before + len >= HOT {
            let window = WindowRef { region: region.clone(), index };
            self.shared.asking.fetch_add(1, Relaxed);
            if self.messages.try_send(Message::Pin(window, device.clone())).is_err() {
                self.shared.asking.fetch_sub(1, Relaxed);
                heat.store(0, Relaxed);
            }
        }
    }

    /// Unpins removed regions without waiting for the next sweep.
    pub fn sweep_now(&self) {
        let _ = self.messages.try_send(Message::RegionsChanged);
    }
}

impl Drop for Pinner {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        // Any message wakes the thread.
        let _ = self.messages.send(Message::RegionsChanged);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Pinned {
    pin: Arc<GuestPin>,
    window: WindowRef,
    /// It is released when this reaches 0. Each use resets it.
    sweeps_left: u32,
}

/// The thread's state: one connection's pins, and the windows that have asked in vain. Such a
/// window stays hot, and so does not ask again, until it is cooled.
struct Pins {
    pinning: Arc<Pinning>,
    grace: Arc<Grace>,
    pins: Vec<Pinned>,
    refusals: Vec<Refusals>,
    pacing: Pacing,
    waiting_for_sweep: Vec<WindowRef>,
    waiting_for_room: Vec<WindowRef>,
}

impl Pins {
    fn run(mut self, inbox: &Receiver<Message>, shared: &Shared) {
        let mut swept = Instant::now();
        let mut last_wanted = swept;
        while !shared.closing.load(Relaxed) {
            match inbox.recv_timeout(BETWEEN_SWEEPS.saturating_sub(swept.elapsed())) {
                Ok(Message::Pin(window, device)) => {
                    shared.asking.fetch_sub(1, Relaxed);
                    if shared.wanted.swap(false, Relaxed) {
                        last_wanted = Instant::now();
                    }
                    if last_wanted.elapsed() < LOAD_IS_OVER {
                        self.try_pin(window, &device);
                    } else {
                        window.cool();
                    }
                }
                Ok(Message::PinAhead(window, device)) => self.try_pin(window, &device),
                Ok(Message::RegionsChanged) => self.forget_removed_regions(),
                Err(_) => {}
            }
            if swept.elapsed() >= BETWEEN_SWEEPS {
                self.sweep(shared.keeps_idle_pins.load(Relaxed));
                swept = Instant::now();
            }
        }
        // A full inbox would keep the sender of the last message waiting.
        while inbox.try_recv().is_ok() {}
    }

    /// Answers a window that has grown hot.
    fn try_pin(&mut self, window: WindowRef, device: &Arc<OpenDevice>) {
        let region = &window.region;
        let old_len = window.get().pinned_len(device);
        let refusals = Refusals::of(&mut self.refusals, device);
        if old_len == WINDOW || window.is_gone() || !refusals.may_ask(region) {
            return self.waiting_for_sweep.push(window);
        }
        // At the limit thousands of windows ask, so they are turned away before any system call.
        if old_len == 0 && !self.pinning.has_room(1, device) {
            return self.waiting_for_room.push(window);
        }
        let range = match region.pinnable(window.index) {
            // A stale pin stays until the sweep, which bounds how often a guest can make us unpin.
            Ok(range) if range.len() <= old_len => return self.waiting_for_sweep.push(window),
            Ok(range) => range,
            Err(error) => {
                refusals.add(region, &error);
                self.pinning.note_refusal(error.detail().into());
                return self.waiting_for_sweep.push(window);
            }
        };
        if old_len > 0 {
            let is_here = |it: &Pinned| ptr::eq(it.window.get(), window.get());
            self.unpin(|it| is_here(it) && Arc::ptr_eq(&it.pin.device, device));
        }
        if !self.pinning.has_room(range.len(), device) {
            return self.waiting_for_room.push(window);
        }
        match region.pin(range, device) {
            // Pinning may have refilled a page that was punched meanwhile, which would later look
            // like the driver's fault. The check also lets queues go by the stamp from the start.
            Ok((pin, _)) if !pin.canary.is_whole(region.stamp()) => {
                device.under_watchdog(|| drop(pin));
            }
            Ok((pin, driver_time)) => {
                Refusals::of(&mut self.refusals, device).pause = Duration::ZERO;
                let pin = Arc::new(pin);
                self.grace.reclaim([window.get().set(device, Some(pin.clone()))]);
                self.pinning.pinned.fetch_add(pin.range.len() as u64, Relaxed);
                PINS_IN_PROCESS.fetch_add(1, Relaxed);
                self.pins.push(Pinned { pin, window: window.clone(), sweeps_left: IDLE_SWEEPS });
                self.pacing.rest_after_pin(device, driver_time);
                // Only a first pin lets the window ask again at once. A window that is filling up
                // would otherwise be pinned anew for every few pages.
                if old_len == 0 {
                    return window.cool();
                }
            }
            Err(error) => {
                Refusals::of(&mut self.refusals, device).add(region, &error);
                self.pinning.note_refusal(format!("{}: {error}", device.spec));
            }
        }
        self.waiting_for_sweep.push(window);
    }

    /// Releases the pins that are punched, idle or useless, and lets waiting windows ask again.
    fn sweep(&mut self, keeps_idle_pins: bool) {
        for Pinned { pin, window, sweeps_left } in &mut self.pins {
            window.region.windows.set_reads_canaries(false);
            let is_wanted = pin.used.swap(false, Relaxed) || keeps_idle_pins;
            *sweeps_left = if is_wanted { IDLE_SWEEPS } else { *sweeps_left - 1 };
            let punched = !pin.canary.is_whole(window.region.stamp());
            if punched && pin.was_refilled() {
                Refusals::of(&mut self.refusals, &pin.device).banned = true;
                let why = "its driver faults back in the pages that the guest's balloon frees";
                self.pinning.note_refusal(format!("{}: {why}", pin.device.spec));
            }
            if punched || !pin.device.holds_data() {
                *sweeps_left = 0;
            }
        }
        let banned = self.refusals.iter().filter(|it| it.banned).map(|it| it.device.as_ptr());
        let banned: Vec<_> = banned.collect();
        self.unpin(|it| it.sweeps_left == 0 || banned.contains(&Arc::as_ptr(&it.pin.device)));
        self.forget_removed_regions();

        self.waiting_for_sweep.drain(..).for_each(WindowRef::cool);
        // Other disks share the limit on the number of pins, so room can come without our doing.
        let room = self.pinning.limit.saturating_sub(self.pinning.pinned());
        let count = self.waiting_for_room.len().min(2 * room.div_ceil(WINDOW as u64) as usize);
        self.waiting_for_room.drain(..count).for_each(WindowRef::cool);
    }

    fn forget_removed_regions(&mut self) {
        self.unpin(|it| it.window.is_gone());
        self.waiting_for_sweep.retain(|window| !window.is_gone());
        self.waiting_for_room.retain(|window| !window.is_gone());
    }

    fn unpin(&mut self, unwanted: impl Fn(&Pinned) -> bool) {
        let gone: Vec<_> = self.pins.extract_if(.., |it| unwanted(it)).collect();
        self.grace.reclaim(gone.iter().map(|it| it.window.get().set(&it.pin.device, None)));
        for it in gone {
            let len = it.pin.range.len();
            it.pin.device.clone().under_watchdog(|| drop(it));
            self.pinning.pinned.fetch_sub(len as u64, Relaxed);
            PINS_IN_PROCESS.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.unpin(|_| true);
    }
}

/// What one device has refused during this connection, so that it is not asked in vain for ever.
struct Refusals {
    device: Weak<OpenDevice>,
    /// It gets no more pins.
    banned: bool,
    /// The regions that it can never pin.
    regions: Vec<Weak<Region>>,
    /// After a failure that may pass, there is a pause, which doubles until a pin succeeds.
    pause: Duration,
    not_before: Instant,
}

impl Refusals {
    const FIRST_PAUSE: Duration = Duration::from_millis(500);
    const LONGEST_PAUSE: Duration = Duration::from_secs(256);

    fn of<'a>(all: &'a mut Vec<Self>, device: &Arc<OpenDevice>) -> &'a mut Self {
        all.retain(|it| it.device.strong_count() > 0);
        if let Some(index) = all.iter().position(|it| it.device.as_ptr() == Arc::as_ptr(device)) {
            return &mut all[index];
        }
        let (device, pause, not_before) = (Arc::downgrade(device), Duration::ZERO, Instant::now());
        all.push_mut(Self { device, banned: false, regions: Vec::new(), pause, not_before })
    }

    fn may_ask(&self, region: &Arc<Region>) -> bool {
        let is_refused = self.regions.iter().any(|it| it.as_ptr() == Arc::as_ptr(region));
        !self.banned && !is_refused && Instant::now() >= self.not_before
    }

    fn add(&mut self, region: &Arc<Region>, error: &Error) {
        log::debug!("a pin was refused: {error}");
        if error.kind == ErrorKind::Unsupported {
            self.regions.retain(|refused| refused.strong_count() > 0);
            self.regions.push(Arc::downgrade(region));
        } else {
            self.pause = (self.pause * 2).clamp(Self::FIRST_PAUSE, Self::LONGEST_PAUSE);
            self.not_before = Instant::now() + self.pause;
        }
    }
}
