//! One connection's state, and the workers that it calls for.
//!
//! Nothing changes under a running worker. A message first stops the workers that it affects, which
//! finish their requests, and [`Session::start_workers`] then starts those that should run.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use vhost::vhost_user::message::BackendReq;

use super::client::{Client, MEMORY_MISSING, SHARE_MEMORY, find_unshared_memory, vm_name};
use super::dirty_log::{DirtyLog, LogWriter};
use super::in_flight::{IN_FLIGHT, InFlightRegion};
use super::message::{VERSION, send};
use super::persist::*;
use super::vring::{Vring, VringState};
use super::worker::{Setup, WorkerFlags};
use crate::disk::Attachment;
use crate::records::Records;
use crate::sys::now_ns;
use crate::sys::sync::EventFd;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner, back_off};

/// To change a region, QEMU removes it and adds it again. A request that points outside guest
/// memory waits this long for that.
const REGION_TIMEOUT_NS: u64 = 2_000_000_000;
/// A worker that takes longer than this to stop may be blocked by the front end.
const SLOW_STOP: Duration = Duration::from_millis(10);
/// QEMU ignores a change of size while its guest is paused, so the news is repeated.
const REPEAT_SIZE: Duration = Duration::from_millis(900);

pub struct Session {
    pub attachment: Arc<Attachment>,
    pub recorder: Recorder,
    pub state: SessionState,
    pub memory: GuestMemory,
    pub vrings: Vec<Vring>,
    pub log: Option<DirtyLog>,
    /// The front end's region, or else the disk's own. `None` if the disk completes in order.
    pub in_flight: Option<InFlightRegion>,
    /// The socket on which we may send messages of our own.
    pub backend_channel: Option<UnixStream>,
    pub pinner: Option<Arc<Pinner>>,
    /// The rings or the memory may have changed since the guest was last judged.
    pub has_changed: bool,
    /// Since when the guest's requests have waited for a verdict, and whether the log has said so.
    pub waiting: Option<(Instant, bool)>,
    vm: Option<String>,
    region_deadline: u64,
    /// The size that the front end was last told of, and when.
    announced: Option<(u64, Instant)>,
    unshared_memory: Option<&'static str>,
}

impl Session {
    pub fn new(attachment: Arc<Attachment>, recorder: Recorder) -> Result<Self> {
        let disk = &attachment.disk;
        let command_line = recorder.process.map(|it| format!("/proc/{}/cmdline", it.pid));
        Ok(Self {
            vrings: disk.queues.iter().map(|_| Vring::default()).collect(),
            pinner: Pinner::start(&disk.pinning, &disk.store.grace)?.map(Arc::new),
            attachment,
            recorder,
            state: SessionState::default(),
            memory: GuestMemory::default(),
            log: None,
            in_flight: None,
            backend_channel: None,
            has_changed: true,
            waiting: None,
            vm: command_line.and_then(|path| vm_name(&std::fs::read(path).ok()?)),
            region_deadline: 0,
            announced: None,
            unshared_memory: None,
        })
    }

    /// Takes over what an earlier process had negotiated and decided.
    pub fn restore_state(&mut self, records: &mut Records) -> Result<()> {
        self.state = self.recorder.recorded.session;
        // Earlier releases recorded only the admission.
        self.state.has_joined |= self.state.admission.is_served();
        if self.state.has_joined {
            self.attachment.rejoin();
        }
        self.backend_channel = records.take_fd(CHANNEL)?.map(UnixStream::from);
        if let Some(fd) = records.take_fd(IN_FLIGHT)? {
            self.in_flight = Some(InFlightRegion::map(&fd.into())?);
        }
        if let Some((spec, Some(fd))) = records.take(LOG)? {
            self.log = Some(DirtyLog::map(spec, fd.into())?);
        }
        Ok(())
    }

    /// Takes over the guest's memory and vrings from an earlier process.
    pub fn restore_vrings(&mut self, records: &mut Records) -> Result<()> {
        for (spec, fd) in with_descriptors(records.take_folder(REGIONS))? {
            self.memory.add(spec, fd.into())?;
        }
        for &(index, state) in &self.recorder.recorded.rings {
            self.vrings.get_mut(index).context("it has too many rings")?.state = state;
        }
        for (EventRecord { ring, role }, fd) in with_descriptors(records.take_folder(EVENTS))? {
            let vring = self.vrings.get_mut(ring).context("it has too many rings")?;
            vring.events[role as usize] = Some(Arc::new(EventFd::adopt(fd)?));
        }
        // A kill may have come between a write to a used ring and its mark in the dirty log.
        for vring in &self.vrings {
            if let Some((log, virtqueue)) = self.log_writer(vring).zip(vring.mapped(&self.memory)) {
                log.mark_used_ring(&virtqueue);
                log.mark_kick_suppression(&virtqueue);
            }
        }
        Ok(())
    }

    /// Once the requests that were pending are done, a crash is not this connection's doing.
    pub fn note_if_resumed(&mut self) {
        if self.attachment.disk.replays.count() == 0 {
            self.recorder.end_resuming();
        }
    }

    pub fn name(&self) -> &str {
        self.attachment.disk.name()
    }

    pub fn persist_state(&mut self) {
        let states = self.vrings.iter().map(|vring| vring.state).enumerate();
        let rings = states.filter(|(_, state)| *state != VringState::default()).collect();
        self.recorder.state(StateRecord { session: self.state, rings });
    }

    /// The front end sends the log and turns it on in separate messages.
    pub fn active_log(&self) -> Option<&DirtyLog> {
        self.log.as_ref().filter(|_| self.state.is_logging)
    }

    pub fn log_writer(&self, vring: &Vring) -> Option<LogWriter<'_>> {
        LogWriter::new(self.active_log()?, &self.memory, vring.state.log_address)
    }

    pub fn await_region(&mut self) {
        self.region_deadline = now_ns() + REGION_TIMEOUT_NS;
    }

    /// On return the requests of these vrings have ended.
    pub fn stop_workers(&mut self, indexes: std::ops::Range<usize>) {
        self.vrings[indexes.clone()].iter().for_each(Vring::ask_to_stop);
        let began = Instant::now();
        for index in indexes {
            while !self.vrings[index].reap() {
                back_off(began.elapsed().as_nanos() as u64);
                if began.elapsed() > SLOW_STOP {
                    // The worker may be waiting for a move, and the move for any other worker.
                    self.vrings.iter().for_each(Vring::unblock);
                }
            }
        }
    }

    pub fn stop_all(&mut self) {
        self.stop_workers(0..self.vrings.len());
    }

    /// With `is_resuming`, the workers take over from a process that may have been killed.
    pub fn start_workers(&mut self, is_resuming: bool) -> Result<()> {
        let refused = self.state.admission == Admission::Refused;
        let is_judged = refused || self.state.admission.is_served();
        for index in 0..self.vrings.len() {
            if !self.vrings[index].wants_worker(&self.memory, is_judged) {
                continue;
            }
            let Vring { state, events, .. } = &self.vrings[index];
            let setup = Setup {
                attachment: self.attachment.clone(),
                index,
                memory: self.memory.clone(),
                pinner: self.pinner.clone(),
                layout: state.layout,
                log: self.active_log().cloned(),
                log_address: state.log_address,
                in_flight: self.in_flight.clone(),
                lacks_flush: self.state.lacks_flush,
                events: events.clone(),
                refused,
                region_deadline: self.region_deadline,
                flags: WorkerFlags::default(),
                wake: EventFd::new()?.into(),
            };
            let replay = if is_resuming { self.attachment.disk.replays.begin() } else { None };
            self.vrings[index].start_worker(setup, replay)?;
        }
        self.look_for_unshared_memory();
        self.announce_size();
        Ok(())
    }

    fn look_for_unshared_memory(&mut self) {
        // The worker that met missing memory may be replaced, but the memory is still missing.
        if self.unshared_memory != Some(MEMORY_MISSING) {
            let found = find_unshared_memory(&self.memory, &self.vrings);
            if let Some(problem) = found.filter(|_| found != self.unshared_memory) {
                warn_throttled!("{}: {problem}: {SHARE_MEMORY}", self.name());
            }
            self.unshared_memory = found;
        }
    }

    /// Tells the front end that the disk has grown, until it has read the configuration again.
    fn announce_size(&mut self) {
        let size = self.attachment.disk.store.size();
        if let Some(channel) = &self.backend_channel
            && size != self.state.known_size
            && self.vrings.iter().any(Vring::is_running)
            && self.announced.is_none_or(|(told, at)| told != size || at.elapsed() >= REPEAT_SIZE)
        {
            // A front end that does not read its end misses nothing but repetitions.
            let _ = send(channel, BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, &[], None);
            self.announced = Some((size, Instant::now()));
        }
    }

    pub fn client(&self) -> Client {
        Client {
            pid: self.recorder.process.map_or(0, |process| process.pid),
            vm: self.vm.clone(),
            queues: self.vrings.iter().positions(Vring::is_running).collect(),
            broken_queues: self.vrings.iter().positions(Vring::is_broken).collect(),
            orphaned: self.state.admission == Admission::Refused,
            kept: self.recorder.is_persisted(),
            problem: self.unshared_memory.map(|problem| format!("{problem}: {SHARE_MEMORY}")),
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
