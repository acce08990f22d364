//! The host's side of `pack.cu`, which defines the layout of jobs and outcomes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;

use super::THREADS;
use crate::device::block::{PAGE, Packed};
use crate::device::cuda::context::{Context, Stream, argument};
use crate::device::cuda::memory::Registered;
use crate::device::{
    Engine, Error, ErrorKind, MAX_PACK_JOBS, PackJob, Packer, Pin, Result, Staging,
};
use crate::sys::mapping::Mapping;

/// A launch fills the whole GPU, and the queues' kernels cannot start before it ends. With this many
/// pages for each multiprocessor, that is a few hundred microseconds on a card of any size.
const PAGES_PER_MULTIPROCESSOR: usize = 16;
const OUTPUT: usize = MAX_PACK_JOBS * PAGE;

const UNFINISHED: u32 = 0;
const FILLED: u32 = 1;
const BLOCK: u32 = 2;

/// What follows the output in the packer's host memory.
#[repr(C)]
struct Batch {
    /// The page's address, and its salt.
    jobs: [[AtomicU64; 2]; MAX_PACK_JOBS],
    /// The kind, and what goes with it.
    outcomes: [[AtomicU32; 4]; MAX_PACK_JOBS],
}

pub struct CudaPacker {
    // Dropped in this order: the stream ends before its memory goes.
    stream: Stream,
    pin: Registered,
    host: Mapping,
    context: Arc<Context>,
    kernel: sys::CUfunction,
    pages_per_launch: usize,
    /// The jobs of the current batch.
    count: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaPacker {}

impl CudaPacker {
    pub fn new(
        context: &Arc<Context>,
        kernel: sys::CUfunction,
        multiprocessors: u32,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        let host = Mapping::anonymous(OUTPUT + size_of::<Batch>())?;
        // SAFETY: the pin is dropped before the mapping.
        let pin = unsafe { Registered::new(context, host.as_ptr(), host.len()) }?;
        Ok(Self {
            stream: Stream::new()?,
            pin,
            host,
            context: context.clone(),
            kernel,
            pages_per_launch: multiprocessors as usize * PAGES_PER_MULTIPROCESSOR,
            count: 0,
        })
    }

    fn batch(&self) -> &Batch {
        // SAFETY: it lies in the mapping at a multiple of a page, and holds only atomics.
        unsafe { &*self.host.as_ptr().add(OUTPUT).cast() }
    }

    /// The GPU's address of something in the mapping.
    fn gpu_address<T>(&self, field: &T) -> u64 {
        self.pin.place().at(std::ptr::from_ref(field).addr() - self.host.as_ptr().addr()).address
    }
}

impl Packer for CudaPacker {
    fn output(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.pin.place(), len: OUTPUT }
    }

    unsafe fn start(&mut self, jobs: &[PackJob], _: Engine) -> Result<()> {
        self.count = jobs.len();
        let batch = self.batch();
        for (index, job) in jobs.iter().enumerate() {
            batch.jobs[index][0].store(job.page.address, Relaxed);
            batch.jobs[index][1].store(job.salt.into(), Relaxed);
            batch.outcomes[index][0].store(UNFINISHED, Relaxed);
        }
        self.context.bind()?;
        for first in (0..jobs.len()).step_by(self.pages_per_launch) {
            let pages = (jobs.len() - first).min(self.pages_per_launch) as u32;
            let first_job = self.gpu_address(&batch.jobs[first]);
            let first_outcome = self.gpu_address(&batch.outcomes[first]);
            let first_block = self.pin.place().at(first * PAGE).address;
            let arguments =
                [argument(&first_job), argument(&first_outcome), argument(&first_block)];
            // SAFETY: the arguments match `pack`'s, and the caller vouches for the pages.
            unsafe { self.stream.launch(self.kernel, pages, THREADS, arguments) }?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        self.context.bind()?;
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        let outcomes = &self.batch().outcomes[..self.count];
        if outcomes.iter().any(|outcome| outcome[0].load(Acquire) == UNFINISHED) {
            return Err(Error::new(
                ErrorKind::Lost,
                "the GPU has skipped pages that it was to pack",
            ));
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Packed {
        let [kind, low, high, _] =
            self.batch().outcomes[index].each_ref().map(|it| it.load(Relaxed));
        match kind {
            FILLED => Packed::Filled(u64::from(high) << 32 | u64::from(low)),
            BLOCK => Packed::Block { len: low as usize },
            _ => Packed::Raw { check: low },
        }
    }

    fn settle(&mut self) {
        let _ = self.context.bind();
        self.stream.settle();
    }
}

impl Drop for CudaPacker {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
