//! A *channel*: one job ring, and the successive launches of `mover.cu` that work through it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Release};

use cudarc::driver::sys;

use super::context::{Context, Control, JobRing, RING};
use super::driver::{Stream, argument};
use super::sharing::{LIFE_NS, Lease, StartWatch};
use crate::device::{Job, Op, Result};
use crate::sys::now_ns;

/// One warp copies this much at a time.
pub const PAGE: usize = 4096;
/// The longest job that fits the ring.
pub const MAX_JOB: usize = RING as usize * PAGE;
const THREADS: u32 = 768;
/// How long an idle kernel waits for more work.
const LINGER_NS: u32 = 300_000;
/// Before Pascal nothing can interrupt a running kernel. It would hold up the desktop for its whole
/// life and never notice, so there it exits this soon, and the next one has to wait its turn.
const UNPREEMPTIBLE_LIFE_NS: u32 = 500_000;
/// The life of a kernel without a lease, which only clears the backlog.
const UNLEASED_LIFE_NS: u32 = 200_000;

/// How long a kernel stays once it has no work.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Linger {
    #[default]
    No,
    /// Long enough for the next request of a steady load.
    Briefly,
    /// For the rest of its life, since its queue is spinning for the next request too.
    ForLife,
}

/// How the next kernel should behave.
#[derive(Clone, Copy, Default)]
pub struct KernelPolicy {
    pub linger: Linger,
    /// Exit on finding another process on the GPU.
    pub gives_way: bool,
}

pub struct Channel {
    ring: *const JobRing,
    gpu_address: sys::CUdeviceptr,
    pub stream: Stream,
    /// It is not its device queue's first channel.
    extra: bool,
    state: State,
}

#[derive(Default)]
struct State {
    lease: Option<Lease>,
    /// The pages ever posted, and ever copied. Both wrap around.
    posted: u32,
    done: u32,
    launches: u32,
    running: bool,
    start: StartWatch,
}

// SAFETY: the ring holds only atomics, and its owner keeps it alive on whichever thread.
unsafe impl Send for Channel {}

impl Channel {
    /// # Safety
    /// `ring` is zeroed, pinned at `gpu_address`, and this channel's alone while it lives.
    pub unsafe fn new(ring: *const JobRing, gpu_address: u64, extra: bool) -> Result<Self> {
        Ok(Self { ring, gpu_address, stream: Stream::new()?, extra, state: State::default() })
    }

    fn ring(&self) -> &JobRing {
        // SAFETY: `new`'s caller keeps it alive, and it holds only atomics.
        unsafe { &*self.ring }
    }

    pub fn backlog(&self) -> u32 {
        self.state.posted.wrapping_sub(self.state.done)
    }

    pub fn has_room(&self, job: &Job) -> bool {
        self.backlog() as usize + job.len.div_ceil(PAGE) <= RING as usize
    }

    pub fn has_reached(&self, mark: u32) -> bool {
        self.state.done.wrapping_sub(mark) as i32 >= 0
    }

    /// Whether this channel may have a resident kernel for the next while.
    pub fn leased(&mut self, context: &Context, now: u64) -> bool {
        self.state.lease = context.sharing.lease(self.state.lease, self.extra, now);
        self.state.lease.is_some()
    }

    pub fn running(&self) -> bool {
        self.state.running
    }

    /// Queues a read or write for which there is room, and returns the mark for `has_reached`.
    #[inline]
    pub fn post(&mut self, job: &Job) -> u32 {
        let (from, to) = job.ends();
        let to_host = u64::from(job.op == Op::Read);
        for offset in (0..job.len).step_by(PAGE) {
            let lap = u64::from((self.state.posted / RING + 1) & 0xff);
            let last = ((job.len - offset).min(PAGE) / 16 - 1) as u64;
            // Addresses are multiples of 16, so the shift leaves 16 bits free.
            let entry = &self.ring().entries[(self.state.posted % RING) as usize];
            entry[0].store(from.at(offset).address << 12 | to_host << 8 | lap, Release);
            entry[1].store(to.at(offset).address << 12 | last << 8 | lap, Release);
            self.state.posted = self.state.posted.wrapping_add(1);
        }
        self.state.posted
    }

    /// Reads the last kernel's progress, and says whether it has exited.
    #[inline]
    pub fn has_exited(&mut self, context: &Context) -> bool {
        let asked_at = self.state.start.is_waiting().then(now_ns);
        let done_before = self.state.done;
        // In this order: once a kernel has exited, `done` is final.
        let exited = self.ring().exited.load(Acquire);
        self.state.done = self.ring().done.load(Acquire);
        let is_over = exited & !1 == self.state.launches << 1;
        if let Some(now) = asked_at
            && self.state.start.look(now, is_over || self.state.done != done_before)
        {
            context.sharing.preempted(now);
        }
        if self.state.running && is_over {
            self.state.running = false;
            if exited & 1 != 0 {
                context.sharing.preempted(now_ns());
            }
        }
        !self.state.running
    }

    /// Reads the kernel's progress, and launches the next kernel if jobs wait for one.
    #[inline]
    pub fn drive(&mut self, context: &Context, policy: KernelPolicy) -> Result<()> {
        if !self.has_exited(context) || self.backlog() == 0 || context.paused() {
            return Ok(());
        }
        context.bind()?;
        self.launch(context, policy)
    }

    /// The last kernel must have exited, and the context be current.
    pub fn launch(&mut self, context: &Context, policy: KernelPolicy) -> Result<()> {
        let now = now_ns();
        let unwelcome = policy.gives_way && context.sharing.giving_way(now);
        let resident = policy.linger != Linger::No && !unwelcome && self.leased(context, now);
        let longest_life = if context.preempts { LIFE_NS as u32 } else { UNPREEMPTIBLE_LIFE_NS };
        self.state.launches = self.state.launches.wrapping_add(1);
        let status = self.gpu_address + offset_of!(JobRing, done) as u64;
        let pause_count = context.control_address + offset_of!(Control, pause_count) as u64;
        let linger_ns = match policy.linger {
            Linger::Briefly if resident => LINGER_NS,
            Linger::ForLife if resident => longest_life,
            _ => 0,
        };
        let life_ns = if resident { longest_life } else { UNLEASED_LIFE_NS };
        let gives_way = u32::from(policy.gives_way);
        let each_warp_fences = u32::from(!context.has_cumulative_fences);
        let arguments = [
            argument(&self.gpu_address),
            argument(&status),
            argument(&pause_count),
            argument(&self.state.done),
            argument(&self.state.launches),
            argument(&linger_ns),
            argument(&life_ns),
            argument(&gives_way),
            argument(&each_warp_fences),
        ];
        // SAFETY: the arguments match `mover`'s, and whoever posted the jobs vouches for them.
        unsafe { self.stream.launch(context.mover.clone()?, 1, THREADS, arguments) }?;
        self.state.running = true;
        if policy.gives_way && self.backlog() > 0 {
            self.state.start.launched(now_ns());
        }
        Ok(())
    }
}
