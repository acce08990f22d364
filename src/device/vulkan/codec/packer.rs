//! Feeds one thread's pages to `pack.comp`, a slice for each of the queue's batches.

use std::ops::Range;
use std::sync::Arc;

use super::shaders::Shaders;
use super::tasks::{Task, Tasks};
use crate::device::block::{PAGE, Packed};
use crate::device::vulkan::buffer::HostBuffer;
use crate::device::vulkan::queue::Queue;
use crate::device::{Engine, MAX_PACK_JOBS, PackJob, Packer, Result, Staging};

/// The most pages that one batch packs. The guest's requests in it wait for them all, and so do
/// those in the next.
const SLICE: usize = 512;
const OUTPUT: usize = MAX_PACK_JOBS * PAGE;

pub struct VulkanPacker {
    tasks: Tasks,
    output: HostBuffer,
    /// The jobs that are in none of the queue's batches yet. The range ends with the last job.
    waiting: Range<usize>,
    outcomes: Vec<Packed>,
}

impl VulkanPacker {
    pub fn new(shaders: &Arc<Shaders>, queue: &Arc<Queue>) -> Result<Self> {
        Ok(Self {
            tasks: Tasks::new(shaders, shaders.pack, queue, MAX_PACK_JOBS)?,
            output: HostBuffer::new(&shaders.context, OUTPUT)?,
            waiting: 0..0,
            outcomes: Vec::with_capacity(MAX_PACK_JOBS),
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

impl Packer for VulkanPacker {
    fn output(&self) -> Staging {
        Staging { cpu: self.output.cpu(), place: self.output.start(), len: OUTPUT }
    }

    unsafe fn start(&mut self, jobs: &[PackJob], _engine: Engine) -> Result<()> {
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
            self.outcomes.push(self.tasks.packed(index)?);
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Packed {
        self.outcomes[index]
    }

    fn settle(&mut self) {
        self.tasks.settle();
    }
}

impl Drop for VulkanPacker {
    fn drop(&mut self) {
        // The output must not be freed while the GPU writes to it.
        self.settle();
    }
}
