//! The host's side of `unpack.cu`, which defines the layout of the ring.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;

use super::THREADS;
use crate::device::block::PAGE;
use crate::device::cuda::context::{Context, Stream, argument};
use crate::device::cuda::driver::cu;
use crate::device::cuda::memory::{self, HostBuffer};
use crate::device::cuda::sharing::StartWatch;
use crate::device::{DecompressJob, Decompressor, Engine, Memory, Result, Staging};
use crate::sys::now_ns;

const RING: u32 = 256;
const STAGING: usize = RING as usize * PAGE;
/// Room for the kernel's `Relay`: its jobs, and a few words.
const RELAY: usize = size_of::<Ring>();
/// How long an idle kernel waits for more work.
const LINGER_NS: u32 = 100_000;
/// Its blocks are spread over the GPU, and may keep another of our kernels from starting. With so
/// short a life that wait is not taken for a neighbour, and no lease is needed.
const LIFE_NS: u32 = 500_000;
/// A dead context shows only to a driver call, so one is made after this long without progress.
const SUSPICIOUS_NS: u64 = 2_000_000;

#[repr(C)]
struct Ring {
    jobs: [[AtomicU64; 4]; RING as usize],
    verdicts: [AtomicU32; RING as usize],
    closed: AtomicU64,
}

pub struct CudaDecompressor {
    // Dropped in this order: the stream ends before its memory goes.
    stream: Stream,
    relay: Box<dyn Memory>,
    host: HostBuffer<Ring>,
    context: Arc<Context>,
    kernel: sys::CUfunction,
    blocks: u32,
    /// The jobs ever posted, and ever reported. Both wrap around.
    posted: u32,
    finished: u32,
    launches: u32,
    /// The first job for the next launch. `None` while the last launch still takes jobs.
    first_untaken: Option<u32>,
    gives_way: bool,
    start: StartWatch,
    /// When a job last ended, or the context was last seen alive.
    last_sign_of_life: u64,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaDecompressor {}

impl CudaDecompressor {
    pub fn new(
        context: &Arc<Context>,
        kernel: sys::CUfunction,
        multiprocessors: u32,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: a ring is all atomics, and the staging buffer is whole pages.
        let host = unsafe { HostBuffer::new(context, STAGING) }?;
        let relay = memory::allocate_private(context, RELAY)?;
        let stream = Stream::new()?;
        // SAFETY: the relay has that length, and outlives the stream.
        unsafe { cu!(cuMemsetD8Async(relay.place().address, 0, RELAY, stream.0)) }?;
        Ok(Self {
            stream,
            relay,
            host,
            context: context.clone(),
            kernel,
            // One block relays jobs. Four queues' blocks together take each multiprocessor once.
            blocks: (multiprocessors / 4).clamp(9, 33),
            posted: 0,
            finished: 0,
            launches: 0,
            first_untaken: Some(0),
            gives_way: false,
            start: StartWatch::default(),
            last_sign_of_life: 0,
        })
    }

    #[inline]
    fn post(&mut self, job: &DecompressJob) {
        let lap = u64::from((self.posted / RING + 1) as u16);
        let slot = &self.host.shared().jobs[(self.posted % RING) as usize];
        // Addresses are multiples of 16, so the shift leaves 16 bits free.
        slot[0].store(job.block.address << 12 | lap, Release);
        slot[1].store(job.host.address << 12 | lap, Release);
        slot[2].store(u64::from(job.key) << 32 | u64::from(job.len) << 16 | lap, Release);
        self.posted = self.posted.wrapping_add(1);
    }

    /// Whether the oldest job's block was intact, if it is finished.
    #[inline]
    fn oldest_verdict(&self) -> Option<bool> {
        let verdict = self.host.shared().verdicts[(self.finished % RING) as usize].load(Acquire);
        let is_there = verdict & !1 == self.finished.wrapping_add(1) << 1;
        (is_there && self.finished != self.posted).then_some(verdict & 1 != 0)
    }

    /// Notices that the last launch takes no more jobs, and launches the next if some wait for it.
    #[inline]
    fn drive(&mut self) -> Result<()> {
        if self.first_untaken.is_none() {
            let closed = self.host.shared().closed.load(Acquire);
            if closed as u32 & !1 == self.launches << 1 {
                self.first_untaken = Some((closed >> 32) as u32);
                if closed & 1 != 0 && self.gives_way {
                    self.context.sharing.preempted(now_ns());
                }
            }
        }
        match self.first_untaken {
            Some(first) if first != self.posted && !self.context.paused() => self.launch(first),
            _ => Ok(()),
        }
    }

    /// The stream starts it once the last launch has finished the jobs that it took.
    fn launch(&mut self, first: u32) -> Result<()> {
        self.context.bind()?;
        self.launches = self.launches.wrapping_add(1);
        let ring = self.host.gpu_address(self.host.shared());
        let relay = self.relay.place().address;
        let each_warp_fences = u32::from(!self.context.has_cumulative_fences);
        let arguments = [
            argument(&ring),
            argument(&relay),
            argument(&first),
            argument(&self.launches),
            argument(&LINGER_NS),
            argument(&LIFE_NS),
            argument(&each_warp_fences),
        ];
        // SAFETY: the arguments match `decompress`'s, and whoever posted the jobs vouches for them.
        unsafe { self.stream.launch(self.kernel, self.blocks, THREADS, arguments) }?;
        self.first_untaken = None;
        self.last_sign_of_life = now_ns();
        if self.gives_way {
            self.start.launched(self.last_sign_of_life);
        }
        Ok(())
    }
}

impl Decompressor for CudaDecompressor {
    fn staging(&self) -> Staging {
        self.host.data()
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], engine: Engine) -> Result<usize> {
        self.gives_way = engine == Engine::Auto;
        let room = RING - self.posted.wrapping_sub(self.finished);
        let taken = jobs.len().min(room as usize);
        for job in &jobs[..taken] {
            self.post(job);
        }
        self.drive()?;
        Ok(taken)
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        self.context.dismiss_standby();
        let now = now_ns();
        let finished_before = self.finished;
        while let Some(verdict) = self.oldest_verdict() {
            intact.push(verdict);
            self.finished = self.finished.wrapping_add(1);
        }
        let made_progress = self.finished != finished_before;
        if self.start.look(now, made_progress) {
            self.context.sharing.preempted(now);
        }
        if made_progress {
            self.last_sign_of_life = now;
        } else if now - self.last_sign_of_life > SUSPICIOUS_NS {
            self.last_sign_of_life = now;
            self.context.bind()?;
            self.stream.check()?;
        }
        self.drive()
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        self.stream.settle();
    }
}

impl Drop for CudaDecompressor {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
