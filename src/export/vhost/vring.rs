//! One ring as a connection sees it: what the front end has said of it, and its thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::ring::{Ring, RingSpec};
use super::worker::{self, Setup, Signals};
use crate::disk::RingDigest;
use crate::sys::activity::Running;
use crate::sys::event::Event;
use crate::transfer::GuestMemory;

/// A ring may be outside guest memory for this long, while its region is replaced.
const REGION_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventRole {
    /// The guest has made requests available.
    Kick,
    /// We have completed requests.
    Call,
    /// We have given the ring up.
    Error,
}

/// All that the next process needs to know of a ring, apart from its events. How far the ring has
/// come is in the ring itself.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct VringState {
    pub spec: RingSpec,
    /// What the front end gave as the ring's position. See [`Ring::new`] for why it is not used.
    pub base: u16,
    /// Between `SET_VRING_KICK` and `GET_VRING_BASE`.
    pub started: bool,
    pub enabled: bool,
    /// It stays stopped until the guest resets the device.
    pub broken: bool,
    /// It has been searched for signs of earlier use. From then on it holds our own completions.
    pub examined: bool,
    /// How it stood when it was stopped, until it is started and examined again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_as: Option<RingDigest>,
    /// Where the dirty log has the used ring, if the front end wants that logged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_address: Option<u64>,
}

#[derive(Default)]
pub struct Vring {
    pub state: VringState,
    pub kick: Option<Arc<Event>>,
    pub call: Option<Arc<Event>>,
    pub error: Option<Arc<Event>>,
    unmappable_since: Option<Instant>,
    thread: Option<(JoinHandle<()>, Arc<Signals>)>,
}

impl Vring {
    pub fn set_event(&mut self, role: EventRole, event: Option<Event>) {
        let place = match role {
            EventRole::Kick => &mut self.kick,
            EventRole::Call => &mut self.call,
            EventRole::Error => &mut self.error,
        };
        *place = event.map(Arc::new);
    }

    /// The ring in guest memory, if it is started and all there.
    pub fn mapped<'m>(&self, memory: &'m GuestMemory) -> Option<Ring<'m>> {
        if self.state.started { Ring::new(memory, self.state.spec) } else { None }
    }

    /// Whether the front end wants its requests served.
    pub fn is_live(&self) -> bool {
        self.state.started && self.state.enabled
    }

    /// As it is in guest memory if it is started, and otherwise as it was left.
    pub fn digest(&self, memory: &GuestMemory) -> Option<RingDigest> {
        if !self.state.started {
            return self.state.left_as;
        }
        let address = memory.guest_address_of(self.state.spec.used)?;
        Some(RingDigest::new(address, &self.mapped(memory)?.completions()))
    }

    /// Its thread must have stopped. From here on its memory is no longer ours to read.
    pub fn leave(&mut self, memory: &GuestMemory) {
        self.state.left_as = self.digest(memory);
        // A ring that was served and cannot be read stays examined, which says that it is lost.
        self.state.examined &= self.state.left_as.is_none();
        self.state.started = false;
        self.state.broken = false;
    }

    /// Whether a thread should be started. `may_serve` says that the guest has been judged.
    ///
    /// A ring that stays outside guest memory gets a thread too, only to report that. Signalling
    /// an event can block, so the connection's own thread never does it.
    pub fn wants_thread(&mut self, memory: &GuestMemory, may_serve: bool) -> bool {
        let waiting = self.state.started && !self.state.broken && self.thread.is_none();
        if waiting && self.mapped(memory).is_none() {
            let since = self.unmappable_since.get_or_insert_with(Instant::now);
            return since.elapsed() >= REGION_PATIENCE;
        }
        self.unmappable_since = None;
        waiting && may_serve && self.state.enabled && self.state.examined
    }

    pub fn start(&mut self, setup: Setup, replay: Option<Running>) -> std::io::Result<()> {
        let signals = setup.signals.clone();
        let name = format!("queue-{}", setup.index);
        self.thread =
            Some((crate::sys::spawn(&name, move || worker::run(&setup, replay))?, signals));
        Ok(())
    }

    pub fn signals(&self) -> Option<&Signals> {
        self.thread.as_ref().map(|(_, signals)| &**signals)
    }

    pub fn ask_to_stop(&self) {
        if let Some(signals) = self.signals() {
            signals.stop.store(true, Relaxed);
            signals.wake.signal();
        }
    }

    /// Collects the thread if it has ended. False while it still runs.
    pub fn reap(&mut self) -> bool {
        if let Some((thread, signals)) = self.thread.take_if(|(thread, _)| thread.is_finished()) {
            let _ = thread.join();
            self.state.broken |= signals.broken.load(Relaxed);
        }
        self.thread.is_none()
    }

    /// Frees the thread if the front end has blocked it, by filling an event and making it blocking.
    pub fn unblock(&self) {
        for event in [&self.call, &self.error].into_iter().flatten() {
            event.unblock();
        }
    }

    pub fn is_broken(&self) -> bool {
        self.state.broken || self.signals().is_some_and(|signals| signals.broken.load(Relaxed))
    }

    pub fn is_running(&self) -> bool {
        self.thread.is_some() && !self.is_broken()
    }
}
