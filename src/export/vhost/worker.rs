//! One queue's thread. Each [`Worker::step`] takes a batch of requests from the available ring and
//! starts them, reaps the devices' jobs, and puts the requests that have ended in the used ring.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::dirty_log::{DirtyLog, LogWriter};
use super::in_flight::{InFlightLog, InFlightRegion};
use super::virtqueue::{Broken, RingLayout, Virtqueue, Walked, walk};
use crate::disk::{self, Attachment, BATCH, BATCH_JOBS, IdlePolicy, MAX_IN_FLIGHT, NAP_NS, Pause};
use crate::export::blk::{Defect, Queue};
use crate::store::Io;
use crate::sys::sync::{EventFd, Running};
use crate::sys::{now_ns, poll};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner, back_off};

/// How the session and a worker talk.
#[derive(Default)]
pub struct WorkerFlags {
    /// The session sets this, and then signals [`Setup::wake`].
    pub stop: AtomicBool,
    /// The worker has given the queue up.
    pub broken: AtomicBool,
    pub saw_unshared_memory: AtomicBool,
    pub was_kicked: AtomicBool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventRole {
    /// The guest has made requests available.
    Kick,
    /// We have completed requests.
    Call,
    /// We have given the queue up.
    Error,
}

/// A vring's eventfds, by [`EventRole`]. Without one for kicks, the available ring is polled.
pub type Events = [Option<Arc<EventFd>>; 3];

/// Everything that a worker runs on. When any of it changes, the worker is replaced.
pub struct Setup {
    pub attachment: Arc<Attachment>,
    pub index: usize,
    pub memory: GuestMemory,
    pub pinner: Option<Arc<Pinner>>,
    pub layout: RingLayout,
    /// The dirty log, while it is on, and the address that the used ring has in it.
    pub log: Option<DirtyLog>,
    pub log_address: Option<u64>,
    /// Only for a disk that completes out of order.
    pub in_flight: Option<InFlightRegion>,
    /// The guest has not negotiated flushes.
    pub lacks_flush: bool,
    pub events: Events,
    /// The guest's data is not on this disk, so every request fails.
    pub refused: bool,
    /// To change a region, QEMU removes it and adds it again. Until this time, a request that
    /// points outside guest memory waits for that.
    pub region_deadline: u64,
    pub flags: WorkerFlags,
    /// Wakes the worker, for a stop or at the end of a job on the disk's file.
    pub wake: Arc<EventFd>,
}

impl Setup {
    /// Stops the queue until the guest resets the device, and tells the front end.
    #[cold]
    fn report_broken(&self, why: &str) {
        let name = self.attachment.disk.name();
        warn_throttled!("{name}: queue {} is stopped until the guest resets it: {why}", self.index);
        self.flags.broken.store(true, Relaxed);
        self.signal(EventRole::Error);
    }

    fn signal(&self, role: EventRole) {
        if let Some(event) = &self.events[role as usize] {
            event.signal();
        }
    }
}

/// Serves the queue until told to stop, and returns once every request has ended. With `replay`, it
/// first does again what the last process may have had in flight.
pub fn run(setup: &Setup, replay: Option<Running>) {
    disk::move_to_cpus(&setup.attachment.disk, setup.index);
    let Some(mut worker) = Worker::new(setup) else {
        setup.flags.saw_unshared_memory.store(true, Relaxed);
        return setup.report_broken("its ring is not in guest memory");
    };
    worker.run(replay);
}

pub struct Worker<'m> {
    setup: &'m Setup,
    virtqueue: Virtqueue<'m>,
    pub queue: Queue<'m>,
    log: Option<Box<LogWriter<'m>>>,
    in_flight: Option<Box<InFlightLog<'m>>>,
    broken: bool,
    is_limited: bool,
    idle: IdlePolicy,
    /// How long the next request has to wait, for a limit or a region.
    delay: u64,
}

impl<'m> Worker<'m> {
    pub fn new(setup: &'m Setup) -> Option<Self> {
        let (disk, memory) = (&setup.attachment.disk, &setup.memory);
        let virtqueue = Virtqueue::new(memory, setup.layout)?;
        let mut io = Io::new(&disk.store, disk.settings.engine, setup.pinner.as_deref());
        io.wake_by(&setup.wake);
        if setup.lacks_flush {
            io.make_writes_durable();
        }
        let log = setup.log.as_ref().and_then(|log| LogWriter::new(log, memory, setup.log_address));
        let in_flight = setup.in_flight.as_ref().and_then(|region| region.of_queue(setup.index));
        Some(Self {
            setup,
            virtqueue,
            queue: Queue::new(&setup.attachment, setup.index, io),
            log: log.map(Box::new),
            in_flight: in_flight.map(Box::new),
            broken: false,
            is_limited: true,
            idle: IdlePolicy::new(disk),
            delay: 0,
        })
    }

    fn run(&mut self, replay: Option<Running>) {
        // An earlier process may have died between a completion and its interrupt.
        self.setup.signal(EventRole::Call);
        self.want_kicks(false);
        if let Some(Err(why)) = self.in_flight.as_mut().map(|it| it.recover(&mut self.virtqueue)) {
            self.give_up(why);
        }
        if let Some(_until_done) = replay {
            self.replay();
        }
        let stop = &self.setup.flags.stop;
        loop {
            let now = now_ns();
            let stopping = self.broken || stop.load(Relaxed);
            self.idle.trim_if_due(now, &mut self.queue.requests.io);
            if self.step(now, !stopping) {
                self.idle.note_progress();
            } else if !self.queue.requests.is_idle() {
                self.wait_for_requests(now, stopping);
            } else if stopping {
                break;
            } else {
                match self.idle.pause(now, self.delay) {
                    Pause::Over => {}
                    Pause::Nap(time) => self.sleep(None, Some(time)),
                    // The devices stay ready for a lone request while this spins.
                    Pause::Watch(deadline) => self.queue.requests.io.watch(|| {
                        self.virtqueue.has_changed() || stop.load(Relaxed) || now_ns() >= deadline
                    }),
                    Pause::Sleep(timeout) => self.wait_for_kick(timeout),
                }
            }
        }
        self.want_kicks(true);
    }

    /// A file may take long, so the thread sleeps for it, and still wakes for new requests.
    #[inline]
    fn wait_for_requests(&mut self, now: u64, is_stopping: bool) {
        if !self.queue.requests.waits_only_for_file() {
            return self.idle.wait_for_devices(now);
        }
        match self.idle.pause(now, self.delay) {
            Pause::Over => {}
            Pause::Watch(_) => std::hint::spin_loop(),
            Pause::Sleep(timeout) if !is_stopping && self.queue.requests.has_room() => {
                self.wait_for_kick(timeout)
            }
            Pause::Sleep(_) | Pause::Nap(_) => self.sleep(None, Some(NAP_NS)),
        }
    }

    /// Completes the requests that the last process may have begun, since a kill can leave a sector
    /// half written. They passed the limits then, so neither a limit nor a stop holds them back.
    fn replay(&mut self) {
        let start = self.virtqueue.used_index();
        let unfinished = self.in_flight.as_ref().map_or(0, |it| it.unfinished.len());
        let count = (self.refresh() + unfinished).min(MAX_IN_FLIGHT);
        let mut last_progress = now_ns();
        self.is_limited = self.setup.attachment.disk.limiter.is_suspended();
        let done = |virtqueue: &Virtqueue| usize::from(virtqueue.used_index().wrapping_sub(start));
        // A delay here is a wait for a region, which cannot come until this thread has stopped.
        while done(&self.virtqueue) < count && !self.broken && self.delay == 0 {
            let now = now_ns();
            self.idle.trim_if_due(now, &mut self.queue.requests.io);
            if self.step(now, true) {
                last_progress = now;
            } else {
                back_off(now - last_progress);
            }
        }
        self.is_limited = true;
    }

    fn wait_for_kick(&mut self, timeout: Option<u64>) {
        self.want_kicks(true);
        if self.refresh() == 0 && !self.broken {
            let kick = self.setup.events[EventRole::Kick as usize].as_deref();
            self.sleep(kick, if kick.is_none() { Some(1_000_000) } else { timeout });
        }
        self.want_kicks(false);
        self.idle.woke();
    }

    fn sleep(&mut self, kick: Option<&EventFd>, timeout_ns: Option<u64>) {
        let wake = &*self.setup.wake;
        let mut fds = [wake, kick.unwrap_or(wake)].map(|event| PollFd::new(event, PollFlags::IN));
        self.queue.requests.io.sleep(|| poll(&mut fds, timeout_ns.map(Duration::from_nanos)));
        if !fds[0].revents().is_empty() {
            wake.clear();
        }
        if let Some(kick) = kick.filter(|_| !fds[1].revents().is_empty()) {
            kick.clear();
            self.setup.flags.was_kicked.store(true, Relaxed);
        }
    }

    /// One round. True if anything happened.
    #[inline]
    pub fn step(&mut self, now: u64, may_take: bool) -> bool {
        let memory = &self.setup.memory;
        let mut progress = !memory.truncated() && self.queue.resume(&mut self.virtqueue.batch);
        let took = may_take && !self.broken && self.take_batch(now);
        progress |= took | self.queue.requests.reap(took && self.virtqueue.pending() > 0);
        if memory.truncated() {
            // What was read since then is not the guest's data, so nothing more is acknowledged.
            self.give_up("the front end has truncated its memory file");
            self.queue.requests.abandon();
            progress |= self.queue.complete(|_, _| ());
        } else {
            progress |= self.complete();
        }
        progress
    }

    /// Gives the guest the requests that have ended. True if there were any.
    #[inline]
    fn complete(&mut self) -> bool {
        let has_completed = self.queue.complete(|head, written| {
            if let Some(log) = &mut self.log {
                log.mark_request(&self.virtqueue, head);
            }
            self.virtqueue.add_used(head, written);
        });
        if has_completed {
            let wants_interrupt = self.virtqueue.publish();
            if let Some(in_flight) = &mut self.in_flight {
                in_flight.note_completions(&self.virtqueue);
            }
            if let Some(log) = &self.log {
                log.mark_used_ring(&self.virtqueue);
            }
            if wants_interrupt {
                self.setup.signal(EventRole::Call);
            }
        }
        has_completed
    }

    fn want_kicks(&mut self, wanted: bool) {
        self.virtqueue.want_kicks(wanted);
        if let Some(log) = &self.log {
            log.mark_kick_suppression(&self.virtqueue);
        }
    }

    #[inline]
    fn refresh(&mut self) -> usize {
        self.virtqueue.refresh().unwrap_or_else(|why| {
            self.give_up(why);
            0
        })
    }

    /// True if it took any request.
    #[inline]
    fn take_batch(&mut self, now: u64) -> bool {
        self.delay = 0;
        if let Some(&head) = self.in_flight.as_ref().and_then(|it| it.unfinished.last()) {
            return self.take_unfinished(head, now);
        }
        let has_room = self.queue.requests.has_room();
        if !has_room || (self.virtqueue.pending() == 0 && self.refresh() == 0) {
            return false;
        }
        let (memory, table) = (&self.setup.memory, self.virtqueue.table);
        let count = self.virtqueue.pending().min(BATCH);
        if count > 1 {
            // The guest has just written these on another core, so each is a cache miss.
            (0..count).for_each(|ahead| table.prefetch_head(self.virtqueue.head(ahead)));
            (0..count).for_each(|ahead| table.prefetch_rest(memory, self.virtqueue.head(ahead)));
            (0..count).for_each(|ahead| table.prefetch_pin(memory, self.virtqueue.head(ahead)));
        }
        let (mut taken, mut jobs) = (0, 0);
        while taken < count && jobs < BATCH_JOBS {
            let head = self.virtqueue.head(0);
            if !self.take_one(head, now) {
                break;
            }
            self.virtqueue.advance();
            if let Some(in_flight) = &self.in_flight {
                in_flight.set(head, true);
            }
            taken += 1;
            jobs += self.queue.requests.newest_jobs();
        }
        taken > 0
    }

    /// Takes the last of the requests that an earlier process had in flight.
    #[cold]
    fn take_unfinished(&mut self, head: u16, now: u64) -> bool {
        let is_taken = self.take_one(head, now);
        if is_taken && let Some(in_flight) = &mut self.in_flight {
            in_flight.unfinished.pop();
        }
        is_taken
    }

    #[inline(always)]
    fn take_one(&mut self, head: u16, now: u64) -> bool {
        if self.is_limited {
            let disk = &self.setup.attachment.disk;
            self.delay = disk.limiter.delay(now);
            if let Some(observer) = disk.write_observer() {
                self.delay = self.delay.max(observer.delay(now));
            }
        }
        if self.delay > 0 || !self.queue.requests.has_room() || self.setup.memory.truncated() {
            return false;
        }
        let (memory, table) = (&self.setup.memory, self.virtqueue.table);
        let walked = walk(memory, table, head, &mut self.queue.chain, |_, _| ());
        if let Ok(Walked { defect: Some(Defect::Unmapped), .. }) | Err(Broken::Unmapped) = walked {
            if now < self.setup.region_deadline {
                self.delay = NAP_NS;
                return false;
            }
            self.setup.flags.saw_unshared_memory.store(true, Relaxed);
        }
        match walked {
            Ok(walked) => {
                let defect = if self.setup.refused { Some(Defect::Refused) } else { walked.defect };
                self.queue.start(&mut self.virtqueue.batch, head, walked.status, defect, now);
                return true;
            }
            Err(Broken::Because(why)) => self.give_up(why),
            Err(Broken::Unmapped) => self.give_up("a chain lies outside guest memory"),
        }
        false
    }

    #[cold]
    fn give_up(&mut self, why: &str) {
        if !std::mem::replace(&mut self.broken, true) {
            self.setup.report_broken(why);
        }
    }
}
