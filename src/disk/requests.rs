//! One queue's requests, from their start to their completion. They complete in the order taken,
//! except on a disk with a cache, where a hit overtakes the misses before it.
//!
//! An export checks a request and lists what it touches. What follows is the same for all of
//! them: the limits, the transfers and the counts.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::accounting::{Operation, Outcome, QueueStats};
use super::attachment::Attachment;
use super::instance::Disk;
use crate::device::Op;
use crate::store::{AsyncIo, Io, Progress, Range};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data};

pub const MAX_IN_FLIGHT: usize = 1024;
/// Requests taken between two polls of the devices.
pub const BATCH: usize = 32;
/// Fewer are taken once they make this many jobs, so that no device idles while more are parsed.
pub const BATCH_JOBS: u32 = 64;

/// A queue counts at most one request in this time towards its piece's heat. That is every request
/// of a light load, and a negligible share of a heavy one.
const SAMPLE_EVERY_NS: u64 = 50_000;

struct InFlight<Reply> {
    reply: Reply,
    outcome: Outcome,
    jobs: u32,
    began: u64,
}

/// A request that counts towards heat. It counts once it has ended, since only then does a write to
/// a compressed disk have a piece.
struct Sample {
    number: u32,
    offset: u64,
    began: u64,
}

/// `Reply` is whatever the front end needs to answer a request. Each is returned exactly once.
pub struct Requests<'m, Reply> {
    attachment: &'m Attachment,
    disk: &'m Disk,
    stats: &'m QueueStats,
    pub io: Io<'m>,
    /// What the newest request has yet to start. Fill it only while [`Self::has_room`], and then
    /// call [`Self::start`] or [`Self::refuse`].
    pub ranges: Vec<Range>,
    in_flight: VecDeque<InFlight<Reply>>,
    /// The number of the oldest request. Requests are numbered in the order taken.
    first: u32,
    /// On a disk with a cache, the unfinished requests that later ones have overtaken, by their
    /// numbers.
    overtaken: Option<HashMap<u32, InFlight<Reply>>>,
    /// [`MAX_IN_FLIGHT`], less the overtaken requests.
    most_in_flight: usize,
    /// With `--migratable`, the ranges being written, by their requests' numbers. They are noted
    /// even if the disk has no write observer, since one may come while they are in flight.
    unreported: Option<VecDeque<(u32, Range)>>,
    samples: VecDeque<Sample>,
    next_sample: u64,
}

impl<'m, Reply> Requests<'m, Reply> {
    /// Nothing more is allocated for up to `expected` requests in flight, of one range each.
    pub fn new(attachment: &'m Attachment, queue: usize, io: Io<'m>, expected: usize) -> Self {
        Self {
            attachment,
            disk: &attachment.disk,
            stats: &attachment.disk.queues[queue],
            io,
            ranges: Vec::with_capacity(1),
            in_flight: VecDeque::with_capacity(expected),
            first: 0,
            overtaken: attachment.disk.completes_out_of_order().then(HashMap::new),
            most_in_flight: MAX_IN_FLIGHT,
            unreported: attachment.disk.settings.migratable.then(VecDeque::new),
            samples: VecDeque::with_capacity(expected),
            next_sample: 0,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.most_in_flight == MAX_IN_FLIGHT
    }

    /// Whether the thread may sleep though requests are in flight, since their ends will wake it.
    #[inline]
    pub fn waits_only_for_file(&self) -> bool {
        self.io.needs_no_polling() && self.ranges.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.ranges.is_empty() && self.in_flight.len() < self.most_in_flight
    }

    #[inline]
    fn next_number(&self) -> u32 {
        self.first.wrapping_add(self.in_flight.len() as u32)
    }

    /// The unfinished jobs of the newest request.
    #[inline]
    pub fn newest_jobs(&self) -> u32 {
        self.in_flight.back().map_or(0, |request| request.jobs)
    }

    /// Starts a request for `ranges`, which must lie within the disk.
    #[inline(always)]
    pub fn start(
        &mut self,
        batch: &mut Batch,
        reply: Reply,
        operation: Operation,
        data: &mut Data<'m>,
        now: u64,
    ) {
        if matches!(operation, Operation::Write | Operation::Zero) {
            if let Err(error) = self.attachment.allow_write() {
                warn_throttled!("{}: a write is refused: {error:#}", self.disk.name());
                return self.refuse(reply, now);
            }
            let number = self.next_number();
            if let Some(unreported) = &mut self.unreported {
                for &range in &self.ranges {
                    unreported.push_back((number, range));
                }
            }
        }
        if now >= self.next_sample {
            self.take_sample(operation, now);
        }
        let bytes = self.ranges.iter().map(|range| range.len).sum();
        self.push(reply, Outcome { operation, bytes, succeeded: true }, now);
        self.resume(batch, data);
    }

    #[cold]
    fn take_sample(&mut self, operation: Operation, now: u64) {
        if let (Operation::Read | Operation::Write, [range, ..]) = (operation, &self.ranges[..]) {
            self.samples.push_back(Sample {
                number: self.next_number(),
                offset: range.offset,
                began: now,
            });
            self.next_sample = now + SAMPLE_EVERY_NS;
        }
    }

    /// Starts a flush, which has no ranges.
    #[cold]
    pub fn flush(&mut self, reply: Reply, now: u64) {
        let jobs = self.io.flush(self.next_number());
        self.push(reply, Outcome { operation: Operation::Other, bytes: 0, succeeded: true }, now);
        if let Some(request) = self.in_flight.back_mut() {
            request.jobs = jobs;
        }
    }

    /// Fails a request without touching the disk. It is still answered in its turn.
    pub fn refuse(&mut self, reply: Reply, now: u64) {
        self.ranges.clear();
        self.push(reply, Outcome { operation: Operation::Other, bytes: 0, succeeded: false }, now);
    }

    #[inline]
    fn push(&mut self, reply: Reply, outcome: Outcome, now: u64) {
        let moves_data = matches!(outcome.operation, Operation::Read | Operation::Write);
        self.disk.limiter.charge(if moves_data { outcome.bytes } else { 0 }, now);
        self.in_flight.push_back(InFlight { reply, outcome, jobs: 0, began: now });
    }

    /// Starts what is left of the newest request, with what is left of its `data`. True if anything
    /// was started.
    #[inline]
    pub fn resume(&mut self, batch: &mut Batch, data: &mut Data<'m>) -> bool {
        let number = self.next_number().wrapping_sub(1);
        let Some(request) = self.in_flight.back_mut() else { return false };
        let before = self.ranges.last().copied();
        while let Some(range) = self.ranges.last_mut() {
            let op = match request.outcome.operation {
                Operation::Read => Op::Read,
                Operation::Write => Op::Write,
                Operation::Zero | Operation::Other => Op::Zero,
            };
            match self.io.start(batch, op, range, data, number, &mut request.jobs) {
                Progress::Started => drop(self.ranges.pop()),
                Progress::Blocked => break,
                Progress::Failed => {
                    self.abandon();
                    break;
                }
            }
        }
        self.ranges.last().copied() != before
    }

    /// Fails what is left of the newest request.
    pub fn abandon(&mut self) {
        if let Some(request) = self.in_flight.back_mut().filter(|_| !self.ranges.is_empty()) {
            request.outcome.succeeded = false;
            self.ranges.clear();
        }
    }

    /// Drives the devices, saying whether `more` requests are coming. True if any job has ended.
    #[inline]
    pub fn reap(&mut self, more: bool) -> bool {
        self.io.reap(more, |number, succeeded| {
            let request = match self.in_flight.get_mut(number.wrapping_sub(self.first) as usize) {
                Some(request) => request,
                None => find_overtaken(&mut self.overtaken, number),
            };
            request.jobs -= 1;
            request.outcome.succeeded &= succeeded;
        })
    }

    /// Counts and answers the oldest requests that have ended. True if there were any.
    #[inline]
    pub fn complete(&mut self, mut answer: impl FnMut(Reply, Outcome)) -> bool {
        // These were answered by an earlier call, so no request waits for the counting.
        while let Some(sample) = self.samples.pop_front_if(|it| is_before(it.number, self.first)) {
            self.disk.store.note_use(sample.offset, sample.began);
        }
        if self.overtaken.is_some() {
            self.put_ended_first();
        }
        let before = self.first;
        // The clock is read once, and only if something has ended.
        let mut clock = None;
        // The newest request may have no job running, and yet have ranges that have not started.
        let unfinished = usize::from(!self.ranges.is_empty());
        while self.in_flight.len() > unfinished
            && let Some(request) = self.in_flight.pop_front_if(|request| request.jobs == 0)
        {
            self.first = self.first.wrapping_add(1);
            let now = *clock.get_or_insert_with(crate::sys::now_ns);
            self.stats.count(request.outcome, now - request.began);
            answer(request.reply, request.outcome);
        }

        self.report_writes();
        self.first != before
    }

    /// Sets aside the unfinished requests that are older than one that has ended, and puts all that
    /// have ended at the front. There they borrow the numbers before the oldest, until they are
    /// answered.
    #[inline(never)]
    fn put_ended_first(&mut self) {
        let Some(overtaken) = &mut self.overtaken else { return };
        let has_ended = |request: &InFlight<Reply>| request.jobs == 0;
        let mut ended = Vec::from_iter(overtaken.extract_if(|_, it| has_ended(it)).map(|it| it.1));
        let started = self.in_flight.len() - usize::from(!self.ranges.is_empty());
        let last_ended = self.in_flight.range(..started).rposition(has_ended);
        let up_to_last = last_ended.map_or(0, |position| position + 1);
        if !self.in_flight.range(..up_to_last).all(has_ended) {
            for request in self.in_flight.drain(..up_to_last) {
                if has_ended(&request) {
                    ended.push(request);
                } else {
                    overtaken.insert(self.first, request);
                }
                self.first = self.first.wrapping_add(1);
            }
        }
        self.first = self.first.wrapping_sub(ended.len() as u32);
        ended.into_iter().for_each(|request| self.in_flight.push_front(request));
        self.most_in_flight = MAX_IN_FLIGHT - overtaken.len();
    }

    /// Tells the disk's write observer of the writes that have ended.
    #[inline]
    fn report_writes(&mut self) {
        let Some(unreported) = &mut self.unreported else { return };
        let first = self.first;
        let has_ended = |write: &mut (u32, Range)| is_before(write.0, first);
        if unreported.front_mut().is_some_and(has_ended) {
            // Either we see an observer that has just come, or its first copy sees our data.
            fence(SeqCst);
            let observer = self.disk.write_observer();
            while let Some((_, range)) = unreported.pop_front_if(has_ended) {
                if let Some(observer) = observer {
                    observer.written(range);
                }
            }
        }
    }
}

/// Compares the numbers of two requests, which wrap around.
#[inline]
fn is_before(number: u32, other: u32) -> bool {
    number.wrapping_sub(other).cast_signed() < 0
}

#[cold]
fn find_overtaken<R>(all: &mut Option<HashMap<u32, InFlight<R>>>, number: u32) -> &mut InFlight<R> {
    all.as_mut().and_then(|all| all.get_mut(&number)).expect("a job ends before its request")
}
