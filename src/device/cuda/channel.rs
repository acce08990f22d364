//! A *channel*: one job ring, and the successive launches of `mover.cu` that work through it.

use std::any::Any;
use std::mem::{ManuallyDrop, offset_of};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::context::{Context, Control, JobRing, LATCH_CLOSED, LATCH_OPEN, RING};
use super::core_sharing::{KernelLease, LIFE_NS, StartWatch};
use super::driver::{Stream, cu, has_symbol};
use crate::device::block::PAGE;
use crate::device::{Job, Op, Result};
use crate::sys::now_ns;

/// The longest job that fits the ring. Each entry is a page, which one warp copies.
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
    /// Whether the kernel exits when it finds another process on the GPU.
    pub gives_way: bool,
}

pub struct Channel {
    ring: *const JobRing,
    gpu_address: sys::CUdeviceptr,
    pub stream: Stream,
    /// False for a device queue's first channel. The others compete for only half of the leases.
    extra: bool,
    state: State,
}

#[derive(Default)]
struct State {
    lease: Option<KernelLease>,
    /// The total numbers of pages posted and copied. Both wrap around.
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

    pub fn has_reached(&self, ticket: u32) -> bool {
        self.state.done.wrapping_sub(ticket) as i32 >= 0
    }

    /// Takes or renews a lease, and returns whether this channel may now have a resident kernel.
    pub fn leased(&mut self, context: &Context, now: u64) -> bool {
        self.state.lease = context.cores.lease(self.state.lease, self.extra, now);
        self.state.lease.is_some()
    }

    pub fn is_in_use(&self) -> bool {
        self.state.running || self.backlog() > 0
    }

    /// Queues a read or write for which there is room, and returns the ticket for `has_reached`.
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
        let asked_at = self.state.start.launched.map(|_| now_ns());
        let done_before = self.state.done;
        // In this order: once a kernel has exited, `done` is final.
        let exited = self.ring().exited.load(Acquire);
        self.state.done = self.ring().done.load(Acquire);
        let is_over = exited & !1 == self.state.launches << 1;
        if let Some(now) = asked_at
            && self.state.start.look(now, is_over || self.state.done != done_before)
        {
            context.cores.preempted(now);
        }
        if self.state.running && is_over {
            self.state.running = false;
            if exited & 1 != 0 {
                context.cores.preempted(now_ns());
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

    /// Launches the next kernel. The last one must have exited, and the context must be current.
    pub fn launch(&mut self, context: &Context, policy: KernelPolicy) -> Result<()> {
        let now = now_ns();
        let unwelcome = policy.gives_way && context.cores.is_yielding(now);
        let resident = policy.linger != Linger::No && !unwelcome && self.leased(context, now);
        let longest_life = if context.preempts { LIFE_NS as u32 } else { UNPREEMPTIBLE_LIFE_NS };
        self.state.launches = self.state.launches.wrapping_add(1);
        let status = self.gpu_address + offset_of!(JobRing, done) as u64;
        let pause = context.control_address + offset_of!(Control, pause_count) as u64;
        let linger_ns = match policy.linger {
            Linger::Briefly if resident => LINGER_NS,
            Linger::ForLife if resident => longest_life,
            _ => 0,
        };
        let life_ns = if resident { longest_life } else { UNLEASED_LIFE_NS };
        let gives_way = u32::from(policy.gives_way);
        let fences = context.each_warp_fences;
        let (ring, State { done, launches, .. }) = (self.gpu_address, &self.state);
        let arguments: [&dyn Any; _] =
            [&ring, &status, &pause, done, launches, &linger_ns, &life_ns, &gives_way, &fences];
        // SAFETY: the arguments match `mover`'s, and whoever posted the jobs vouches for them.
        unsafe { self.stream.launch(context.mover.clone()?, 1, THREADS, arguments) }?;
        self.state.running = true;
        if policy.gives_way && self.backlog() > 0 {
            self.state.start.launched = Some(now_ns());
        }
        Ok(())
    }
}

/// The watchdog opens a latch that has been closed for this many of its ticks.
const TICKS_CLOSED: u8 = 2;
/// The most pages that a kernel launched ahead of time is given.
const MAX_PAGES: usize = 64;
/// A run that takes this long has waited for another program, as the copy engine would not.
const SLOW_NS: u64 = 100_000;
/// After a slow run, launching ahead of time pauses. The pause doubles with each slow run.
const SHORTEST_BACKOFF_NS: u64 = 20_000_000;
const LONGEST_BACKOFF_NS: u64 = 5_000_000_000;
/// How long the last kernel may take to exit.
const EXIT_NS: u64 = 20_000;

/// A kernel launched ahead of time, for the first request after a pause.
///
/// On a CPU that has slept, one driver call takes 40 to 100 µs. So a queue that goes to sleep
/// leaves a launch waiting behind a *latch*, a word in host memory, and the next request only writes
/// that word. Until then no kernel runs, and other programs have the GPU.
///
/// Other work of the context may have to wait for that launch. So whoever calls the driver or
/// waits for the GPU opens the latch, and the kernel then finds nothing and exits. The watchdog
/// opens it too, so that nothing can wait there for more than half a second.
///
/// A context has one, which its device queues share.
pub struct Prelaunch {
    context: Arc<Context>,
    /// The watchdog's ticks since the latch was last closed.
    ticks: AtomicU8,
    /// `None` while a device queue has taken the kernel for its jobs, and for good after an error.
    idle: Mutex<Option<PrelaunchedKernel>>,
}

/// The channel of the waiting kernel, and the timing of its last run.
pub struct PrelaunchedKernel {
    /// Its stream is destroyed with the context.
    pub channel: ManuallyDrop<Channel>,
    began: u64,
    backoff: u64,
    not_before: u64,
}

impl Prelaunch {
    /// `None` if the kernel did not load or the driver predates 515. `context` is new and current.
    pub fn new(context: &Arc<Context>) -> Result<Option<Self>> {
        if context.mover.is_err() || !has_symbol("cuStreamWaitValue32_v2") {
            return Ok(None);
        }
        let address = context.control_address + offset_of!(Control, prelaunch_ring) as u64;
        // SAFETY: the ring is zeroed, pinned there and used nowhere else, and we hold its context.
        let channel = unsafe { Channel::new(&context.control().prelaunch_ring, address, false) }?;
        let kernel = PrelaunchedKernel {
            channel: ManuallyDrop::new(channel),
            began: 0,
            backoff: 0,
            not_before: 0,
        };
        Ok(Some(Self { context: context.clone(), ticks: 0.into(), idle: Mutex::new(Some(kernel)) }))
    }

    pub fn tick(&self) {
        if self.context.latch_is_closed() && self.ticks.fetch_add(1, SeqCst) >= TICKS_CLOSED - 1 {
            self.context.open_latch();
        }
    }

    /// Queues a launch behind the latch, unless one is there or the backoff has not ended.
    pub fn prepare(&self) {
        let context = &*self.context;
        let Some(mut idle) = self.idle.try_lock().filter(|_| !context.latch_is_closed()) else {
            return;
        };
        let now = now_ns();
        let Some(kernel) = idle.as_mut().filter(|kernel| now >= kernel.not_before) else { return };
        // If the last kernel were still there, both could take the next job.
        while !kernel.channel.has_exited(context) {
            if now_ns() - now > EXIT_NS {
                return;
            }
        }
        let Some(_alone) = context.enter_alone() else { return };
        self.ticks.store(0, SeqCst);
        context.control().latch.store(LATCH_CLOSED, SeqCst);
        let latch = context.control_address + offset_of!(Control, latch) as u64;
        let (stream, at_least) = (kernel.channel.stream.0, 0);
        // SAFETY: the stream is alive, and the latch is pinned.
        let waits = unsafe { cu!(cuStreamWaitValue32_v2(stream, latch, LATCH_OPEN, at_least)) };
        let launched = waits.and_then(|()| kernel.channel.launch(context, KernelPolicy::default()));
        // Under CUDA_LAUNCH_BLOCKING or a profiler, the launch itself waits at the latch. If the
        // context is dead, the next job finds out.
        if launched.is_err() || self.ticks.load(SeqCst) >= TICKS_CLOSED {
            context.open_latch();
            *idle = None;
            log::debug!("CUDA kernels will not be launched ahead of time: {launched:?}");
        }
    }

    /// Starts all of `jobs`, if they are few and a launch is waiting.
    #[inline]
    pub fn start(&self, jobs: &[Job], now: u64) -> Option<PrelaunchedKernel> {
        let pages = || jobs.iter().map(|job| job.len.div_ceil(PAGE)).sum::<usize>();
        let zeroes = || jobs.iter().any(|job| job.op == Op::Zero);
        if !self.context.latch_is_closed() || pages() > MAX_PAGES || zeroes() {
            return None;
        }
        let mut kernel = self.idle.try_lock()?.take()?;
        for job in jobs {
            kernel.channel.post(job);
        }
        self.context.open_latch();
        Some(PrelaunchedKernel { began: now, ..kernel })
    }

    /// Drives the kernel in `slot`, and takes it back once its jobs are finished. If another thread
    /// opened the latch too early for them, this launches a kernel again.
    pub fn poll(&self, slot: &mut Option<PrelaunchedKernel>) -> Result<()> {
        if let Some(kernel) = slot {
            kernel.channel.drive(&self.context, KernelPolicy::default())?;
        }
        if let Some(mut kernel) = slot.take_if(|kernel| kernel.channel.backlog() == 0) {
            let now = now_ns();
            let longer = (kernel.backoff * 2).clamp(SHORTEST_BACKOFF_NS, LONGEST_BACKOFF_NS);
            kernel.backoff = if now - kernel.began > SLOW_NS { longer } else { 0 };
            kernel.not_before = now + kernel.backoff;
            *self.idle.lock() = Some(kernel);
        }
        Ok(())
    }
}
