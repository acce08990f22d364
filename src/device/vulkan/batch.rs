//! The jobs of one submission, and the command buffer that does them.

use std::sync::Arc;

use ash::vk;

use super::buffer::{Buffer, Target};
use super::context::Context;
use super::discover::failed;
use crate::device::{Job, Op, Place, Result};

/// One work-group's share.
const RUN: usize = 16 << 10;
const MAX_RUNS: usize = 4096;
const MAX_COMMANDS: usize = 512;
/// From this length on, a copy command is as fast as the shader.
const LONG_RUN: usize = 256 << 10;

/// As in `mover.comp`.
#[repr(C)]
struct Run {
    from: u64,
    to: u64,
    units: u64,
}

#[derive(Default)]
pub struct Batch {
    /// For the shader.
    runs: Vec<Run>,
    /// Jobs that get a command each.
    commands: Vec<Job>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.commands.is_empty()
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.commands.clear();
    }

    /// False if the job has to wait for the next batch. A `busy` lane leaves half of it to others.
    ///
    /// # Safety
    /// The job's ranges are in live buffers.
    pub unsafe fn add(&mut self, job: &Job, shader: bool, busy: bool) -> bool {
        let [commands, runs] = [MAX_COMMANDS, MAX_RUNS].map(|most| most >> u8::from(busy));
        if self.commands.len() >= commands || self.runs.len() + LONG_RUN / RUN > runs {
            return false;
        }
        if !shader || job.op == Op::Zero || job.len >= LONG_RUN {
            // A move reads what a guest may be writing, and two commands must not race.
            let races = |it: &Job| (it.op, job.op) != (Op::Read, Op::Read) && it.overlaps(job);
            let apart = !self.commands.iter().any(races);
            self.commands.extend(apart.then_some(job));
            return apart;
        }
        // SAFETY: as the caller promises.
        let address = |place: Place| unsafe { Target::of(place) }.address + place.address;
        let (from, to) = job.ends();
        self.runs.extend((0..job.len).step_by(RUN).map(|offset| Run {
            from: address(from.at(offset)),
            to: address(to.at(offset)),
            units: (job.len - offset).min(RUN) as u64 / 16,
        }));
        true
    }
}

/// What one batch in flight needs. It must not be dropped before that has finished.
pub struct Recorder {
    context: Arc<Context>,
    table: Buffer,
    table_address: usize,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    fence: vk::Fence,
}

impl Recorder {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (table, table_address) = Buffer::staging(context, MAX_RUNS * size_of::<Run>())?;
        let (pool, commands, fence) = Default::default();
        let mut new =
            Self { context: context.clone(), table, table_address, pool, commands, fence };
        let device = &context.device;
        // SAFETY: the descriptions are valid, and `drop` frees whatever was made.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
                .queue_family_index(context.family);
            new.pool =
                device.create_command_pool(&info, None).map_err(failed("vkCreateCommandPool"))?;
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(new.pool)
                .command_buffer_count(1);
            new.commands = device
                .allocate_command_buffers(&info)
                .map_err(failed("vkAllocateCommandBuffers"))?[0];
            new.fence =
                device.create_fence(&Default::default(), None).map_err(failed("vkCreateFence"))?;
        }
        Ok(new)
    }

    /// Returns the commands to submit, and the fence to submit them with.
    ///
    /// # Safety
    /// The last batch has finished, no other thread uses the recorder, and the jobs' ranges are in
    /// live buffers.
    pub unsafe fn record(&self, batch: &Batch) -> Result<(&[vk::CommandBuffer], vk::Fence)> {
        let (device, commands) = (&self.context.device, self.commands);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // Only the host needs a barrier: later submissions see what a signalled fence covers.
        let to_host = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE | vk::AccessFlags::TRANSFER_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE)];
        let stages = vk::PipelineStageFlags::COMPUTE_SHADER | vk::PipelineStageFlags::TRANSFER;
        let (host, plain) = (vk::PipelineStageFlags::HOST, vk::DependencyFlags::empty());
        // SAFETY: as the caller promises.
        unsafe {
            device.reset_fences(&[self.fence]).map_err(failed("vkResetFences"))?;
            device.begin_command_buffer(commands, &once).map_err(failed("vkBeginCommandBuffer"))?;
            batch.commands.iter().for_each(|job| self.command(job));
            self.dispatch(&batch.runs);
            device.cmd_pipeline_barrier(commands, stages, host, plain, &to_host, &[], &[]);
            device.end_command_buffer(commands).map_err(failed("vkEndCommandBuffer"))?;
        }
        Ok((std::slice::from_ref(&self.commands), self.fence))
    }

    unsafe fn command(&self, job: &Job) {
        let (device, (from, to)) = (&self.context.device, job.ends());
        let size = job.len as u64;
        // SAFETY: the buffer is recording, and `record`'s caller vouches for the job.
        unsafe {
            let target = Target::of(to).buffer;
            if job.op == Op::Zero {
                return device.cmd_fill_buffer(self.commands, target, to.address, size, 0);
            }
            let region = vk::BufferCopy { src_offset: from.address, dst_offset: to.address, size };
            device.cmd_copy_buffer(self.commands, Target::of(from).buffer, target, &[region]);
        }
    }

    unsafe fn dispatch(&self, runs: &[Run]) {
        let Some(pipeline) = self.context.pipeline.as_ref().filter(|_| !runs.is_empty()) else {
            return;
        };
        let (device, compute) = (&self.context.device, vk::ShaderStageFlags::COMPUTE);
        // SAFETY: the buffer is recording, and the idle table has room for a full batch.
        unsafe {
            (self.table_address as *mut Run).copy_from_nonoverlapping(runs.as_ptr(), runs.len());
            let table = Target::of(self.table.start()).address.to_ne_bytes();
            device.cmd_bind_pipeline(self.commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            device.cmd_push_constants(self.commands, pipeline.layout, compute, 0, &table);
            device.cmd_dispatch(self.commands, runs.len() as u32, 1, 1);
        }
    }

    pub fn has_finished(&self) -> Result<bool> {
        // SAFETY: the fence is alive.
        unsafe { self.context.device.get_fence_status(self.fence) }
            .map_err(failed("vkGetFenceStatus"))
    }

    /// Waits for a batch that was submitted. On a lost device the wait ends with the work.
    pub fn wait(&self) {
        // SAFETY: the fence is alive.
        let _ = unsafe { self.context.device.wait_for_fences(&[self.fence], true, u64::MAX) };
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // SAFETY: no batch is pending, since every lane has settled. Null handles are allowed.
        unsafe {
            self.context.device.destroy_fence(self.fence, None);
            self.context.device.destroy_command_pool(self.pool, None);
        }
    }
}
