//! One thread's jobs on one device, from when they are queued until their data is in place.

mod journaled;
mod staging;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::back_off::{back_off, nap};
use super::data::Data;
use super::device_queues::IdleDeviceQueue;
use super::extent::Extent;
use super::health::{Fault, State};
use super::monitor::DeviceQueueMonitor;
use super::open_device::OpenDevice;
use crate::device::{
    CpuAccess, DeviceQueue, Engine, Job, MAX_JOBS, Op, Place, Result, copy_by_cpu,
};
use crate::sys::cache::{self, Destination, Move};
use crate::sys::journal::JournalWriter;
use crate::sys::now_ns;

pub(super) use self::staging::StagingRing;

/// Keeps the time to drain a device queue far below the watchdog's.
const MAX_BYTES: usize = 128 << 20;
/// One job in this many is timed. A prime, so that it falls in step with no pattern of requests.
const TIMED: u32 = 31;
/// Up to here, a copy by the CPU spends much of its time on its first cache miss.
const SHORT_COPY: usize = 16 << 10;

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

/// What is to be done when a job ends.
struct Pending {
    request: u32,
    len: u32,
    /// For a staged job, how many segments receive its data.
    staged: Option<u32>,
    /// When it was queued, if it is timed.
    began: Option<u64>,
}

pub struct TransferQueue<'m> {
    pub device: Arc<OpenDevice>,
    /// `None` on a device that the CPU copies for.
    device_queue: Option<Box<dyn DeviceQueue>>,
    /// With one, the CPU's writes go through it. They must then be whole sectors.
    pub journal: Option<JournalWriter>,
    monitor: Arc<DeviceQueueMonitor>,
    staging: StagingRing<'m>,
    /// Every unfinished job, the oldest first.
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    /// The newest of those, which the device queue has not taken yet.
    unsubmitted: Vec<Job>,
    /// The CPU's copies during one `reap`.
    moves: Vec<Move>,
    /// Jobs to go before the next that is timed.
    untimed: u32,
    /// The device queue has failed, and none of its jobs can touch memory any more.
    broken: bool,
}

impl<'m> TransferQueue<'m> {
    pub fn open(device: &Arc<OpenDevice>) -> Result<Self> {
        let IdleDeviceQueue { device_queue, monitor } = device.take_device_queue()?;
        Ok(Self {
            device: device.clone(),
            staging: StagingRing::new(
                device_queue.as_ref().map(|device_queue| device_queue.staging()),
            ),
            device_queue,
            journal: None,
            monitor,
            pending: VecDeque::new(),
            pending_bytes: 0,
            unsubmitted: Vec::new(),
            moves: Vec::new(),
            untimed: 0,
            broken: false,
        })
    }

    /// From now on, jobs of one segment each allocate nothing.
    pub fn reserve(&mut self) {
        self.pending.reserve(MAX_JOBS);
        self.unsubmitted.reserve(MAX_JOBS);
        self.moves.reserve(MAX_JOBS);
        self.staging.reserve(MAX_JOBS);
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.pending.len() < MAX_JOBS && self.pending_bytes < MAX_BYTES && self.staging.has_room()
    }

    /// The time, if the next job is to be timed.
    #[inline]
    fn start_timing(&mut self) -> Option<u64> {
        if self.untimed > 0 {
            self.untimed -= 1;
            return None;
        }
        self.untimed = TIMED - 1;
        Some(now_ns())
    }

    #[inline]
    fn end_timing(monitor: &DeviceQueueMonitor, began: Option<u64>) {
        if let Some(began) = began {
            monitor.latencies.add(now_ns() - began);
        }
    }

    /// Does the transfer at once, if the extent is host memory and the range lies in it.
    #[inline]
    pub fn copy_by_cpu(
        &mut self,
        op: Op,
        extent: &Extent,
        offset: usize,
        len: usize,
        data: &mut Data<'m>,
    ) -> bool {
        let Some(base) = extent.cpu else { return false };
        if extent.device.traits.cpu != CpuAccess::Always || !extent.admits(offset, len) {
            return false;
        }
        let disk = (base + offset) as *mut u8;
        let began = self.start_timing();
        let position = extent.journal_position + offset as u64;
        // SAFETY: the range lies in the extent, and the parts add up to no more than `len`.
        unsafe {
            match (op, &self.journal) {
                (Op::Zero, Some(journal)) => {
                    journal.zero(position, len, || disk.write_bytes(0, len));
                }
                (Op::Zero, None) => disk.write_bytes(0, len),
                (Op::Write, Some(journal)) => {
                    journaled::write(journal, position, disk, len, data, len > SHORT_COPY);
                }
                _ => data.consume(len, |part, at| {
                    copy_by_cpu(op, disk.add(at), part.as_ptr(), part.len())
                }),
            }
        }
        Self::end_timing(&self.monitor, began);
        self.monitor.jobs.add(1);
        self.monitor.cpu_bytes.add(len as u64);
        true
    }

    /// Puts a short copy in host memory off until `reap`, so that the cache misses of a batch
    /// overlap. `None` if it is no such copy.
    ///
    /// # Safety
    /// The range lies in the extent, which stays alive until `reap` has reported the job.
    #[inline(always)]
    pub unsafe fn by_cpu_later(
        &mut self,
        op: Op,
        (extent, offset): (&Extent, usize),
        len: usize,
        data: &mut Data<'m>,
        request: u32,
    ) -> Option<Step> {
        if self.device_queue.is_some() || op == Op::Zero || len > SHORT_COPY || !self.has_room() {
            return None;
        }
        let disk = extent.cpu? + offset;
        let host = data.front().filter(|front| front.len() >= len)?.as_ptr() as usize;
        data.consume(len, |_, _| ());
        self.monitor.cpu_bytes.add(len as u64);
        let disk = Place { handle: extent.journal_position + offset as u64, address: disk as u64 };
        let job = Job { op, disk, host: Place::flat(host as u64), len };
        Some(self.push(job, request, None))
    }

    /// Queues a job that needs no staging.
    ///
    /// # Safety
    /// The job's memory stays alive until `reap` has reported it.
    #[inline(always)]
    pub unsafe fn direct(&mut self, job: Job, request: u32) -> Step {
        if job.op != Op::Zero {
            self.monitor.pinned_bytes.add(job.len as u64);
        }
        self.push(job, request, None)
    }

    /// Queues a job whose host side is a buffer of the device's codec. It counts as staged, since
    /// it touches no guest's memory.
    ///
    /// # Safety
    /// As for [`Self::direct`].
    #[inline]
    pub unsafe fn already_staged(&mut self, job: Job) -> Step {
        self.monitor.staged_bytes.add(job.len as u64);
        self.push(job, 0, None)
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
        let Some(part) = self.staging.take(op, len, data) else { return Step::Busy };
        self.monitor.staged_bytes.add(part.len as u64);
        self.push(Job { op, disk, host: part.place, len: part.len }, request, Some(part.receivers))
    }

    #[inline]
    fn push(&mut self, job: Job, request: u32, staged: Option<u32>) -> Step {
        let began = self.start_timing();
        self.pending.push_back(Pending { request, len: job.len as u32, staged, began });
        self.pending_bytes += job.len;
        self.unsubmitted.push(job);
        Step::Queued(job.len)
    }

    /// Calls the device queue. An error fails the device, and waits for the device queue's jobs to stop.
    #[inline]
    fn call(&mut self, call: impl FnOnce(&mut dyn DeviceQueue, &[Job]) -> Result<usize>) -> usize {
        let Some(device_queue) = self.device_queue.as_deref_mut().filter(|_| !self.broken) else {
            return 0;
        };
        let health = &self.device.health;
        match self.monitor.call(health, || call(device_queue, &self.unsubmitted)) {
            Some(Ok(count)) => return count,
            Some(Err(error)) => {
                health.fail(&error, Fault::Reported);
                self.broken = self.monitor.call(health, || device_queue.settle()).is_some();
            }
            None => self.broken = health.state() == State::Halted,
        }
        0
    }

    /// Whether enough is queued to be worth a submission.
    #[inline]
    pub fn has_batch(&self) -> bool {
        self.unsubmitted.len() >= self.device.traits.batch
    }

    /// Hands queued jobs to the device queue.
    #[inline]
    pub fn flush(&mut self, engine: Engine) {
        if self.unsubmitted.is_empty() {
            return;
        }
        self.staging.fill();
        self.monitor.waiting.store(true, Relaxed);
        // SAFETY: those who queued the jobs keep their memory alive, and the staging is ours.
        let taken = self.call(|device_queue, jobs| unsafe { device_queue.submit(jobs, engine) });
        self.unsubmitted.drain(..taken);
    }

    /// Reports each job that has ended, with its request and whether it succeeded, and returns
    /// their number. Their data is in place once this returns.
    #[inline]
    pub fn reap(&mut self, mut ended: impl FnMut(u32, bool)) -> usize {
        if self.pending.is_empty() {
            return 0;
        }
        let mut count = match self.device_queue {
            Some(_) => self.call(|device_queue, _| device_queue.poll()),
            None => self.turn_jobs_into_moves(),
        };
        if self.broken {
            count = self.pending.len();
            self.unsubmitted.clear();
            self.device.count_errors(count as u64);
        } else if count == 0 {
            return 0;
        }
        for job in self.pending.drain(..count) {
            if let Some(receivers) = job.staged
                && !self.broken
            {
                self.staging.give_back(job.len as usize, receivers, &mut self.moves);
            }
            self.pending_bytes -= job.len as usize;
            Self::end_timing(&self.monitor, job.began);
            ended(job.request, !self.broken);
        }
        // SAFETY: each is from `by_cpu_later`, whose caller vouches for it, or from a part of the
        // staging buffer that a job has filled for that segment and no new job has taken.
        unsafe { cache::copy_all(&self.moves, Destination::Cold) };
        self.moves.clear();
        self.monitor.jobs.add(count as u64);
        if self.pending.is_empty() {
            self.monitor.waiting.store(false, Relaxed);
            self.staging.reset();
        }
        count
    }

    /// With no device queue, the jobs are those of `by_cpu_later`. Returns their number.
    fn turn_jobs_into_moves(&mut self) -> usize {
        let count = self.unsubmitted.len();
        if let Some(journal) = &self.journal {
            // SAFETY: the caller of `by_cpu_later` vouches for each job.
            unsafe { journaled::write_all(journal, &self.unsubmitted) };
            self.unsubmitted.retain(|job| job.op != Op::Write);
        }
        self.moves.extend(self.unsubmitted.drain(..).map(|job| {
            let (from, to) = job.ends();
            Move { from: from.address as _, to: to.address as _, len: job.len }
        }));
        count
    }

    /// Tells the device queue of a pause. No job may be running.
    pub fn rest(&mut self) {
        self.monitor.waiting.store(true, Relaxed);
        self.call(|device_queue, _| {
            device_queue.rest();
            Ok(0)
        });
        self.monitor.waiting.store(false, Relaxed);
    }

    /// Lets the device queue make ready for a request that this thread is spinning for. No job may be
    /// running. To the watchdog these calls make no progress, so they must not go on for seconds:
    /// `Transfers::trim` takes an unused device queue away long before that.
    #[inline]
    pub fn keep_ready(&mut self, engine: Engine) {
        self.monitor.waiting.store(true, Relaxed);
        self.call(|device_queue, _| device_queue.keep_ready(engine).map(|()| 0));
        self.monitor.waiting.store(false, Relaxed);
    }

    /// Sleeps until some jobs have ended, and says whether they have succeeded. One must be running.
    pub fn await_jobs(&mut self, engine: Engine) -> bool {
        let began = now_ns();
        let mut all_good = true;
        loop {
            self.flush(engine);
            nap(now_ns() - began);
            if self.reap(|_, good| all_good &= good) > 0 {
                return all_good;
            }
        }
    }

    /// Like [`Self::drain`], for many short jobs that no guest is waiting for.
    pub fn drain_asleep(&mut self, engine: Engine) -> bool {
        let mut all_good = true;
        while self.in_flight() > 0 {
            all_good &= self.await_jobs(engine);
        }
        all_good
    }

    /// Waits for every job, and says whether all succeeded.
    pub fn drain(&mut self) -> bool {
        let mut all_good = true;
        let mut last_progress = now_ns();
        while self.in_flight() > 0 {
            self.flush(Engine::Copy);
            if self.reap(|_, good| all_good &= good) > 0 {
                last_progress = now_ns();
            }
            back_off(now_ns() - last_progress);
        }
        all_good
    }
}

impl Drop for TransferQueue<'_> {
    fn drop(&mut self) {
        self.drain();
        let device_queue = self.device_queue.take();
        if self.broken {
            // Freeing it would call a driver that has just failed.
            std::mem::forget(device_queue);
        } else {
            self.device
                .device_queues
                .put_back(IdleDeviceQueue { device_queue, monitor: self.monitor.clone() });
        }
    }
}
