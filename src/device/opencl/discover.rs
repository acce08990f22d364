//! Finding OpenCL devices.

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::DLOPEN_RUNTIME_LOAD_FAILED;
use parking_lot::Mutex;

use super::error::failed;
use crate::device::spec::pci_address;
use crate::device::{Api, Class, Error, Info, Result};

/// The devices of all platforms.
pub fn devices() -> Result<Vec<Device>> {
    // Some drivers' first enumeration is not thread-safe.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let platforms = opencl3::platform::get_platforms().map_err(|error| match error.0 {
        DLOPEN_RUNTIME_LOAD_FAILED => Error::unsupported("libOpenCL.so.1 was not found"),
        _ => failed("clGetPlatformIDs")(error),
    })?;
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL));
    Ok(ids.flatten().map(Device::new).collect())
}

fn pci(device: &Device) -> Option<String> {
    let extensions = device.extensions().ok()?;
    if extensions.contains("cl_khr_pci_bus_info") {
        let at = device.pcibusinfokhr_intel().ok()?;
        Some(pci_address(at.pci_domain, at.pci_bus, at.pci_device, at.pci_function))
    } else if extensions.contains("cl_nv_device_attribute_query") {
        Some(pci_address(0, device.pci_bus_id_nv().ok()?, device.pci_slot_id_nv().ok()?, 0))
    } else if extensions.contains("cl_amd_device_attribute_query") {
        let at = device.topology_amd().ok()?;
        Some(pci_address(0, at.bus.into(), at.device.into(), at.function.into()))
    } else {
        None
    }
}

pub fn list(api: Api) -> Result<Vec<Info>> {
    let describe = |(index, device): (usize, &Device)| {
        let gpu = device.dev_type()? & CL_DEVICE_TYPE_GPU != 0;
        let class = match (gpu, device.host_unified_memory().unwrap_or(false)) {
            (false, _) => Class::Host,
            (true, true) => Class::Integrated,
            (true, false) => Class::Discrete,
        };
        let (total, max_allocation) = (device.global_mem_size()?, device.max_mem_alloc_size()?);
        Ok(Info {
            api,
            index,
            name: device.name()?,
            pci: pci(device),
            class,
            total,
            max_allocation,
        })
    };
    let infos: opencl3::Result<_> = devices()?.iter().enumerate().map(describe).collect();
    infos.map_err(failed("clGetDeviceInfo"))
}
