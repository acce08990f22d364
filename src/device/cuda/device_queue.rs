//! One queue's work on a CUDA device: which jobs go to a kernel, and which to the copy engine.

use std::collections::VecDeque;
use std::sync::Arc;

use super::channel::{Channel, JobRing, KernelPolicy, Linger, MAX_JOB};
use super::context::Context;
use super::copier::Copier;
use super::memory::Registered;
use super::standby::StandbyRun;
use crate::device::{DeviceQueue, Engine, Job, MAX_JOBS, Mover, Op, Pin, Result, Staging};
use crate::sys::mapping::Mapping;
use crate::sys::now_ns;

const STAGING: usize = 512 << 10;
/// One block cannot fill the link, so a busy device queue spreads over several kernels.
const CHANNELS: usize = 4;
/// The backlog, in pages, beyond which the next channel helps.
const SPREAD: u32 = 64;
/// Two streams hide the gap between one copy and the next.
const COPIERS: usize = 2;
/// From this length on, the copy engine is about as fast as a kernel, and spares the GPU's cores.
const LONG_RUN: usize = 256 << 10;
/// Batches this close together, this many times, are load rather than a trickle.
const CLOSE_NS: u64 = 250_000;
const STREAK: u32 = 8;
/// From this many jobs on, one launch is cheaper than a copy command for each.
const WORTH_A_LAUNCH: usize = 4;
/// A dead context shows only to a driver call, so one is made after this many empty polls, if the
/// device queue has taken no job for this long.
const POLLS_PER_CHECK: u32 = 32;
const SUSPICIOUS_NS: u64 = 2_000_000;

/// What has to happen for a job to be finished.
#[derive(Clone, Copy)]
enum Completion {
    Channel(u8, u32),
    Copier(u8, u32),
    Standby,
}

pub struct CudaDeviceQueue {
    // Dropped in this order: the streams end before their memory goes.
    channels: Vec<Channel>,
    copiers: Vec<Copier>,
    pin: Registered,
    /// The staging buffer, then each channel's ring.
    host: Mapping,
    context: Arc<Context>,
    marks: VecDeque<Completion>,
    standby_run: Option<StandbyRun>,
    /// The last batch was part of a trickle, and no standby has been prepared since.
    trickling: bool,
    /// The one mover that reads and writes must use, if the choice is not the device queue's.
    only: Option<Mover>,
    /// How much of the next job, which is too long for a ring, has been posted already.
    partly_posted: usize,
    policy: KernelPolicy,
    /// When the last batch came.
    last_active: u64,
    /// When the device queue last took a job.
    last_progress: u64,
    /// How many batches in a row came close together.
    streak: u32,
    next_copier: usize,
    empty_polls: u32,
}

// SAFETY: the driver's handles may be used from any thread, and the rings move with their memory.
unsafe impl Send for CudaDeviceQueue {}

impl CudaDeviceQueue {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let host = Mapping::anonymous(STAGING + CHANNELS * size_of::<JobRing>())?;
        // SAFETY: the pin is dropped before the mapping.
        let pin = unsafe { Registered::new(context, host.as_ptr(), host.len()) }?;
        let channel = |index: usize| {
            let offset = STAGING + index * size_of::<JobRing>();
            let shared = host.as_ptr().wrapping_add(offset).cast();
            // SAFETY: each channel gets its own part of the fresh mapping, which outlives it.
            unsafe { Channel::new(shared, pin.place().at(offset).address, index > 0) }
        };
        Ok(Self {
            channels: (0..CHANNELS).map(channel).collect::<Result<_>>()?,
            copiers: (0..COPIERS).map(|_| Copier::new()).collect::<Result<_>>()?,
            pin,
            host,
            context: context.clone(),
            marks: VecDeque::with_capacity(MAX_JOBS),
            standby_run: None,
            trickling: false,
            only: None,
            partly_posted: 0,
            policy: KernelPolicy::default(),
            last_active: 0,
            last_progress: 0,
            streak: 0,
            next_copier: 0,
            empty_polls: 0,
        })
    }

    /// Whether a batch of `jobs` should go to a kernel.
    fn wants_kernel(&mut self, jobs: usize, engine: Engine, now: u64) -> bool {
        let close = !self.marks.is_empty() || now - self.last_active < CLOSE_NS;
        self.streak = if close { self.streak.saturating_add(1) } else { 0 };
        self.last_active = now;
        let gives_way = engine == Engine::Auto;
        let under_load = !gives_way || self.streak >= STREAK;
        let linger = if under_load { Linger::Briefly } else { Linger::No };
        self.policy = KernelPolicy { linger, gives_way };
        match engine {
            _ if self.context.mover.is_err() => false,
            Engine::Copy => false,
            Engine::Kernel => true,
            Engine::Auto if self.context.sharing.giving_way(now) => false,
            Engine::Auto => under_load || jobs >= WORTH_A_LAUNCH,
        }
    }

    /// Whether `job`, in a batch that wants a kernel, is better off there than on the copy engine.
    fn suits_a_kernel(&self, job: &Job) -> bool {
        // The copy engine alone leaves gaps on the link, which kernels fill.
        let fills_a_gap = || {
            self.policy.linger != Linger::No
                && self.copiers[self.next_copier].backlog() > 0
                && job.len <= MAX_JOB
        };
        job.op != Op::Zero && (job.len < LONG_RUN || self.only.is_some() || fills_a_gap())
    }

    /// Posts `job` to a channel. False if there is no room for all of it yet.
    #[inline]
    fn post(&mut self, job: &Job, now: u64) -> bool {
        // The parts of a job that is too long for a ring all take one channel, so they end in order.
        let index = if job.len > MAX_JOB { 0 } else { self.choose_channel(now) };
        let channel = &mut self.channels[index];
        loop {
            let done = self.partly_posted;
            let len = (job.len - done).min(MAX_JOB);
            let part = Job { op: job.op, disk: job.disk.at(done), host: job.host.at(done), len };
            if !channel.has_room(&part) {
                return false;
            }
            let mark = channel.post(&part);
            self.partly_posted += len;
            if self.partly_posted == job.len {
                self.partly_posted = 0;
                self.marks.push_back(Completion::Channel(index as u8, mark));
                return true;
            }
        }
    }

    /// Starts `job` on the copy engine. False if there is no room.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    unsafe fn copy(&mut self, job: &Job) -> Result<bool> {
        let index = self.next_copier;
        let copier = &mut self.copiers[index];
        if !copier.has_room() {
            return Ok(false);
        }
        self.context.bind()?;
        // SAFETY: the caller's promise is the same.
        self.marks.push_back(Completion::Copier(index as u8, unsafe { copier.start(job) }?));
        if job.len >= LONG_RUN {
            copier.close()?;
            self.next_copier = (index + 1) % COPIERS;
        }
        Ok(true)
    }

    /// The first channel that keeps up, else the least busy one that may run.
    fn choose_channel(&mut self, now: u64) -> usize {
        let mut best = 0;
        for index in 1..CHANNELS {
            let least = self.channels[best].backlog();
            if least < SPREAD {
                break;
            }
            let channel = &mut self.channels[index];
            let in_use = channel.running() || channel.backlog() > 0;
            if !in_use && !channel.leased(&self.context, now) {
                break;
            }
            if channel.backlog() < least {
                best = index;
            }
        }
        best
    }

    fn drive_channels(&mut self) -> Result<()> {
        let mut busy = self.channels.iter_mut().filter(|channel| channel.backlog() > 0);
        busy.try_for_each(|channel| channel.drive(&self.context, self.policy))
    }
}

impl DeviceQueue for CudaDeviceQueue {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.pin.place(), len: STAGING }
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let now = now_ns();
        let engine = match self.only {
            Some(Mover::Kernel) => Engine::Kernel,
            Some(Mover::CopyEngine) => Engine::Copy,
            None => engine,
        };
        let kernel = self.wants_kernel(jobs.len(), engine, now);
        self.trickling = engine != Engine::Copy && self.streak < STREAK;
        let standby =
            self.context.standby.as_ref().filter(|_| self.trickling && self.marks.is_empty());
        if let Some(run) = standby.and_then(|standby| standby.start(jobs, now)) {
            self.standby_run = Some(run);
            self.last_progress = now;
            self.marks.extend(jobs.iter().map(|_| Completion::Standby));
            return Ok(jobs.len());
        }
        let before = self.marks.len();
        for job in jobs {
            let taken = if kernel && self.suits_a_kernel(job) {
                self.post(job, now)
            } else {
                // SAFETY: the caller's promise is the same.
                unsafe { self.copy(job) }?
            };
            if !taken {
                break;
            }
        }
        self.copiers[self.next_copier].close()?;
        self.drive_channels()?;
        if self.marks.len() > before {
            self.last_progress = now;
        }
        Ok(self.marks.len() - before)
    }

    fn poll(&mut self) -> Result<usize> {
        self.context.dismiss_standby();
        if let Some(run) = &mut self.standby_run
            && run.poll(&self.context)?
            && let Some(standby) = &self.context.standby
            && let Some(finished) = self.standby_run.take()
        {
            standby.end(finished);
        }
        self.drive_channels()?;
        for copier in self.copiers.iter_mut().filter(|copier| copier.backlog() > 0) {
            self.context.bind()?;
            copier.poll()?;
        }
        let reached = |mark: &&Completion| match **mark {
            Completion::Channel(index, mark) => self.channels[usize::from(index)].has_reached(mark),
            Completion::Copier(index, mark) => self.copiers[usize::from(index)].has_reached(mark),
            Completion::Standby => self.standby_run.is_none(),
        };
        let finished = self.marks.iter().take_while(reached).count();
        self.marks.drain(..finished);
        self.empty_polls = if finished == 0 { (self.empty_polls + 1) % POLLS_PER_CHECK } else { 0 };
        if self.empty_polls == POLLS_PER_CHECK - 1 && now_ns() - self.last_progress > SUSPICIOUS_NS
        {
            self.context.bind()?;
            self.channels.iter().try_for_each(|channel| channel.stream().check())?;
        }
        Ok(finished)
    }

    fn rest(&mut self) {
        if std::mem::take(&mut self.trickling)
            && !self.context.sharing.giving_way(now_ns())
            && let Some(standby) = &self.context.standby
        {
            standby.prepare(&self.context);
        }
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        let now = now_ns();
        let context = &*self.context;
        let gives_way = engine == Engine::Auto;
        let channel = &mut self.channels[0];
        // This also tells the context of a kernel that has met a neighbour.
        let needs_launch = channel.has_left(context);
        // A GPU that cannot preempt would never tell us of one.
        if context.mover.is_err()
            || !context.preempts
            || engine == Engine::Copy
            || self.only == Some(Mover::CopyEngine)
            || (gives_way && context.sharing.giving_way(now))
        {
            return Ok(());
        }
        if needs_launch {
            if context.paused() || !channel.leased(context, now) {
                return Ok(());
            }
            context.bind()?;
            channel.launch(context, KernelPolicy { linger: Linger::ForLife, gives_way })?;
        }
        // The next request counts as part of a load, and so goes to this kernel.
        self.streak = STREAK;
        self.last_active = now;
        Ok(())
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        if let Some(run) = &self.standby_run {
            run.settle();
        }
        self.channels.iter().for_each(|channel| channel.stream().settle());
        self.copiers.iter().for_each(|copier| copier.stream().settle());
    }
}

impl Drop for CudaDeviceQueue {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
