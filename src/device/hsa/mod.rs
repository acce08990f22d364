//! AMD GPUs through ROCr, the HSA runtime.

mod agents;
mod api;
mod device_queue;
mod memory;
mod resets;

use std::ffi::c_void;
use std::sync::Arc;

use self::agents::{Gpu, agent_number, gpus};
use self::api::hsa;
use self::memory::{Locked, ResidentWitness, Vram};
use super::{
    CpuAccess, Device, DeviceQueue, Engine, Error, ErrorKind, Export, HostRange, Info, Memory, Op,
    Pin, Place, Result, Traits,
};

pub use self::resets::outlive_resets_if_started;

pub fn list() -> Result<Vec<Info>> {
    Ok(gpus()?.into_iter().map(|gpu| gpu.info).collect())
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let gpu = gpus()?.into_iter().nth(info.index);
    let gpu = gpu.ok_or_else(|| Error::new(ErrorKind::Lost, "the device has gone"))?;
    resets::check(gpu.agent)?;
    let mut witness = ResidentWitness::new(&gpu)?;
    let exports = witness.can_be_exported();
    Ok(Box::new(Hsa { gpu, witness: Arc::new(witness), exports }))
}

/// The name of the library's file, which ends in its version. ROCr itself tells only which
/// version of the HSA standard it follows.
fn loaded_file() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| Some(line[line.rfind(api::LIBRARY)?..].to_owned()))
}

struct Hsa {
    gpu: Gpu,
    witness: Arc<ResidentWitness>,
    exports: bool,
}

impl Device for Hsa {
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

    fn driver(&self) -> Option<String> {
        Some(loaded_file().map_or("ROCr".into(), |file| format!("ROCr ({file})")))
    }

    fn free_memory(&self) -> Option<u64> {
        agent_number(self.gpu.api, self.gpu.agent, api::HSA_AMD_AGENT_INFO_MEMORY_AVAIL)
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(Vram::new(&self.gpu, len)?) as _)).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Vram::import(&self.gpu, &export, len)?))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Locked::new(&self.gpu, range.address, range.len) }?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(device_queue::HsaDeviceQueue::new(&self.gpu, &self.witness)?))
    }

    unsafe fn copy_plainly(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let (disk, memory) = (disk.address as *mut c_void, host.as_mut_ptr().cast());
        let (to, from) = if op == Op::Read { (memory, disk) } else { (disk, memory) };
        // SAFETY: the caller vouches for `disk`, and the call blocks.
        unsafe { hsa!(self.gpu.api, hsa_memory_copy(to, from, host.len())) }
    }
}
