//! A vring: what the front end has said of one queue in its `SET_VRING_*` messages, and the queue's
//! worker. It lasts as long as the connection. A [`Virtqueue`] is the memory that it points to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::virtqueue::{RingLayout, Virtqueue};
use super::worker::{self, Events, Setup, WorkerFlags};
use crate::disk::RingDigest;
use crate::sys::spawn;
use crate::sys::sync::Running;
use crate::transfer::GuestMemory;

/// A ring may be outside guest memory for this long, while its region is replaced.
const REGION_TIMEOUT: Duration = Duration::from_secs(3);

/// All that the next process needs to know of a vring, apart from its eventfds. How far the queue
/// has come is in the used ring.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct VringState {
    #[serde(rename = "spec")]
    pub layout: RingLayout,
    /// The index that the front end gave. See [`Virtqueue::new`] for why it is not used.
    pub base: u16,
    /// Between `SET_VRING_KICK` and `GET_VRING_BASE`.
    pub started: bool,
    pub enabled: bool,
    /// The queue stays stopped until the guest resets the device.
    pub broken: bool,
    /// The used ring has been checked for earlier use. From then on it has our own completions.
    pub examined: bool,
    /// The used ring's digest when the vring stopped, until it is started and examined again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_as: Option<RingDigest>,
    /// Where the dirty log has the used ring, if the front end wants that logged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_address: Option<u64>,
}

#[derive(Default)]
pub struct Vring {
    pub state: VringState,
    pub events: Events,
    unmappable_since: Option<Instant>,
    worker: Option<(JoinHandle<()>, Arc<Setup>)>,
}

impl Vring {
    /// The virtqueue, if it is started and all in guest memory.
    pub fn mapped<'m>(&self, memory: &'m GuestMemory) -> Option<Virtqueue<'m>> {
        if self.state.started { Virtqueue::new(memory, self.state.layout) } else { None }
    }

    /// Whether the front end wants its requests served.
    pub fn is_live(&self) -> bool {
        self.state.started && self.state.enabled
    }

    /// Returns the used ring's digest now if the vring is started, and otherwise at its stop.
    pub fn digest(&self, memory: &GuestMemory) -> Option<RingDigest> {
        if !self.state.started {
            return self.state.left_as;
        }
        let address = memory.guest_address_of(self.state.layout.used)?;
        Some(RingDigest::new(address, &self.mapped(memory)?.completions()))
    }

    /// The worker must have ended. After this we may not read the rings.
    pub fn set_stopped(&mut self, memory: &GuestMemory) {
        self.state.left_as = self.digest(memory);
        // A ring that was served and cannot be read stays examined, which says that it is lost.
        self.state.examined &= self.state.left_as.is_none();
        self.state.started = false;
        self.state.broken = false;
    }

    /// A ring that stays outside guest memory gets a worker too, only to report that. Signalling an
    /// eventfd can block, so the connection's own thread never does it.
    pub fn wants_worker(&mut self, memory: &GuestMemory, is_judged: bool) -> bool {
        let waiting = self.state.started && !self.state.broken && self.worker.is_none();
        if waiting && self.mapped(memory).is_none() {
            let since = self.unmappable_since.get_or_insert_with(Instant::now);
            return since.elapsed() >= REGION_TIMEOUT;
        }
        self.unmappable_since = None;
        waiting && is_judged && self.state.enabled && self.state.examined
    }

    pub fn start_worker(&mut self, setup: Setup, replay: Option<Running>) -> std::io::Result<()> {
        let (name, setup) = (format!("queue-{}", setup.index), Arc::new(setup));
        let theirs = setup.clone();
        self.worker = Some((spawn(&name, move || worker::run(&theirs, replay))?, setup));
        Ok(())
    }

    pub fn flags(&self) -> Option<&WorkerFlags> {
        self.worker.as_ref().map(|(_, setup)| &setup.flags)
    }

    pub fn ask_to_stop(&self) {
        if let Some((_, setup)) = &self.worker {
            setup.flags.stop.store(true, Relaxed);
            setup.wake.signal();
        }
    }

    /// Collects the worker if it has ended. False while it still runs.
    pub fn reap(&mut self) -> bool {
        if let Some((thread, setup)) = self.worker.take_if(|(thread, _)| thread.is_finished()) {
            let _ = thread.join();
            self.state.broken |= setup.flags.broken.load(Relaxed);
        }
        self.worker.is_none()
    }

    /// Frees the worker if the front end has blocked it, with an eventfd that is full and blocking.
    pub fn unblock(&self) {
        let [_kick, call, error] = &self.events;
        call.iter().chain(error).for_each(|event| event.unblock());
    }

    pub fn is_broken(&self) -> bool {
        self.state.broken || self.flags().is_some_and(|flags| flags.broken.load(Relaxed))
    }

    pub fn is_running(&self) -> bool {
        self.worker.is_some() && !self.is_broken()
    }
}
