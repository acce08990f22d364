//! The one place that names every kind of device: finding, choosing and opening them.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::{Context, anyhow, bail};

use super::auto::{self, Selection};
use super::drm::{self, Card};
use super::{Api, Device, Info, Result, Spec, cuda, file, hsa, numbering, opencl, ram, vulkan};

/// The devices of one API, or the driver's error.
fn discover(api: Api) -> Result<Vec<Info>> {
    let found = match api {
        Api::Cuda => cuda::list(),
        Api::Vulkan => vulkan::list(),
        Api::Hsa => hsa::list(),
        Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => {
            let found = opencl::list(api);
            // AMD's OpenCL has started ROCr by now, whichever card is wanted.
            hsa::handle_resets_if_started();
            found
        }
        Api::Ram => return Ok(vec![ram::info()]),
        Api::File => return Ok(Vec::new()),
        #[cfg(feature = "test-hooks")]
        Api::Sim => return Ok(super::sim::list()),
    };
    crate::sys::sigbus::reclaim();
    log::debug!("{} lists {found:?}", api.name());
    numbering::renumber(found?)
}

/// The devices of one API. The error says why it is missing and what to install.
pub fn list(api: Api) -> anyhow::Result<Vec<Info>> {
    let why = match discover(api) {
        Ok(devices) if !devices.is_empty() => return Ok(devices),
        Ok(_) => "it shows no device".into(),
        Err(error) => error.detail().to_owned(),
    };
    let advice = match api {
        Api::Cuda => "NVIDIA's driver (libcuda1)",
        Api::Vulkan => "libvulkan1 and your GPU's driver (mesa-vulkan-drivers)",
        Api::Hsa => "ROCr (libhsa-runtime64-1) and join the render group",
        _ => "ocl-icd-libopencl1 and your GPU's OpenCL driver",
    };
    bail!("{} is not available: {why}; to use it, install {advice}", api.name())
}

/// Opens a device without testing it. Disks get theirs from `transfer::Pool`.
pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let info = &numbering::as_the_driver_lists(info);
    let device = match info.api {
        Api::Cuda => cuda::open(info),
        Api::Vulkan => vulkan::open(info),
        Api::Hsa => hsa::open(info),
        Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => opencl::open(info),
        Api::Ram => Ok(Box::new(ram::Ram) as _),
        Api::File => Ok(file::open(info)),
        #[cfg(feature = "test-hooks")]
        Api::Sim => super::sim::open(info),
    };
    crate::sys::sigbus::reclaim();
    device
}

/// Waits until `deadline` for the jobs of an earlier process that use `memory`, which `device` has
/// exported. False if some are still unfinished.
pub fn wait_for_leftover_jobs(device: &Spec, memory: BorrowedFd<'_>, deadline: Instant) -> bool {
    match device {
        #[cfg(feature = "test-hooks")]
        Spec::Index(Api::Sim, _) => super::sim::wait_for_leftover_jobs(device, deadline),
        _ => drm::wait_for_leftover_jobs(memory, deadline),
    }
}

/// The APIs through which a card is looked for, fastest first.
pub fn gpu_apis() -> Vec<Api> {
    #[cfg(feature = "test-hooks")]
    if super::sim::plays_cards() {
        return [Api::Sim].into_iter().chain(Api::GPU).collect();
    }
    Api::GPU.to_vec()
}

/// What `auto` takes on this host, among the devices that `open` accepts.
pub fn select<T>(open: impl FnMut(&Info) -> anyhow::Result<T>) -> anyhow::Result<Selection<T>> {
    auto::select(&gpu_apis(), &Card::all(), discover, open)
}

/// The card at `address`, through the fastest API that shows it. Slower APIs are not started.
fn find_card(address: &str) -> Option<Info> {
    let card = Card::all().into_iter().find(|card| card.address == address);
    let expects_cuda = card.is_some_and(|card| card.expects_cuda());
    gpu_apis().into_iter().find_map(|api| match discover(api) {
        Err(error) if api == Api::Cuda && expects_cuda => {
            log::warn!("{}", auto::why_cuda_is_missing(&error));
            None
        }
        listed => listed.ok()?.into_iter().find(|info| info.is_at(address)),
    })
}

/// The devices that `spec` means, if all of them open. Only `auto` gives several.
pub fn resolve(spec: &Spec) -> anyhow::Result<Vec<Info>> {
    let found = match spec {
        Spec::Auto => return Ok(select(|info| Ok(info.clone()))?.devices),
        Spec::Index(api, index) => list(*api)?.into_iter().find(|info| info.index == *index),
        Spec::Pci(Some(api), address) => list(*api)?.into_iter().find(|info| info.is_at(address)),
        Spec::Pci(None, address) => find_card(address),
        Spec::File(folder) => {
            file::check_folder(folder)?;
            Some(file::info(&std::path::absolute(folder)?))
        }
    };
    let missing = || match numbering::address_of(spec) {
        Some(address) => anyhow!(
            "{spec} is the card at {address}, which its driver no longer shows; name any other \
             card by its PCI address, which `vhost-user-vram devices` lists"
        ),
        None => anyhow!("there is no device {spec}: `vhost-user-vram devices` lists them"),
    };
    Ok(vec![found.ok_or_else(missing)?])
}

/// The one device that `spec` means; for `auto`, its first.
pub fn resolve_one(spec: &Spec) -> anyhow::Result<Info> {
    resolve(spec)?.into_iter().next().context("there is no device")
}

/// The device that holds data under the name `spec`. Files do not need their folder for that.
pub fn resolve_stored(spec: &Spec) -> anyhow::Result<Info> {
    match spec {
        Spec::File(folder) => Ok(file::info(folder)),
        _ => resolve_one(spec),
    }
}
