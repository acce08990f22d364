//! AMD GPUs through ROCr, the HSA runtime.

mod api;
mod device_queue;
mod gpu;

use std::ffi::c_void;
use std::sync::Arc;

use self::api::hsa;
use self::device_queue::HsaDeviceQueue;
use self::gpu::{Gpu, HsaMemory, Locked, gpus};
use super::completion_check::CompletionCheck;
use super::{
    Capabilities, Device, DeviceQueue, Engine, Error, ExportedMemory, HostRange, Info, Memory, Op,
    Pin, Place, Result,
};

pub use self::gpu::handle_resets_if_started;

pub fn list() -> Result<Vec<Info>> {
    Ok(gpus()?.into_iter().map(|(_, info)| info).collect())
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let &(gpu, _) = gpus()?.get(info.index).ok_or_else(|| Error::lost("the device has gone"))?;
    gpu.check_events()?;
    let mut check = CompletionCheck::new(|pattern| {
        let vram = HsaMemory::new(&gpu, pattern.len())?;
        let (to, from) = (vram.place().address as *mut c_void, pattern.as_ptr().cast());
        // SAFETY: both ranges have that length, and the call blocks.
        unsafe { hsa!(gpu.api, hsa_memory_copy(to, from, pattern.len())) }.map(|()| vram)
    })?;
    // Exporting needs the kernel driver as well as the library, so only trying it tells.
    let exports = check.memory.export().is_ok();
    log::debug!("hsa:{}: can export memory: {exports}", info.index);
    Ok(Box::new(Hsa { gpu, check: Arc::new(check), exports }))
}

struct Hsa {
    gpu: Gpu,
    check: Arc<CompletionCheck<HsaMemory>>,
    exports: bool,
}

impl Device for Hsa {
    fn capabilities(&self) -> Capabilities {
        let (pin_from, max_pins, exports) = (Some(0), usize::MAX, self.exports);
        Capabilities { pin_from, max_pins, batch: 1, exports, ..Default::default() }
    }

    fn describe(&self, _: Engine) -> String {
        "asynchronous copies (HSA devices have no kernel)".into()
    }

    /// ROCr tells only its version of the HSA standard. Its own version ends its file's name.
    fn driver(&self) -> Option<String> {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let file = maps.lines().find_map(|line| Some(&line[line.rfind(api::LIBRARY)?..]));
        Some(file.map_or("ROCr".into(), |file| format!("ROCr ({file})")))
    }

    fn free_memory(&self) -> Option<u64> {
        self.gpu.api.agent_number(self.gpu.agent, api::HSA_AMD_AGENT_INFO_MEMORY_AVAIL)
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Ok(Box::new(HsaMemory::new(&self.gpu, len)?) as _)).collect()
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HsaMemory::import(&self.gpu, &exported, len)?))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Locked::new(&self.gpu, range.address, range.len) }?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(HsaDeviceQueue::new(self.gpu, &self.check)?))
    }

    unsafe fn copy_blocking(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        let (disk, memory) = (disk.address as *mut c_void, host.as_mut_ptr().cast());
        let (to, from) = if op == Op::Read { (memory, disk) } else { (disk, memory) };
        // SAFETY: the caller vouches for `disk`, and the call blocks.
        unsafe { hsa!(self.gpu.api, hsa_memory_copy(to, from, host.len())) }
    }
}
