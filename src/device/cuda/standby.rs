//! A kernel launched ahead of time, for the first request after a pause.
//!
//! On a CPU that has slept, one driver call takes 40 to 100 µs. So a queue that goes to sleep leaves
//! a launch waiting behind a *gate*, a word in host memory, and the next request only writes that
//! word. Until then no kernel runs, and other programs have the GPU.
//!
//! Other work of the context may have to wait for that launch. So whoever calls the driver or
//! waits for the GPU opens the gate, and the kernel then finds nothing and leaves. The watchdog
//! opens it too, so that nothing can wait there for more than half a second.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::channel::{Channel, JobRing, KernelPolicy, PAGE};
use super::context::Context;
use super::driver::cu;
use crate::device::{Job, Op, Result};
use crate::sys::now_ns;

/// Drivers before 515 lack it.
pub const WAIT_SYMBOL: &str = "cuStreamWaitValue32_v2";
const CLOSED: u32 = 0;
const OPEN: u32 = 1;
const TICKS_CLOSED: u8 = 2;
/// The most that one run takes on.
const MAX_PAGES: usize = 64;
/// A run that takes this long has waited for another program, as the copy engine would not.
const SLOW_NS: u64 = 100_000;
/// After a slow run there is none for a while, which doubles each time.
const SHORTEST_HOLD_NS: u64 = 20_000_000;
const LONGEST_HOLD_NS: u64 = 5_000_000_000;
/// How long the last kernel may take to leave.
const LEAVING_NS: u64 = 20_000;

/// What the standby needs of pinned host memory.
#[repr(C)]
pub struct Memory {
    ring: JobRing,
    gate: AtomicU32,
}

pub struct Standby {
    gate: *const AtomicU32,
    gate_address: sys::CUdeviceptr,
    /// The watchdog's ticks since the gate was last closed.
    ticks: AtomicU8,
    /// Empty during a run, and for good after an error.
    idle: Mutex<Option<State>>,
}

struct State {
    /// Its stream goes with the context.
    channel: ManuallyDrop<Channel>,
    hold: u64,
    not_before: u64,
}

/// Jobs that the standby kernel is doing for one device queue.
pub struct StandbyRun {
    state: State,
    began: u64,
}

impl Standby {
    /// # Safety
    /// `memory` is zeroed, pinned at `address`, and the result's alone while that lives.
    pub unsafe fn new(memory: *const Memory, address: sys::CUdeviceptr) -> Result<Self> {
        // SAFETY: as the caller promises.
        let (channel, gate) =
            unsafe { (Channel::new(&raw const (*memory).ring, address, false)?, &(*memory).gate) };
        gate.store(OPEN, SeqCst);
        let state = State { channel: ManuallyDrop::new(channel), hold: 0, not_before: 0 };
        let gate_address = address + std::mem::offset_of!(Memory, gate) as u64;
        Ok(Self { gate, gate_address, ticks: 0.into(), idle: Mutex::new(Some(state)) })
    }

    fn gate(&self) -> &AtomicU32 {
        // SAFETY: `new`'s caller keeps it alive.
        unsafe { &*self.gate }
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.gate().load(Relaxed) == CLOSED
    }

    #[inline]
    pub fn open_gate(&self) {
        if self.is_waiting() {
            self.gate().store(OPEN, SeqCst);
        }
    }

    pub fn tick(&self) {
        if self.is_waiting() && self.ticks.fetch_add(1, SeqCst) >= TICKS_CLOSED - 1 {
            self.open_gate();
        }
    }

    /// Queues a launch behind the gate, unless one is there or none is welcome.
    pub fn prepare(&self, context: &Context) {
        let Some(mut idle) = self.idle.try_lock().filter(|_| !self.is_waiting()) else { return };
        let now = now_ns();
        let Some(state) = idle.as_mut().filter(|state| now >= state.not_before) else { return };
        // Were the last kernel still there, both could take the next job.
        while !state.channel.has_left(context) {
            if now_ns() - now > LEAVING_NS {
                return;
            }
        }
        let Some(_alone) = context.enter_alone() else { return };
        self.ticks.store(0, SeqCst);
        self.gate().store(CLOSED, SeqCst);
        let (stream, at_least) = (state.channel.stream().0, 0);
        // SAFETY: the stream is alive, and the gate is pinned.
        let waits =
            unsafe { cu!(cuStreamWaitValue32_v2(stream, self.gate_address, OPEN, at_least)) };
        let launched = waits.and_then(|()| state.channel.launch(context, KernelPolicy::default()));
        // Under CUDA_LAUNCH_BLOCKING or a profiler, the launch itself waits at the gate. If the
        // context is dead, the next job finds out.
        if launched.is_err() || self.ticks.load(SeqCst) >= TICKS_CLOSED {
            self.open_gate();
            *idle = None;
        }
    }

    /// Starts all of `jobs`, if they are few and a launch is waiting.
    #[inline]
    pub fn start(&self, jobs: &[Job], now: u64) -> Option<StandbyRun> {
        let pages = || jobs.iter().map(|job| job.len.div_ceil(PAGE)).sum::<usize>();
        if !self.is_waiting() || pages() > MAX_PAGES || jobs.iter().any(|job| job.op == Op::Zero) {
            return None;
        }
        let mut state = self.idle.try_lock()?.take()?;
        for job in jobs {
            state.channel.post(job);
        }
        self.open_gate();
        Some(StandbyRun { state, began: now })
    }

    /// Takes back a run whose jobs are finished.
    pub fn end(&self, StandbyRun { mut state, began }: StandbyRun) {
        let now = now_ns();
        let longer = (state.hold * 2).clamp(SHORTEST_HOLD_NS, LONGEST_HOLD_NS);
        state.hold = if now - began > SLOW_NS { longer } else { 0 };
        state.not_before = now + state.hold;
        *self.idle.lock() = Some(state);
    }
}

impl StandbyRun {
    /// Whether its jobs are finished. If another thread opened the gate too early for them, this
    /// launches a kernel again.
    pub fn poll(&mut self, context: &Context) -> Result<bool> {
        self.state.channel.drive(context, KernelPolicy::default())?;
        Ok(self.state.channel.backlog() == 0)
    }

    pub fn settle(&self) {
        self.state.channel.stream().settle();
    }
}
