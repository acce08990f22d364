//! One thread's jobs on one device, from when they are queued until their data is in place.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::health::{Monitor, Watched};
use super::mapped::{self, Mapped};
use super::staging::{Part, StagingRing};
use super::timing::{back_off, nap};
use super::{Data, OpenDevice};
use crate::device::{DeviceQueue, Engine, Job, MAX_JOBS, Op, Place, Result, copy_by_cpu};
use crate::sys::cache::{self, CpuCopy, Locality, copy_fetching_next};
use crate::sys::journal::{BLOCK, JournalWriter};
use crate::sys::now_ns;

/// Keeps the time to drain a device queue far below the watchdog's timeout.
const MAX_BYTES: usize = 128 << 20;
/// One job in this many is timed. A prime, so that it falls in step with no pattern of requests.
const TIMED: u32 = 31;
/// Up to this length, a copy by the CPU spends much of its time on its first cache miss.
const SHORT_COPY: usize = 16 << 10;
const _: () = assert!(mapped::LONGEST <= BLOCK);

/// What became of the first bytes of a transfer.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// This many are done.
    Done(usize),
    /// This many are one job, whose end will be reported.
    Queued(usize),
    /// There is no room at the moment.
    Busy,
    Failed,
}

/// What is to be done when a job ends.
struct Pending {
    tag: u32,
    len: u32,
    /// For a staged job, how many segments receive its data.
    receivers: Option<u32>,
    /// When it was queued, if it is timed.
    began: Option<u64>,
}

/// Dropping it waits for its jobs.
pub struct TransferQueue<'m> {
    pub device: Arc<OpenDevice>,
    pub driver: Watched<dyn DeviceQueue>,
    engine: Engine,
    /// Waits sleep instead of spinning, which suits many short jobs that no guest is waiting for.
    pub sleeps: bool,
    /// With a journal, the CPU's writes go through it a block at a time, so that a kill leaves
    /// every sector whole. The writes must then be whole sectors.
    pub journal: Option<JournalWriter>,
    staging: StagingRing<'m>,
    /// Every unfinished job, the oldest first.
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    /// The newest pending jobs, which the device queue has not taken yet.
    unsubmitted: Vec<Job>,
    /// The CPU's copies during one `reap`.
    copies: Vec<CpuCopy>,
    /// Jobs to go before the next that is timed.
    untimed: u32,
    /// The last answer of [`DeviceQueue::merges_writes`].
    merges_writes: bool,
}

impl<'m> TransferQueue<'m> {
    pub fn open(device: &Arc<OpenDevice>, engine: Engine) -> Result<Self> {
        let driver = device.take_queue()?;
        Ok(Self {
            device: device.clone(),
            staging: StagingRing::new(driver.inner.as_ref().map(|it| it.staging())),
            driver,
            engine,
            sleeps: false,
            journal: None,
            pending: VecDeque::new(),
            pending_bytes: 0,
            unsubmitted: Vec::new(),
            copies: Vec::new(),
            untimed: 0,
            merges_writes: false,
        })
    }

    /// Opens a queue for blocking work. On a full card, it waits up to `timeout` for another thread
    /// to give up its device queue.
    pub fn blocking(device: &Arc<OpenDevice>, engine: Engine, timeout: Duration) -> Result<Self> {
        let began = Instant::now();
        loop {
            device.health.check()?;
            match Self::open(device, engine) {
                Err(_) if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(1)),
                result => return result,
            }
        }
    }

    /// After this, jobs of one segment each allocate nothing.
    pub fn preallocate(&mut self) {
        self.pending.reserve(MAX_JOBS);
        self.unsubmitted.reserve(MAX_JOBS);
        self.copies.reserve(MAX_JOBS);
        self.staging.preallocate(MAX_JOBS);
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
    fn end_timing(monitor: &Monitor, began: Option<u64>) {
        if let Some(began) = began {
            monitor.latencies.add(now_ns() - began);
        }
    }

    /// Does a job at once, with `data` as its host side, on a device that the CPU copies for.
    ///
    /// # Safety
    /// The job lies in a live allocation of this device.
    #[inline]
    pub unsafe fn copy_by_cpu(&mut self, job: Job, data: &mut Data<'m>) {
        let Job { op, disk, len, .. } = job;
        let began = self.start_timing();
        let start = disk.address as *mut u8;
        // SAFETY: as the caller promises, and the parts add up to no more than `len`.
        unsafe {
            match (op, &self.journal) {
                (Op::Zero, Some(journal)) => {
                    journal.zero(disk.handle, len, || start.write_bytes(0, len));
                }
                (Op::Zero, None) => start.write_bytes(0, len),
                (Op::Write, Some(journal)) => write_journaled(journal, disk, len, data),
                _ => data.consume(len, |part, at| {
                    copy_by_cpu(op, start.add(at), part.as_ptr(), part.len())
                }),
            }
        }
        Self::end_timing(&self.driver.monitor, began);
        self.driver.monitor.jobs.add(1);
        self.driver.monitor.cpu_bytes.add(len as u64);
    }

    /// Has the CPU copy to or from mapped VRAM, if that is quicker than a job. If it returns false,
    /// nothing of `data` is used up. `position` is the allocation's in the journal.
    ///
    /// # Safety
    /// `bytes` lie in the allocation, and are aligned as a job's are.
    #[inline(never)]
    pub unsafe fn copy_mapped(
        &mut self,
        mapped: &Mapped,
        position: u64,
        op: Op,
        bytes: Range<usize>,
        data: &mut Data<'m>,
    ) -> bool {
        let (offset, len) = (bytes.start, bytes.len());
        let is_short_copy = op != Op::Zero && len <= mapped::LONGEST;
        if !is_short_copy || self.engine != Engine::Auto || self.in_flight() > 0 {
            return false;
        }
        let began = self.start_timing();
        if op == Op::Read {
            // What a reset has left may be another program's, so the guest gets nothing unchecked.
            let buffer = &mut [0; mapped::LONGEST][..len];
            // SAFETY: as the caller promises.
            if !unsafe { mapped.read(&self.device, offset, buffer) } {
                return false;
            }
            data.write(buffer);
        } else {
            let Some(front) = data.front().filter(|it| it.len() >= len) else { return false };
            // SAFETY: as the caller promises, and both sources are at least `len` long.
            let write = |from| unsafe { mapped.write(&self.device, bytes, from) };
            let has_arrived = if let Some(journal) = &self.journal {
                let block = journal.block().ptr_guard_mut().as_ptr();
                // SAFETY: a block is as long as the longest copy.
                unsafe { block.copy_from_nonoverlapping(front.as_ptr(), len) };
                journal.write(position + offset as u64, len, || write(block.cast_const()))
            } else {
                write(front.as_ptr().cast_const())
            };
            if !has_arrived {
                return false;
            }
            data.consume(len, |_, _| ());
        }
        Self::end_timing(&self.driver.monitor, began);
        self.driver.monitor.jobs.add(1);
        self.driver.monitor.cpu_bytes.add(len as u64);
        true
    }

    /// Like [`Self::copy_by_cpu`], but it puts a short copy off until `reap`, so that the cache
    /// misses of a batch overlap. `None` if the copy is better done at once.
    ///
    /// # Safety
    /// The job lies in an allocation of this device, which lives until `reap` has reported it.
    #[inline(always)]
    pub unsafe fn defer(&mut self, job: Job, data: &mut Data<'m>, tag: u32) -> Option<Step> {
        if job.op == Op::Zero || job.len > SHORT_COPY || !self.has_room() {
            return None;
        }
        let host = Place::flat(data.front().filter(|it| it.len() >= job.len)?.as_ptr() as u64);
        data.consume(job.len, |_, _| ());
        self.driver.monitor.cpu_bytes.add(job.len as u64);
        // SAFETY: as the caller promises, and `data` lives for `'m`.
        Some(unsafe { self.push(Job { host, ..job }, tag, None) })
    }

    /// Queues `job`, or its first part, with the staging buffer as its host side.
    ///
    /// # Safety
    /// The job's device memory stays alive until `reap` has reported the job.
    #[inline(always)]
    pub unsafe fn staged(&mut self, job: Job, data: &mut Data<'m>, tag: u32) -> Step {
        let part = self.staging.take(job.op, job.len, data);
        let Some(Part { place: host, len, receivers }) = part else { return Step::Busy };
        self.driver.monitor.staged_bytes.add(len as u64);
        // SAFETY: as the caller promises, and the staging buffer is ours.
        unsafe { self.push(Job { host, len, ..job }, tag, Some(receivers)) }
    }

    /// Queues a job. `receivers` is `None` unless [`Self::staged`] is calling.
    ///
    /// # Safety
    /// The job's memory stays alive until `reap` has reported it.
    #[inline]
    pub unsafe fn push(&mut self, job: Job, tag: u32, receivers: Option<u32>) -> Step {
        let began = self.start_timing();
        self.pending.push_back(Pending { tag, len: job.len as u32, receivers, began });
        self.pending_bytes += job.len;
        self.unsubmitted.push(job);
        Step::Queued(job.len)
    }

    /// Submits the queued jobs. While `more` are coming, a small batch may wait for them.
    #[inline]
    pub fn flush(&mut self, more: bool) {
        let Self { device, driver, engine, unsubmitted: jobs, .. } = self;
        if jobs.is_empty() || (more && jobs.len() < device.capabilities.batch) {
            return;
        }
        self.staging.fill();
        driver.monitor.waiting.store(true, Relaxed);
        // SAFETY: those who queued the jobs keep their memory alive, and the staging is ours.
        let taken = driver.call(&device.health, |it| unsafe { it.submit(jobs, *engine) });
        jobs.drain(..taken.unwrap_or(0));
        self.merges_writes = driver.inner.as_ref().is_some_and(|it| it.merges_writes());
    }

    /// Whether a short write to `disk` should be staged, so that it travels with the last write.
    #[inline]
    pub fn would_merge(&self, disk: Place, data: &Data<'_>) -> bool {
        let ends_there = |last: &Job| last.op == Op::Write && last.disk.at(last.len) == disk;
        self.merges_writes
            && self.unsubmitted.last().is_some_and(ends_there)
            && data.front().is_some_and(|it| it.len() <= SHORT_COPY)
    }

    /// Reports each job that has ended, with its tag and whether it succeeded, and returns
    /// their number. Their data is in place once this returns.
    #[inline]
    pub fn reap(&mut self, mut ended: impl FnMut(u32, bool)) -> usize {
        if self.pending.is_empty() {
            return 0;
        }
        let mut count = match self.driver.inner {
            Some(_) => self.driver.call(&self.device.health, |it| it.poll()).unwrap_or(0),
            None => self.turn_jobs_into_copies(),
        };
        let Watched { monitor, broken, .. } = &self.driver;
        if *broken {
            count = self.pending.len();
            self.unsubmitted.clear();
            self.device.health.errors.fetch_add(count as u64, Relaxed);
        } else if count == 0 {
            return 0;
        }
        for job in self.pending.drain(..count) {
            if let Some(receivers) = job.receivers.filter(|_| !broken) {
                self.staging.give_back(job.len as usize, receivers, &mut self.copies);
            }
            self.pending_bytes -= job.len as usize;
            Self::end_timing(monitor, job.began);
            ended(job.tag, !broken);
        }
        // SAFETY: each is from `defer`, whose caller vouches for it, or from a part of the
        // staging buffer that a job has filled for that segment and no new job has taken.
        unsafe { cache::copy_all(&self.copies, Locality::Cold) };
        self.copies.clear();
        monitor.jobs.add(count as u64);
        if self.pending.is_empty() {
            monitor.waiting.store(false, Relaxed);
            self.staging.reset();
        }
        count
    }

    /// With no device queue, the jobs are those of `defer`. Returns their number.
    fn turn_jobs_into_copies(&mut self) -> usize {
        let count = self.unsubmitted.len();
        if let Some(journal) = &self.journal {
            // SAFETY: the caller of `defer` vouches for each job.
            unsafe { write_all_journaled(journal, &self.unsubmitted) };
            self.unsubmitted.retain(|job| job.op != Op::Write);
        }
        self.copies.extend(self.unsubmitted.drain(..).map(|job| {
            let (from, to) = job.ends();
            CpuCopy { from: from.address as _, to: to.address as _, len: job.len }
        }));
        count
    }

    /// Calls the device queue while no job is running. To the watchdog such calls make no progress,
    /// so they must not go on for seconds: `Transfers::trim` ends an unused queue long before that.
    #[inline]
    pub fn call_while_idle(&mut self, call: impl FnOnce(&mut dyn DeviceQueue) -> Result<()>) {
        self.driver.monitor.waiting.store(true, Relaxed);
        self.driver.call(&self.device.health, |it| call(it));
        self.driver.monitor.waiting.store(false, Relaxed);
    }

    /// Blocks until some jobs have ended. One must be queued. If they have failed, none is left.
    pub fn await_jobs(&mut self) -> Result<()> {
        let began = now_ns();
        let pause = if self.sleeps { nap } else { back_off };
        let mut ended = 0;
        while ended == 0 {
            self.flush(false);
            pause(now_ns() - began);
            ended = self.reap(|_, _| ());
        }
        if self.driver.broken { Err(self.device.health.last_error()) } else { Ok(()) }
    }

    /// Blocks until every job has ended.
    pub fn drain(&mut self) -> Result<()> {
        while self.in_flight() > 0 {
            self.await_jobs()?;
        }
        Ok(())
    }
}

impl Drop for TransferQueue<'_> {
    fn drop(&mut self) {
        let _ = self.drain();
        self.device.idle_queues.lock().extend(self.driver.take());
    }
}

/// On a device that the CPU copies for, a place's address is in this process, and its handle is the
/// position in the disk's journal. This moves both on by `offset`.
#[inline]
pub fn advance(place: Place, offset: usize) -> Place {
    Place { handle: place.handle + offset as u64, address: place.address + offset as u64 }
}

/// Copies the journal's block to `disk`. Given the `next` source, it bypasses the cache and
/// prefetches that source meanwhile, and [`cache::finish_streaming`] must follow.
///
/// # Safety
/// `disk` starts `len` bytes of host memory, which are at most a block.
#[inline]
unsafe fn put_block(journal: &JournalWriter, disk: Place, len: usize, next: Option<*const u8>) {
    let (from, to) = (journal.block().ptr_guard().as_ptr(), disk.address as *mut u8);
    // SAFETY: as the caller promises, and the block lies in no disk.
    journal.write(disk.handle, len, || unsafe {
        match next {
            Some(next) => copy_fetching_next(CpuCopy { from, to, len }, next, Locality::Cold),
            None => to.copy_from_nonoverlapping(from, len),
        }
    });
}

/// Writes the next `len` bytes of `data` at once. A long write is not left in the cache.
///
/// # Safety
/// `disk` starts `len` bytes of host memory.
#[inline]
unsafe fn write_journaled(journal: &JournalWriter, disk: Place, len: usize, data: &mut Data<'_>) {
    let block = journal.block().ptr_guard_mut().as_ptr();
    let is_long = len > SHORT_COPY;
    for done in (0..len).step_by(BLOCK) {
        let step = BLOCK.min(len - done);
        // SAFETY: the parts are mapped, and add up to no more than a block.
        data.consume(step, |part, at| unsafe {
            block.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len())
        });
        let next = data.front().filter(|_| is_long).map(|front| front.as_ptr().cast_const());
        // SAFETY: as the caller promises.
        unsafe { put_block(journal, advance(disk, done), step, next) };
    }
    if is_long {
        cache::finish_streaming();
    }
}

/// Does the writes among `jobs`.
///
/// # Safety
/// Both places of each job are addresses in this process, valid for its length.
#[inline]
unsafe fn write_all_journaled(journal: &JournalWriter, jobs: &[Job]) {
    let block = journal.block().ptr_guard_mut().as_ptr();
    let mut writes = jobs.iter().filter(|job| job.op == Op::Write).peekable();
    if writes.peek().is_none() {
        return;
    }
    // Side by side in one short loop, the walks of the page tables overlap.
    for job in writes.clone() {
        cache::prefetch(job.host.address as *const u8);
        cache::prefetch(job.disk.address as *const u8);
    }
    while let Some(job) = writes.next() {
        let following = writes.peek().map_or(job.host, |next| next.host);
        for done in (0..job.len).step_by(BLOCK) {
            let step = BLOCK.min(job.len - done);
            let next = if done + step < job.len { job.host.at(done + step) } else { following };
            // SAFETY: as the caller promises.
            unsafe {
                block.copy_from_nonoverlapping(job.host.at(done).address as *const u8, step);
                put_block(journal, advance(job.disk, done), step, Some(next.address as _));
            }
        }
    }
    cache::finish_streaming();
}
