//! One thread's use of one device: its jobs, its staging buffer and what to do as jobs finish.

mod cpu;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::data::{Data, Segment};
use super::health::{Fault, Pulse};
use super::open_device::{Berth, Health, OpenDevice};
use crate::device::{
    ALIGNMENT, Engine, Job, Lane, MAX_JOBS, Op, Place, Result, Staging, copy_by_cpu,
};
use crate::sys::cache::{self, Move};
use crate::sys::now_ns;

/// Keeps the time to drain a lane far below the watchdog's.
const MAX_BYTES: usize = 128 << 20;
/// Short enough that the CPU's copy overlaps the device's.
const MAX_STAGED: usize = 128 << 10;
/// Bounds the memory that tiny segments can take.
const MAX_OUTS: usize = 4096;
/// One job in this many is timed. A prime, so that it falls in step with no pattern of requests.
const TIMED: u32 = 31;

/// What became of the first bytes of a transfer.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// This many are done.
    Done(usize),
    /// This many are one job, whose end will be reported.
    Queued(usize),
    /// There is no room now.
    Busy,
    Failed,
}

struct Ticket {
    request: u32,
    len: u32,
    staged: bool,
    /// How many of `outs` receive this job's data.
    outs: u32,
    /// When it was queued, if it is timed.
    began: Option<u64>,
}

pub struct Port<'m> {
    pub slot: Arc<OpenDevice>,
    lane: Option<Box<dyn Lane>>,
    pulse: Arc<Pulse>,
    staging: Staging,
    /// The staging buffer is a ring. These count bytes taken and given back.
    staging_head: usize,
    staging_tail: usize,
    /// Jobs that the lane has not taken yet. They have the last tickets.
    queued: Vec<Job>,
    tickets: VecDeque<Ticket>,
    outs: VecDeque<Segment<'m>>,
    /// The CPU's copies during one `reap`.
    moves: Vec<Move>,
    bytes: usize,
    /// Jobs to go before the next that is timed.
    untimed: u32,
    /// The lane has failed and settled.
    broken: bool,
    /// Jobs that began before the pending grace period.
    pub old_jobs: usize,
    pub used: bool,
    /// Another queue needs the lane, so it takes no new jobs.
    pub yielding: bool,
}

impl<'m> Port<'m> {
    /// If that fails, it asks the queues that have a lane to take turns.
    pub fn open(slot: &Arc<OpenDevice>) -> Result<Self> {
        let Berth { lane, pulse } =
            slot.berth().inspect_err(|_| slot.lane_wanted.store(true, Relaxed))?;
        let none = Staging { cpu: 0, place: Place::default(), len: 0 };
        Ok(Self {
            slot: slot.clone(),
            staging: lane.as_ref().map_or(none, |lane| lane.staging()),
            lane,
            pulse,
            staging_head: 0,
            staging_tail: 0,
            queued: Vec::new(),
            tickets: VecDeque::new(),
            outs: VecDeque::new(),
            moves: Vec::new(),
            bytes: 0,
            untimed: 0,
            broken: false,
            old_jobs: 0,
            used: true,
            yielding: false,
        })
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.tickets.len()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.tickets.len() < MAX_JOBS && self.bytes < MAX_BYTES && self.outs.len() < MAX_OUTS
    }

    /// The time, if the next job is to be timed.
    #[inline]
    fn stopwatch(&mut self) -> Option<u64> {
        let due = self.untimed == 0;
        self.untimed = if due { TIMED } else { self.untimed } - 1;
        due.then(now_ns)
    }

    #[inline]
    fn stop(pulse: &Pulse, began: Option<u64>) {
        began.into_iter().for_each(|began| pulse.latencies.add(now_ns() - began));
    }

    /// Queues a job that needs no staging.
    ///
    /// # Safety
    /// The job's memory stays alive until `reap` has reported it.
    #[inline]
    pub unsafe fn direct(&mut self, job: Job, request: u32) -> Step {
        if job.op != Op::Zero {
            self.pulse.pinned_bytes.add(job.len as u64);
        }
        self.push(job, request, false, 0)
    }

    /// Queues up to `len` bytes through the staging buffer.
    ///
    /// # Safety
    /// The range at `disk` stays alive until `reap` has reported the job.
    #[inline]
    pub unsafe fn staged(
        &mut self,
        op: Op,
        disk: Place,
        len: usize,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let at = self.staging_head % self.staging.len;
        let len = len.min(MAX_STAGED).min(self.staging.len - at);
        if len > self.staging.len - (self.staging_head - self.staging_tail) {
            return Step::Busy;
        }
        debug_assert!(len.is_multiple_of(ALIGNMENT) && len <= data.len());
        self.staging_head += len;
        let (buffer, before) = ((self.staging.cpu + at) as *mut u8, self.outs.len());
        if op == Op::Read {
            data.consume(len, |part, _| self.outs.push_back(part));
        } else {
            // SAFETY: `len` bytes of the staging buffer were just taken, and the parts fill them.
            data.consume(len, |part, at| unsafe {
                copy_by_cpu(op, buffer.add(at), part.as_ptr(), part.len())
            });
        }
        self.pulse.staged_bytes.add(len as u64);
        let outs = (self.outs.len() - before) as u32;
        let job = Job { op, disk, host: self.staging.place.at(at), len };
        self.push(job, request, true, outs)
    }

    #[inline]
    fn push(&mut self, job: Job, request: u32, staged: bool, outs: u32) -> Step {
        let ticket = Ticket { request, len: job.len as u32, staged, outs, began: self.stopwatch() };
        self.bytes += job.len;
        self.queued.push(job);
        self.tickets.push_back(ticket);
        Step::Queued(job.len)
    }

    /// Calls the lane. An error fails the device, and waits for the lane's jobs to stop.
    #[inline]
    fn call(&mut self, call: impl FnOnce(&mut dyn Lane, &[Job]) -> Result<usize>) -> usize {
        let Some(lane) = self.lane.as_deref_mut().filter(|_| !self.broken) else { return 0 };
        match self.pulse.call(&self.slot, || call(lane, &self.queued)) {
            Some(Ok(count)) => return count,
            Some(Err(error)) => {
                self.slot.fail(&error, Fault::Reported);
                self.broken = self.pulse.call(&self.slot, || lane.settle()).is_some();
            }
            None => self.broken = self.slot.health() == Health::Halted,
        }
        0
    }

    /// Whether enough is queued to be worth a submission.
    #[inline]
    pub fn has_batch(&self) -> bool {
        self.queued.len() >= self.slot.traits.batch
    }

    /// Hands queued jobs to the lane.
    #[inline]
    pub fn flush(&mut self, engine: Engine) {
        if !self.queued.is_empty() {
            self.pulse.waiting.store(true, Relaxed);
            // SAFETY: those who queued the jobs keep their memory alive, and the staging is ours.
            let taken = self.call(|lane, jobs| unsafe { lane.submit(jobs, engine) });
            self.queued.drain(..taken);
        }
    }

    /// Reports each job that has ended, with its request and whether it succeeded. Its data is in
    /// place once this returns.
    #[inline]
    pub fn reap(&mut self, mut ended: impl FnMut(u32, bool)) -> bool {
        if self.tickets.is_empty() {
            return false;
        }
        let mut count =
            if self.lane.is_some() { self.call(|lane, _| lane.poll()) } else { self.take_queued() };
        if self.broken {
            count = self.tickets.len();
            self.queued.clear();
            self.slot.errors.fetch_add(count as u64, Relaxed);
        } else if count == 0 {
            return false;
        }
        for ticket in self.tickets.drain(..count) {
            if ticket.staged {
                let mut from =
                    (self.staging.cpu + self.staging_tail % self.staging.len) as *const u8;
                for out in self.outs.drain(..ticket.outs as usize).filter(|_| !self.broken) {
                    self.moves.push(Move { from, to: out.as_ptr(), len: out.len() });
                    from = from.wrapping_add(out.len());
                }
                self.staging_tail += ticket.len as usize;
            }
            self.bytes -= ticket.len as usize;
            Self::stop(&self.pulse, ticket.began);
            ended(ticket.request, !self.broken);
        }
        // SAFETY: each is from `by_cpu_later`, whose caller vouches for it, or from a part of the
        // staging buffer that a job has filled for that segment and no new job has taken.
        unsafe { cache::copy_all(&self.moves) };
        self.moves.clear();
        self.old_jobs = self.old_jobs.saturating_sub(count);
        self.pulse.jobs.add(count as u64);
        if self.tickets.is_empty() {
            self.pulse.waiting.store(false, Relaxed);
            (self.staging_head, self.staging_tail) = (0, 0);
        }
        true
    }

    /// Tells the lane of a pause. No job may be running.
    pub fn rest(&mut self) {
        self.pulse.waiting.store(true, Relaxed);
        self.call(|lane, _| {
            lane.rest();
            Ok(0)
        });
        self.pulse.waiting.store(false, Relaxed);
    }

    /// Waits for every job, and says whether all succeeded.
    pub fn drain(&mut self) -> bool {
        let (mut all_good, mut since) = (true, now_ns());
        while self.in_flight() > 0 {
            self.flush(Engine::Copy);
            if self.reap(|_, good| all_good &= good) {
                since = now_ns();
            }
            super::back_off(now_ns() - since);
        }
        all_good
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        self.drain();
        let berth = Berth { lane: self.lane.take(), pulse: self.pulse.clone() };
        if self.broken {
            // Freeing it would call a driver that has just failed.
            std::mem::forget(berth.lane);
        } else {
            self.slot.put_back(berth);
        }
    }
}
