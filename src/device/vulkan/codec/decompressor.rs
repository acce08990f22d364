//! Feeds one queue's blocks to `unpack.comp`, through a table that it uses as a ring.

use std::collections::VecDeque;
use std::sync::Arc;

use super::shaders::Shaders;
use super::tasks::{Task, Tasks};
use crate::device::block::PAGE;
use crate::device::vulkan::buffer::HostBuffer;
use crate::device::vulkan::queue::Queue;
use crate::device::{DecompressJob, Decompressor, Engine, MAX_JOBS, Result, Staging};

/// Room for a deep queue, since a batch takes as long for a few pages as for hundreds.
const STAGING: usize = 256 * PAGE;
/// The most pages that one batch decompresses, for all queues together.
const BATCH_PAGES: usize = 2048;

pub struct VulkanDecompressor {
    tasks: Tasks,
    staging: HostBuffer,
    /// The entry of the oldest unfinished job, and how many follow it round the ring with it.
    oldest: usize,
    unfinished: usize,
    /// The unfinished jobs, oldest first.
    groups: VecDeque<Group>,
}

/// Consecutive jobs that are in the same batch.
struct Group {
    batch: u64,
    jobs: usize,
}

impl VulkanDecompressor {
    pub fn new(shaders: &Arc<Shaders>, queue: &Arc<Queue>) -> Result<Self> {
        Ok(Self {
            tasks: Tasks::new(shaders, shaders.decompress, queue, MAX_JOBS)?,
            staging: HostBuffer::new(&shaders.context, STAGING)?,
            oldest: 0,
            unfinished: 0,
            groups: VecDeque::with_capacity(MAX_JOBS),
        })
    }

    /// Adds to the next batch as many of `jobs` as fit in it and before the end of the ring.
    ///
    /// # Safety
    /// As for [`Decompressor::submit`].
    unsafe fn add(&mut self, jobs: &[DecompressJob]) -> Option<usize> {
        let first = (self.oldest + self.unfinished) % MAX_JOBS;
        let count = jobs.len().min(MAX_JOBS - self.unfinished).min(MAX_JOBS - first);
        for (index, job) in (first..).zip(&jobs[..count]) {
            let task = Task { from: job.block, to: job.host, len: job.len, key: job.key };
            // SAFETY: the entry belongs to no unfinished job, and the caller vouches for the places.
            unsafe { self.tasks.set(index, task) };
        }
        // SAFETY: the entries were just set, and the caller keeps their places alive.
        let (batch, added) = unsafe { self.tasks.dispatch(first..first + count, BATCH_PAGES) }?;
        self.groups.push_back(Group { batch, jobs: added });
        self.unfinished += added;
        Some(added)
    }
}

impl Decompressor for VulkanDecompressor {
    fn staging(&self) -> Staging {
        Staging { cpu: self.staging.cpu(), place: self.staging.start(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], _engine: Engine) -> Result<usize> {
        let mut taken = 0;
        while taken < jobs.len() {
            // SAFETY: the caller's promise is the same.
            let Some(added) = (unsafe { self.add(&jobs[taken..]) }) else { break };
            taken += added;
        }
        self.tasks.queue().advance()?;
        Ok(taken)
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        if self.groups.is_empty() {
            return Ok(());
        }
        let queue = self.tasks.queue();
        queue.advance()?;
        while let Some(group) = self.groups.pop_front_if(|group| queue.has_finished(group.batch)) {
            for _ in 0..group.jobs {
                intact.push(self.tasks.was_intact(self.oldest)?);
                self.oldest = (self.oldest + 1) % MAX_JOBS;
            }
            self.unfinished -= group.jobs;
        }
        Ok(())
    }

    fn settle(&mut self) {
        self.tasks.settle();
    }
}

impl Drop for VulkanDecompressor {
    fn drop(&mut self) {
        // The staging buffer must not be freed while the GPU writes to it.
        self.settle();
    }
}
