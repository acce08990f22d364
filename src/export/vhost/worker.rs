//! One queue's thread: take requests, start them, reap them, tell the guest.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::chain::{Broken, walk};
use super::dirty_log::{DirtyLog, Marker};
use super::ring::{Ring, RingSpec};
use crate::disk::{
    Attachment, BATCH, BATCH_JOBS, MAX_IN_FLIGHT, NAP_NS, Pace, Pause, move_to_cpus,
};
use crate::export::blk::{Defect, Queue};
use crate::store::Io;
use crate::sys::activity::Running;
use crate::sys::event::Event;
use crate::sys::{now_ns, poll};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, Pinner, back_off};

/// How the session and a thread talk.
pub struct Signals {
    /// The session sets this, and then signals `wake`.
    pub stop: AtomicBool,
    pub wake: Event,
    /// The thread has given the ring up.
    pub broken: AtomicBool,
    pub saw_unshared_memory: AtomicBool,
    pub was_kicked: AtomicBool,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            stop: AtomicBool::new(false),
            wake: Event::new()?,
            broken: AtomicBool::new(false),
            saw_unshared_memory: AtomicBool::new(false),
            was_kicked: AtomicBool::new(false),
        })
    }
}

/// Everything that a thread runs on. When any of it changes, the thread is replaced.
pub struct Setup {
    pub attachment: Arc<Attachment>,
    pub index: usize,
    pub memory: GuestMemory,
    pub pinner: Option<Arc<Pinner>>,
    pub ring: RingSpec,
    /// While the front end wants to know what we write, and where it has the used ring in that log.
    pub log: Option<DirtyLog>,
    pub log_address: Option<u64>,
    /// Without one, the ring is polled.
    pub kick: Option<Arc<Event>>,
    pub call: Option<Arc<Event>>,
    pub error: Option<Arc<Event>>,
    /// The guest's data is not on this disk, so every request fails.
    pub refused: bool,
    /// To change a region, QEMU removes it and adds it again. Until this time, a request that
    /// points outside guest memory waits for that.
    pub patient_until: u64,
    pub signals: Arc<Signals>,
}

impl Setup {
    /// Stops the ring until the guest resets the device, and tells the front end.
    #[cold]
    fn report_broken(&self, why: &str) {
        let name = self.attachment.disk.name();
        warn_throttled!("{name}: queue {} is stopped until the guest resets it: {why}", self.index);
        self.signals.broken.store(true, Relaxed);
        if let Some(error) = &self.error {
            error.signal();
        }
    }
}

/// Serves the ring until told to stop, and returns once every request has ended. With `replay`, it
/// first does again what the last process may have had in flight.
pub fn run(setup: &Setup, replay: Option<Running>) {
    move_to_cpus(&setup.attachment.disk, setup.index);
    match Worker::new(setup) {
        Some(mut worker) => worker.run(replay),
        None => {
            setup.signals.saw_unshared_memory.store(true, Relaxed);
            setup.report_broken("its ring is not in guest memory");
        }
    }
}

pub struct Worker<'m> {
    setup: &'m Setup,
    ring: Ring<'m>,
    pub queue: Queue<'m>,
    marker: Option<Box<Marker<'m>>>,
    broken: bool,
    heeds_limits: bool,
    pace: Pace,
    /// How long the next request has to wait, for a limit or a region.
    delay: u64,
}

impl<'m> Worker<'m> {
    pub fn new(setup: &'m Setup) -> Option<Self> {
        let ring = Ring::new(&setup.memory, setup.ring)?;
        let disk = &setup.attachment.disk;
        let io = Io::new(&disk.store, disk.settings.engine, setup.pinner.as_deref());
        let queue = Queue::new(&setup.attachment, setup.index, io);
        let marker =
            setup.log.as_ref().and_then(|log| Marker::new(log, &setup.memory, setup.log_address));
        Some(Self {
            setup,
            ring,
            queue,
            marker,
            broken: false,
            heeds_limits: true,
            pace: Pace::new(disk),
            delay: 0,
        })
    }

    fn run(&mut self, replay: Option<Running>) {
        // An earlier process may have died between a completion and its interrupt.
        self.interrupt();
        self.want_kicks(false);
        if let Some(_until_done) = replay {
            self.replay();
        }
        loop {
            let now = now_ns();
            let stopping = self.broken || self.setup.signals.stop.load(Relaxed);
            self.pace.trim_if_due(now, self.queue.io());
            if self.step(now, !stopping) {
                self.pace.note_progress();
            } else if !self.queue.is_idle() {
                self.pace.wait_for_devices(now);
            } else if stopping {
                break;
            } else {
                match self.pace.pause(now, self.delay) {
                    Pause::Over => {}
                    Pause::Nap(time) => self.sleep(None, Some(time)),
                    Pause::Watch(deadline) => self.watch_ring(deadline),
                    Pause::Sleep(timeout) => self.wait_for_kick(timeout),
                }
            }
        }
        self.want_kicks(true);
    }

    /// Completes the requests that the last process may have begun, since a kill can leave a sector
    /// half written. They were admitted then, so neither a limit nor a stop holds them back.
    fn replay(&mut self) {
        let start = self.ring.position();
        let count = self.refresh().min(MAX_IN_FLIGHT);
        let mut last_progress = now_ns();
        self.heeds_limits = self.setup.attachment.disk.limiter.is_suspended();
        // A delay here is a wait for a region, which cannot come until this thread has stopped.
        while usize::from(self.ring.position().wrapping_sub(start)) < count
            && !self.broken
            && self.delay == 0
        {
            let now = now_ns();
            self.pace.trim_if_due(now, self.queue.io());
            if self.step(now, true) {
                last_progress = now;
            } else {
                back_off(now - last_progress);
            }
        }
        self.heeds_limits = true;
    }

    /// Spins until the ring shows a request, the thread is told to stop, or the clock passes
    /// `deadline`. The devices stay ready for a lone request meanwhile.
    fn watch_ring(&mut self, deadline: u64) {
        let ring = &self.ring;
        let stop = &self.setup.signals.stop;
        self.queue.io().watch(|| ring.has_changed() || stop.load(Relaxed) || now_ns() >= deadline);
    }

    fn wait_for_kick(&mut self, timeout: Option<u64>) {
        self.want_kicks(true);
        if self.refresh() == 0 && !self.broken {
            let kick = self.setup.kick.as_deref();
            self.sleep(kick, if kick.is_none() { Some(1_000_000) } else { timeout });
        }
        self.want_kicks(false);
        self.pace.woke();
    }

    fn sleep(&mut self, kick: Option<&Event>, timeout_ns: Option<u64>) {
        let wake = &self.setup.signals.wake;
        let mut fds = [wake, kick.unwrap_or(wake)].map(|event| PollFd::new(event, PollFlags::IN));
        self.queue.io().sleep(|| poll(&mut fds, timeout_ns.map(Duration::from_nanos)));
        if let Some(kick) = kick.filter(|_| !fds[1].revents().is_empty()) {
            kick.clear();
            self.setup.signals.was_kicked.store(true, Relaxed);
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
        } else {
            progress |= self.complete();
        }
        progress
    }

    /// Gives the guest the requests that have ended. True if there were any.
    #[inline]
    fn complete(&mut self) -> bool {
        let has_completed = self.queue.complete(|head, written| {
            if let Some(marker) = &mut self.marker {
                marker.request(&self.ring, head);
            }
            self.ring.add_used(head, written);
        });
        if has_completed {
            let wants_interrupt = self.ring.publish();
            if let Some(marker) = &self.marker {
                marker.used_ring(&self.ring);
            }
            if wants_interrupt {
                self.interrupt();
            }
        }
        has_completed
    }

    fn want_kicks(&mut self, wanted: bool) {
        self.ring.want_kicks(wanted);
        if let Some(marker) = &self.marker {
            marker.kick_wish(&self.ring);
        }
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
        let memory = &self.setup.memory;
        let table = self.ring.table;
        let count = self.ring.pending().min(BATCH);
        if count > 1 {
            // The guest has just written these on another core, so each is a cache miss.
            (0..count).for_each(|ahead| table.prefetch_head(self.ring.head(ahead)));
            (0..count).for_each(|ahead| table.prefetch_rest(memory, self.ring.head(ahead)));
            (0..count).for_each(|ahead| table.prefetch_pin(memory, self.ring.head(ahead)));
        }
        let mut taken = 0;
        let mut jobs = 0;
        while taken < count && jobs < BATCH_JOBS && self.take_one(now) {
            taken += 1;
            jobs += self.queue.newest_jobs();
        }
        taken > 0
    }

    #[inline]
    fn take_one(&mut self, now: u64) -> bool {
        if self.heeds_limits {
            let disk = &self.setup.attachment.disk;
            self.delay = disk.limiter.delay(now);
            if let Some(mirror) = disk.write_observer() {
                self.delay = self.delay.max(mirror.delay(now));
            }
        }
        if self.delay > 0 || !self.queue.has_room() || self.setup.memory.truncated() {
            return false;
        }
        let head = self.ring.head(0);
        let walked = walk(&self.setup.memory, self.ring.table, head, &mut self.queue.chain);
        let is_unmapped = match &walked {
            Ok(walked) => walked.defect == Some(Defect::Unmapped),
            Err(broken) => *broken == Broken::Unmapped,
        };
        if is_unmapped {
            if now < self.setup.patient_until {
                self.delay = NAP_NS;
                return false;
            }
            self.setup.signals.saw_unshared_memory.store(true, Relaxed);
        }
        match walked {
            Ok(walked) => {
                let defect = if self.setup.refused { Some(Defect::Refused) } else { walked.defect };
                self.ring.advance();
                self.queue.take(&mut self.ring.batch, head, walked.status, defect, now);
                return true;
            }
            Err(Broken::Because(why)) => self.give_up(why),
            Err(Broken::Unmapped) => self.give_up("a chain lies outside guest memory"),
        }
        false
    }

    fn interrupt(&self) {
        if let Some(call) = &self.setup.call {
            call.signal();
        }
    }

    #[cold]
    fn give_up(&mut self, why: &str) {
        if !self.broken {
            self.broken = true;
            self.setup.report_broken(why);
        }
    }
}
