//! One queue's Vulkan command buffers: a submission for each batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ash::vk;

use super::buffer::{Buffer, Target};
use super::context::Context;
use super::discover::failed;
use crate::device::{Engine, Job, Lane, Op, Result, Staging};

const STAGING: usize = 512 << 10;
/// Few, so that jobs gather into large batches while the queue is busy.
const BATCHES: usize = 3;
/// One work-group's share.
const RUN: usize = 16 << 10;
const MAX_RUNS: usize = 1024;
/// From this length on, a copy command is as fast as the shader.
const LONG_RUN: usize = 256 << 10;

/// As in `mover.comp`.
#[repr(C)]
struct Run {
    from: u64,
    to: u64,
    units: u64,
}

struct Batch {
    commands: vk::CommandBuffer,
    fence: vk::Fence,
    jobs: usize,
}

pub struct VulkanLane {
    context: Arc<Context>,
    /// The staging buffer, then a table for each batch.
    host: Buffer,
    host_address: usize,
    queue: usize,
    pool: vk::CommandPool,
    batches: Vec<Batch>,
    submitted: usize,
    finished: usize,
}

impl VulkanLane {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (host, host_address) =
            Buffer::staging(context, STAGING + BATCHES * MAX_RUNS * size_of::<Run>())?;
        let mut lane = Self {
            context: context.clone(),
            host,
            host_address,
            queue: context.next_queue.fetch_add(1, Relaxed) % context.queues.len(),
            pool: vk::CommandPool::null(),
            batches: Vec::new(),
            submitted: 0,
            finished: 0,
        };
        let device = &context.device;
        // SAFETY: the descriptions are valid, and `drop` frees whatever was made.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
                .queue_family_index(context.family);
            lane.pool =
                device.create_command_pool(&info, None).map_err(failed("vkCreateCommandPool"))?;
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(lane.pool)
                .command_buffer_count(BATCHES as u32);
            for commands in device
                .allocate_command_buffers(&info)
                .map_err(failed("vkAllocateCommandBuffers"))?
            {
                let fence = device
                    .create_fence(&Default::default(), None)
                    .map_err(failed("vkCreateFence"))?;
                lane.batches.push(Batch { commands, fence, jobs: 0 });
            }
        }
        Ok(lane)
    }

    /// Records a prefix of `jobs` into the idle batch `slot`, and returns its length.
    unsafe fn record(&self, slot: usize, jobs: &[Job], engine: Engine) -> usize {
        let (device, commands) = (&self.context.device, self.batches[slot].commands);
        let pipeline = self.context.pipeline.as_ref().filter(|_| engine != Engine::Copy);
        let table = STAGING + slot * MAX_RUNS * size_of::<Run>();
        let (mut runs, mut taken) = (0, 0);
        // SAFETY: the caller vouches for the jobs. The table is this batch's, and `runs` stays
        // within it.
        unsafe {
            for job in jobs {
                let (from, to) =
                    if job.op == Op::Read { (job.disk, job.host) } else { (job.host, job.disk) };
                let size = job.len as u64;
                if job.op == Op::Zero {
                    device.cmd_fill_buffer(commands, Target::of(to).buffer, to.address, size, 0);
                } else if pipeline.is_none() || job.len >= LONG_RUN {
                    let region =
                        vk::BufferCopy { src_offset: from.address, dst_offset: to.address, size };
                    device.cmd_copy_buffer(
                        commands,
                        Target::of(from).buffer,
                        Target::of(to).buffer,
                        &[region],
                    );
                } else if runs + job.len.div_ceil(RUN) <= MAX_RUNS {
                    for offset in (0..job.len).step_by(RUN) {
                        ((self.host_address + table) as *mut Run).add(runs).write(Run {
                            from: Target::of(from).address + from.at(offset).address,
                            to: Target::of(to).address + to.at(offset).address,
                            units: (job.len - offset).min(RUN) as u64 / 16,
                        });
                        runs += 1;
                    }
                } else {
                    break;
                }
                taken += 1;
            }
            if let Some(pipeline) = pipeline.filter(|_| runs > 0) {
                let address = (Target::of(self.host.start()).address + table as u64).to_ne_bytes();
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
                device.cmd_push_constants(
                    commands,
                    pipeline.layout,
                    vk::ShaderStageFlags::COMPUTE,
                    0,
                    &address,
                );
                device.cmd_dispatch(commands, runs as u32, 1, 1);
            }
            // Only the host needs a barrier: later submissions see what a signalled fence covers.
            let to_host = [vk::MemoryBarrier::default()
                .src_access_mask(vk::AccessFlags::SHADER_WRITE | vk::AccessFlags::TRANSFER_WRITE)
                .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE)];
            let stages = vk::PipelineStageFlags::COMPUTE_SHADER | vk::PipelineStageFlags::TRANSFER;
            let (host, plain) = (vk::PipelineStageFlags::HOST, vk::DependencyFlags::empty());
            device.cmd_pipeline_barrier(commands, stages, host, plain, &to_host, &[], &[]);
        }
        taken
    }
}

impl Lane for VulkanLane {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host_address, place: self.host.start(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        if self.submitted - self.finished == BATCHES {
            return Ok(0);
        }
        let (device, slot) = (&self.context.device, self.submitted % BATCHES);
        let (commands, fence) = ([self.batches[slot].commands], self.batches[slot].fence);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the batch is idle, the queue is locked, and the caller vouches for the jobs.
        let taken = unsafe {
            device.reset_fences(&[fence]).map_err(failed("vkResetFences"))?;
            device
                .begin_command_buffer(commands[0], &once)
                .map_err(failed("vkBeginCommandBuffer"))?;
            let taken = self.record(slot, jobs, engine);
            device.end_command_buffer(commands[0]).map_err(failed("vkEndCommandBuffer"))?;
            let submission = vk::SubmitInfo::default().command_buffers(&commands);
            let queue = self.context.queues[self.queue].lock();
            device.queue_submit(*queue, &[submission], fence).map_err(failed("vkQueueSubmit"))?;
            taken
        };
        self.batches[slot].jobs = taken;
        self.submitted += 1;
        Ok(taken)
    }

    fn poll(&mut self) -> Result<usize> {
        let mut done = 0;
        while self.finished < self.submitted {
            let batch = &self.batches[self.finished % BATCHES];
            // SAFETY: the fence is alive.
            if !unsafe { self.context.device.get_fence_status(batch.fence) }
                .map_err(failed("vkGetFenceStatus"))?
            {
                break;
            }
            done += batch.jobs;
            self.finished += 1;
        }
        Ok(done)
    }

    fn settle(&mut self) {
        for batch in self.finished..self.submitted {
            let fence = self.batches[batch % BATCHES].fence;
            // SAFETY: the fence was submitted. On a lost device the wait ends with the work.
            let _ = unsafe { self.context.device.wait_for_fences(&[fence], true, u64::MAX) };
        }
    }
}

impl Drop for VulkanLane {
    fn drop(&mut self) {
        self.settle();
        // SAFETY: no batch is pending. Null handles are allowed.
        unsafe {
            for batch in &self.batches {
                self.context.device.destroy_fence(batch.fence, None);
            }
            self.context.device.destroy_command_pool(self.pool, None);
        }
    }
}
