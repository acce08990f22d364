//! One queue's thread: take the kernel's requests, start them, reap them, answer them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::abi::*;
use super::buffers::Buffers;
use super::channel::{Channel, Descriptor, Descriptors};
use super::rings::DEPTH;
use crate::disk::{Attachment, BATCH, BATCH_JOBS, Disk, Operation, Pace, Pause, Requests};
use crate::store::{Io, Range};
use crate::sys::activity::Running;
use crate::sys::event::Event;
use crate::sys::{now_ns, poll};
use crate::transfer::{Batch, Data};

pub const SECTOR: u64 = 512;

/// What a device's threads are told. None of it is ever taken back.
pub struct Signals {
    /// The device is being stopped. The kernel waits for the requests that it has handed over, so no
    /// limit holds them back. Then it aborts every tag.
    pub drain: AtomicBool,
    /// Finish what has been started, and leave the rest to the next process.
    pub leave: AtomicBool,
    /// It is signalled after `leave` has been set.
    pub wake: Event,
}

/// All of a queue that is ready before the kernel hears of it.
pub struct Worker<'m> {
    disk: &'m Disk,
    queue: u16,
    buffers: &'m Buffers,
    signals: &'m Signals,
    descriptors: Descriptors,
    /// A request is answered by its tag.
    requests: Requests<'m, u16>,
    /// What is left of the newest request's buffer.
    data: Data<'m>,
    batch: Batch,
    pace: Pace,
    /// How long the next request has to wait for a limit.
    delay: u64,
}

impl<'m> Worker<'m> {
    pub fn new(
        attachment: &'m Attachment,
        queue: u16,
        buffers: &'m Buffers,
        signals: &'m Signals,
        descriptors: Descriptors,
    ) -> Self {
        let disk = &attachment.disk;
        let io = Io::new(&disk.store, disk.settings.engine, buffers.pinner.as_ref());
        Self {
            disk,
            queue,
            buffers,
            signals,
            descriptors,
            requests: Requests::new(attachment, queue.into(), io, DEPTH.into()),
            data: Data::with_room(),
            batch: Batch::with_room(),
            pace: Pace::new(disk),
            delay: 0,
        }
    }

    /// Gets now what a request would otherwise have to open or allocate.
    pub fn keep_device_queues(&mut self) {
        self.requests.io.keep_device_queues();
    }

    /// Runs `wait`, during which nobody has to wait for this queue.
    pub fn sleep<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.requests.io.sleep(wait)
    }

    /// Serves until it is told to leave or the kernel aborts the queue, and returns once every
    /// request that it has started is answered.
    pub fn run(&mut self, channel: &mut Channel<'_>, mut replay: Option<Replay>) {
        loop {
            let now = now_ns();
            // While the device is stopped, the aborts come one by one, and the ring is of use to
            // another queue once they all have.
            let is_aborted = channel.aborted == DEPTH
                || (channel.aborted > 0 && !self.signals.drain.load(Relaxed));
            let leaving = is_aborted || self.signals.leave.load(Relaxed);
            self.pace.trim_if_due(now, &mut self.requests.io);
            if self.step(channel, now, !leaving, &mut replay) {
                self.pace.note_progress();
            } else if !self.requests.is_idle() {
                self.pace.wait_for_devices(now);
            } else if leaving {
                return;
            } else {
                replay.take_if(|replay| replay.has_had_time(now));
                self.pause(channel, now, replay.is_some());
            }
        }
    }

    fn pause(&mut self, channel: &mut Channel<'_>, now: u64, is_replaying: bool) {
        let Signals { leave, wake, .. } = self.signals;
        let io = &mut self.requests.io;
        match self.pace.pause(now, self.delay) {
            Pause::Over => {}
            Pause::Nap(time) => io.sleep(|| {
                poll(&mut [PollFd::new(wake, PollFlags::IN)], Some(Duration::from_nanos(time)));
            }),
            Pause::Watch(deadline) => io.watch(|| {
                let has_news = channel.needs_flush() || channel.pending() > 0;
                has_news || leave.load(Relaxed) || now_ns() >= deadline
            }),
            Pause::Sleep(timeout) => {
                let timeout = if is_replaying { Some(REISSUE_NS) } else { timeout };
                io.sleep(|| channel.wait(wake, timeout.map(Duration::from_nanos)));
                self.pace.woke();
            }
        }
    }

    /// One round. True if anything happened.
    #[inline]
    fn step(
        &mut self,
        channel: &mut Channel<'_>,
        now: u64,
        admit: bool,
        replay: &mut Option<Replay>,
    ) -> bool {
        let mut progress = self.requests.resume(&mut self.batch, &mut self.data);
        // What the last process had in flight was admitted then.
        let is_new = replay.is_none() || self.disk.limiter.is_suspended();
        let heeds_limits = is_new && !self.signals.drain.load(Relaxed);
        let admitted = admit && self.admit(channel, now, heeds_limits);
        progress |= admitted | self.requests.reap(admitted && channel.pending() > 0);
        progress |= self.requests.complete(|tag, outcome| {
            channel.answer(tag, if outcome.succeeded { outcome.bytes as i32 } else { -libc::EIO });
            replay.take_if(Replay::count_one);
        });
        channel.flush();
        progress
    }

    /// Takes a batch from the kernel. True if there was any news.
    #[inline]
    fn admit(&mut self, channel: &mut Channel<'_>, now: u64, heeds_limits: bool) -> bool {
        self.delay = 0;
        let pending = channel.pending();
        if pending == 0 || !self.requests.has_room() {
            return false;
        }
        self.batch.renew(pending);
        let mut jobs = 0;
        for taken in 0..pending.min(BATCH) {
            if heeds_limits {
                self.delay = self.disk.limiter.delay(now);
            }
            if self.delay > 0 || jobs >= BATCH_JOBS || !self.requests.has_room() {
                return taken > 0;
            }
            let Some(tag) = channel.next() else { break };
            match self.check(tag, self.descriptors.get(tag)) {
                Some(operation) => {
                    self.requests.start(&mut self.batch, tag, operation, &mut self.data, now);
                }
                None => self.requests.refuse(tag, now),
            }
            jobs += self.requests.newest_jobs();
        }
        true
    }

    /// Lists what a request touches, and points `data` at its buffer. `None` if it may not run.
    #[inline]
    fn check(&mut self, tag: u16, descriptor: Descriptor) -> Option<Operation> {
        self.data.clear();
        // The other bits are hints, such as that the request is for swap.
        let operation = match descriptor.op_flags & 0xff {
            UBLK_IO_OP_READ => Operation::Read,
            UBLK_IO_OP_WRITE => Operation::Write,
            UBLK_IO_OP_DISCARD | UBLK_IO_OP_WRITE_ZEROES => Operation::Zero,
            UBLK_IO_OP_FLUSH => return Some(Operation::Other),
            _ => return None,
        };
        // The kernel only warns of a write to a read-only device, and passes it on.
        if operation != Operation::Read && self.disk.settings.read_only {
            return None;
        }
        let offset = descriptor.start_sector.checked_mul(SECTOR)?;
        let len = u64::from(descriptor.nr_sectors) * SECTOR;
        if offset.checked_add(len)? > self.disk.store.size() {
            return None;
        }
        if operation != Operation::Zero {
            self.data.push(self.buffers.of(self.queue, tag, len as usize)?);
        }
        self.requests.ranges.push(Range { offset, len });
        Some(operation)
    }
}

/// How long the kernel is given to issue requests again, once a recovery has ended.
const REISSUE_NS: u64 = 100_000_000;

/// Holds a `save` back while a queue may be doing again what a killed process left half done.
///
/// The kernel does not mark such requests. But they come at once, and there is at most one a tag.
pub struct Replay {
    _running: Running,
    answered: u16,
    until: u64,
}

impl Replay {
    pub fn begin(running: Running) -> Self {
        Self { _running: running, answered: 0, until: now_ns() + REISSUE_NS }
    }

    /// True once every tag can have had its turn.
    fn count_one(&mut self) -> bool {
        self.answered += 1;
        self.answered >= DEPTH
    }

    fn has_had_time(&self, now: u64) -> bool {
        now >= self.until
    }
}
