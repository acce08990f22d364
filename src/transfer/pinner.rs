//! The thread that pins what I/O touches, and unpins what is punched, idle or gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::canary::Stamp;
use super::grace::{Grace, Retired};
use super::guest::Region;
use super::open_device::OpenDevice;
use super::pin::{GuestPin, Window, pinnable};
use crate::size::Size;

const SWEEP: Duration = Duration::from_secs(1);
const IDLE_SWEEPS: u32 = 8;
/// A window is pinned once this much has been staged through it. A pin costs about as much.
const HOT: u32 = 64 << 10;
/// Each pin takes two mappings, and Linux allows a process 65530.
const MAX_PINS: usize = 16384;
static PINS: AtomicUsize = AtomicUsize::new(0);

/// One disk's allowance for pins, and what became of it.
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
}

enum Message {
    Pin(Arc<Region>, usize, Arc<OpenDevice>),
    Sweep,
}

/// Lives as long as a connection. Dropping it unpins everything, so no queue may be running.
pub struct Pinner {
    messages: SyncSender<Message>,
    closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Pinner {
    /// `None` if nothing may be pinned.
    pub fn start(pinning: &Arc<Pinning>, grace: &Arc<Grace>) -> std::io::Result<Option<Self>> {
        if pinning.limit == 0 {
            return Ok(None);
        }
        *pinning.refusal.lock() = None;
        let ((messages, inbox), closing) = (sync_channel(1024), Arc::new(AtomicBool::new(false)));
        let pins = Pins {
            pinning: pinning.clone(),
            grace: grace.clone(),
            held: Vec::new(),
            asked: Vec::new(),
        };
        let flag = closing.clone();
        let thread = crate::sys::spawn("pinner", move || pins.run(&inbox, &flag))?;
        Ok(Some(Self { messages, closing, thread: Some(thread) }))
    }

    /// Notes that `len` bytes of a window are being staged. It never blocks.
    #[inline]
    pub(super) fn missed(
        &self,
        region: &Arc<Region>,
        index: usize,
        slot: &Arc<OpenDevice>,
        len: usize,
    ) {
        let (heat, len) = (&region.windows.get(index).heat, len.min(HOT as usize) as u32);
        if heat.load(Relaxed) < HOT
            && (HOT - len..HOT).contains(&heat.fetch_add(len, Relaxed))
            && self.messages.try_send(Message::Pin(region.clone(), index, slot.clone())).is_err()
        {
            heat.store(0, Relaxed);
        }
    }

    /// Unpins removed regions without waiting for the next sweep.
    pub fn sweep_now(&self) {
        let _ = self.messages.try_send(Message::Sweep);
    }
}

impl Drop for Pinner {
    fn drop(&mut self) {
        self.closing.store(true, Relaxed);
        let _ = self.messages.send(Message::Sweep);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Held {
    pin: Arc<GuestPin>,
    region: Arc<Region>,
    index: usize,
    idle_sweeps: u32,
}

struct Pins {
    pinning: Arc<Pinning>,
    grace: Arc<Grace>,
    held: Vec<Held>,
    /// Windows that asked in vain. They may ask again after the next sweep.
    asked: Vec<(Arc<Region>, usize)>,
}

/// Replaces the window's pin for `slot`.
fn publish(
    window: &Window,
    slot: &Arc<OpenDevice>,
    pin: Option<Arc<GuestPin>>,
) -> Retired<Vec<Arc<GuestPin>>> {
    let old = window.pins.snapshot().unwrap_or_default();
    let others = old.iter().filter(|other| !Arc::ptr_eq(&other.slot, slot)).cloned();
    let pins: Vec<_> = others.chain(pin).collect();
    window.pins.replace((!pins.is_empty()).then(|| Arc::new(pins)))
}

impl Pins {
    fn run(mut self, inbox: &Receiver<Message>, closing: &AtomicBool) {
        let mut swept = Instant::now();
        while !closing.load(Relaxed) {
            match inbox.recv_timeout(SWEEP.saturating_sub(swept.elapsed())) {
                Ok(Message::Pin(region, index, slot)) => self.consider(region, index, &slot),
                Ok(Message::Sweep) => self.unpin(|held| held.region.removed.load(Relaxed)),
                Err(_) => {}
            }
            if swept.elapsed() >= SWEEP {
                self.sweep();
                swept = Instant::now();
            }
        }
        self.unpin(|_| true);
    }

    fn consider(&mut self, region: Arc<Region>, index: usize, slot: &Arc<OpenDevice>) {
        match self.pin(&region, index, slot) {
            Ok(true) => return region.windows.get(index).heat.store(0, Relaxed),
            Ok(false) => {}
            Err(why) => {
                if self.pinning.refusal.lock().replace(why.clone()).is_none() {
                    crate::throttled_log::warn_throttled!(
                        "guest memory is staged, not pinned: {why}"
                    );
                }
            }
        }
        self.asked.push((region, index));
    }

    /// Whether the window has a new pin.
    fn pin(
        &mut self,
        region: &Arc<Region>,
        index: usize,
        slot: &Arc<OpenDevice>,
    ) -> Result<bool, String> {
        let range = pinnable(region, index).map_err(|error| error.detail().to_owned())?;
        let window = region.windows.get(index);
        let pins = window.pins.snapshot().unwrap_or_default();
        let old = pins.iter().find(|pin| Arc::ptr_eq(&pin.slot, slot)).cloned();
        drop(pins);
        let old_len = old.as_ref().map_or(0, |old| old.range.len());
        // A stale pin waits for the sweep, which bounds how often a guest can make us unpin.
        if range.len() <= old_len || region.removed.load(Relaxed) {
            return Ok(false);
        }
        if let Some(old) = old.map(|old| Arc::as_ptr(&old)) {
            self.unpin(|held| Arc::as_ptr(&held.pin) == old);
        }
        if self.pinning.pinned() + range.len() as u64 > self.pinning.limit {
            return Err(format!("the pin limit of {} is reached", Size(self.pinning.limit)));
        }
        if PINS.load(Relaxed) >= MAX_PINS.min(slot.traits.max_pins) {
            return Err("the most pins that the process can hold are in use".into());
        }
        let pin = GuestPin::new(region, range, slot)
            .map_err(|error| format!("{}: {error}", slot.spec))?;
        PINS.fetch_add(1, Relaxed);
        self.pinning.pinned.fetch_add(pin.range.len() as u64, Relaxed);
        let pin = Arc::new(pin);
        self.grace.reclaim([publish(window, slot, Some(pin.clone()))]);
        self.held.push(Held { pin, region: region.clone(), index, idle_sweeps: 0 });
        // After growing a pin, the window waits for the sweep like one that was refused.
        Ok(old_len == 0)
    }

    fn sweep(&mut self) {
        self.unpin(|held| {
            held.idle_sweeps =
                if held.pin.used.swap(false, Relaxed) { 0 } else { held.idle_sweeps + 1 };
            held.idle_sweeps >= IDLE_SWEEPS
                || held.region.removed.load(Relaxed)
                || !held.pin.slot.holds_data()
                || !held.pin.canary.is_whole(Stamp::of(&held.region))
        });
        for (region, index) in self.asked.drain(..) {
            region.windows.get(index).heat.store(0, Relaxed);
        }
    }

    fn unpin(&mut self, unwanted: impl FnMut(&mut Held) -> bool) {
        let gone: Vec<_> = self.held.extract_if(.., unwanted).collect();
        let unpublish =
            |held: &Held| publish(held.region.windows.get(held.index), &held.pin.slot, None);
        self.grace.reclaim(gone.iter().map(unpublish));
        for held in gone {
            let len = held.pin.range.len() as u64;
            held.pin.slot.clone().under_watchdog(|| drop(held));
            self.pinning.pinned.fetch_sub(len, Relaxed);
            PINS.fetch_sub(1, Relaxed);
        }
    }
}
