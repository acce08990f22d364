//! Any GPU through OpenCL: buffers or shared virtual memory (SVM), reached by copies or by mapping.
//!
//! A *slab* is one buffer or SVM allocation, which several of a disk's allocations share. A
//! [`Place`] on the device is a slab's handle and an offset in it. On the host it is a CPU address.

mod context;
mod device_queue;
mod gather;
mod memory;

use std::sync::{Arc, OnceLock};

use self::context::{Context, MemoryAccess};
use self::memory::HostBuffer;
use super::{
    Capabilities, Device, DeviceQueue, Engine, HostRange, Info, Job, Memory, Op, Pin, Place, Result,
};

pub use self::context::list;

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    Ok(Box::new(OpenCl { context: Arc::new(Context::new(info)?), in_place: OnceLock::new() }))
}

struct OpenCl {
    context: Arc<Context>,
    /// Whether the driver pins host memory in place, which is tested before the first pin.
    in_place: OnceLock<Result<()>>,
}

impl Device for OpenCl {
    fn capabilities(&self) -> Capabilities {
        let access = self.context.access;
        Capabilities {
            cpu_copies: access == MemoryAccess::Direct,
            // One copy command costs as much as staging this many bytes.
            pin_from: (access == MemoryAccess::Copy).then_some(32 << 10),
            max_pins: 2048,
            // Pins are slow to make, but gain so much that delaying them costs more than a stall.
            pins_without_stalling: true,
            batch: 128,
            bulk: true,
            has_kernel: self.context.program.is_ok(),
            ..Default::default()
        }
    }

    fn describe(&self, engine: Engine) -> String {
        match (self.context.access, &self.context.program) {
            (MemoryAccess::Direct, _) => "CPU copies (fine-grained shared memory)".into(),
            (MemoryAccess::Map, _) => "map, CPU copy, unmap".into(),
            _ if engine == Engine::Copy => "copy commands (--engine copy)".into(),
            (_, Err(why)) => format!("copy commands ({why})"),
            _ => "a gather/scatter kernel for each batch, copy commands for long runs".into(),
        }
    }

    fn driver(&self) -> Option<String> {
        let version = self.context.device.driver_version().ok()?;
        Some(format!("{} {version}", self.context.platform_name()?))
    }

    fn idle_cost(&self) -> Option<String> {
        let cost = "NVIDIA's OpenCL keeps the card awake and takes up to about 530 MiB of VRAM, \
                    even while the disk is idle. Vulkan does neither";
        context::is_nvidia(&self.context.device).then(|| cost.into())
    }

    /// OpenCL does not tell what other programs use.
    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        memory::allocate(&self.context, lens)
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        self.in_place.get_or_init(|| memory::check_pins_in_place(&self.context)).clone()?;
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { HostBuffer::new(&self.context, range.address, range.len, || ()) }?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(device_queue::OpenClDeviceQueue::new(&self.context)?))
    }

    unsafe fn copy_blocking(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let job = Job { op, disk, host: Place::flat(host.as_mut_ptr() as u64), len: host.len() };
        // SAFETY: the caller vouches for `disk`, and the wait ends the use of `host`.
        let event = unsafe { self.context.enqueue(&self.context.queue, &job) }?;
        event.wait().map_err(context::failed("clWaitForEvents"))
    }
}
