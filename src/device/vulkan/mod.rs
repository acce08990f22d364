//! Any GPU through Vulkan 1.1, with a compute shader where it has buffer addresses.

mod batch;
mod buffer;
mod context;
mod discover;
mod lane;
mod pipeline;
mod queue;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use discover::list;

use self::buffer::Buffer;
use self::context::Context;
use self::queue::Queue;
use super::{
    CpuAccess, Device, Engine, Export, HostRange, Info, Lane, Memory, Pin, Result, Traits,
};

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let context = Arc::new(Context::new(info.index)?);
    // SAFETY: the device has these queues, and each is taken once.
    let queue = |index| unsafe { Queue::new(&context, index) }.map(Arc::new);
    let queues = (0..context.queue_count).map(queue).collect::<Result<_>>()?;
    Ok(Box::new(Vulkan { context, queues, lanes: AtomicUsize::new(0) }))
}

struct Vulkan {
    context: Arc<Context>,
    /// Lanes take these in turn. There are few, so beyond that lanes share one.
    queues: Vec<Arc<Queue>>,
    lanes: AtomicUsize,
}

impl Device for Vulkan {
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::SmallWrites,
            pin_from: self.context.host_import.is_some().then_some(0),
            // Imports count against the limit on allocations.
            max_pins: self.context.physical.limits.max_memory_allocation_count as usize / 2,
            batch: 128,
            exports: self.context.export.is_some(),
            scrubbed: false,
            bulk: false,
        }
    }

    fn describe(&self, engine: Engine) -> String {
        match &self.context.pipeline {
            _ if engine == Engine::Copy => "copy commands (--engine copy)".into(),
            None => "copy commands (the driver has no buffer addresses)".into(),
            Some(_) => "a compute shader for each batch, copy commands for long runs".into(),
        }
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.context.physical.budget())
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(Buffer::on_device(&self.context, len)?) as _)).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Buffer::from_export(&self.context, export, len)?))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Buffer::over_host(&self.context, range.address, range.len) }?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        let queue = &self.queues[self.lanes.fetch_add(1, Relaxed) % self.queues.len()];
        Ok(Box::new(lane::VulkanLane::new(&self.context, queue.clone())?))
    }
}
