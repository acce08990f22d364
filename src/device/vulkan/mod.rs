//! Any GPU through Vulkan 1.1, with a compute shader where it has buffer addresses.

mod buffer;
mod context;
mod discover;
mod lane;
mod pipeline;

use std::sync::Arc;

pub use discover::list;

use self::buffer::Buffer;
use self::context::Context;
use super::{CpuAccess, Device, Engine, Export, Info, Lane, Memory, Pin, Result, Traits};

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    Ok(Box::new(Vulkan(Arc::new(Context::new(info.index)?))))
}

struct Vulkan(Arc<Context>);

impl Device for Vulkan {
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::SmallWrites,
            pin_from: self.0.host_import.is_some().then_some(0),
            // Imports count against the limit on allocations.
            max_pins: self.0.physical.limits.max_memory_allocation_count as usize / 2,
            batch: 128,
            exports: self.0.export.is_some(),
            scrubbed: false,
            bulk: false,
        }
    }

    fn describe(&self, engine: Engine) -> String {
        match &self.0.pipeline {
            _ if engine == Engine::Copy => "copy commands (--engine copy)".into(),
            None => "copy commands (the driver has no buffer addresses)".into(),
            Some(_) => "a compute shader for each batch, copy commands for long runs".into(),
        }
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.0.physical.budget())
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(Buffer::on_device(&self.0, len)?) as _)).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Buffer::from_export(&self.0, export, len)?))
    }

    unsafe fn pin(&self, host: *mut u8, len: usize) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Buffer::over_host(&self.0, host, len) }?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(lane::VulkanLane::new(&self.0)?))
    }
}
