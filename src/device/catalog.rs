//! Finding, choosing and opening devices of every kind.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::{Context, anyhow, bail};
use itertools::Itertools;

use super::drm::{self, DrmCard};
use super::{
    Api, Class, Device, Error, ErrorKind, Info, Result, Spec, cuda, file, hsa, numbering, opencl,
    ram, vulkan,
};
use crate::sys::test_switch;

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
        Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => {
            "ocl-icd-libopencl1 and your GPU's OpenCL driver"
        }
        Api::Ram | Api::File => "its driver",
        #[cfg(feature = "test-hooks")]
        Api::Sim => "its driver",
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

/// The PCI address of a GPU that has been listed, by this process or an earlier one.
pub fn address_of(device: &Spec) -> Option<String> {
    match device {
        #[cfg(feature = "test-hooks")]
        Spec::Index(Api::Sim, index) => super::sim::list().get(*index)?.pci.clone(),
        _ => numbering::address_of(device),
    }
}

/// The name of the card behind a GPU: its PCI address if it has one, since several APIs may lead to
/// the same card.
pub fn card_of(device: &Spec) -> String {
    address_of(device).unwrap_or_else(|| device.to_string())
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
    select_among(&gpu_apis(), &DrmCard::all(), discover, open)
}

/// The card at `address`, through the fastest API that shows it. Slower APIs are not started.
fn find_card(address: &str) -> Option<Info> {
    let card = DrmCard::all().into_iter().find(|card| card.address == address);
    let expects_cuda = card.is_some_and(|card| card.expects_cuda());
    gpu_apis().into_iter().find_map(|api| match discover(api) {
        Err(error) if api == Api::Cuda && expects_cuda => {
            log::warn!("{}", why_cuda_is_missing(&error));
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

/// All the memory of these devices.
pub fn total_memory<'a>(specs: impl IntoIterator<Item = &'a Spec>) -> anyhow::Result<u64> {
    let found = specs.into_iter().map(resolve).flatten_ok().collect::<anyhow::Result<Vec<_>>>()?;
    Ok(found.iter().unique_by(|info| card_of(&info.spec())).map(|info| info.total).sum())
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

/// Why `auto` passes over a device whose memory cannot outlive the serving process.
pub const LOST_IN_A_CRASH: &str = "its memory would be lost in a crash of the serving process";

pub struct Selection<T> {
    /// Never empty: without a GPU it holds host RAM.
    pub devices: Vec<T>,
    /// A sentence for each GPU, or API, that the user may have expected and does not get.
    pub passed_over: Vec<String>,
}

/// Takes each card through the first of `apis` that shows it and lets `open` open it. `cards` are
/// the host's GPUs. OpenCL is never taken, since its memory ends with the process.
fn select_among<T>(
    apis: &[Api],
    cards: &[DrmCard],
    mut list: impl FnMut(Api) -> Result<Vec<Info>>,
    mut open: impl FnMut(&Info) -> anyhow::Result<T>,
) -> anyhow::Result<Selection<T>> {
    // Merely listing HSA's devices starts ROCr, which may end the process when any AMD GPU is
    // reset, even one that the process does not use. So beside such a GPU it is the last resort.
    let avoids_rocr = cards.iter().any(DrmCard::is_amd) && !test_switch::on("always-start-rocr");
    let apis = apis.iter().filter(|api| !api.is_opencl());
    let (mut last_resort, mut to_list): (Vec<Api>, Vec<Api>) =
        apis.partition(|&&api| avoids_rocr && api == Api::Hsa);
    let mut passed_over = Vec::new();
    let mut shown = Vec::new();
    let mut candidates = Vec::new();
    let mut opened: Vec<(Info, T)> = Vec::new();
    let chosen = loop {
        for api in to_list.drain(..) {
            let listed = list(api);
            // CUDA is the first choice for its cards, so say why it is missing if it was expected.
            if api == Api::Cuda
                && let Err(error) = &listed
                && (error.kind != ErrorKind::Unsupported || cards.iter().any(DrmCard::expects_cuda))
            {
                passed_over.push(why_cuda_is_missing(error));
            }
            for info in listed.unwrap_or_default() {
                shown.extend(info.pci.clone());
                candidates.push(info);
            }
        }
        let chosen = choose(candidates.clone());
        if !last_resort.is_empty() && chosen.iter().all(|info| info.class != Class::Discrete) {
            to_list.append(&mut last_resort);
            continue;
        }
        let is_open = |info: &Info| opened.iter().any(|(other, _)| other.spec() == info.spec());
        let Some(next) = chosen.iter().find(|info| !is_open(info)) else { break chosen };
        match open(next) {
            Ok(device) => opened.push((next.clone(), device)),
            Err(error) if next.api == Api::Ram => return Err(error),
            Err(error) => {
                passed_over.push(format!("auto passes over {}: {error:#}", next.spec()));
                candidates.retain(|other| other.spec() != next.spec());
            }
        }
    };
    // A user who gets no discrete card is told of the cards that OpenCL would give.
    if chosen.iter().all(|info| info.class != Class::Discrete) {
        let is_taken =
            |info: &Info| info.pci.is_some() && chosen.iter().any(|it| it.pci == info.pci);
        let through_opencl = list(Api::OpenCl).unwrap_or_default();
        for info in through_opencl.iter().filter(|it| it.class != Class::Host && !is_taken(it)) {
            shown.extend(info.pci.clone());
            let (spec, name) = (info.spec(), &info.name);
            passed_over.push(format!(
                "auto passes over {spec} ({name}): {LOST_IN_A_CRASH}. Install the card's Vulkan \
                 driver, or accept that with --device {spec}"
            ));
        }
    }
    for card in cards.iter().filter(|card| !shown.contains(&card.address)) {
        passed_over.push(why_card_is_missing(card, !last_resort.is_empty()));
    }
    opened.retain(|(info, _)| chosen.iter().any(|other| other.spec() == info.spec()));
    Ok(Selection { devices: opened.into_iter().map(|(_, device)| device).collect(), passed_over })
}

fn why_cuda_is_missing(error: &Error) -> String {
    let advice = if error.kind != ErrorKind::Unsupported {
        "at boot, run `nvidia-modprobe -u -c 0` or nvidia-persistenced before this daemon"
    } else {
        "install NVIDIA's driver (libcuda1)"
    };
    format!("CUDA is passed over: {}; to use it, {advice}", error.detail())
}

fn why_card_is_missing(card: &DrmCard, avoided_rocr: bool) -> String {
    let address = &card.address;
    if avoided_rocr {
        format!(
            "auto passes over the GPU at {address}, which neither CUDA nor Vulkan shows; to try \
             the other APIs, name it with --device {address}"
        )
    } else {
        format!(
            "auto passes over the GPU at {address}, since none of the APIs that it tries shows it; \
             `vhost-user-vram devices` says what to install"
        )
    }
}

/// The best of devices that are listed fastest API first: each card once, and integrated GPUs only
/// if there is no other.
fn choose(devices: Vec<Info>) -> Vec<Info> {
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

#[cfg(test)]
mod tests {
    use super::*;

    type Listed = (Api, usize, Option<&'static str>, Class);

    /// What `auto` takes and says, if the devices in `broken` do not open.
    fn selected(devices: &[Listed], broken: &[&str]) -> Selection<String> {
        let info = |&(api, index, pci, class): &Listed| {
            let pci = pci.map(String::from);
            Info { api, index, pci, class, ..ram::info() }
        };
        let list = |api| Ok(devices.iter().map(info).filter(|info| info.api == api).collect());
        let open = |info: &Info| {
            let spec = info.spec().to_string();
            anyhow::ensure!(!broken.contains(&spec.as_str()), "it is broken");
            Ok(spec)
        };
        select_among(&Api::GPU, &[], list, open).unwrap()
    }

    const DESKTOP: [Listed; 5] = [
        (Api::Cuda, 0, Some("a"), Class::Discrete),
        (Api::Vulkan, 0, Some("b"), Class::Discrete),
        (Api::Vulkan, 1, Some("a"), Class::Discrete),
        (Api::Vulkan, 2, Some("c"), Class::Integrated),
        (Api::OpenCl, 0, None, Class::Discrete),
    ];

    #[test]
    fn auto_takes_each_card_once_through_its_fastest_api() {
        let selection = selected(&DESKTOP, &[]);
        assert_eq!(selection.devices, ["cuda:0", "vulkan:0"]);
        assert!(selection.passed_over.is_empty());
    }

    #[test]
    fn a_card_that_does_not_open_is_tried_through_its_next_api() {
        let selection = selected(&DESKTOP, &["cuda:0"]);
        assert_eq!(selection.devices, ["vulkan:0", "vulkan:1"]);
        assert_eq!(selection.passed_over, ["auto passes over cuda:0: it is broken"]);
        let discrete = ["cuda:0", "vulkan:0", "vulkan:1"];
        assert_eq!(selected(&DESKTOP, &discrete).devices, ["vulkan:2"]);
    }

    #[test]
    fn auto_names_a_card_that_only_opencl_shows_and_does_not_take_it() {
        let selection = selected(&[(Api::OpenCl, 0, Some("a"), Class::Discrete)], &[]);
        assert_eq!(selection.devices, ["ram"]);
        assert!(selection.passed_over[0].ends_with("--device opencl:0"));
    }

    #[test]
    fn auto_takes_an_integrated_gpu_before_ram_and_never_a_cpu_device() {
        let cpu = (Api::OpenCl, 0, None, Class::Host);
        let integrated = (Api::Vulkan, 0, None, Class::Integrated);
        assert_eq!(selected(&[integrated, cpu], &[]).devices, ["vulkan:0"]);
        assert_eq!(selected(&[cpu], &[]).devices, ["ram"]);
    }
}
