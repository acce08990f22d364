//! The thread that pins what I/O touches, and unpins what is punched, idle or gone.
//!
//! Queues never wait for it. They stage what is not pinned, and a window through which enough was
//! staged has grown *hot* and asks for a pin.

mod allowance;
mod holdings;
mod pacing;
mod refusals;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use self::holdings::{Holdings, WindowRef};
use super::grace::Grace;
use super::guest::GuestMemory;
use super::open_device::OpenDevice;
use super::pin::WINDOW;
use super::region::Region;

pub use self::allowance::Pinning;

const BETWEEN_SWEEPS: Duration = Duration::from_secs(1);
/// A window asks for a pin once this much has been staged through it.
const HOT: u32 = 64 << 10;
/// The most windows that wait for an answer. Others cool down and ask later.
const MAX_ASKING: usize = 1024;
/// Once nothing has wanted a pin for this long, the windows that still wait get none. Pinning them
/// would only hold up the light load that has followed.
const LOAD_IS_OVER: Duration = Duration::from_millis(30);

enum Message {
    Pin(WindowRef, Arc<OpenDevice>),
    /// No load has asked for this one yet.
    PinAhead(WindowRef, Arc<OpenDevice>),
    RegionsChanged,
}

#[derive(Default)]
struct Shared {
    closing: AtomicBool,
    /// The windows in the inbox.
    asking: AtomicUsize,
    /// Something was staged for want of a pin since the pinner last looked.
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
    pub fn start(pinning: &Arc<Pinning>, grace: &Arc<Grace>) -> std::io::Result<Option<Self>> {
        Self::start_with(pinning, Holdings::new(pinning, grace))
    }

    /// For buffers of our own, which nobody wants back. Their pins stay however idle they are.
    pub fn start_for_own_memory(
        pinning: &Arc<Pinning>,
        grace: &Arc<Grace>,
    ) -> std::io::Result<Option<Self>> {
        let mut holdings = Holdings::new(pinning, grace);
        holdings.keeps_idle_pins = true;
        Self::start_with(pinning, holdings)
    }

    fn start_with(pinning: &Pinning, holdings: Holdings) -> std::io::Result<Option<Self>> {
        if pinning.limit == 0 {
            return Ok(None);
        }
        pinning.forget_refusal();
        let (messages, inbox) = sync_channel(MAX_ASKING);
        let shared = Arc::new(Shared::default());
        let thread = crate::sys::spawn("pinner", {
            let shared = shared.clone();
            move || run(holdings, &inbox, &shared)
        })?;
        Ok(Some(Self { messages, shared, thread: Some(thread) }))
    }

    /// Has all of `memory` pinned for `device`, without waiting for a load to ask for it.
    pub fn pin_ahead(&self, memory: &GuestMemory, device: &Arc<OpenDevice>) {
        if device.traits.pin_from.is_none() {
            return;
        }
        for region in memory.mapped_regions() {
            for index in 0..region.mapping.len().div_ceil(WINDOW) {
                // It is asking already, so a load must not make it ask again.
                region.windows.get(index).heat.store(HOT, Relaxed);
                let window = WindowRef { region: region.clone(), index };
                let _ = self.messages.send(Message::PinAhead(window, device.clone()));
            }
        }
    }

    /// Notes that `len` bytes of a window are being staged for want of a pin. It never blocks.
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
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn run(mut holdings: Holdings, inbox: &Receiver<Message>, shared: &Shared) {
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
                    holdings.consider(window, &device);
                } else {
                    window.cool();
                }
            }
            Ok(Message::PinAhead(window, device)) => holdings.consider(window, &device),
            Ok(Message::RegionsChanged) => holdings.forget_removed_regions(),
            Err(_) => {}
        }
        if swept.elapsed() >= BETWEEN_SWEEPS {
            holdings.sweep();
            swept = Instant::now();
        }
    }
    // A full inbox would keep the sender of the last message waiting.
    while inbox.try_recv().is_ok() {}
}
