//! The host's side of `pack.cu`, which defines the layout of jobs and outcomes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;

use super::THREADS;
use crate::device::block::{Compressed, PAGE};
use crate::device::cuda::context::{Context, Stream, argument};
use crate::device::cuda::memory::HostBuffer;
use crate::device::{
    CompressJob, Compressor, Engine, Error, ErrorKind, MAX_COMPRESS_JOBS, Result, Staging,
};

/// A launch fills the whole GPU, and the queues' kernels cannot start before it ends. With this many
/// pages for each multiprocessor, that is a few hundred microseconds on a card of any size.
const PAGES_PER_MULTIPROCESSOR: usize = 16;
const OUTPUT: usize = MAX_COMPRESS_JOBS * PAGE;

const UNFINISHED: u32 = 0;
const FILLED: u32 = 1;
const BLOCK: u32 = 2;

/// What follows the output in the compressor's host memory.
#[repr(C)]
struct Batch {
    /// The page's address, and its salt.
    jobs: [[AtomicU64; 2]; MAX_COMPRESS_JOBS],
    /// The kind, and what goes with it.
    outcomes: [[AtomicU32; 4]; MAX_COMPRESS_JOBS],
}

pub struct CudaCompressor {
    // Dropped in this order: the stream ends before its memory goes.
    stream: Stream,
    host: HostBuffer<Batch>,
    context: Arc<Context>,
    kernel: sys::CUfunction,
    pages_per_launch: usize,
    /// The jobs of the current batch.
    count: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaCompressor {}

impl CudaCompressor {
    pub fn new(
        context: &Arc<Context>,
        kernel: sys::CUfunction,
        multiprocessors: u32,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: a batch is all atomics, and the output is whole pages.
        let host = unsafe { HostBuffer::new(context, OUTPUT) }?;
        Ok(Self {
            stream: Stream::new()?,
            host,
            context: context.clone(),
            kernel,
            pages_per_launch: multiprocessors as usize * PAGES_PER_MULTIPROCESSOR,
            count: 0,
        })
    }
}

impl Compressor for CudaCompressor {
    fn output(&self) -> Staging {
        self.host.data()
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _: Engine) -> Result<()> {
        self.count = jobs.len();
        let batch = self.host.shared();
        for (index, job) in jobs.iter().enumerate() {
            batch.jobs[index][0].store(job.page.address, Relaxed);
            batch.jobs[index][1].store(job.salt.into(), Relaxed);
            batch.outcomes[index][0].store(UNFINISHED, Relaxed);
        }
        self.context.bind()?;
        for first in (0..jobs.len()).step_by(self.pages_per_launch) {
            let pages = (jobs.len() - first).min(self.pages_per_launch) as u32;
            let first_job = self.host.gpu_address(&batch.jobs[first]);
            let first_outcome = self.host.gpu_address(&batch.outcomes[first]);
            let first_block = self.output().place.at(first * PAGE).address;
            let arguments =
                [argument(&first_job), argument(&first_outcome), argument(&first_block)];
            // SAFETY: the arguments match `compress`'s, and the caller vouches for the pages.
            unsafe { self.stream.launch(self.kernel, pages, THREADS, arguments) }?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        self.context.bind()?;
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        let outcomes = &self.host.shared().outcomes[..self.count];
        if outcomes.iter().any(|outcome| outcome[0].load(Acquire) == UNFINISHED) {
            return Err(Error::new(
                ErrorKind::Lost,
                "the GPU has skipped pages that it was to pack",
            ));
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Compressed {
        let [kind, low, high, _] =
            self.host.shared().outcomes[index].each_ref().map(|it| it.load(Relaxed));
        match kind {
            FILLED => Compressed::Filled(u64::from(high) << 32 | u64::from(low)),
            BLOCK => Compressed::Block { len: low as usize },
            _ => Compressed::Raw { check: low },
        }
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        self.stream.settle();
    }
}

impl Drop for CudaCompressor {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
