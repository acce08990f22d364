//! One batch on its way through the GPU, and the proof that it ran.
//!
//! A fence is no such proof. After a GPU reset, amdgpu skips the jobs that were waiting and signals
//! their fences all the same, and the Vulkan driver reports success. So each batch ends, behind a
//! barrier, by writing its number to host memory: its *receipt*. The fence says that the batch is
//! over and its effects are visible, and the receipt says that it had any.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::batch::{Batch, MAX_RUNS, Run};
use super::buffer::{HostBuffer, Target};
use super::context::{Context, Family};
use super::discover::failed;
use crate::device::{Error, ErrorKind, Job, Op, Result};
use crate::hooks;

/// The receipt has the first cache line of the host buffer, and the shader's table the rest.
const TABLE_OFFSET: usize = 64;

/// It is used for one batch after another. Dropping it waits for the last.
pub struct Submission {
    context: Arc<Context>,
    family: Family,
    host: HostBuffer,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    fence: vk::Fence,
    /// The receipt that the batch in flight must leave, if there is such a batch.
    expected: Option<u32>,
    /// Only for the test that shows what receipts prevent.
    trusts_fences: bool,
}

impl Submission {
    pub fn new(context: &Arc<Context>, family: Family) -> Result<Self> {
        let mut new = Self {
            context: context.clone(),
            family,
            host: HostBuffer::new(context, TABLE_OFFSET + MAX_RUNS * size_of::<Run>())?,
            pool: vk::CommandPool::null(),
            commands: vk::CommandBuffer::null(),
            fence: vk::Fence::null(),
            expected: None,
            trusts_fences: hooks::on("no-receipts"),
        };
        let device = &context.device;
        // SAFETY: the descriptions are valid, and `drop` frees whatever was made.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
                .queue_family_index(family.index);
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

    /// Hands batch `number` to the GPU.
    ///
    /// # Safety
    /// The last batch has finished. `queue` is of this family, and no other thread is using it. The
    /// batch has runs only if the family can compute, and its jobs' ranges stay alive until it has
    /// finished.
    pub unsafe fn start(&mut self, queue: vk::Queue, batch: &Batch, number: u64) -> Result<()> {
        // The top bit tells every receipt from the cleared word.
        let receipt = number as u32 | 1 << 31;
        let device = &self.context.device;
        let commands = [self.commands];
        let info = vk::SubmitInfo::default().command_buffers(&commands);
        // SAFETY: as the caller promises, so the GPU is not using the fence or the host buffer.
        unsafe {
            self.receipt().write_volatile(0);
            device.reset_fences(&[self.fence]).map_err(failed("vkResetFences"))?;
            self.record(batch, receipt)?;
            device.queue_submit(queue, &[info], self.fence).map_err(failed("vkQueueSubmit"))?;
        }
        self.expected = Some(receipt);
        Ok(())
    }

    /// Whether the last batch has run. It is an error if it is over without having run.
    pub fn has_finished(&mut self) -> Result<bool> {
        let Some(expected) = self.expected else { return Ok(true) };
        // SAFETY: the fence is alive.
        let signalled = unsafe { self.context.device.get_fence_status(self.fence) };
        if !signalled.map_err(failed("vkGetFenceStatus"))? {
            return Ok(false);
        }
        // SAFETY: the word is mapped, and the GPU has finished with it.
        let found = unsafe { self.receipt().read_volatile() };
        if found != expected && !self.trusts_fences {
            let what = "the driver reported work as done that the GPU never ran, as after a reset";
            return Err(Error::new(ErrorKind::Lost, what));
        }
        self.expected = None;
        Ok(true)
    }

    /// Blocks until the last batch is over. On a lost device the wait ends with the work.
    pub fn wait(&self) {
        if self.expected.is_some() {
            // SAFETY: the fence is alive, and was submitted.
            let _ = unsafe { self.context.device.wait_for_fences(&[self.fence], true, u64::MAX) };
        }
    }

    fn receipt(&self) -> *mut u32 {
        self.host.cpu() as *mut u32
    }

    /// # Safety
    /// As for `start`. The same holds for the functions below, which it calls while recording.
    unsafe fn record(&self, batch: &Batch, receipt: u32) -> Result<()> {
        let (device, commands) = (&self.context.device, self.commands);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: as the caller promises.
        unsafe {
            device.begin_command_buffer(commands, &once).map_err(failed("vkBeginCommandBuffer"))?;
            for job in batch.commands() {
                self.record_command(job);
            }
            self.record_dispatch(batch.runs());
            self.record_receipt(receipt);
            device.end_command_buffer(commands).map_err(failed("vkEndCommandBuffer"))
        }
    }

    unsafe fn record_command(&self, job: &Job) {
        let device = &self.context.device;
        let (from, to) = job.ends();
        let size = job.len as u64;
        // SAFETY: see `record`.
        unsafe {
            let target = Target::of(to).buffer;
            if job.op == Op::Zero {
                return device.cmd_fill_buffer(self.commands, target, to.address, size, 0);
            }
            let region = vk::BufferCopy { src_offset: from.address, dst_offset: to.address, size };
            device.cmd_copy_buffer(self.commands, Target::of(from).buffer, target, &[region]);
        }
    }

    unsafe fn record_dispatch(&self, runs: &[Run]) {
        if runs.is_empty() {
            return;
        }
        let Some(pipeline) = &self.context.pipeline else {
            unreachable!("lanes choose the shader only where there is one")
        };
        let (device, commands) = (&self.context.device, self.commands);
        let table = (self.host.cpu() + TABLE_OFFSET) as *mut Run;
        let address = (self.host.target().address + TABLE_OFFSET as u64).to_ne_bytes();
        let stage = vk::ShaderStageFlags::COMPUTE;
        // SAFETY: see `record`. The table has room for a full batch.
        unsafe {
            table.copy_from_nonoverlapping(runs.as_ptr(), runs.len());
            device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            device.cmd_push_constants(commands, pipeline.layout, stage, 0, &address);
            device.cmd_dispatch(commands, runs.len() as u32, 1, 1);
        }
    }

    unsafe fn record_receipt(&self, receipt: u32) {
        let mut stages = Stage::TRANSFER;
        let mut writes = Access::TRANSFER_WRITE;
        if self.family.computes {
            stages |= Stage::COMPUTE_SHADER;
            writes |= Access::SHADER_WRITE;
        }
        // Only the host needs to be shown the writes: later submissions, on any queue, see what a
        // signalled fence covers.
        let to_host = [vk::MemoryBarrier::default()
            .src_access_mask(writes)
            .dst_access_mask(Access::HOST_READ | Access::HOST_WRITE)];
        let (device, commands) = (&self.context.device, self.commands);
        let plain = vk::DependencyFlags::empty();
        // SAFETY: see `record`.
        unsafe {
            device.cmd_pipeline_barrier(commands, stages, Stage::TRANSFER, plain, &[], &[], &[]);
            device.cmd_fill_buffer(commands, self.host.target().buffer, 0, 4, receipt);
            device.cmd_pipeline_barrier(commands, stages, Stage::HOST, plain, &to_host, &[], &[]);
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: the GPU has finished with both. Null handles are allowed.
        unsafe {
            self.context.device.destroy_fence(self.fence, None);
            self.context.device.destroy_command_pool(self.pool, None);
        }
    }
}
