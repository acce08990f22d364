//! The host's side of one job ring. `mover.cu` is the GPU's, and defines the layout.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;

use super::context::{Context, Stream, argument};
use super::sharing::{LIFE_NS, Lease, StartWatch};
use crate::device::{Job, Op, Result};

const RING: u32 = 512;
/// One warp copies this much at a time.
pub const PAGE: usize = 4096;
/// The longest job that fits the ring.
pub const MAX_JOB: usize = RING as usize * PAGE;
const THREADS: u32 = 768;
/// How long an idle kernel waits for more work.
const LINGER_NS: u32 = 300_000;
/// Before Pascal nothing can interrupt a running kernel. It would hold up the desktop for its whole
/// life and never notice, so there it leaves this soon, and the next one has to wait its turn.
const UNPREEMPTIBLE_LIFE_NS: u32 = 500_000;
/// The life of a kernel without a lease, which only clears the backlog.
const UNLEASED_LIFE_NS: u32 = 200_000;

/// The memory that the host and one kernel share.
#[repr(C, align(4096))]
pub struct JobRing {
    ring: [[AtomicU64; 2]; RING as usize],
    /// The pages copied so far, by all launches.
    done: AtomicU32,
    /// The number of the last launch that has ended, times two, plus one if it was preempted.
    left: AtomicU32,
}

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
    /// Leave on finding another process on the GPU.
    pub gives_way: bool,
}

pub struct Channel {
    shared: *const JobRing,
    gpu_address: sys::CUdeviceptr,
    stream: Stream,
    /// It is not its device queue's first channel.
    extra: bool,
    lease: Option<Lease>,
    /// The pages ever posted, and ever copied. Both wrap around.
    posted: u32,
    done: u32,
    launches: u32,
    running: bool,
    start: StartWatch,
}

impl Channel {
    /// # Safety
    /// `shared` is zeroed, pinned at `gpu_address`, and this channel's alone while it lives.
    pub unsafe fn new(shared: *const JobRing, gpu_address: u64, extra: bool) -> Result<Self> {
        Ok(Self {
            shared,
            gpu_address,
            stream: Stream::new()?,
            extra,
            lease: None,
            posted: 0,
            done: 0,
            launches: 0,
            running: false,
            start: StartWatch::default(),
        })
    }

    fn shared(&self) -> &JobRing {
        // SAFETY: `new`'s caller keeps it alive, and it holds only atomics.
        unsafe { &*self.shared }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn backlog(&self) -> u32 {
        self.posted.wrapping_sub(self.done)
    }

    pub fn has_room(&self, job: &Job) -> bool {
        self.backlog() as usize + job.len.div_ceil(PAGE) <= RING as usize
    }

    pub fn has_reached(&self, mark: u32) -> bool {
        self.done.wrapping_sub(mark) as i32 >= 0
    }

    /// Whether this channel may have a resident kernel for the next while.
    pub fn leased(&mut self, context: &Context, now: u64) -> bool {
        self.lease = context.sharing.lease(self.lease, self.extra, now);
        self.lease.is_some()
    }

    pub fn running(&self) -> bool {
        self.running
    }

    /// Queues a read or write for which there is room, and returns the mark of its end.
    #[inline]
    pub fn post(&mut self, job: &Job) -> u32 {
        let (from, to) = job.ends();
        let to_host = u64::from(job.op == Op::Read);
        for offset in (0..job.len).step_by(PAGE) {
            let lap = u64::from((self.posted / RING + 1) & 0xff);
            let last = ((job.len - offset).min(PAGE) / 16 - 1) as u64;
            // Addresses are multiples of 16, so the shift leaves 16 bits free. `mover.cu` has the layout.
            let entry = &self.shared().ring[(self.posted % RING) as usize];
            entry[0].store(from.at(offset).address << 12 | to_host << 8 | lap, Release);
            entry[1].store(to.at(offset).address << 12 | last << 8 | lap, Release);
            self.posted = self.posted.wrapping_add(1);
        }
        self.posted
    }

    /// Reads the last kernel's progress.
    #[inline]
    pub fn has_left(&mut self, context: &Context) -> bool {
        let before_the_look = self.start.is_waiting().then(crate::sys::now_ns);
        let done_before = self.done;
        // In this order: once a kernel has left, `done` is final.
        let left = self.shared().left.load(Acquire);
        self.done = self.shared().done.load(Acquire);
        let is_over = left & !1 == self.launches << 1;
        if let Some(now) = before_the_look
            && self.start.look(now, is_over || self.done != done_before)
        {
            context.sharing.preempted(now);
        }
        if self.running && is_over {
            self.running = false;
            if left & 1 != 0 {
                context.sharing.preempted(crate::sys::now_ns());
            }
        }
        !self.running
    }

    /// Reads the kernel's progress, and launches the next kernel if jobs wait for one.
    #[inline]
    pub fn drive(&mut self, context: &Context, policy: KernelPolicy) -> Result<()> {
        if !self.has_left(context) || self.backlog() == 0 || context.paused() {
            return Ok(());
        }
        context.bind()?;
        self.launch(context, policy)
    }

    /// The last kernel must have left, and the context be current.
    pub fn launch(&mut self, context: &Context, policy: KernelPolicy) -> Result<()> {
        let now = crate::sys::now_ns();
        let unwelcome = policy.gives_way && context.sharing.giving_way(now);
        let resident = policy.linger != Linger::No && !unwelcome && self.leased(context, now);
        let longest_life = if context.preempts { LIFE_NS as u32 } else { UNPREEMPTIBLE_LIFE_NS };
        self.launches = self.launches.wrapping_add(1);
        let status = self.gpu_address + std::mem::offset_of!(JobRing, done) as u64;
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
            argument(&context.pause_address),
            argument(&self.done),
            argument(&self.launches),
            argument(&linger_ns),
            argument(&life_ns),
            argument(&gives_way),
            argument(&each_warp_fences),
        ];
        // SAFETY: the arguments match `mover`'s, and whoever posted the jobs vouches for them.
        unsafe { self.stream.launch(context.mover.clone()?, 1, THREADS, arguments) }?;
        self.running = true;
        if policy.gives_way && self.backlog() > 0 {
            self.start.launched(crate::sys::now_ns());
        }
        Ok(())
    }
}
