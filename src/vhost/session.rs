//! One connection's state, and which queue threads it calls for.
//!
//! Nothing changes under a running thread. A message first stops the threads that it affects,
//! which finish their requests, and `reconcile` then starts those that should run.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::ring::{Ring, RingSpec};
use super::worker::{self, Setup, Signals};
use super::{Backend, Client};
use crate::sys::event::Event;
use crate::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner};

/// A new guest is served once the front end has been quiet this long, and so has shown all rings.
pub const SETTLE: Duration = Duration::from_millis(100);

/// Whether this guest's data is on this disk.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Undecided,
    /// It was here before this connection.
    Known,
    /// It came with unused rings. A ring that starts later may still prove otherwise.
    Adopted,
    Orphaned,
}

#[derive(Default)]
pub struct Vring {
    pub spec: RingSpec,
    pub kick: Option<Arc<Event>>,
    pub call: Option<Arc<Event>>,
    pub error: Option<Arc<Event>>,
    /// Between `SET_VRING_KICK` and `GET_VRING_BASE`.
    pub started: bool,
    pub enabled: bool,
    pub broken: bool,
    pub position: u16,
    /// It has been looked at for signs of earlier use.
    examined: bool,
    unmappable_since: Option<Instant>,
    thread: Option<(JoinHandle<Option<u16>>, Arc<Signals>)>,
}

pub struct Session {
    pub backend: Arc<Backend>,
    pub features: u64,
    pub memory: GuestMemory,
    pub vrings: Vec<Vring>,
    pub patient_until: u64,
    pub pinner: Option<Arc<Pinner>>,
    standing: Standing,
    pid: u32,
    unblocked: Instant,
}

impl Session {
    pub fn new(backend: &Arc<Backend>, pid: u32) -> Result<Self> {
        Ok(Self {
            backend: backend.clone(),
            features: 0,
            memory: GuestMemory::default(),
            vrings: backend.disk.queues.iter().map(|_| Vring::default()).collect(),
            patient_until: 0,
            pinner: Pinner::start(&backend.pinning, &backend.disk.volume.grace)?.map(Arc::new),
            standing: Standing::Undecided,
            pid,
            unblocked: Instant::now(),
        })
    }

    /// Whether a guest has been served on this connection.
    pub fn served(&self) -> bool {
        matches!(self.standing, Standing::Known | Standing::Adopted)
    }

    /// Stops the threads of these rings. On return their requests have ended.
    pub fn stop(&mut self, rings: std::ops::Range<usize>) {
        for (_, signals) in self.vrings[rings.clone()].iter().filter_map(|it| it.thread.as_ref()) {
            signals.stop.store(true, Relaxed);
            signals.wake.signal();
        }
        for index in rings {
            let Some((thread, signals)) = self.vrings[index].thread.take() else { continue };
            let began = Instant::now();
            while !thread.is_finished() {
                crate::transfer::back_off(began.elapsed().as_nanos() as u64);
                self.unblock();
            }
            let vring = &mut self.vrings[index];
            vring.position = thread.join().ok().flatten().unwrap_or(vring.position);
            vring.broken |= signals.broken.load(Relaxed);
        }
    }

    /// A front end can block a thread by filling an event and making it blocking. Moves and other
    /// queues may be waiting for that thread, so it is freed every second.
    fn unblock(&mut self) {
        if self.unblocked.elapsed() >= Duration::from_secs(1) {
            let events = self.vrings.iter().flat_map(|vring| [&vring.call, &vring.error]);
            events.flatten().for_each(|event| event.unblock());
            self.unblocked = Instant::now();
        }
    }

    /// A ring may be outside guest memory for a moment, while its region is replaced.
    fn report_unmappable(&mut self) {
        for (index, vring) in self.vrings.iter_mut().enumerate() {
            if !vring.started || vring.broken || Ring::new(&self.memory, vring.spec).is_some() {
                vring.unmappable_since = None;
            } else if vring.unmappable_since.get_or_insert_with(Instant::now).elapsed().as_secs()
                >= 3
            {
                let name = &self.backend.name;
                warn_throttled!(
                    "{name}: queue {index} is stopped: its ring is not in guest memory"
                );
                vring.broken = true;
                vring.error.iter().for_each(|error| error.signal());
            }
        }
    }

    pub fn stop_all(&mut self) {
        self.stop(0..self.vrings.len());
    }

    /// Starts the threads that should run. `settled` says that the front end has gone quiet.
    /// True if a new guest is waiting for that.
    pub fn reconcile(&mut self, settled: bool) -> Result<bool> {
        ensure!(!self.memory.truncated(), "it has truncated its memory file");
        self.unblock();
        self.judge(settled)?;
        self.report_unmappable();
        let wanted = |vring: &Vring| {
            vring.started && vring.enabled && !vring.broken && vring.thread.is_none()
        };
        let waiting = self.standing == Standing::Undecided
            && self.vrings.iter().any(|it| it.examined && wanted(it));
        for index in 0..self.vrings.len() {
            let vring = &self.vrings[index];
            if self.standing != Standing::Undecided && vring.examined && wanted(vring) {
                self.start(index)?;
            }
        }
        let rings = |test: fn(&Vring) -> bool| {
            (0..self.vrings.len()).filter(|&it| test(&self.vrings[it])).collect()
        };
        *self.backend.client.lock() = Some(Client {
            pid: self.pid,
            queues: rings(|vring| vring.thread.is_some() && !vring.is_broken()),
            broken_queues: rings(Vring::is_broken),
            orphaned: self.standing == Standing::Orphaned,
        });
        Ok(waiting)
    }

    fn judge(&mut self, settled: bool) -> Result<()> {
        let (backend, mut used) = (self.backend.clone(), false);
        if !self.served() && !self.vrings.iter().any(|vring| vring.started) {
            // A pause looks the same as a reset, but after it the rings show their use again.
            self.standing = Standing::Undecided;
            self.vrings.iter_mut().for_each(|vring| vring.examined = false);
        }
        for vring in self.vrings.iter_mut().filter(|vring| vring.started && !vring.examined) {
            if let Some(ring) = Ring::new(&self.memory, vring.spec) {
                used |= ring.shows_use();
                vring.examined = true;
            }
        }
        let examined = || self.vrings.iter().filter(|vring| vring.examined).count();
        match self.standing {
            Standing::Undecided if examined() == 0 => {}
            Standing::Undecided if backend.guests.knows(&self.memory) => {
                self.standing = Standing::Known
            }
            Standing::Undecided | Standing::Adopted if used => {
                self.stop_all();
                self.standing = Standing::Orphaned;
                backend.guests.disown(&self.memory)?;
                warn_throttled!(
                    "{}: a running guest has reconnected, but what it wrote was lost with an earlier \
                     daemon or a wipe. Its requests fail until it resets the device: reboot it",
                    backend.name
                );
            }
            Standing::Undecided if settled || examined() == self.vrings.len() => {
                // The last guest may have left while no serving process was there to see it.
                if backend.guests.wipe_unfinished()
                    || (backend.wipe_on_disconnect && backend.guests.any())
                {
                    backend.forget_and_wipe()?;
                }
                backend.guests.adopt(&self.memory)?;
                self.standing = Standing::Adopted;
            }
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self, index: usize) -> Result<()> {
        let vring = &mut self.vrings[index];
        // The ring's region may be on its way back.
        if Ring::new(&self.memory, vring.spec).is_none() {
            return Ok(());
        }
        let signals =
            Arc::new(Signals { stop: false.into(), wake: Event::new()?, broken: false.into() });
        let setup = Setup {
            backend: self.backend.clone(),
            index,
            memory: self.memory.clone(),
            pinner: self.pinner.clone(),
            ring: vring.spec,
            kick: vring.kick.clone(),
            call: vring.call.clone(),
            error: vring.error.clone(),
            orphaned: self.standing == Standing::Orphaned,
            patient_until: self.patient_until,
            signals: signals.clone(),
        };
        let thread = crate::sys::spawn(&format!("queue-{index}"), move || worker::run(&setup))?;
        vring.thread = Some((thread, signals));
        Ok(())
    }
}

impl Vring {
    fn is_broken(&self) -> bool {
        self.broken || self.thread.as_ref().is_some_and(|(_, signals)| signals.broken.load(Relaxed))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop_all();
        self.pinner = None;
        *self.backend.client.lock() = None;
    }
}
