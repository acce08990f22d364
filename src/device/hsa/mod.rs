//! AMD GPUs through ROCr, the HSA runtime.

mod agents;
mod api;
mod lane;
mod memory;

use std::ffi::c_void;

use self::agents::{Gpu, agent_number, gpus};
use self::api::hsa;
use self::memory::{Locked, Vram};
use super::{
    CpuAccess, Device, Engine, Error, ErrorKind, Export, HostRange, Info, Lane, Memory, Op, Pin,
    Place, Result, Traits,
};

pub fn list() -> Result<Vec<Info>> {
    Ok(gpus()?.into_iter().map(|gpu| gpu.info).collect())
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let gpu = gpus()?.into_iter().nth(info.index);
    let mut gpu = gpu.ok_or_else(|| Error::new(ErrorKind::Lost, "the device has gone"))?;
    gpu.exports = Vram::new(&gpu, gpu.granule)?.export().is_ok();
    Ok(Box::new(gpu))
}

impl Device for Gpu {
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::Never,
            pin_from: Some(0),
            max_pins: usize::MAX,
            batch: 1,
            exports: self.exports,
            scrubbed: false,
            bulk: false,
        }
    }

    fn describe(&self, _: Engine) -> String {
        "asynchronous copies (HSA devices have no kernel)".into()
    }

    fn free_memory(&self) -> Option<u64> {
        agent_number(self.api, self.agent, api::HSA_AMD_AGENT_INFO_MEMORY_AVAIL)
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(Vram::new(self, len)?) as _)).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Vram::import(self, &export, len)?))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Locked::new(self, range.address, range.len) }?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(lane::HsaLane::new(self)?))
    }

    unsafe fn copy_plainly(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let (disk, memory) = (disk.address as *mut c_void, host.as_mut_ptr().cast());
        let (to, from) = if op == Op::Read { (memory, disk) } else { (disk, memory) };
        // SAFETY: the caller vouches for `disk`, and the call blocks.
        unsafe { hsa!(self.api, hsa_memory_copy(to, from, host.len())) }
    }
}
