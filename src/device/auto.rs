//! Which devices `auto` takes, and what it says of those that it passes over.

use super::drm::Card;
use super::{Api, Class, Error, ErrorKind, Info, Result, ram};
use crate::sys::test_switch;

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
pub fn select<T>(
    apis: &[Api],
    cards: &[Card],
    mut list: impl FnMut(Api) -> Result<Vec<Info>>,
    mut open: impl FnMut(&Info) -> anyhow::Result<T>,
) -> anyhow::Result<Selection<T>> {
    // Merely listing HSA's devices starts ROCr, which may end the process when any AMD GPU is
    // reset, even one that the process does not use. So beside such a GPU it is the last resort.
    let avoids_rocr = cards.iter().any(Card::is_amd) && !test_switch::on("always-start-rocr");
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
                && (is_installed(error) || cards.iter().any(Card::expects_cuda))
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

fn is_installed(error: &Error) -> bool {
    error.kind != ErrorKind::Unsupported
}

pub fn why_cuda_is_missing(error: &Error) -> String {
    let advice = if is_installed(error) {
        "at boot, run `nvidia-modprobe -u -c 0` or nvidia-persistenced before this daemon"
    } else {
        "install NVIDIA's driver (libcuda1)"
    };
    format!("CUDA is passed over: {}; to use it, {advice}", error.detail())
}

fn why_card_is_missing(card: &Card, avoided_rocr: bool) -> String {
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
        select(&Api::GPU, &[], list, open).unwrap()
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
