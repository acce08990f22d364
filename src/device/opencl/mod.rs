//! Any GPU through OpenCL: buffers or shared virtual memory, reached by copies or by mapping.
//!
//! A disk [`Place`] is a slab's handle and an offset in it. A host one is a CPU address.

mod context;
mod device_queue;
mod discover;
mod error;
mod gather;
mod in_place;
mod memory;
mod receipt;

use std::sync::{Arc, OnceLock};

use self::context::{Access, Context};
use super::{
    CpuAccess, Device, DeviceQueue, Engine, HostRange, Info, Job, Memory, Op, Pin, Place, Result,
    Traits,
};

pub use discover::list;

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    Ok(Box::new(OpenCl { context: Arc::new(Context::new(info)?), in_place: OnceLock::new() }))
}

struct OpenCl {
    context: Arc<Context>,
    /// Whether pinning leaves the memory alone, which is found out before the first pin.
    in_place: OnceLock<Result<()>>,
}

impl Device for OpenCl {
    fn traits(&self) -> Traits {
        let access = self.context.access;
        Traits {
            cpu: if access == Access::Direct { CpuAccess::Always } else { CpuAccess::Never },
            // A copy command costs as much as staging this much.
            pin_from: (access == Access::Copy).then_some(32 << 10),
            max_pins: 2048,
            batch: 128,
            exports: false,
            scrubbed: false,
            bulk: true,
        }
    }

    fn describe(&self, engine: Engine) -> String {
        match (self.context.access, &self.context.program) {
            (Access::Direct, _) => "CPU copies (fine-grained shared memory)".into(),
            (Access::Map, _) => "map, CPU copy, unmap".into(),
            _ if engine == Engine::Copy => "copy commands (--engine copy)".into(),
            (_, Err(why)) => format!("copy commands ({why})"),
            _ => "a gather/scatter kernel for each batch, copy commands for long runs".into(),
        }
    }

    fn has_kernel(&self) -> bool {
        self.context.program.is_ok()
    }

    fn driver(&self) -> Option<String> {
        let version = self.context.device.driver_version().ok()?;
        Some(format!("{} {version}", self.context.platform_name()?))
    }

    fn idle_cost(&self) -> Option<String> {
        let cost = "NVIDIA's OpenCL holds the card at its top clock and takes up to about 530 MiB \
                    of VRAM, even while the disk is idle. Vulkan does neither";
        context::is_nvidias(&self.context.device).then(|| cost.into())
    }

    /// Its pins are slow to make, and gain so much that holding them back costs more than a stall.
    fn pinning_stalls_device_queues(&self) -> bool {
        false
    }

    /// OpenCL does not tell what other programs use.
    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        memory::allocate(&self.context, lens)
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        self.in_place.get_or_init(|| in_place::prove(&self.context)).clone()?;
        // SAFETY: the caller's promise is the same.
        let buffer =
            unsafe { memory::UnmappedBuffer::new(&self.context, Some(range.address), range.len) }?;
        Ok(Box::new(buffer.map()?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(device_queue::OpenClDeviceQueue::new(&self.context)?))
    }

    unsafe fn copy_plainly(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let job = Job { op, disk, host: Place::flat(host.as_mut_ptr() as u64), len: host.len() };
        // SAFETY: the caller vouches for `disk`, and the wait ends the use of `host`.
        let event = unsafe { self.context.enqueue(&self.context.queue, &job) }?;
        event.wait().map_err(error::failed("clWaitForEvents"))
    }
}
