//! Any GPU through Vulkan 1.1, with a compute shader where it has buffer addresses.
//!
//! A `device_queue` chooses a `queue` for its jobs. There they gather in a `batch`, which a `submission`
//! hands to the GPU as `commands`, and later proves to have run. `neighbours` says when the shader
//! should give way to another program, and `pin` imports guest memory. The `codec` of a compressed
//! disk puts its pages in the same batches.
//!
//! The CPU never writes to VRAM, even where it is host-visible. A card that is being reset drops
//! such stores silently, and nothing would prove that they had arrived.

mod batch;
mod buffer;
mod codec;
mod commands;
mod context;
mod device_queue;
mod discover;
mod neighbours;
mod pin;
mod pipeline;
mod queue;
mod submission;
mod udmabuf;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use self::buffer::Buffer;
use self::codec::VulkanCodec;
use self::context::Context;
use self::device_queue::VulkanDeviceQueue;
use self::pin::Importer;
use self::queue::Queue;
use super::{
    Codec, CpuAccess, Device, DeviceQueue, Engine, Export, HostRange, Info, Memory, Pin, Result,
    Traits,
};
use crate::sys::test_switch;

pub use discover::list;

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let context = Arc::new(Context::new(info.index)?);
    let mut compute_queues = Vec::new();
    for index in 0..context.compute.queue_count {
        // SAFETY: the device has this queue, and it is taken once.
        compute_queues.push(Arc::new(unsafe { Queue::new(&context, context.compute, index) }?));
    }
    let transfer_queue = match context.transfer {
        // SAFETY: as above.
        Some(family) => Some(Arc::new(unsafe { Queue::new(&context, family, 0) }?)),
        None => None,
    };
    let device = Vulkan {
        importer: Importer::choose(&context),
        context,
        compute_queues,
        transfer_queue,
        device_queues_opened: AtomicUsize::new(0),
    };
    // A driver that is tested without a GPU fails the proofs, which come before any use of a codec.
    if test_switch::on("build-codec-at-once") {
        device.open_codec()?;
    }
    Ok(Box::new(device))
}

struct Vulkan {
    context: Arc<Context>,
    /// How guest memory is pinned, or why it cannot be.
    importer: Result<Importer>,
    /// Device queues take these in turn. There are few, so beyond that device queues share one.
    compute_queues: Vec<Arc<Queue>>,
    /// The GPU's copy engine, if the driver offers it apart. All device queues share it.
    transfer_queue: Option<Arc<Queue>>,
    device_queues_opened: AtomicUsize,
}

impl Device for Vulkan {
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::Never,
            // Without an importer `pin` is still asked once, so that its error reaches the user.
            pin_from: Some(0),
            max_pins: Importer::max_pins(self.importer.as_ref().ok(), &self.context),
            batch: 128,
            exports: self.context.exports,
            scrubbed: false,
            bulk: false,
        }
    }

    fn describe(&self, engine: Engine) -> String {
        let gives_way = self.compute_queues.iter().any(|queue| queue.gives_way());
        let mover = match engine {
            Engine::Copy => "copy commands (--engine copy)",
            _ if !self.has_kernel() => "copy commands (the driver has no buffer addresses)",
            Engine::Auto if gives_way => "copy commands (another program is using the GPU)",
            Engine::Auto if self.transfer_queue.is_some() => {
                "a compute shader for each batch, copy commands for lone requests"
            }
            _ => "a compute shader for each batch",
        };
        match self.importer {
            Ok(Importer::DmaBuf(_)) => format!("{mover}; pins through udmabuf"),
            _ => mover.into(),
        }
    }

    fn has_kernel(&self) -> bool {
        self.context.pipeline.is_some()
    }

    fn driver(&self) -> Option<String> {
        self.context.physical.driver.clone()
    }

    fn free_memory(&self) -> Option<u64> {
        self.context.physical.free_memory()
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(Buffer::on_device(&self.context, len)?) as _)).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Buffer::from_export(&self.context, export, len)?))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        let importer = self.importer.as_ref().map_err(Clone::clone)?;
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { importer.import(&self.context, range) }?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        let turn = self.device_queues_opened.fetch_add(1, Relaxed) % self.compute_queues.len();
        let compute = self.compute_queues[turn].clone();
        Ok(Box::new(VulkanDeviceQueue::new(&self.context, compute, self.transfer_queue.clone())?))
    }

    fn has_codec(&self) -> bool {
        VulkanCodec::can_run_on(&self.context.physical)
    }

    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        // Device queues take the queues from the first on, so the last has the fewest copies to hold up.
        let queue = self.compute_queues[self.compute_queues.len() - 1].clone();
        Ok(Box::new(VulkanCodec::new(&self.context, queue)?))
    }
}
