//! The one place that names every kind of device: finding, choosing and opening them.

use anyhow::{Context, anyhow, bail};

use super::{Api, Class, Device, Info, Result, Spec, cuda, hsa, opencl, ram, vulkan};

/// The devices of one API. The error says why it is missing and what to install.
pub fn list(api: Api) -> anyhow::Result<Vec<Info>> {
    let (found, advice) = match api {
        Api::Cuda => (cuda::list(), "NVIDIA's driver (libcuda1)"),
        Api::Vulkan => (vulkan::list(), "libvulkan1 and your GPU's driver (mesa-vulkan-drivers)"),
        Api::Hsa => (hsa::list(), "ROCr (libhsa-runtime64-1) and join the render group"),
        Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => {
            (opencl::list(api), "ocl-icd-libopencl1 and your GPU's OpenCL driver")
        }
        Api::Ram => return Ok(vec![ram::info()]),
        #[cfg(feature = "test-hooks")]
        Api::Sim => return Ok(super::sim::list()),
    };
    crate::sys::sigbus::reclaim();
    let why = match found {
        Ok(devices) if !devices.is_empty() => return Ok(devices),
        Ok(_) => "it shows no device".into(),
        Err(error) => error.detail().to_owned(),
    };
    bail!("{} is not available: {why}; to use it, install {advice}", api.name())
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let device = match info.api {
        Api::Cuda => cuda::open(info),
        Api::Vulkan => vulkan::open(info),
        Api::Hsa => hsa::open(info),
        Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => opencl::open(info),
        Api::Ram => Ok(Box::new(ram::Ram) as _),
        #[cfg(feature = "test-hooks")]
        Api::Sim => super::sim::open(info),
    };
    crate::sys::sigbus::reclaim();
    device
}

/// Every device that `apis` show, in their order.
fn visible(apis: &[Api]) -> impl Iterator<Item = Info> {
    apis.iter().flat_map(|&api| list(api).unwrap_or_default())
}

/// What `auto` takes from devices listed fastest API first: each card once, and integrated GPUs
/// only if there is no other.
pub fn choose(devices: impl IntoIterator<Item = Info>) -> Vec<Info> {
    let mut chosen: Vec<Info> = Vec::new();
    for device in devices.into_iter().filter(|device| device.class != Class::Host) {
        // Without both addresses, a card under another API may be this one: never count it twice.
        let same = |other: &Info| match (&other.pci, &device.pci) {
            (Some(a), Some(b)) => a == b,
            _ => other.api != device.api && other.class == device.class,
        };
        if !chosen.iter().any(same) {
            chosen.push(device);
        }
    }
    let best = chosen.iter().map(|device| device.class).min();
    chosen.retain(|device| Some(device.class) == best);
    if chosen.is_empty() { vec![ram::info()] } else { chosen }
}

/// The devices that `spec` means. Only `auto` gives several, and only `auto` falls back.
pub fn resolve(spec: &Spec) -> anyhow::Result<Vec<Info>> {
    let at = |address: &String, device: &Info| device.pci.as_ref() == Some(address);
    let found = match spec {
        Spec::Auto => return Ok(choose(visible(&Api::GPU))),
        Spec::Index(api, index) => list(*api)?.into_iter().nth(*index),
        Spec::Pci(Some(api), address) => list(*api)?.into_iter().find(|info| at(address, info)),
        Spec::Pci(None, address) => visible(&Api::GPU).find(|info| at(address, info)),
    };
    let missing = || anyhow!("there is no device {spec}: `vhost-user-vram devices` lists them");
    Ok(vec![found.ok_or_else(missing)?])
}

/// The one device that `spec` means; for `auto`, its first.
pub fn resolve_one(spec: &Spec) -> anyhow::Result<Info> {
    resolve(spec)?.into_iter().next().context("there is no device")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(devices: &[(Api, usize, Option<&str>, Class)]) -> Vec<String> {
        let infos = devices.iter().map(|&(api, index, pci, class)| Info {
            api,
            index,
            pci: pci.map(String::from),
            class,
            ..ram::info()
        });
        choose(infos).iter().map(|info| info.spec().to_string()).collect()
    }

    #[test]
    fn auto_takes_each_card_once_through_its_fastest_api() {
        let devices = [
            (Api::Cuda, 0, Some("a"), Class::Discrete),
            (Api::Vulkan, 0, Some("b"), Class::Discrete),
            (Api::Vulkan, 1, Some("a"), Class::Discrete),
            (Api::Vulkan, 2, Some("c"), Class::Integrated),
            (Api::OpenCl, 0, None, Class::Discrete),
        ];
        assert_eq!(chosen(&devices), ["cuda:0", "vulkan:0"]);
    }

    #[test]
    fn auto_takes_an_integrated_gpu_before_ram_and_never_a_cpu_device() {
        let cpu = (Api::OpenCl, 0, None, Class::Host);
        assert_eq!(chosen(&[(Api::Vulkan, 0, None, Class::Integrated), cpu]), ["vulkan:0"]);
        assert_eq!(chosen(&[cpu]), ["ram"]);
    }
}
