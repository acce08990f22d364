//! One thread's staging buffer, its choice of a queue for each job, and its jobs' places there.

use std::collections::VecDeque;
use std::sync::Arc;

use super::batch::Share;
use super::buffer::HostBuffer;
use super::context::Context;
use super::queue::Queue;
use crate::device::{DeviceQueue, Engine, Job, MAX_JOBS, Mover, Op, Result, Staging};

const STAGING: usize = 512 << 10;
/// Up to this many jobs, the transfer queue is as quick as the shader on a free GPU. Unlike the
/// shader, it stays so beside another program.
const FEW_JOBS: usize = 2;

pub struct VulkanDeviceQueue {
    compute: Arc<Queue>,
    transfer: Option<Arc<Queue>>,
    has_shader: bool,
    restriction: Option<Mover>,
    staging: HostBuffer,
    /// The unfinished jobs, oldest first.
    groups: VecDeque<Group>,
    /// How many of the groups are the shader's.
    shader_groups: usize,
    /// The last jobs were kept from the shader because it gives way.
    diverted: bool,
}

/// Consecutive jobs that are in the same batch.
struct Group {
    mover: Mover,
    batch: u64,
    jobs: usize,
}

impl VulkanDeviceQueue {
    pub fn new(
        context: &Arc<Context>,
        compute: Arc<Queue>,
        transfer: Option<Arc<Queue>>,
    ) -> Result<Self> {
        Ok(Self {
            compute,
            transfer,
            has_shader: context.pipeline.is_some(),
            restriction: None,
            staging: HostBuffer::new(context, STAGING)?,
            groups: VecDeque::with_capacity(MAX_JOBS),
            shader_groups: 0,
            diverted: false,
        })
    }

    fn queue(&self, mover: Mover) -> &Queue {
        match (mover, &self.transfer) {
            (Mover::CopyEngine, Some(transfer)) => transfer,
            _ => &self.compute,
        }
    }

    /// Decides what moves the reads and writes among the next `jobs`. On a free GPU the shader is
    /// the faster at every length, since a transfer queue pauses between its copies.
    fn choose_mover(&mut self, jobs: usize, engine: Engine) -> Mover {
        self.diverted = false;
        match (self.restriction, engine) {
            _ if !self.has_shader => Mover::CopyEngine,
            (Some(only), _) => only,
            (None, Engine::Copy) => Mover::CopyEngine,
            (None, Engine::Kernel) => Mover::Kernel,
            (None, Engine::Auto) => {
                self.diverted = self.compute.gives_way();
                let lone = jobs <= FEW_JOBS
                    && self.groups.is_empty()
                    && self.transfer.as_ref().is_some_and(|queue| queue.is_idle());
                if lone || self.diverted { Mover::CopyEngine } else { Mover::Kernel }
            }
        }
    }

    /// Keeps going the queues that have jobs of this device queue. A queue that fails thus concerns only
    /// the device queues that use it.
    fn advance(&self) -> Result<()> {
        if self.shader_groups > 0 {
            self.compute.advance()?;
        }
        if self.groups.len() > self.shader_groups {
            self.queue(Mover::CopyEngine).advance()?;
        }
        Ok(())
    }
}

impl DeviceQueue for VulkanDeviceQueue {
    fn staging(&self) -> Staging {
        Staging { cpu: self.staging.cpu(), place: self.staging.start(), len: STAGING }
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.restriction = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let chosen = self.choose_mover(jobs.len(), engine);
        let mover_of = |job: &Job| if job.op == Op::Zero { Mover::CopyEngine } else { chosen };
        let share = if self.groups.is_empty() { Share::Whole } else { Share::Half };
        let mut taken = 0;
        while let Some(first) = jobs.get(taken) {
            let mover = mover_of(first);
            let alike = jobs[taken..].iter().take_while(|job| mover_of(job) == mover);
            // SAFETY: the caller vouches for the jobs, and `queue` knows where each mover runs.
            let added = unsafe { self.queue(mover).add(alike, mover, share) };
            let Some((batch, count)) = added else { break };
            self.groups.push_back(Group { mover, batch, jobs: count });
            self.shader_groups += usize::from(mover == Mover::Kernel);
            taken += count;
        }
        self.advance()?;
        Ok(taken)
    }

    fn poll(&mut self) -> Result<usize> {
        self.advance()?;
        if self.diverted {
            self.compute.probe()?;
        }
        let mut finished = 0;
        while let Some(oldest) = self.groups.front()
            && self.queue(oldest.mover).has_finished(oldest.batch)
        {
            finished += oldest.jobs;
            self.shader_groups -= usize::from(oldest.mover == Mover::Kernel);
            self.groups.pop_front();
        }
        Ok(finished)
    }

    fn settle(&mut self) {
        for group in &self.groups {
            self.queue(group.mover).settle(group.batch);
        }
    }
}

impl Drop for VulkanDeviceQueue {
    fn drop(&mut self) {
        self.settle();
    }
}
