//! The command buffers that do a batch, and leave its receipt.
//!
//! Recording costs the CPU as much as submitting. So the usual batch, which has only runs for the
//! mover, gets a command buffer that was recorded at the start. Its table is padded to fit.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::batch::{Batch, Dispatch};
use super::buffer::Target;
use super::context::{Context, Family};
use super::discover::failed;
use super::pipeline::Pipeline;
use crate::device::{Job, Op, Result};

/// What a batch that has run leaves in the first word of its host buffer.
pub const RECEIPT: u32 = u32::from_ne_bytes(*b"done");
/// The receipt has the first cache line of that buffer, and the shader's table the rest.
pub const TABLE_OFFSET: usize = 64;
/// The numbers of runs for which a command buffer is kept ready.
const READY_SIZES: [usize; 5] = [32, 64, 128, 256, 512];

/// It must not be dropped while one of its command buffers is in flight.
pub struct Commands {
    context: Arc<Context>,
    family: Family,
    host: Target,
    pool: vk::CommandPool,
    /// One for each of [`READY_SIZES`], or none if the shader cannot run here.
    ready: Vec<vk::CommandBuffer>,
    /// Recorded anew for every other batch.
    blank: vk::CommandBuffer,
}

impl Commands {
    /// # Safety
    /// `host` outlives the result, and has room for the receipt and a full table.
    pub unsafe fn new(context: &Arc<Context>, family: Family, host: Target) -> Result<Self> {
        let device = &context.device;
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family.index);
        // SAFETY: the description is valid.
        let pool = unsafe { device.create_command_pool(&info, None) }
            .map_err(failed("vkCreateCommandPool"))?;
        let blank = vk::CommandBuffer::null();
        let mut new = Self { context: context.clone(), family, host, pool, ready: vec![], blank };

        new.blank = new.allocate()?;
        if new.pipeline().is_some() {
            for runs in READY_SIZES {
                let commands = new.allocate()?;
                // SAFETY: the command buffer is new, and there are no jobs.
                unsafe {
                    new.record(commands, &[], runs, &[], vk::CommandBufferUsageFlags::empty())
                }?;
                new.ready.push(commands);
            }
        }
        Ok(new)
    }

    /// A command buffer that does `batch`, and how many entries of the table it will read. That may
    /// be more than the batch has runs, but never more than a batch can have.
    ///
    /// # Safety
    /// No command buffer of these is in flight, and the jobs' ranges are in live buffers.
    pub unsafe fn for_batch(&mut self, batch: &Batch) -> Result<(vk::CommandBuffer, usize)> {
        let runs = batch.runs().len();
        if batch.commands().is_empty() && batch.dispatches().is_empty() {
            let mut ready = self.ready.iter().copied().zip(READY_SIZES);
            if let Some(large_enough) = ready.find(|&(_, size)| size >= runs) {
                return Ok(large_enough);
            }
        }
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        // SAFETY: as the caller promises.
        unsafe { self.record(self.blank, batch.commands(), runs, batch.dispatches(), once) }?;
        Ok((self.blank, runs))
    }

    fn pipeline(&self) -> Option<&Pipeline> {
        self.context.pipeline.as_ref().filter(|_| self.family.computes)
    }

    fn allocate(&self) -> Result<vk::CommandBuffer> {
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.pool)
            .command_buffer_count(1);
        // SAFETY: the pool is alive, and frees the command buffer with itself.
        let allocated = unsafe { self.context.device.allocate_command_buffers(&info) };
        Ok(allocated.map_err(failed("vkAllocateCommandBuffers"))?[0])
    }

    /// # Safety
    /// `commands` is not in flight, and the jobs' ranges are in live buffers. The functions below
    /// need the same, and that `commands` is recording.
    unsafe fn record(
        &self,
        commands: vk::CommandBuffer,
        jobs: &[Job],
        runs: usize,
        dispatches: &[Dispatch],
        usage: vk::CommandBufferUsageFlags,
    ) -> Result<()> {
        let device = &self.context.device;
        let info = vk::CommandBufferBeginInfo::default().flags(usage);
        // SAFETY: as the caller promises.
        unsafe {
            device.begin_command_buffer(commands, &info).map_err(failed("vkBeginCommandBuffer"))?;
            for job in jobs {
                self.record_job(commands, job);
            }
            if runs > 0 {
                let mover = self.pipeline().expect("lanes choose the shader only where it can run");
                self.record_dispatch(
                    commands,
                    mover,
                    self.host.address + TABLE_OFFSET as u64,
                    runs,
                );
            }
            // No barrier stands between dispatches, so the GPU may run them all at once.
            for Dispatch { pipeline, entries, pages } in dispatches {
                self.record_dispatch(commands, pipeline, entries.start, *pages);
            }
            self.record_receipt(commands);
            device.end_command_buffer(commands).map_err(failed("vkEndCommandBuffer"))
        }
    }

    unsafe fn record_job(&self, commands: vk::CommandBuffer, job: &Job) {
        let device = &self.context.device;
        let (from, to) = job.ends();
        let size = job.len as u64;
        // SAFETY: see `record`.
        unsafe {
            let target = Target::of(to).buffer;
            if job.op == Op::Zero {
                return device.cmd_fill_buffer(commands, target, to.address, size, 0);
            }
            let region = vk::BufferCopy { src_offset: from.address, dst_offset: to.address, size };
            device.cmd_copy_buffer(commands, Target::of(from).buffer, target, &[region]);
        }
    }

    unsafe fn record_dispatch(
        &self,
        commands: vk::CommandBuffer,
        pipeline: &Pipeline,
        table: vk::DeviceAddress,
        groups: usize,
    ) {
        let device = &self.context.device;
        let table = table.to_ne_bytes();
        let stage = vk::ShaderStageFlags::COMPUTE;
        // SAFETY: see `record`.
        unsafe {
            device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            device.cmd_push_constants(commands, pipeline.layout, stage, 0, &table);
            device.cmd_dispatch(commands, groups as u32, 1, 1);
        }
    }

    unsafe fn record_receipt(&self, commands: vk::CommandBuffer) {
        let mut stages = Stage::TRANSFER;
        let mut writes = Access::TRANSFER_WRITE;
        if self.family.computes {
            stages |= Stage::COMPUTE_SHADER;
            writes |= Access::SHADER_WRITE;
        }
        // SAFETY: see `record`.
        unsafe {
            // The receipt waits until all the work is done and has left the GPU's caches. So a batch
            // that a reset cuts short leaves none.
            self.record_barrier(commands, stages, writes, Stage::TRANSFER | Stage::HOST);
            // An update, since a fill makes a batch 3 µs longer on NVIDIA's cards.
            let receipt = RECEIPT.to_ne_bytes();
            self.context.device.cmd_update_buffer(commands, self.host.buffer, 0, &receipt);
            self.record_barrier(commands, Stage::TRANSFER, Access::TRANSFER_WRITE, Stage::HOST);
        }
    }

    /// Shows the host the `writes` of the stages `before`, and makes the stages `after` wait for
    /// that. Later submissions, on any queue, see what a signalled fence covers.
    unsafe fn record_barrier(
        &self,
        commands: vk::CommandBuffer,
        before: Stage,
        writes: Access,
        after: Stage,
    ) {
        let to_host = [vk::MemoryBarrier::default()
            .src_access_mask(writes)
            .dst_access_mask(Access::HOST_READ | Access::HOST_WRITE)];
        let device = &self.context.device;
        let plain = vk::DependencyFlags::empty();
        // SAFETY: see `record`.
        unsafe { device.cmd_pipeline_barrier(commands, before, after, plain, &to_host, &[], &[]) };
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: none of the pool's command buffers is in flight.
        unsafe { self.context.device.destroy_command_pool(self.pool, None) };
    }
}
