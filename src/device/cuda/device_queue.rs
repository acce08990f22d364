//! One queue's work on a CUDA device: which jobs go to a kernel, and which to the copy engine.

use std::collections::VecDeque;
use std::sync::Arc;

use super::channel::{Channel, KernelPolicy, Linger, MAX_JOB, Prelaunch, PrelaunchedKernel};
use super::context::{Context, JobRing};
use super::copier::{Copier, EVENTS, WORTH_A_BATCH};
use super::memory::HostBuffer;
use crate::device::{CopyUnit, DeviceQueue, Engine, Job, MAX_JOBS, Op, Result, Staging};
use crate::sys::now_ns;

const STAGING: usize = 512 << 10;
/// One thread block cannot fill the link, so a busy device queue spreads over several kernels.
const CHANNELS: usize = 4;
/// A channel with a backlog of this many pages shares new jobs with the next channel.
const SPREAD: u32 = 64;
/// Two streams hide the gap between one copy and the next.
const COPIERS: usize = 2;
/// From this length on, the copy engine is about as fast as a kernel, and leaves the cores free.
const LONG_RUN: usize = 256 << 10;
/// After `STREAK` batches less than `CLOSE_NS` apart, a queue is under load, not just trickling.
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
    Prelaunched,
}

pub struct CudaDeviceQueue {
    // Dropped in this order: the streams end before their memory goes.
    channels: Vec<Channel>,
    copiers: Vec<Copier>,
    /// The staging buffer, then each channel's ring.
    host: HostBuffer<[JobRing; CHANNELS]>,
    context: Arc<Context>,
    prelaunch: Option<Arc<Prelaunch>>,
    completions: VecDeque<Completion>,
    state: State,
}

#[derive(Default)]
struct State {
    prelaunched: Option<PrelaunchedKernel>,
    /// The last batch was part of a trickle, and no kernel has been launched ahead of time since.
    trickling: bool,
    /// See [`DeviceQueue::restrict`].
    only: Option<CopyUnit>,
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
    /// The last batch was part of a load, and yet went to the copy engine.
    uses_copy_engine: bool,
    empty_polls: u32,
}

impl CudaDeviceQueue {
    pub fn new(context: &Arc<Context>, prelaunch: Option<Arc<Prelaunch>>) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: a ring is all atomics, and the staging buffer is whole pages.
        let host = unsafe { HostBuffer::<[JobRing; CHANNELS]>::new(context, STAGING) }?;
        let channel = |(index, ring): (usize, &JobRing)| {
            // SAFETY: each channel gets its own ring in the fresh buffer, which outlives it.
            unsafe { Channel::new(ring, host.gpu_address(ring), index > 0) }
        };
        Ok(Self {
            channels: host.shared().iter().enumerate().map(channel).collect::<Result<_>>()?,
            copiers: (0..COPIERS).map(|_| Copier::new()).collect::<Result<_>>()?,
            host,
            context: context.clone(),
            prelaunch,
            completions: VecDeque::with_capacity(MAX_JOBS),
            state: State::default(),
        })
    }

    /// Whether a batch of `jobs` should go to a kernel.
    fn wants_kernel(&mut self, jobs: usize, engine: Engine, now: u64) -> bool {
        let close = !self.completions.is_empty() || now - self.state.last_active < CLOSE_NS;
        self.state.streak = if close { self.state.streak.saturating_add(1) } else { 0 };
        self.state.last_active = now;
        let gives_way = engine == Engine::Auto;
        let under_load = !gives_way || self.state.streak >= STREAK;
        let linger = if under_load { Linger::Briefly } else { Linger::No };
        self.state.policy = KernelPolicy { linger, gives_way };
        match engine {
            _ if self.context.mover.is_err() => false,
            Engine::Copy => false,
            Engine::Kernel => true,
            Engine::Auto if self.context.cores.is_yielding(now) => false,
            Engine::Auto => under_load || jobs >= WORTH_A_LAUNCH,
        }
    }

    /// Whether `job`, in a batch that wants a kernel, is better off there than on the copy engine.
    fn suits_a_kernel(&self, job: &Job) -> bool {
        // The copy engine alone leaves gaps on the link, which kernels fill.
        let fills_a_gap = || {
            self.state.policy.linger != Linger::No
                && self.copiers[self.state.next_copier].backlog() > 0
                && job.len <= MAX_JOB
        };
        job.op != Op::Zero && (job.len < LONG_RUN || self.state.only.is_some() || fills_a_gap())
    }

    /// Posts `job` to a channel. False if there is no room for all of it yet.
    #[inline]
    fn post(&mut self, job: &Job, now: u64) -> bool {
        // A job that is too long for a ring is split. Its parts take one channel, to end in order.
        let index = if job.len > MAX_JOB { 0 } else { self.choose_channel(now) };
        let channel = &mut self.channels[index];
        loop {
            let done = self.state.partly_posted;
            let len = (job.len - done).min(MAX_JOB);
            let part = Job { op: job.op, disk: job.disk.at(done), host: job.host.at(done), len };
            if !channel.has_room(&part) {
                return false;
            }
            let ticket = channel.post(&part);
            self.state.partly_posted += len;
            if self.state.partly_posted == job.len {
                self.state.partly_posted = 0;
                self.completions.push_back(Completion::Channel(index as u8, ticket));
                return true;
            }
        }
    }

    /// Starts `job` on the copy engine. False if there is no room.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    unsafe fn copy(&mut self, job: &Job) -> Result<bool> {
        let index = self.state.next_copier;
        let copier = &mut self.copiers[index];
        if copier.backlog() >= EVENTS {
            return Ok(false);
        }
        self.context.bind()?;
        // SAFETY: the caller's promise is the same.
        let ticket = unsafe { copier.start(job, self.host.data()) }?;
        self.completions.push_back(Completion::Copier(index as u8, ticket));
        if job.len >= LONG_RUN {
            copier.close()?;
            self.state.next_copier = (index + 1) % COPIERS;
        }
        Ok(true)
    }

    /// The first channel with a short backlog, or else the least busy one that may run a kernel.
    fn choose_channel(&mut self, now: u64) -> usize {
        let mut best = 0;
        for index in 1..CHANNELS {
            let least = self.channels[best].backlog();
            if least < SPREAD {
                break;
            }
            let channel = &mut self.channels[index];
            if !channel.is_in_use() && !channel.leased(&self.context, now) {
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
        busy.try_for_each(|channel| channel.drive(&self.context, self.state.policy))
    }
}

impl DeviceQueue for CudaDeviceQueue {
    fn staging(&self) -> Staging {
        self.host.data()
    }

    fn restrict(&mut self, only: Option<CopyUnit>) {
        self.state.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let now = now_ns();
        let engine = match self.state.only {
            Some(CopyUnit::Kernel) => Engine::Kernel,
            Some(CopyUnit::CopyEngine) => Engine::Copy,
            None => engine,
        };
        let kernel = self.wants_kernel(jobs.len(), engine, now);
        self.state.uses_copy_engine = !kernel && self.state.streak >= STREAK;
        self.state.trickling = engine != Engine::Copy && self.state.streak < STREAK;
        let prelaunch =
            self.prelaunch.as_ref().filter(|_| self.state.trickling && self.completions.is_empty());
        if let Some(kernel) = prelaunch.and_then(|prelaunch| prelaunch.start(jobs, now)) {
            self.state.prelaunched = Some(kernel);
            self.state.last_progress = now;
            self.completions.extend(jobs.iter().map(|_| Completion::Prelaunched));
            return Ok(jobs.len());
        }
        // While others have the turns, this thread polls, and its next batch grows.
        let turns = &self.context.batch_turns;
        let take_turn = || turns.iter().find_map(|turn| turn.try_lock_arc());
        let turn = (!kernel && jobs.len() >= WORTH_A_BATCH).then(take_turn);
        if matches!(turn, Some(None)) {
            return Ok(0);
        }
        let before = self.completions.len();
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
        self.copiers[self.state.next_copier].close()?;
        self.drive_channels()?;
        if self.completions.len() > before {
            self.state.last_progress = now;
        }
        Ok(self.completions.len() - before)
    }

    fn poll(&mut self) -> Result<usize> {
        self.context.open_latch();
        if let (Some(_), Some(prelaunch)) = (&self.state.prelaunched, &self.prelaunch) {
            prelaunch.poll(&mut self.state.prelaunched)?;
        }
        self.drive_channels()?;
        for copier in self.copiers.iter_mut().filter(|copier| copier.backlog() > 0) {
            self.context.bind()?;
            copier.poll()?;
        }
        let reached = |it: &&Completion| match **it {
            Completion::Channel(index, ticket) => {
                self.channels[usize::from(index)].has_reached(ticket)
            }
            Completion::Copier(index, ticket) => {
                self.copiers[usize::from(index)].has_reached(ticket)
            }
            Completion::Prelaunched => self.state.prelaunched.is_none(),
        };
        let finished = self.completions.iter().take_while(reached).count();
        self.completions.drain(..finished);
        let State { empty_polls, last_progress, .. } = &mut self.state;
        *empty_polls = if finished == 0 { (*empty_polls + 1) % POLLS_PER_CHECK } else { 0 };
        if *empty_polls == POLLS_PER_CHECK - 1 && now_ns() - *last_progress > SUSPICIOUS_NS {
            self.context.bind()?;
            self.channels.iter().try_for_each(|channel| channel.stream.is_idle().map(drop))?;
        }
        Ok(finished)
    }

    fn merges_writes(&self) -> bool {
        self.state.uses_copy_engine
    }

    fn rest(&mut self) {
        if std::mem::take(&mut self.state.trickling)
            && !self.context.cores.is_yielding(now_ns())
            && let Some(prelaunch) = &self.prelaunch
        {
            prelaunch.prepare();
        }
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        let now = now_ns();
        let context = &*self.context;
        let gives_way = engine == Engine::Auto;
        let channel = &mut self.channels[0];
        // This also reports to `CoreSharing` if another program has preempted the last kernel.
        let needs_launch = channel.has_exited(context);
        // On a GPU that cannot preempt, a resident kernel would never notice another program.
        if context.mover.is_err()
            || !context.preempts
            || engine == Engine::Copy
            || self.state.only == Some(CopyUnit::CopyEngine)
            || (gives_way && context.cores.is_yielding(now))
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
        self.state.streak = STREAK;
        self.state.last_active = now;
        Ok(())
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        if let Some(kernel) = &self.state.prelaunched {
            kernel.channel.stream.settle();
        }
        self.channels.iter().for_each(|channel| channel.stream.settle());
        self.copiers.iter().for_each(|copier| copier.stream.settle());
    }
}

impl Drop for CudaDeviceQueue {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
