//! One connection's state, and which queue threads it calls for.
//!
//! Nothing changes under a running thread. A message first stops the threads that it affects,
//! which finish their requests, and `reconcile` then starts those that should run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::admission::{Admission, Held, Judgement};
use super::client::Client;
use super::dirty_log::{DirtyLog, Logging, Marker};
use super::growth::Growth;
use super::kept::{Recorder, Resumed, StateRecord};
use super::unshared::Unshared;
use super::vm_name;
use super::vring::{Vring, VringState};
use super::worker::{Setup, Signals};
use crate::disk::{Attachment, Process};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner, back_off};

/// To change a region, QEMU removes it and adds it again. A request that points outside guest
/// memory waits this long for that.
const REGION_PATIENCE_NS: u64 = 2_000_000_000;
/// A thread that takes longer than this to stop may be blocked by the front end.
const SLOW_STOP: Duration = Duration::from_millis(10);

pub struct Session {
    pub attachment: Arc<Attachment>,
    pub recorder: Recorder,
    pub protocol_features: u64,
    pub memory: GuestMemory,
    pub vrings: Vec<Vring>,
    pub growth: Growth,
    pub pinner: Option<Arc<Pinner>>,
    /// The rings or the memory may have changed since the guest was last judged.
    pub has_news: bool,
    pub logging: Logging,
    pub process: Option<Process>,
    pub judgement: Judgement,
    pub held: Option<Held>,
    vm: Option<String>,
    patient_until: u64,
    /// The threads that start now take over from a process that may have been killed.
    resuming: bool,
    unshared: Option<Unshared>,
}

impl Session {
    pub fn new(
        attachment: Arc<Attachment>,
        process: Option<Process>,
        recorder: Recorder,
    ) -> Result<Self> {
        let disk = &attachment.disk;
        Ok(Self {
            vrings: disk.queues.iter().map(|_| Vring::default()).collect(),
            pinner: Pinner::start(&disk.pinning, &disk.store.grace)?.map(Arc::new),
            attachment,
            recorder,
            protocol_features: 0,
            memory: GuestMemory::default(),
            growth: Growth::default(),
            vm: process.and_then(|process| vm_name::of_process(process.pid)),
            has_news: true,
            process,
            logging: Logging::default(),
            judgement: Judgement::default(),
            held: None,
            patient_until: 0,
            resuming: false,
            unshared: None,
        })
    }

    /// The session as an earlier process left it, with its threads running again.
    pub fn resume(attachment: Arc<Attachment>, kept: Resumed) -> Result<Self> {
        let mut session = Self::new(attachment, kept.process, kept.recorder)?;
        session.protocol_features = kept.state.protocol_features;
        session.judgement = kept.state.judgement;
        // Earlier releases recorded only the admission.
        session.judgement.has_joined |= session.judgement.admission.is_served();
        if session.judgement.has_joined {
            session.attachment.rejoin();
        }
        session.logging.is_on = kept.state.is_logging;
        session.logging.log = kept.log.map(|(spec, file)| DirtyLog::map(spec, file)).transpose()?;
        session.growth.channel = kept.channel;
        session.growth.known_size = kept.state.known_size;
        for (spec, file) in kept.regions {
            session.memory.add(spec, file)?;
        }
        for (index, state) in kept.state.rings {
            session.vrings.get_mut(index).context("it has too many rings")?.state = state;
        }
        for (index, role, event) in kept.events {
            let vring = session.vrings.get_mut(index).context("it has too many rings")?;
            vring.set_event(role, Some(event));
        }
        session.mark_rings();
        if kept.is_in_message {
            // The guest will reconnect, and may be rewound or migrated before it does.
            session.note_stop()?;
            bail!("the last process ended inside a message");
        }
        // The last process may have ended between the removal of a region and its return.
        session.await_region();
        session.resuming = true;
        session.reconcile(false)?;
        session.resuming = false;
        Ok(session)
    }

    /// A kill may have come between a write to a ring and its mark in the dirty log.
    fn mark_rings(&self) {
        let Some(log) = self.logging.active() else { return };
        for vring in &self.vrings {
            let marker = Marker::new(log, &self.memory, vring.state.log_address);
            if let Some((marker, ring)) = marker.zip(vring.mapped(&self.memory)) {
                marker.used_ring(&ring);
                marker.kick_wish(&ring);
            }
        }
    }

    pub fn record(&self) -> StateRecord {
        let states = self.vrings.iter().map(|vring| vring.state).enumerate();
        StateRecord {
            protocol_features: self.protocol_features,
            judgement: self.judgement,
            is_logging: self.logging.is_on,
            known_size: self.growth.known_size,
            rings: states.filter(|(_, state)| *state != VringState::default()).collect(),
        }
    }

    /// Once the requests that were pending are done, a crash is no longer this connection's doing.
    pub fn note_if_resumed(&mut self) {
        if self.attachment.disk.replays.count() == 0 {
            self.recorder.resumed();
        }
    }

    pub fn await_region(&mut self) {
        self.patient_until = now_ns() + REGION_PATIENCE_NS;
    }

    /// Stops the threads of these rings. On return their requests have ended.
    pub fn stop(&mut self, rings: std::ops::Range<usize>) {
        self.vrings[rings.clone()].iter().for_each(Vring::ask_to_stop);
        let began = Instant::now();
        for index in rings {
            while !self.vrings[index].reap() {
                back_off(began.elapsed().as_nanos() as u64);
                if began.elapsed() > SLOW_STOP {
                    // This thread may be waiting for a move, and that for any other thread.
                    self.vrings.iter().for_each(Vring::unblock);
                }
            }
        }
    }

    pub fn stop_all(&mut self) {
        self.stop(0..self.vrings.len());
    }

    /// Frees threads that the front end has blocked, since a move may be waiting for them.
    pub fn unblock(&self) {
        self.vrings.iter().for_each(Vring::unblock);
    }

    /// Starts the threads that should run. `settled` says that the front end has gone quiet.
    pub fn reconcile(&mut self, settled: bool) -> Result<()> {
        ensure!(!self.memory.truncated(), "it has truncated its memory file");
        // A mirror may change the verdict on a guest that is not being served.
        if std::mem::take(&mut self.has_news) || !self.judgement.admission.is_served() {
            self.judge(settled)?;
            // This goes on record before any ring is served. Otherwise the next process would take
            // our own completions for signs that the guest has run on another disk.
            self.recorder.state(self.record());
        }
        let admission = self.judgement.admission;
        let may_serve = admission.is_served() || admission == Admission::Refused;
        for index in 0..self.vrings.len() {
            if self.vrings[index].wants_thread(&self.memory, may_serve) {
                self.start(index)?;
            }
        }
        self.look_for_unshared_memory();
        if self.vrings.iter().any(Vring::is_running) {
            self.growth.announce(self.attachment.disk.store.size());
        }
        Ok(())
    }

    fn look_for_unshared_memory(&mut self) {
        // The thread that met missing memory may be replaced, but the memory is still missing.
        if self.unshared == Some(Unshared::Missing) {
            return;
        }
        let found = Unshared::find(&self.memory, &self.vrings);
        if let Some(unshared) = found.filter(|_| found != self.unshared) {
            warn_throttled!("{}: {}", self.attachment.disk.name(), unshared.explain());
        }
        self.unshared = found;
    }

    fn start(&mut self, index: usize) -> Result<()> {
        let vring = &mut self.vrings[index];
        let setup = Setup {
            attachment: self.attachment.clone(),
            index,
            memory: self.memory.clone(),
            pinner: self.pinner.clone(),
            ring: vring.state.spec,
            log: self.logging.active().cloned(),
            log_address: vring.state.log_address,
            kick: vring.kick.clone(),
            call: vring.call.clone(),
            error: vring.error.clone(),
            refused: self.judgement.admission == Admission::Refused,
            patient_until: self.patient_until,
            signals: Arc::new(Signals::new()?),
        };
        let replay = if self.resuming { self.attachment.disk.replays.begin() } else { None };
        Ok(vring.start(setup, replay)?)
    }

    pub fn client(&self) -> Client {
        let rings = |test: fn(&Vring) -> bool| {
            (0..self.vrings.len()).filter(|&index| test(&self.vrings[index])).collect()
        };
        Client {
            pid: self.process.map_or(0, |process| process.pid),
            vm: self.vm.clone(),
            queues: rings(Vring::is_running),
            broken_queues: rings(Vring::is_broken),
            orphaned: self.judgement.admission == Admission::Refused,
            kept: self.recorder.is_kept(),
            problem: self.unshared.map(Unshared::explain),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop_all();
        // The pins go before the next front end can come and count against the same limit.
        self.pinner = None;
    }
}
