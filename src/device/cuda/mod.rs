//! NVIDIA GPUs through the CUDA driver API.
//!
//! A `device_queue` posts short jobs to a `channel`, from which a resident kernel takes them, and
//! gives long ones to the copy engine. `core_sharing` says when to leave the cores to another
//! program.

mod channel;
mod codec;
mod context;
mod copier;
mod core_sharing;
mod device_queue;
mod driver;
mod memory;

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{result, sys};

use self::channel::Prelaunch;
use self::context::Context;
use self::device_queue::CudaDeviceQueue;
use self::driver::{attribute, cu, failed};
use self::memory::Registered;
use super::spec::pci_address;
use super::{
    Api, Capabilities, Class, Codec, Device, DeviceQueue, Engine, ExportedMemory, HostRange, Info,
    Memory, Op, Pin, Place, Result,
};

pub fn list() -> Result<Vec<Info>> {
    driver::load()?;
    let count = result::device::get_count().map_err(failed("cuDeviceGetCount"))?;
    (0..count as usize).map(info).collect()
}

fn info(index: usize) -> Result<Info> {
    let device = driver::device(index)?;
    let name = result::device::get_name(device).map_err(failed("cuDeviceGetName"))?;
    // SAFETY: the driver has just named this device.
    let total = unsafe { result::device::total_mem(device) }.map_err(failed("cuDeviceTotalMem"))?;
    let domain = attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID);
    let bus = attribute(device, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
    let slot = attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
    let integrated = attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
    Ok(Info {
        api: Api::Cuda,
        index,
        name,
        pci: Some(pci_address(domain, bus, slot, 0)),
        class: if integrated { Class::Integrated } else { Class::Discrete },
        total: total as u64,
        max_allocation: total as u64,
    })
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let context = Arc::new(Context::new(info.index)?);
    let prelaunch = Prelaunch::new(&context)?.map(Arc::new);
    log::debug!("cuda:{}: can launch ahead of time: {}", info.index, prelaunch.is_some());
    Ok(Box::new(Cuda { context, prelaunch }))
}

struct Cuda {
    context: Arc<Context>,
    prelaunch: Option<Arc<Prelaunch>>,
}

impl Device for Cuda {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            pin_from: Some(0),
            max_pins: usize::MAX,
            // Under load, a resident kernel takes jobs with no driver call.
            pins_without_stalling: true,
            batch: 1,
            exports: self.context.exports,
            never_evicts: true,
            has_kernel: self.context.mover.is_ok(),
            has_codec: self.context.mover.is_ok(),
            ..Default::default()
        }
    }

    fn describe(&self, engine: Engine) -> String {
        match (&self.context.mover, engine) {
            (_, Engine::Copy) => "copy engine (--engine copy)".into(),
            (Err(why), _) => format!("copy engine (the kernel did not load: {why})"),
            (_, Engine::Kernel) => "resident kernel (--engine kernel)".into(),
            _ if self.context.cores.is_yielding(crate::sys::now_ns()) => {
                "copy engine (another program is using the cores)".into()
            }
            _ => "resident kernel under load, else single launches (no other GPU work seen)".into(),
        }
    }

    fn driver(&self) -> Option<String> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { cu!(cuDriverGetVersion(&mut version)) }.ok()?;
        let cuda = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        Some(match std::fs::read_to_string("/sys/module/nvidia/version") {
            Ok(module) => format!("NVIDIA {}, {cuda}", module.trim()),
            Err(_) => cuda,
        })
    }

    fn idle_cost(&self) -> Option<String> {
        let cost = "CUDA keeps the card awake and takes up to about 530 MiB of VRAM, even while \
                    the disk is idle. Vulkan does neither: on a laptop, use --device vulkan";
        Some(cost.into())
    }

    fn free_memory(&self) -> Option<u64> {
        let _entered = self.context.enter().ok()?;
        result::mem_get_info().ok().map(|(free, _total)| free as u64)
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| memory::allocate(&self.context, len)).collect()
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        memory::import(&self.context, &exported, len)
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Registered::new(&self.context, range.address, range.len) }?))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(CudaDeviceQueue::new(&self.context, self.prelaunch.clone())?))
    }

    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        Ok(Box::new(codec::CudaCodec::load(&self.context)?))
    }

    unsafe fn copy_blocking(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the caller vouches for `disk`, and both calls are done with `host` on return.
        unsafe {
            if op == Op::Read {
                return cu!(cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), disk.address, host.len()));
            }
            cu!(cuMemcpyHtoD_v2(disk.address, host.as_ptr().cast(), host.len()))?;
            // From unpinned memory, the copy returns before the data has reached the GPU.
            cu!(cuStreamSynchronize(std::ptr::null_mut()))
        }
    }

    fn tick(&self) {
        if let Some(prelaunch) = &self.prelaunch {
            prelaunch.tick();
        }
    }

    unsafe fn halt(&self) -> bool {
        self.context.destroy()
    }
}
