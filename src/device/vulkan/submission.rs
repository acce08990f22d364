//! One batch on its way through the GPU: its command buffer, its fence and its completion check.
//!
//! A fence does not prove that a batch ran. After a GPU reset, amdgpu skips the jobs that were
//! waiting and signals their fences all the same, and the Vulkan driver reports success. So each
//! batch ends, behind a barrier, by setting a *completion word* in host memory. The fence says that
//! the batch is over and its effects are visible, and the word says that it had any.
//!
//! Recording costs the CPU as much as submitting. So the usual batch, which has only runs for the
//! copying shader, gets a command buffer that was recorded at the start, and a table padded to fit.

use std::sync::Arc;

use ash::vk::{
    self, AccessFlags as Access, CommandBufferUsageFlags as Usage, PipelineStageFlags as Stage,
};

use super::batch::{Dispatch, JobBatch, MAX_RUNS, ShaderRun};
use super::context::{COMPUTE, Context, Family, failed};
use super::memory::{HostBuffer, JobTarget};
use crate::device::{Error, Job, Op, Result};
use crate::sys::test_switch;

/// The completion word of a batch that has run.
const DONE: u32 = u32::from_ne_bytes(*b"done");
/// The completion word has the host buffer's first cache line, and the shader's table the rest.
const TABLE_OFFSET: usize = 64;
/// The numbers of runs for which a command buffer is kept ready.
const READY_SIZES: [usize; 5] = [32, 64, 128, 256, 512];

/// What one batch in flight needs, reused for batch after batch. Dropping it waits for the GPU.
pub struct Submission {
    context: Arc<Context>,
    family: Family,
    /// The completion word and the shader's table. No other batch in flight uses it.
    host: HostBuffer,
    pool: vk::CommandPool,
    /// One for each of [`READY_SIZES`], or none if the shader cannot run here.
    ready: Vec<vk::CommandBuffer>,
    /// Recorded anew for each batch that none of the `ready` command buffers fits.
    blank: vk::CommandBuffer,
    fence: vk::Fence,
    in_flight: bool,
    /// How many bytes the last batch gave the shaders.
    pub shader_bytes: usize,
    /// Only for the test that shows what the completion check prevents.
    trusts_fences: bool,
}

impl Submission {
    pub fn new(context: &Arc<Context>, family: Family) -> Result<Self> {
        let mut new = Self {
            context: context.clone(),
            family,
            host: HostBuffer::new(context, TABLE_OFFSET + MAX_RUNS * size_of::<ShaderRun>())?,
            pool: vk::CommandPool::null(),
            ready: Vec::new(),
            blank: vk::CommandBuffer::null(),
            fence: vk::Fence::null(),
            in_flight: false,
            shader_bytes: 0,
            trusts_fences: test_switch::on("no-completion-check"),
        };
        let ready = if family.computes && context.mover.is_some() { READY_SIZES.len() } else { 0 };
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family.index);
        // SAFETY: the descriptions are valid. The command buffers are new, and get no jobs.
        unsafe {
            let pool = context.device.create_command_pool(&info, None);
            new.pool = pool.map_err(failed("vkCreateCommandPool"))?;
            let info = vk::CommandBufferAllocateInfo::default().command_pool(new.pool);
            let info = info.command_buffer_count(1 + ready as u32);
            let all = context.device.allocate_command_buffers(&info);
            new.ready = all.map_err(failed("vkAllocateCommandBuffers"))?;
            new.blank = new.ready.remove(0);
            for (&commands, runs) in new.ready.iter().zip(READY_SIZES) {
                new.record(commands, &[], runs, &[], Usage::empty())?;
            }
            let fence = context.device.create_fence(&Default::default(), None);
            new.fence = fence.map_err(failed("vkCreateFence"))?;
        }
        Ok(new)
    }

    /// Submits a batch to the GPU.
    ///
    /// # Safety
    /// The last batch has finished. `queue` is of this family, and no other thread is using it. The
    /// batch has runs and dispatches only if shaders can run there, and all that they and its jobs
    /// use stays alive until it has finished.
    pub unsafe fn start(&mut self, queue: vk::Queue, batch: &JobBatch) -> Result<()> {
        let JobBatch { runs, dispatches, commands: jobs, .. } = batch;
        let has_only_runs = jobs.is_empty() && dispatches.is_empty();
        let mut ready = self.ready.iter().copied().zip(READY_SIZES);
        let ready = ready.find(|&(_, size)| has_only_runs && size >= runs.len());
        let (commands, entries) = ready.unwrap_or((self.blank, runs.len()));
        let device = &self.context.device;
        let table = (self.host.staging.cpu + TABLE_OFFSET) as *mut ShaderRun;
        // SAFETY: as the caller promises, so the GPU is not using the commands, the fence or the
        // host buffer. The table has room for as many entries as any commands read.
        unsafe {
            if ready.is_none() {
                self.record(commands, jobs, runs.len(), dispatches, Usage::ONE_TIME_SUBMIT)?;
            }
            table.copy_from_nonoverlapping(runs.as_ptr(), runs.len());
            // What an earlier batch left beyond these runs must not be done again.
            table.add(runs.len()).write_bytes(0, entries - runs.len());
            self.completion_word().write_volatile(0);

            device.reset_fences(&[self.fence]).map_err(failed("vkResetFences"))?;
            let commands = [commands];
            let info = vk::SubmitInfo::default().command_buffers(&commands);
            device.queue_submit(queue, &[info], self.fence).map_err(failed("vkQueueSubmit"))?;
        }
        self.in_flight = true;
        self.shader_bytes = batch.shader_bytes;
        Ok(())
    }

    /// Whether the batch that was started has run. It is an error if it is over without having run.
    pub fn has_finished(&mut self) -> Result<bool> {
        // SAFETY: the fence is alive.
        let signalled = unsafe { self.context.device.get_fence_status(self.fence) };
        if !signalled.map_err(failed("vkGetFenceStatus"))? {
            return Ok(false);
        }
        self.in_flight = false;
        // SAFETY: the word is mapped, and the GPU has finished with it.
        if unsafe { self.completion_word().read_volatile() } != DONE && !self.trusts_fences {
            let what = "the driver reported work as done that the GPU never ran, as after a reset";
            return Err(Error::lost(what));
        }
        Ok(true)
    }

    /// Blocks until the last batch is over. On a lost device the wait ends with the work.
    pub fn wait(&self) {
        if self.in_flight {
            // SAFETY: the fence is alive, and was submitted.
            let _ = unsafe { self.context.device.wait_for_fences(&[self.fence], true, u64::MAX) };
        }
    }

    fn completion_word(&self) -> *mut u32 {
        self.host.staging.cpu as *mut u32
    }

    /// # Safety
    /// `commands` is not in flight, and the jobs' ranges are in live buffers.
    unsafe fn record(
        &self,
        commands: vk::CommandBuffer,
        jobs: &[Job],
        runs: usize,
        dispatches: &[Dispatch],
        usage: Usage,
    ) -> Result<()> {
        let (Context { device, layout, mover, .. }, host) = (&*self.context, self.host.target);
        let info = vk::CommandBufferBeginInfo::default().flags(usage);
        // SAFETY: as the caller promises.
        unsafe {
            let dispatch = |pipeline, table: vk::DeviceAddress, groups: usize| {
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline);
                device.cmd_push_constants(commands, *layout, COMPUTE, 0, &table.to_ne_bytes());
                device.cmd_dispatch(commands, groups as u32, 1, 1);
            };
            // Shows the host the `writes` of the stages `before`, and makes the stages `after` wait
            // for that. Later submissions, on any queue, see what a signalled fence covers.
            let barrier = |before, writes, after| {
                let to_host = vk::MemoryBarrier::default().src_access_mask(writes);
                let to_host = [to_host.dst_access_mask(Access::HOST_READ | Access::HOST_WRITE)];
                let plain = vk::DependencyFlags::empty();
                device.cmd_pipeline_barrier(commands, before, after, plain, &to_host, &[], &[]);
            };

            device.begin_command_buffer(commands, &info).map_err(failed("vkBeginCommandBuffer"))?;
            for job in jobs {
                let ((from, to), size) = (job.ends(), job.len as u64);
                let (target, dst_offset) = (JobTarget::of(to).buffer, to.address);
                if job.op == Op::Zero {
                    device.cmd_fill_buffer(commands, target, dst_offset, size, 0);
                } else {
                    let region = vk::BufferCopy { src_offset: from.address, dst_offset, size };
                    device.cmd_copy_buffer(commands, JobTarget::of(from).buffer, target, &[region]);
                }
            }
            if runs > 0 {
                let mover = mover.filter(|_| self.family.computes);
                let mover = mover.expect("device queues choose the shader only where it can run");
                dispatch(mover, host.address + TABLE_OFFSET as u64, runs);
            }
            // No barrier stands between dispatches, so the GPU may run them all at once.
            for Dispatch { pipeline, entries, pages } in dispatches {
                dispatch(*pipeline, entries.start, *pages);
            }

            let (mut stages, mut writes) = (Stage::TRANSFER, Access::TRANSFER_WRITE);
            if self.family.computes {
                stages |= Stage::COMPUTE_SHADER;
                writes |= Access::SHADER_WRITE;
            }
            // The completion word waits until all the work is done and has left the GPU's caches.
            // So a batch that a reset cuts short does not set it.
            barrier(stages, writes, Stage::TRANSFER | Stage::HOST);
            // An update, since a fill makes a batch 3 µs longer on NVIDIA's cards.
            device.cmd_update_buffer(commands, host.buffer, 0, &DONE.to_ne_bytes());
            barrier(Stage::TRANSFER, Access::TRANSFER_WRITE, Stage::HOST);
            device.end_command_buffer(commands).map_err(failed("vkEndCommandBuffer"))
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: the GPU has finished with both. Null is allowed, and the pool frees its buffers.
        unsafe {
            self.context.device.destroy_fence(self.fence, None);
            self.context.device.destroy_command_pool(self.pool, None);
        }
    }
}
