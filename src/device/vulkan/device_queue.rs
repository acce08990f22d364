//! One thread's staging buffer, its choice of a Vulkan queue for each job, and its jobs' batches.

use std::collections::VecDeque;
use std::sync::Arc;

use super::batch::Portion;
use super::context::Context;
use super::memory::HostBuffer;
use super::queue::SharedQueue;
use crate::device::{CopyUnit, DeviceQueue, Engine, Job, MAX_JOBS, Op, Result, Staging};

const STAGING: usize = 512 << 10;
/// Up to this many jobs, the transfer queue is as quick as the shader on a free GPU. Unlike the
/// shader, it stays quick while another program uses the GPU.
const FEW_JOBS: usize = 2;

pub struct VulkanDeviceQueue {
    compute: Arc<SharedQueue>,
    transfer: Option<Arc<SharedQueue>>,
    has_shader: bool,
    restriction: Option<CopyUnit>,
    host: HostBuffer,
    /// The unfinished jobs, oldest first.
    groups: VecDeque<Group>,
    /// How many of the groups are the shader's.
    shader_groups: usize,
    /// Whether the last jobs avoided the shader because another program is using the GPU.
    diverted: bool,
}

/// Consecutive jobs that are in the same batch.
struct Group {
    unit: CopyUnit,
    batch: u64,
    jobs: usize,
}

impl VulkanDeviceQueue {
    pub fn new(
        context: &Arc<Context>,
        compute: Arc<SharedQueue>,
        transfer: Option<Arc<SharedQueue>>,
    ) -> Result<Self> {
        Ok(Self {
            compute,
            transfer,
            has_shader: context.mover.is_some(),
            restriction: None,
            host: HostBuffer::new(context, STAGING)?,
            groups: VecDeque::with_capacity(MAX_JOBS),
            shader_groups: 0,
            diverted: false,
        })
    }

    fn queue(&self, unit: CopyUnit) -> &SharedQueue {
        match (unit, &self.transfer) {
            (CopyUnit::CopyEngine, Some(transfer)) => transfer,
            _ => &self.compute,
        }
    }

    /// Decides what moves the reads and writes among the next `jobs`. On a free GPU the shader is
    /// faster at every length, since a transfer queue pauses between its copies.
    fn choose_unit(&mut self, jobs: usize, engine: Engine) -> CopyUnit {
        self.diverted = false;
        match (self.restriction, engine) {
            _ if !self.has_shader => CopyUnit::CopyEngine,
            (Some(only), _) => only,
            (None, Engine::Copy) => CopyUnit::CopyEngine,
            (None, Engine::Kernel) => CopyUnit::Kernel,
            (None, Engine::Auto) => {
                self.diverted = self.compute.gives_way();
                let lone = jobs <= FEW_JOBS
                    && self.groups.is_empty()
                    && self.transfer.as_ref().is_some_and(|queue| queue.is_idle());
                if lone || self.diverted { CopyUnit::CopyEngine } else { CopyUnit::Kernel }
            }
        }
    }

    /// Advances only the Vulkan queues that have our jobs, so that a failure hits only its users.
    fn advance(&self) -> Result<()> {
        if self.shader_groups > 0 {
            self.compute.advance()?;
        }
        if self.groups.len() > self.shader_groups {
            self.queue(CopyUnit::CopyEngine).advance()?;
        }
        Ok(())
    }
}

impl DeviceQueue for VulkanDeviceQueue {
    fn staging(&self) -> Staging {
        self.host.staging
    }

    fn restrict(&mut self, only: Option<CopyUnit>) {
        self.restriction = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let chosen = self.choose_unit(jobs.len(), engine);
        let unit_of = |job: &Job| if job.op == Op::Zero { CopyUnit::CopyEngine } else { chosen };
        let portion = if self.groups.is_empty() { Portion::Whole } else { Portion::Half };
        let mut taken = 0;
        while let Some(first) = jobs.get(taken) {
            let unit = unit_of(first);
            let alike = jobs[taken..].iter().take_while(|job| unit_of(job) == unit);
            // SAFETY: the caller vouches for the jobs, and `queue` knows where each unit runs.
            let added = unsafe {
                self.queue(unit).add(|batch| match unit {
                    CopyUnit::Kernel => {
                        alike.take_while(|job| batch.add_runs(job, portion)).count()
                    }
                    _ => alike.take_while(|job| batch.add_command(job, portion)).count(),
                })
            };
            let Some((batch, count)) = added else { break };
            self.groups.push_back(Group { unit, batch, jobs: count });
            self.shader_groups += usize::from(unit == CopyUnit::Kernel);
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
            && self.queue(oldest.unit).has_finished(oldest.batch)
        {
            finished += oldest.jobs;
            self.shader_groups -= usize::from(oldest.unit == CopyUnit::Kernel);
            self.groups.pop_front();
        }
        Ok(finished)
    }

    fn settle(&mut self) {
        for group in &self.groups {
            self.queue(group.unit).settle(group.batch);
        }
    }
}

impl Drop for VulkanDeviceQueue {
    fn drop(&mut self) {
        self.settle();
    }
}
