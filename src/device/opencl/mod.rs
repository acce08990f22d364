//! Any GPU through OpenCL: buffers or shared virtual memory, reached by copies or by mapping.
//!
//! A disk [`Place`] is a slab's handle and an offset in it. A host one is a CPU address.

mod context;
mod discover;
mod gather;
mod lane;
mod memory;

use std::sync::Arc;

pub use discover::list;

use self::context::{Access, Context};
use super::{
    CpuAccess, Device, Engine, HostRange, Info, Job, Lane, Memory, Op, Pin, Place, Result, Traits,
};

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    Ok(Box::new(OpenCl(Arc::new(Context::new(info)?))))
}

struct OpenCl(Arc<Context>);

impl Device for OpenCl {
    fn traits(&self) -> Traits {
        let access = self.0.access;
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
        match (self.0.access, &self.0.program) {
            (Access::Direct, _) => "CPU copies (fine-grained shared memory)".into(),
            (Access::Map, _) => "map, CPU copy, unmap".into(),
            _ if engine == Engine::Copy => "copy commands (--engine copy)".into(),
            (_, Err(why)) => format!("copy commands ({why})"),
            _ => "a gather/scatter kernel for each batch, copy commands for long runs".into(),
        }
    }

    fn free_memory(&self) -> Option<u64> {
        self.0.free_memory()
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        memory::allocate(&self.0, lens)
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { memory::HostBuffer::new(&self.0, Some(range.address), range.len) }?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(lane::OpenClLane::new(&self.0)?))
    }

    unsafe fn copy_plainly(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let job = Job { op, disk, host: Place::flat(host.as_mut_ptr() as u64), len: host.len() };
        // SAFETY: the caller vouches for `disk`, and the wait ends the use of `host`.
        let event = unsafe { self.0.enqueue(&self.0.queue, &job) }?;
        event.wait().map_err(context::failed("clWaitForEvents"))
    }
}
