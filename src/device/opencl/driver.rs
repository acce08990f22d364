//! OpenCL's errors, and its list of devices.

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{self as codes, ClError};
use parking_lot::Mutex;

use crate::device::spec::pci_address;
use crate::device::{Api, Class, Error, ErrorKind, Info, Result};

/// Names a failed call and the driver's error.
pub fn failed<E: Into<ClError>>(call: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let code = error.into().0;
        let kind = match code {
            codes::CL_MEM_OBJECT_ALLOCATION_FAILURE
            | codes::CL_OUT_OF_RESOURCES
            | codes::CL_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
            // OpenCL has no code for a dead device. These are what drivers give instead.
            codes::CL_DEVICE_NOT_AVAILABLE | codes::CL_INVALID_COMMAND_QUEUE => ErrorKind::Lost,
            codes::DLOPEN_FUNCTION_NOT_AVAILABLE => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("{call}: {} ({code})", codes::error_text(code)))
    }
}

/// The devices of all platforms.
pub fn devices() -> Result<Vec<Device>> {
    // Some drivers' first enumeration is not thread-safe.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let platforms = opencl3::platform::get_platforms().map_err(|error| match error.0 {
        codes::DLOPEN_RUNTIME_LOAD_FAILED => Error::unsupported("libOpenCL.so.1 was not found"),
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
        let (name, pci) = (device.name()?, pci(device));
        Ok(Info { api, index, name, pci, class, total, max_allocation })
    };
    let infos: opencl3::Result<_> = devices()?.iter().enumerate().map(describe).collect();
    infos.map_err(failed("clGetDeviceInfo"))
}
