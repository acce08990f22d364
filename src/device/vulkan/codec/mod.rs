//! Compresses and decompresses pages with compute shaders.
//!
//! A `compressor` or an `decompressor` writes its pages into a table of `tasks`, and adds them to the
//! batches of a queue that device queues use too. So they share a submission's cost with the copies, its
//! receipt proves that they ran, and their waits help to notice another program on the card.

mod compressor;
mod decompressor;
mod shaders;
mod tasks;

use std::sync::Arc;

use self::compressor::VulkanCompressor;
use self::decompressor::VulkanDecompressor;
use self::shaders::Shaders;
use super::context::Context;
use super::discover::Physical;
use super::queue::Queue;
use crate::device::{Codec, Compressor, Decompressor, Error, Result};

/// What `common.glsl` asks of a work-group. Vulkan promises only half of each.
const INVOCATIONS: u32 = 256;
const SHARED_MEMORY: u32 = 32 << 10;

pub struct VulkanCodec {
    shaders: Arc<Shaders>,
    /// One that can compute.
    queue: Arc<Queue>,
}

impl VulkanCodec {
    pub fn can_run_on(physical: &Physical) -> bool {
        let limits = &physical.limits;
        physical.buffer_addresses
            && limits.max_compute_work_group_invocations >= INVOCATIONS
            && limits.max_compute_work_group_size[0] >= INVOCATIONS
            && limits.max_compute_shared_memory_size >= SHARED_MEMORY
    }

    pub fn new(context: &Arc<Context>, compute_queue: Arc<Queue>) -> Result<Self> {
        if !Self::can_run_on(&context.physical) {
            return Err(Error::unsupported(format!(
                "packing needs buffer addresses, and work-groups of {INVOCATIONS} invocations \
                 with {SHARED_MEMORY} bytes of shared memory"
            )));
        }
        Ok(Self { shaders: Arc::new(Shaders::new(context)?), queue: compute_queue })
    }
}

impl Codec for VulkanCodec {
    fn has_neighbour(&self, _now_ns: u64) -> bool {
        if self.queue.gives_way() {
            // There may be no device queue on this queue to find out when the other program has gone. The
            // queue keeps an error for whoever uses it next.
            let _ = self.queue.probe();
        }
        self.queue.gives_way()
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        Ok(Box::new(VulkanCompressor::new(&self.shaders, &self.queue)?))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        Ok(Box::new(VulkanDecompressor::new(&self.shaders, &self.queue)?))
    }
}
