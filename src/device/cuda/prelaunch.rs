//! A kernel launched ahead of time, for the first request after a pause.
//!
//! On a CPU that has slept, one driver call takes 40 to 100 µs. So a queue that goes to sleep
//! leaves a launch waiting behind a *gate*, a word in host memory, and the next request only writes
//! that word. Until then no kernel runs, and other programs have the GPU.
//!
//! Other work of the context may have to wait for that launch. So whoever calls the driver or
//! waits for the GPU opens the gate, and the kernel then finds nothing and exits. The watchdog
//! opens it too, so that nothing can wait there for more than half a second.

use std::mem::{ManuallyDrop, offset_of};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::channel::{Channel, KernelPolicy, PAGE};
use super::context::{Context, Control, GATE_CLOSED, GATE_OPEN};
use super::driver::{cu, has_symbol};
use crate::device::{Job, Op, Result};
use crate::sys::now_ns;

/// The watchdog opens a closed gate at this tick.
const TICKS_CLOSED: u8 = 2;
/// The most that one run of the kernel takes on.
const MAX_PAGES: usize = 64;
/// A run that takes this long has waited for another program, as the copy engine would not.
const SLOW_NS: u64 = 100_000;
/// After a slow run there is none for a while, which doubles each time.
const SHORTEST_BACKOFF_NS: u64 = 20_000_000;
const LONGEST_BACKOFF_NS: u64 = 5_000_000_000;
/// How long the last kernel may take to exit.
const EXIT_NS: u64 = 20_000;

/// A context has one, which its device queues share.
pub struct Prelaunch {
    context: Arc<Context>,
    /// The watchdog's ticks since the gate was last closed.
    ticks: AtomicU8,
    /// Empty while a device queue has it for a run, and for good after an error.
    idle: Mutex<Option<Run>>,
}

/// The channel of the waiting kernel, and the timing of its last run.
pub struct Run {
    /// Its stream is destroyed with the context.
    pub channel: ManuallyDrop<Channel>,
    began: u64,
    backoff: u64,
    not_before: u64,
}

impl Prelaunch {
    /// `None` without the kernel, or with a driver before 515. The context is new, and current.
    pub fn new(context: &Arc<Context>) -> Result<Option<Self>> {
        if context.mover.is_err() || !has_symbol("cuStreamWaitValue32_v2") {
            return Ok(None);
        }
        let address = context.control_address + offset_of!(Control, prelaunch_ring) as u64;
        // SAFETY: the ring is zeroed, pinned there and used nowhere else, and we hold its context.
        let channel = unsafe { Channel::new(&context.control().prelaunch_ring, address, false) }?;
        let run = Run { channel: ManuallyDrop::new(channel), began: 0, backoff: 0, not_before: 0 };
        Ok(Some(Self { context: context.clone(), ticks: 0.into(), idle: Mutex::new(Some(run)) }))
    }

    pub fn tick(&self) {
        if self.context.gate_is_closed() && self.ticks.fetch_add(1, SeqCst) >= TICKS_CLOSED - 1 {
            self.context.open_gate();
        }
    }

    /// Queues a launch behind the gate, unless one is there or the backoff has not ended.
    pub fn prepare(&self) {
        let context = &*self.context;
        let Some(mut idle) = self.idle.try_lock().filter(|_| !context.gate_is_closed()) else {
            return;
        };
        let now = now_ns();
        let Some(run) = idle.as_mut().filter(|run| now >= run.not_before) else { return };
        // If the last kernel were still there, both could take the next job.
        while !run.channel.has_exited(context) {
            if now_ns() - now > EXIT_NS {
                return;
            }
        }
        let Some(_alone) = context.enter_alone() else { return };
        self.ticks.store(0, SeqCst);
        context.control().gate.store(GATE_CLOSED, SeqCst);
        let gate = context.control_address + offset_of!(Control, gate) as u64;
        let (stream, at_least) = (run.channel.stream.0, 0);
        // SAFETY: the stream is alive, and the gate is pinned.
        let waits = unsafe { cu!(cuStreamWaitValue32_v2(stream, gate, GATE_OPEN, at_least)) };
        let launched = waits.and_then(|()| run.channel.launch(context, KernelPolicy::default()));
        // Under CUDA_LAUNCH_BLOCKING or a profiler, the launch itself waits at the gate. If the
        // context is dead, the next job finds out.
        if launched.is_err() || self.ticks.load(SeqCst) >= TICKS_CLOSED {
            context.open_gate();
            *idle = None;
            log::debug!("CUDA kernels will not be launched ahead of time: {launched:?}");
        }
    }

    /// Starts all of `jobs`, if they are few and a launch is waiting.
    #[inline]
    pub fn start(&self, jobs: &[Job], now: u64) -> Option<Run> {
        let pages = || jobs.iter().map(|job| job.len.div_ceil(PAGE)).sum::<usize>();
        let zeroes = || jobs.iter().any(|job| job.op == Op::Zero);
        if !self.context.gate_is_closed() || pages() > MAX_PAGES || zeroes() {
            return None;
        }
        let mut run = self.idle.try_lock()?.take()?;
        for job in jobs {
            run.channel.post(job);
        }
        self.context.open_gate();
        Some(Run { began: now, ..run })
    }

    /// Drives the run in `slot`, and takes it back once its jobs are finished. If another thread
    /// opened the gate too early for them, this launches a kernel again.
    pub fn poll(&self, slot: &mut Option<Run>) -> Result<()> {
        if let Some(run) = slot {
            run.channel.drive(&self.context, KernelPolicy::default())?;
        }
        if let Some(mut run) = slot.take_if(|run| run.channel.backlog() == 0) {
            let now = now_ns();
            let longer = (run.backoff * 2).clamp(SHORTEST_BACKOFF_NS, LONGEST_BACKOFF_NS);
            run.backoff = if now - run.began > SLOW_NS { longer } else { 0 };
            run.not_before = now + run.backoff;
            *self.idle.lock() = Some(run);
        }
        Ok(())
    }
}
