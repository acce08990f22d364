//! One batch on its way through the GPU, and the proof that it ran.
//!
//! A fence is no such proof. After a GPU reset, amdgpu skips the jobs that were waiting and signals
//! their fences all the same, and the Vulkan driver reports success. So each batch ends, behind a
//! barrier, by setting a word of host memory that was cleared for it: its *receipt*. The fence says
//! that the batch is over and its effects are visible, and the receipt says that it had any.

use std::sync::Arc;

use ash::vk;

use super::batch::{Batch, MAX_RUNS, Run};
use super::buffer::HostBuffer;
use super::commands::{Commands, RECEIPT, TABLE_OFFSET};
use super::context::{Context, Family};
use super::discover::failed;
use crate::device::{Error, ErrorKind, Result};
use crate::sys::test_switch;

/// It is used for one batch after another. Dropping it waits for the last.
pub struct Submission {
    context: Arc<Context>,
    commands: Commands,
    /// The receipt and the shader's table. No other batch in flight uses it.
    host: HostBuffer,
    fence: vk::Fence,
    in_flight: bool,
    /// How many bytes the last batch gave the shaders.
    shader_bytes: usize,
    /// Only for the test that shows what receipts prevent.
    trusts_fences: bool,
}

impl Submission {
    pub fn new(context: &Arc<Context>, family: Family) -> Result<Self> {
        let host = HostBuffer::new(context, TABLE_OFFSET + MAX_RUNS * size_of::<Run>())?;
        // SAFETY: the buffer has that room, and is dropped after the commands.
        let commands = unsafe { Commands::new(context, family, host.target()) }?;
        // SAFETY: the description is valid.
        let fence = unsafe { context.device.create_fence(&Default::default(), None) };
        Ok(Self {
            context: context.clone(),
            commands,
            host,
            fence: fence.map_err(failed("vkCreateFence"))?,
            in_flight: false,
            shader_bytes: 0,
            trusts_fences: test_switch::on("no-receipts"),
        })
    }

    /// Hands a batch to the GPU.
    ///
    /// # Safety
    /// The last batch has finished. `queue` is of this family, and no other thread is using it. The
    /// batch has runs and dispatches only if shaders can run there, and all that they and its jobs
    /// use stays alive until it has finished.
    pub unsafe fn start(&mut self, queue: vk::Queue, batch: &Batch) -> Result<()> {
        let device = &self.context.device;
        let runs = batch.runs();
        let table = (self.host.cpu() + TABLE_OFFSET) as *mut Run;
        // SAFETY: as the caller promises, so the GPU is not using the commands, the fence or the
        // host buffer. The table has room for as many entries as any commands read.
        unsafe {
            let (commands, entries) = self.commands.for_batch(batch)?;
            table.copy_from_nonoverlapping(runs.as_ptr(), runs.len());
            // What an earlier batch left beyond these runs must not be done again.
            table.add(runs.len()).write_bytes(0, entries - runs.len());
            self.receipt().write_volatile(0);

            device.reset_fences(&[self.fence]).map_err(failed("vkResetFences"))?;
            let commands = [commands];
            let info = vk::SubmitInfo::default().command_buffers(&commands);
            device.queue_submit(queue, &[info], self.fence).map_err(failed("vkQueueSubmit"))?;
        }
        self.in_flight = true;
        self.shader_bytes = batch.shader_bytes();
        Ok(())
    }

    pub fn shader_bytes(&self) -> usize {
        self.shader_bytes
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
        if unsafe { self.receipt().read_volatile() } != RECEIPT && !self.trusts_fences {
            let what = "the driver reported work as done that the GPU never ran, as after a reset";
            return Err(Error::new(ErrorKind::Lost, what));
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

    fn receipt(&self) -> *mut u32 {
        self.host.cpu() as *mut u32
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: the GPU has finished with the fence.
        unsafe { self.context.device.destroy_fence(self.fence, None) };
    }
}
