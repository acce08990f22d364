//! Compresses and decompresses pages with the kernels in this folder. `compress.cu` defines the
//! layout of a compressor's [`Batch`], and `decompress.cu` that of a decompressor's [`Ring`].

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;

use super::context::Context;
use super::core_sharing::StartWatch;
use super::driver::{Kernel, Stream, cu, load_kernel};
use super::memory::{self, HostBuffer};
use crate::device::block::PAGE;
use crate::device::{
    Codec, CompressJob, Compressed, Compressor, DecompressJob, Decompressor, Engine, Error,
    MAX_COMPRESS_JOBS, Memory, Result, Staging,
};
use crate::sys::now_ns;

const COMPRESS: &str = concat!(include_str!("compress.ptx"), "\0");
const DECOMPRESS: &str = concat!(include_str!("decompress.ptx"), "\0");
/// The threads that work on one page, as in `page.cuh`.
const THREADS: u32 = 256;

#[derive(Clone)]
pub struct CudaCodec {
    context: Arc<Context>,
    compress: Kernel,
    decompress: Kernel,
}

impl CudaCodec {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let compress = load_kernel(COMPRESS, c"compress")?;
        let decompress = load_kernel(DECOMPRESS, c"decompress")?;
        Ok(Self { context: context.clone(), compress, decompress })
    }
}

impl Codec for CudaCodec {
    fn has_neighbour(&self, now_ns: u64) -> bool {
        self.context.cores.is_yielding(now_ns)
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        let _entered = self.context.enter()?;
        // SAFETY: a batch is all atomics, and the output is whole pages.
        let host = unsafe { HostBuffer::new(&self.context, MAX_COMPRESS_JOBS * PAGE) }?;
        Ok(Box::new(CudaCompressor { stream: Stream::new()?, host, codec: self.clone(), jobs: 0 }))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        let _entered = self.context.enter()?;
        // SAFETY: a ring is all atomics, and the staging buffer is whole pages.
        let host = unsafe { HostBuffer::new(&self.context, RING as usize * PAGE) }?;
        let relay = memory::allocate_private(&self.context, RELAY)?;
        let stream = Stream::new()?;
        // SAFETY: the relay has that length, and outlives the stream.
        unsafe { cu!(cuMemsetD8Async(relay.place().address, 0, RELAY, stream.0)) }?;
        let state = RingState { first_untaken: Some(0), ..RingState::default() };
        Ok(Box::new(CudaDecompressor { stream, relay, host, codec: self.clone(), state }))
    }
}

/// A launch fills the whole GPU, and the queues' kernels cannot start before it ends. With this
/// many pages for each multiprocessor, that is a few hundred microseconds on a card of any size.
const PAGES_PER_MULTIPROCESSOR: usize = 16;

const UNFINISHED: u32 = 0;
const FILLED: u32 = 1;
const BLOCK: u32 = 2;

/// What follows the output in the compressor's host memory.
#[repr(C)]
struct Batch {
    /// The page's address, and its salt.
    jobs: [[AtomicU64; 2]; MAX_COMPRESS_JOBS],
    /// `UNFINISHED`, `FILLED`, `BLOCK` or raw, and then the fill word, the length or the checksum.
    outcomes: [[AtomicU32; 4]; MAX_COMPRESS_JOBS],
}

struct CudaCompressor {
    // Dropped in this order: the stream ends before its memory goes.
    stream: Stream,
    host: HostBuffer<Batch>,
    codec: CudaCodec,
    /// The length of the current batch.
    jobs: usize,
}

impl Compressor for CudaCompressor {
    fn output(&self) -> Staging {
        self.host.data()
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _: Engine) -> Result<()> {
        self.jobs = jobs.len();
        let batch = self.host.shared();
        for (index, job) in jobs.iter().enumerate() {
            batch.jobs[index][0].store(job.page.address, Relaxed);
            batch.jobs[index][1].store(job.salt.into(), Relaxed);
            batch.outcomes[index][0].store(UNFINISHED, Relaxed);
        }
        let context = &self.codec.context;
        context.bind()?;
        let pages_per_launch = context.multiprocessors as usize * PAGES_PER_MULTIPROCESSOR;
        for first in (0..jobs.len()).step_by(pages_per_launch) {
            let pages = (jobs.len() - first).min(pages_per_launch) as u32;
            let input = self.host.gpu_address(&batch.jobs[first]);
            let outcomes = self.host.gpu_address(&batch.outcomes[first]);
            let output = self.output().place.at(first * PAGE).address;
            let arguments: [&dyn Any; _] = [&input, &outcomes, &output];
            // SAFETY: the arguments match the kernel's, and the caller vouches for the pages.
            unsafe { self.stream.launch(self.codec.compress, pages, THREADS, arguments) }?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        self.codec.context.bind()?;
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        let outcomes = &self.host.shared().outcomes[..self.jobs];
        if outcomes.iter().any(|outcome| outcome[0].load(Acquire) == UNFINISHED) {
            return Err(Error::lost("the GPU has skipped pages that it was to compress"));
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Compressed {
        let [kind, low, high, _] =
            self.host.shared().outcomes[index].each_ref().map(|it| it.load(Relaxed));
        match kind {
            FILLED => Compressed::Filled(u64::from(high) << 32 | u64::from(low)),
            BLOCK => Compressed::Block { len: low as usize },
            _ => Compressed::Incompressible { check: low },
        }
    }

    fn settle(&mut self) {
        let _ = self.codec.context.bind();
        self.stream.settle();
    }
}

impl Drop for CudaCompressor {
    fn drop(&mut self) {
        let _ = self.codec.context.bind();
    }
}

const RING: u32 = 256;
/// Room for the kernel's `Relay`: its jobs, and a few words.
const RELAY: usize = size_of::<Ring>();
/// How long an idle kernel waits for more work.
const LINGER_NS: u32 = 100_000;
/// The longest that a kernel stays. It spreads over the GPU and may delay our other kernels, but
/// too briefly to be mistaken for a neighbour. So it needs no lease.
const LIFE_NS: u32 = 500_000;
/// A dead context shows only to a driver call, so one is made after this long without progress.
const SUSPICIOUS_NS: u64 = 2_000_000;

#[repr(C)]
struct Ring {
    jobs: [[AtomicU64; 4]; RING as usize],
    verdicts: [AtomicU32; RING as usize],
    closed: AtomicU64,
}

struct CudaDecompressor {
    // Dropped in this order: the stream ends before its memory goes.
    stream: Stream,
    relay: Box<dyn Memory>,
    host: HostBuffer<Ring>,
    codec: CudaCodec,
    state: RingState,
}

#[derive(Default)]
struct RingState {
    /// The total numbers of jobs posted and reported as finished. Both wrap around.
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

impl CudaDecompressor {
    #[inline]
    fn post(&mut self, job: &DecompressJob) {
        let lap = u64::from((self.state.posted / RING + 1) as u16);
        let slot = &self.host.shared().jobs[(self.state.posted % RING) as usize];
        // Addresses are multiples of 16, so the shift leaves 16 bits free.
        slot[0].store(job.block.address << 12 | lap, Release);
        slot[1].store(job.host.address << 12 | lap, Release);
        slot[2].store(u64::from(job.key) << 32 | u64::from(job.len) << 16 | lap, Release);
        self.state.posted = self.state.posted.wrapping_add(1);
    }

    /// Whether the oldest job's block was intact, if it is finished.
    #[inline]
    fn oldest_verdict(&self) -> Option<bool> {
        let RingState { posted, finished, .. } = self.state;
        let verdict = self.host.shared().verdicts[(finished % RING) as usize].load(Acquire);
        let is_there = verdict & !1 == finished.wrapping_add(1) << 1;
        (is_there && finished != posted).then_some(verdict & 1 != 0)
    }

    /// Notices that the last launch takes no more jobs, and launches the next if some wait for it.
    #[inline]
    fn drive(&mut self) -> Result<()> {
        if self.state.first_untaken.is_none() {
            let closed = self.host.shared().closed.load(Acquire);
            if closed as u32 & !1 == self.state.launches << 1 {
                self.state.first_untaken = Some((closed >> 32) as u32);
                if closed & 1 != 0 && self.state.gives_way {
                    self.codec.context.cores.preempted(now_ns());
                }
            }
        }
        let posted = self.state.posted;
        match self.state.first_untaken {
            Some(first) if first != posted && !self.codec.context.paused() => self.launch(first),
            _ => Ok(()),
        }
    }

    /// Queues the next kernel, which starts once the last one has finished the jobs that it took.
    fn launch(&mut self, first: u32) -> Result<()> {
        self.codec.context.bind()?;
        self.state.launches = self.state.launches.wrapping_add(1);
        let ring = self.host.gpu_address(self.host.shared());
        let relay = self.relay.place().address;
        let (launches, fences) = (self.state.launches, self.codec.context.each_warp_fences);
        let arguments: [&dyn Any; _] =
            [&ring, &relay, &first, &launches, &LINGER_NS, &LIFE_NS, &fences];
        // One thread block relays jobs. Four queues together take each multiprocessor once.
        let blocks = (self.codec.context.multiprocessors / 4).clamp(9, 33);
        // SAFETY: the arguments match the kernel's, and whoever posted the jobs vouches for them.
        unsafe { self.stream.launch(self.codec.decompress, blocks, THREADS, arguments) }?;
        self.state.first_untaken = None;
        self.state.last_sign_of_life = now_ns();
        if self.state.gives_way {
            self.state.start.launched = Some(self.state.last_sign_of_life);
        }
        Ok(())
    }
}

impl Decompressor for CudaDecompressor {
    fn staging(&self) -> Staging {
        self.host.data()
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], engine: Engine) -> Result<usize> {
        self.state.gives_way = engine == Engine::Auto;
        let room = RING - self.state.posted.wrapping_sub(self.state.finished);
        let taken = jobs.len().min(room as usize);
        for job in &jobs[..taken] {
            self.post(job);
        }
        self.drive()?;
        Ok(taken)
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        self.codec.context.open_latch();
        let now = now_ns();
        let finished_before = self.state.finished;
        while let Some(verdict) = self.oldest_verdict() {
            intact.push(verdict);
            self.state.finished = self.state.finished.wrapping_add(1);
        }
        let made_progress = self.state.finished != finished_before;
        if self.state.start.look(now, made_progress) {
            self.codec.context.cores.preempted(now);
        }
        if made_progress {
            self.state.last_sign_of_life = now;
        } else if now - self.state.last_sign_of_life > SUSPICIOUS_NS {
            self.state.last_sign_of_life = now;
            self.codec.context.bind()?;
            self.stream.is_idle()?;
        }
        self.drive()
    }

    fn settle(&mut self) {
        let _ = self.codec.context.bind();
        self.stream.settle();
    }
}

impl Drop for CudaDecompressor {
    fn drop(&mut self) {
        let _ = self.codec.context.bind();
    }
}
