//! Any GPU through Vulkan 1.1, with a compute shader where it has buffer addresses.
//!
//! A `device_queue` chooses a Vulkan `queue` for its jobs. There they gather in a `batch`, which a
//! `submission` sends to the GPU and later checks. The `codec` uses the same batches.
//!
//! Where the CPU can see all of the VRAM (resizable BAR), allocations are mapped too, unless that
//! would keep them from being exported.

mod batch;
mod codec;
mod context;
mod device_queue;
mod memory;
mod queue;
mod submission;
mod thread_exit;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use self::codec::VulkanCodec;
use self::context::Context;
use self::device_queue::VulkanDeviceQueue;
use self::memory::{Buffer, Importer, VramKind};
use self::queue::SharedQueue;
use super::{
    Capabilities, Codec, Device, DeviceQueue, Engine, ExportedMemory, HostRange, Info, Memory, Pin,
    Result,
};
use crate::sys::test_switch;

pub use context::list;

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let context = Arc::new(Context::new(info.index)?);
    // SAFETY: the device has each of these queues, and each is taken once.
    let queue = |family, index| unsafe { SharedQueue::new(&context, family, index) }.map(Arc::new);
    let compute_queues = (0..context.compute.queue_count).map(|at| queue(context.compute, at));
    let device = Vulkan {
        compute_queues: compute_queues.collect::<Result<_>>()?,
        transfer_queue: context.transfer.map(|family| queue(family, 0)).transpose()?,
        importer: Importer::choose(&context),
        context,
        device_queues_opened: AtomicUsize::new(0),
        maps_exports: OnceLock::new(),
    };
    // Without its GPU a driver fails the copy tests, which come before any use of a codec. This
    // switch lets a test compile the codec's shaders all the same.
    if test_switch::on("build-codec-at-once") {
        device.open_codec()?;
    }
    Ok(Box::new(device))
}

struct Vulkan {
    context: Arc<Context>,
    /// How guest memory is pinned, or why it cannot be.
    importer: Result<Importer>,
    /// Device queues take these in turn. There are few, so several may share one.
    compute_queues: Vec<Arc<SharedQueue>>,
    /// The GPU's copy engine, if the driver offers it as a queue. All device queues share it.
    transfer_queue: Option<Arc<SharedQueue>>,
    device_queues_opened: AtomicUsize,
    maps_exports: OnceLock<bool>,
}

impl Vulkan {
    fn allocate_each(&self, lens: &[usize], kind: VramKind) -> Result<Vec<Box<dyn Memory>>> {
        let unmapped = VramKind { maps: false, ..kind };
        let allocate = |&len| {
            // A driver may have less room to map than to allocate.
            let buffer = Buffer::on_device(&self.context, len, kind).or_else(|error| {
                if kind.maps { Buffer::on_device(&self.context, len, unmapped) } else { Err(error) }
            });
            Ok(Box::new(buffer?) as _)
        };
        lens.iter().map(allocate).collect()
    }
}

impl Device for Vulkan {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // Without an importer `pin` is still asked once, so that its error reaches the user.
            pin_from: Some(0),
            max_pins: Importer::max_pins(self.importer.as_ref().ok(), &self.context),
            batch: 128,
            exports: self.context.exports,
            maps: self.context.physical.mappable_vram_types() != 0,
            has_kernel: self.context.mover.is_some(),
            has_codec: VulkanCodec::can_run_on(&self.context.physical),
            ..Default::default()
        }
    }

    fn describe(&self, engine: Engine) -> String {
        let gives_way = self.compute_queues.iter().any(|queue| queue.gives_way());
        let has_shader = self.context.mover.is_some();
        let method = match engine {
            Engine::Copy => "copy commands (--engine copy)",
            _ if !has_shader => "copy commands (the driver has no buffer addresses)",
            Engine::Auto if gives_way => "copy commands (another program is using the GPU)",
            Engine::Auto if self.transfer_queue.is_some() => {
                "a compute shader for each batch, copy commands for lone requests"
            }
            _ => "a compute shader for each batch",
        };
        match self.importer {
            Ok(Importer::DmaBuf(_)) => format!("{method}; pins through udmabuf"),
            _ => method.into(),
        }
    }

    fn driver(&self) -> Option<String> {
        self.context.physical.driver.clone()
    }

    fn free_memory(&self) -> Option<u64> {
        self.context.physical.free_memory()
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        let exports = self.context.exports;
        let maps =
            !exports || *self.maps_exports.get_or_init(|| memory::can_map_exports(&self.context));
        self.allocate_each(lens, VramKind { exports, maps })
    }

    fn allocate_private(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        self.allocate_each(lens, VramKind { exports: false, maps: true })
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Buffer::import(&self.context, exported, len)?))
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

    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        // Device queues get compute queues from the first on, so the last has the fewest copies.
        let queue = self.compute_queues[self.compute_queues.len() - 1].clone();
        Ok(Box::new(VulkanCodec::new(&self.context, queue)?))
    }
}
