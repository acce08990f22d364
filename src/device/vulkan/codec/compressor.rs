//! Feeds one thread's pages to `pack.comp`, a slice for each of the queue's batches.

use std::ops::Range;
use std::sync::Arc;

use super::shaders::Shaders;
use super::tasks::{Task, Tasks};
use crate::device::block::{Compressed, PAGE};
use crate::device::vulkan::buffer::HostBuffer;
use crate::device::vulkan::queue::Queue;
use crate::device::{CompressJob, Compressor, Engine, MAX_COMPRESS_JOBS, Result, Staging};

/// The most pages that one batch compresses. The guest's requests in it wait for them all, and so do
/// those in the next.
const SLICE: usize = 512;
const OUTPUT: usize = MAX_COMPRESS_JOBS * PAGE;

pub struct VulkanCompressor {
    tasks: Tasks,
    output: HostBuffer,
    /// The jobs that are in none of the queue's batches yet. The range ends with the last job.
    waiting: Range<usize>,
    outcomes: Vec<Compressed>,
}

impl VulkanCompressor {
    pub fn new(shaders: &Arc<Shaders>, queue: &Arc<Queue>) -> Result<Self> {
        Ok(Self {
            tasks: Tasks::new(shaders, shaders.compress, queue, MAX_COMPRESS_JOBS)?,
            output: HostBuffer::new(&shaders.context, OUTPUT)?,
            waiting: 0..0,
            outcomes: Vec::with_capacity(MAX_COMPRESS_JOBS),
        })
    }

    /// Hands over slices for as long as the queue takes them, since the thread sleeps in between.
    fn advance(&mut self) -> Result<()> {
        loop {
            self.tasks.queue().advance()?;
            // SAFETY: `start` has set the entries, and its caller vouches for the pages.
            let added = unsafe { self.tasks.dispatch(self.waiting.clone(), SLICE) };
            let Some((_, pages)) = added else { return Ok(()) };
            self.waiting.start += pages;
        }
    }
}

impl Compressor for VulkanCompressor {
    fn output(&self) -> Staging {
        Staging { cpu: self.output.cpu(), place: self.output.start(), len: OUTPUT }
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _engine: Engine) -> Result<()> {
        for (index, job) in jobs.iter().enumerate() {
            let to = self.output.start().at(index * PAGE);
            let task = Task { from: job.page, to, len: PAGE as u32, key: job.salt };
            // SAFETY: the last batch has finished, and the caller vouches for the page.
            unsafe { self.tasks.set(index, task) };
        }
        self.waiting = 0..jobs.len();
        self.outcomes.clear();
        self.advance()
    }

    fn poll(&mut self) -> Result<bool> {
        self.advance()?;
        if !self.waiting.is_empty() || !self.tasks.have_finished() {
            return Ok(false);
        }
        for index in self.outcomes.len()..self.waiting.end {
            self.outcomes.push(self.tasks.compressed(index)?);
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Compressed {
        self.outcomes[index]
    }

    fn settle(&mut self) {
        self.tasks.settle();
    }
}

impl Drop for VulkanCompressor {
    fn drop(&mut self) {
        // The output must not be freed while the GPU writes to it.
        self.settle();
    }
}
