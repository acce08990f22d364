//! One queue's thread: take requests, start them, reap them, tell the guest.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::Backend;
use super::chain::{Broken, walk};
use super::ring::{Ring, RingSpec};
use crate::blk::{Defect, Queue};
use crate::disk::Poll;
use crate::sys::event::Event;
use crate::sys::{now_ns, poll};
use crate::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner, back_off};
use crate::volume::Io;

/// Requests taken between two looks at the devices.
const BATCH: usize = 32;
/// Fewer are taken once they make this many jobs, so that no device idles while more are parsed.
const BATCH_JOBS: u32 = 64;
/// How long an empty ring is polled, if the last silence was short.
const POLL_NS: u64 = 100_000;
const SHORT_SILENCE_NS: u64 = 400_000;
const TRIM_NS: u64 = 250_000_000;
/// The longest sleep that nothing can cut short but a stop.
const NAP_NS: u64 = 10_000_000;

/// How the session and a thread talk.
pub struct Signals {
    pub stop: AtomicBool,
    pub wake: Event,
    pub broken: AtomicBool,
}

/// Everything that a thread runs on. When any of it changes, the thread is replaced.
pub struct Setup {
    pub backend: Arc<Backend>,
    pub index: usize,
    pub memory: GuestMemory,
    pub pinner: Option<Arc<Pinner>>,
    pub ring: RingSpec,
    /// Without one, the ring is polled.
    pub kick: Option<Arc<Event>>,
    pub call: Option<Arc<Event>>,
    pub error: Option<Arc<Event>>,
    pub orphaned: bool,
    /// To change a region, QEMU removes it and adds it again. Until this time, a request that
    /// points outside guest memory waits for that.
    pub patient_until: u64,
    pub signals: Arc<Signals>,
}

/// Serves the ring until told to stop, and returns its position once every request has ended.
pub fn run(setup: &Setup) -> Option<u16> {
    let cpus = setup.backend.cpus_for(setup.index);
    if let Some(Err(error)) = (!cpus.is_empty()).then(|| crate::sys::cpus::confine_thread(&cpus)) {
        warn_throttled!("cannot pin queue {} to its CPU: {error}", setup.index);
    }
    let mut worker = Worker::new(setup)?;
    worker.run();
    Some(worker.ring.position())
}

pub struct Worker<'m> {
    setup: &'m Setup,
    ring: Ring<'m>,
    pub queue: Queue<'m>,
    broken: bool,
    /// How long the next request has to wait, for a limit or a region.
    delay: u64,
}

impl<'m> Worker<'m> {
    pub fn new(setup: &'m Setup) -> Option<Self> {
        let disk = &setup.backend.disk;
        let io = Io::new(&disk.volume, setup.backend.engine, setup.pinner.as_deref());
        let (ring, queue) =
            (Ring::new(&setup.memory, setup.ring)?, Queue::new(disk, setup.index, io));
        Some(Self { setup, ring, queue, broken: false, delay: 0 })
    }

    fn run(&mut self) {
        // An earlier process may have died between a completion and its interrupt.
        self.interrupt();
        self.ring.want_kicks(false);
        let chosen_poll = self.setup.backend.poll.map(Poll::nanoseconds);
        let mut poll_for = chosen_poll.unwrap_or(0);
        let mut quiet_since = None;
        let mut trimmed = now_ns();
        let mut has_lanes = false;
        loop {
            let (now, stopping) = (now_ns(), self.broken || self.setup.signals.stop.load(Relaxed));
            if now - trimmed > TRIM_NS {
                (has_lanes, trimmed) = (self.queue.io.trim(), now);
            }
            if self.step(now, !stopping) {
                (quiet_since, has_lanes) = (None, true);
                continue;
            }
            let since = *quiet_since.get_or_insert(now);
            if !self.queue.is_idle() {
                back_off(now - since);
            } else if stopping {
                break;
            } else if self.delay > 0 {
                self.sleep(None, Some(self.delay.min(NAP_NS)));
            } else if now - since < poll_for.min(POLL_NS) {
                back_off(now - since);
            } else if now - since < poll_for {
                self.watch_ring(since.saturating_add(poll_for).min(now + TRIM_NS));
            } else {
                self.wait_for_kick(has_lanes);
                let was_short = now_ns() - since < SHORT_SILENCE_NS;
                poll_for = chosen_poll.unwrap_or(if was_short { POLL_NS } else { 0 });
            }
        }
        self.ring.want_kicks(true);
    }

    /// Spins until the ring shows a request, the thread is told to stop, or the clock passes
    /// `deadline`. To the devices this is a sleep, so they make ready for a lone request.
    fn watch_ring(&mut self, deadline: u64) {
        let ring = &self.ring;
        let stop = &self.setup.signals.stop;
        self.queue.io.sleep(|| {
            while !ring.has_changed() && !stop.load(Relaxed) && now_ns() < deadline {
                std::hint::spin_loop();
            }
        });
    }

    fn wait_for_kick(&mut self, has_lanes: bool) {
        self.ring.want_kicks(true);
        if self.refresh() == 0 && !self.broken {
            let kick = self.setup.kick.as_deref();
            let timeout =
                if kick.is_none() { Some(1_000_000) } else { has_lanes.then_some(TRIM_NS) };
            self.sleep(kick, timeout);
        }
        self.ring.want_kicks(false);
    }

    fn sleep(&mut self, kick: Option<&Event>, timeout_ns: Option<u64>) {
        let wake = &self.setup.signals.wake;
        let mut fds = [wake, kick.unwrap_or(wake)].map(|event| PollFd::new(event, PollFlags::IN));
        self.queue.io.sleep(|| poll(&mut fds, timeout_ns.map(Duration::from_nanos)));
        if let Some(kick) = kick.filter(|_| !fds[1].revents().is_empty()) {
            kick.clear();
        }
    }

    /// One round. True if anything happened.
    #[inline]
    pub fn step(&mut self, now: u64, admit: bool) -> bool {
        let mut progress =
            !self.setup.memory.truncated() && self.queue.resume(&mut self.ring.batch);
        let admitted = admit && !self.broken && self.admit(now);
        progress |= admitted | self.queue.reap(admitted && self.ring.pending() > 0);
        if self.setup.memory.truncated() {
            // What was read since then is not the guest's data, so nothing more is acknowledged.
            self.give_up("the front end has truncated its memory file");
            self.queue.abandon();
            progress |= self.queue.complete(|_, _| ());
        } else if self.queue.complete(|head, written| self.ring.add_used(head, written)) {
            progress = true;
            if self.ring.publish() {
                self.interrupt();
            }
        }
        progress
    }

    #[inline]
    fn refresh(&mut self) -> usize {
        self.ring.refresh().unwrap_or_else(|why| {
            self.give_up(why);
            0
        })
    }

    /// Takes a batch off the ring. True if it took any.
    #[inline]
    fn admit(&mut self, now: u64) -> bool {
        self.delay = 0;
        if !self.queue.has_room() || (self.ring.pending() == 0 && self.refresh() == 0) {
            return false;
        }
        let (memory, table, count) =
            (&self.setup.memory, self.ring.table, self.ring.pending().min(BATCH));
        if count > 1 {
            // The guest has just written these on another core, so each is a cache miss.
            (0..count).for_each(|ahead| table.prefetch_head(self.ring.head(ahead)));
            (0..count).for_each(|ahead| table.prefetch_rest(memory, self.ring.head(ahead)));
        }
        let (mut taken, mut jobs) = (0, 0);
        while taken < count && jobs < BATCH_JOBS && self.take_one(now) {
            (taken, jobs) = (taken + 1, jobs + self.queue.newest_jobs());
        }
        taken > 0
    }

    #[inline]
    fn take_one(&mut self, now: u64) -> bool {
        self.delay = self.setup.backend.disk.limiter.delay(now);
        if self.delay > 0 || !self.queue.has_room() || self.setup.memory.truncated() {
            return false;
        }
        let head = self.ring.head(0);
        let patient = now < self.setup.patient_until;
        match walk(&self.setup.memory, self.ring.table, head, &mut self.queue.chain) {
            Ok(walked) if !(patient && walked.defect == Some(Defect::Unmapped)) => {
                let defect =
                    if self.setup.orphaned { Some(Defect::Orphaned) } else { walked.defect };
                self.ring.advance();
                self.queue.take(&mut self.ring.batch, head, walked.status, defect, now);
                return true;
            }
            Err(Broken::Because(why)) => self.give_up(why),
            Err(Broken::Unmapped) if !patient => self.give_up("a chain lies outside guest memory"),
            _ => self.delay = NAP_NS,
        }
        false
    }

    fn interrupt(&self) {
        self.setup.call.iter().for_each(|call| call.signal());
    }

    #[cold]
    fn give_up(&mut self, why: &str) {
        if !std::mem::replace(&mut self.broken, true) {
            let (name, index) = (&self.setup.backend.name, self.setup.index);
            warn_throttled!("{name}: queue {index} is stopped until the guest resets it: {why}");
            self.setup.signals.broken.store(true, Relaxed);
            self.setup.error.iter().for_each(|error| error.signal());
        }
    }
}
