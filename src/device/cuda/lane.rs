//! One queue's work on a CUDA device: which jobs go to a kernel, and which to the copy engine.

use std::collections::VecDeque;
use std::sync::Arc;

use super::channel::{Channel, MAX_JOB, Manner, Shared};
use super::context::Context;
use super::copier::Copier;
use super::memory::Registered;
use super::standby::Visit;
use crate::device::{Engine, Job, Lane, MAX_JOBS, Op, Pin, Result, Staging};
use crate::sys::mapping::Mapping;
use crate::sys::now_ns;

const STAGING: usize = 512 << 10;
/// One block cannot fill the link, so a busy lane spreads over several kernels.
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
/// lane has taken no job for this long.
const POLLS_PER_CHECK: u32 = 32;
const SUSPICIOUS_NS: u64 = 2_000_000;

/// What has to happen for a job to be finished.
#[derive(Clone, Copy)]
enum Mark {
    Channel(u8, u32),
    Copier(u8, u32),
    Visit,
}

pub struct CudaLane {
    // Dropped in this order: the streams end before their memory goes.
    channels: Vec<Channel>,
    copiers: Vec<Copier>,
    pin: Registered,
    /// The staging buffer, then each channel's ring.
    host: Mapping,
    context: Arc<Context>,
    marks: VecDeque<Mark>,
    visit: Option<Visit>,
    /// The last batch was part of a trickle, and no standby has been prepared since.
    trickling: bool,
    manner: Manner,
    last_active: u64,
    /// When the lane last took a job.
    last_progress: u64,
    streak: u32,
    next_copier: usize,
    empty_polls: u32,
}

// SAFETY: the driver's handles may be used from any thread, and the rings move with their memory.
unsafe impl Send for CudaLane {}

impl CudaLane {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let host = Mapping::anonymous(STAGING + CHANNELS * size_of::<Shared>())?;
        // SAFETY: the pin is dropped before the mapping.
        let pin = unsafe { Registered::new(context, host.as_ptr(), host.len()) }?;
        let channel = |index: usize| {
            let offset = STAGING + index * size_of::<Shared>();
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
            visit: None,
            trickling: false,
            manner: Manner::default(),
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
        let polite = engine == Engine::Auto;
        self.manner = Manner { linger: !polite || self.streak >= STREAK, polite };
        self.context.mover.is_ok()
            && match engine {
                Engine::Copy => false,
                Engine::Kernel => true,
                Engine::Auto if self.context.sharing.giving_way(now) => false,
                Engine::Auto => self.manner.linger || jobs >= WORTH_A_LAUNCH,
            }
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
        busy.try_for_each(|channel| channel.drive(&self.context, self.manner))
    }
}

impl Lane for CudaLane {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.pin.place(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let now = now_ns();
        let kernel = self.wants_kernel(jobs.len(), engine, now);
        self.trickling = engine != Engine::Copy && self.streak < STREAK;
        let standby =
            self.context.standby.as_ref().filter(|_| self.trickling && self.marks.is_empty());
        if let Some(visit) = standby.and_then(|standby| standby.start(jobs, now)) {
            (self.visit, self.last_progress) = (Some(visit), now);
            self.marks.extend(jobs.iter().map(|_| Mark::Visit));
            return Ok(jobs.len());
        }
        let before = self.marks.len();
        for job in jobs {
            let long = job.len >= LONG_RUN;
            // The copy engine alone leaves gaps on the link, which kernels fill.
            let fills_a_gap = self.manner.linger
                && self.copiers[self.next_copier].backlog() > 0
                && job.len <= MAX_JOB;
            if kernel && (!long || fills_a_gap) && job.op != Op::Zero {
                let index = self.choose_channel(now);
                if !self.channels[index].has_room(job) {
                    break;
                }
                self.marks.push_back(Mark::Channel(index as u8, self.channels[index].post(job)));
                continue;
            }
            let index = self.next_copier;
            let copier = &mut self.copiers[index];
            if !copier.has_room() {
                break;
            }
            self.context.bind()?;
            // SAFETY: the caller's promise is the same.
            self.marks.push_back(Mark::Copier(index as u8, unsafe { copier.start(job) }?));
            if long {
                copier.close()?;
                self.next_copier = (index + 1) % COPIERS;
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
        if let (Some(visit), Some(standby)) = (&mut self.visit, &self.context.standby)
            && visit.poll(&self.context)?
        {
            self.visit.take().into_iter().for_each(|visit| standby.end(visit));
        }
        self.drive_channels()?;
        for copier in self.copiers.iter_mut().filter(|copier| copier.backlog() > 0) {
            self.context.bind()?;
            copier.poll()?;
        }
        let reached = |mark: &&Mark| match **mark {
            Mark::Channel(index, mark) => self.channels[usize::from(index)].has_reached(mark),
            Mark::Copier(index, mark) => self.copiers[usize::from(index)].has_reached(mark),
            Mark::Visit => self.visit.is_none(),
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
        if std::mem::take(&mut self.trickling) && !self.context.sharing.giving_way(now_ns()) {
            self.context.standby.iter().for_each(|standby| standby.prepare(&self.context));
        }
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        self.visit.iter().for_each(Visit::settle);
        self.channels.iter().for_each(|channel| channel.stream().settle());
        self.copiers.iter().for_each(|copier| copier.stream().settle());
    }
}

impl Drop for CudaLane {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
