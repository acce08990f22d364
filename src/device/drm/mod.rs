//! What Linux's own GPU drivers tell of a card, and need from us, whichever API drives it.

mod leftovers;
mod render_node;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rustix::thread::CapabilitySet;

use super::{Class, Info};
use crate::text::size::Size;

pub use leftovers::wait_for_leftover_jobs;
pub use render_node::{VramUsage, amdgpu_vram_losses, i915_vram, xe_vram};

const PCI_DEVICES: &str = "sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
/// The PCI class of display controllers, which GPUs without outputs have too.
const DISPLAY_CLASS: &str = "0x03";
const RESAMPLES: usize = 4;

/// Tests show a made-up host in the folder that `VRAM_TEST_HOST` names.
pub fn host_path(path: &str) -> PathBuf {
    let made_up = std::env::var_os("VRAM_TEST_HOST").filter(|_| cfg!(feature = "test-hooks"));
    Path::new(&made_up.unwrap_or("/".into())).join(path)
}

/// The names in `folder`, or none if it cannot be read.
fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// A GPU as sysfs shows it.
#[derive(Clone)]
pub struct DrmCard {
    pub address: String,
    /// The kernel driver that is bound to it, such as `amdgpu`.
    driver: Option<String>,
    folder: PathBuf,
}

impl DrmCard {
    pub fn at(address: &str) -> Option<Self> {
        let folder = host_path(PCI_DEVICES).join(address);
        let link = fs::read_link(folder.join("driver")).ok();
        let driver = link.and_then(|link| Some(link.file_name()?.to_str()?.to_owned()));
        folder.exists().then(|| Self { address: address.into(), driver, folder })
    }

    /// The card behind a device that has memory of its own.
    pub fn behind(info: &Info) -> Option<Self> {
        Self::at(info.pci.as_ref().filter(|_| info.class == Class::Discrete)?)
    }

    /// The GPUs that some API should be able to show. Those that are passed through to a guest
    /// are left out, and so are the display chips of servers and virtual machines.
    pub fn all() -> Vec<Self> {
        let addresses = names_in(&host_path(PCI_DEVICES));
        let mut cards = Vec::from_iter(addresses.filter_map(|address| Self::at(&address)));
        cards.retain(|card| {
            matches!(card.driver(), Some("amdgpu" | "i915" | "xe" | "nouveau"))
                || card.expects_cuda()
        });
        cards.sort_by(|a, b| a.address.cmp(&b.address));
        cards
    }

    /// An attribute in sysfs, which `../` takes from the bridge that the card sits behind.
    pub fn attribute(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder.join(name)).ok()?.trim().to_owned())
    }

    pub fn driver(&self) -> Option<&str> {
        self.driver.as_deref()
    }

    pub fn is_amd(&self) -> bool {
        self.driver() == Some("amdgpu")
    }

    /// Whether it is an NVIDIA GPU with NVIDIA's driver or, as early in a boot, with none yet.
    pub fn expects_cuda(&self) -> bool {
        matches!(self.driver(), Some("nvidia") | None)
            && self.attribute("vendor").as_deref() == Some(NVIDIA)
            && self.attribute("class").is_some_and(|class| class.starts_with(DISPLAY_CLASS))
    }

    /// Whether Linux powers it down after a few idle seconds, and first moves all that it holds
    /// to host RAM.
    pub fn evicts_when_idle(&self) -> bool {
        matches!(self.driver(), Some("amdgpu" | "nouveau"))
            && self.attribute("power/control").as_deref() != Some("on")
    }

    /// Whether Linux has been powering it down between uses, as on a laptop.
    pub fn sleeps_when_idle(&self) -> bool {
        self.attribute("power/control").as_deref() == Some("auto")
            && self.attribute("power/runtime_suspended_time").is_some_and(|time| time != "0")
    }

    /// Whether it is powered down right now. Asking does not wake it.
    pub fn is_asleep(&self) -> bool {
        let status = self.attribute("power/runtime_status");
        matches!(status.as_deref(), Some("suspended" | "suspending"))
    }

    /// The command that ends [`Self::sleeps_when_idle`] until the next boot.
    pub fn command_to_stay_awake(&self) -> String {
        format!("echo on | sudo tee /{PCI_DEVICES}/{}/power/control", self.address)
    }

    /// How many resets have cost its VRAM the contents. `None` unless the driver counts them.
    pub fn vram_losses(&self) -> Option<u32> {
        if !self.is_amd() {
            return None;
        }
        amdgpu_vram_losses(&self.open_render_node().ok()?).ok()
    }

    pub fn open_render_node(&self) -> io::Result<File> {
        let name = names_in(&self.folder.join("drm")).find(|name| name.starts_with("renderD"));
        let name = name.ok_or_else(|| io::Error::other("it has no render node"))?;
        let path = host_path("dev/dri").join(name);
        File::open(&path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
    }

    /// How much of this process's memory is in the card's VRAM right now, if the driver tells.
    ///
    /// amdgpu leaves out the allocations that a submission has locked at that instant. So a figure
    /// below `expected` is checked a few times before it is believed.
    pub fn resident_bytes(&self, expected: u64) -> Option<u64> {
        let mut most = self.sample_resident_bytes()?;
        for _ in 0..RESAMPLES {
            if most < expected {
                most = most.max(self.sample_resident_bytes()?);
            }
        }
        Some(most)
    }

    fn sample_resident_bytes(&self) -> Option<u64> {
        let files = fs::read_dir(host_path("proc/self/fdinfo")).ok()?.flatten();
        let texts = files.filter_map(|file| fs::read_to_string(file.path()).ok());
        resident_vram(texts, &self.address)
    }

    /// The card's free memory, corrected where an API's own figure is known to be wrong.
    pub fn honest_free_memory(&self, from_api: Option<u64>) -> Option<u64> {
        match self.driver() {
            // ROCr counts only what compute programs use, and OpenCL nothing. sysfs counts all.
            Some("amdgpu") => {
                self.amdgpu_vram().map(|it| it.free).into_iter().chain(from_api).min()
            }
            // i915 calls all memory free unless the process may watch other processes.
            Some("i915") if !may_watch_others() => None,
            // So does an older xe, and only its own answer shows whether this is one.
            Some("xe") => {
                let free = xe_vram(&self.open_render_node().ok()?)?.free;
                Some(from_api.map_or(free, |from_api| from_api.min(free)))
            }
            _ => from_api,
        }
    }

    /// Reading these figures leaves the card asleep, and does not keep it awake.
    pub fn amdgpu_vram(&self) -> Option<VramUsage> {
        let number = |name| self.attribute(name)?.parse::<u64>().ok();
        let total = number("mem_info_vram_total")?;
        Some(VramUsage { total, free: total.saturating_sub(number("mem_info_vram_used")?) })
    }
}

/// The processes that have started ROCm, on any AMD GPU.
pub fn rocm_processes() -> Vec<u32> {
    names_in(&host_path("sys/class/kfd/kfd/proc")).filter_map(|pid| pid.parse().ok()).collect()
}

fn may_watch_others() -> bool {
    let enough = CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN;
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.intersects(enough))
}

/// Whether this process has one of NVIDIA's device nodes open, or a render node, or ROCr's node.
///
/// A driver's library keeps some nodes open from its first call to the end of the process. While it
/// does, Linux cannot hand the card to another driver, or unload the card's own.
pub fn has_gpu_node_open() -> bool {
    let prefixes = ["dev/nvidia", "dev/dri/", "dev/kfd"];
    let prefixes = prefixes.map(|prefix| host_path(prefix).to_string_lossy().into_owned());
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut files = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    files.any(|file| prefixes.iter().any(|prefix| file.to_string_lossy().starts_with(prefix)))
}

/// Keeps Linux from powering an idle card down, and moving the disk to host RAM, until dropped.
pub struct KeepAwake {
    _stop_on_drop: Sender<()>,
}

impl KeepAwake {
    /// The drivers suspend a card 5 s after its last ioctl, even if a node is open. The ioctls get
    /// a thread of their own, because they block while the card resets.
    pub fn start(card: &DrmCard) -> io::Result<Self> {
        let node = card.open_render_node()?;
        let (sender, stopped) = channel();
        crate::sys::spawn("keep-awake", move || {
            while stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                render_node::ping(&node);
            }
        })?;
        Ok(Self { _stop_on_drop: sender })
    }
}

/// What resident VRAM is called by amdgpu, amdgpu before Linux 6.13, i915 and xe.
const VRAM_KEYS: [&str; 4] =
    ["drm-resident-vram", "drm-memory-vram", "drm-resident-local0", "drm-resident-vram0"];

fn fdinfo_value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// The VRAM that the descriptors with these `fdinfo` texts hold on the card at `address`. `None`
/// if none of them says. Linux's `drm-usage-stats.rst` has the format.
fn resident_vram(texts: impl Iterator<Item = String>, address: &str) -> Option<u64> {
    // Duplicates of a descriptor show the same client, which must count once.
    let mut clients = HashMap::new();
    for text in texts.filter(|text| fdinfo_value(text, "drm-pdev") == Some(address)) {
        let size = |key: &&str| fdinfo_value(&text, key)?.parse::<Size>().ok();
        if let Some(client) = fdinfo_value(&text, "drm-client-id")
            && let Some(Size(vram)) = VRAM_KEYS.iter().find_map(size)
        {
            clients.insert(client.to_owned(), vram);
        }
    }
    clients.into_values().reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resident(clients: &[(&str, u32, &str)]) -> Option<u64> {
        let text = |(card, id, lines): &(&str, u32, &str)| {
            format!("pos:\t0\ndrm-client-id:\t{id}\ndrm-pdev:\t{card}\n{lines}\n")
        };
        resident_vram(clients.iter().map(text), "ours")
    }

    #[test]
    fn each_drivers_spelling_is_read() {
        for (lines, bytes) in [
            ("drm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t9 KiB", 2 << 20),
            ("drm-total-vram:\t9 MiB\ndrm-resident-vram:\t3 MiB\ndrm-memory-vram:\t9 KiB", 3 << 20),
            ("drm-resident-system0:\t9 MiB\ndrm-resident-local0:\t4 KiB", 4 << 10),
            ("drm-resident-vram0:\t0", 0),
        ] {
            assert_eq!(resident(&[("ours", 1, lines)]), Some(bytes), "{lines}");
        }
    }

    #[test]
    fn clients_of_the_card_count_once_each_and_silence_is_not_zero() {
        let one = "drm-memory-vram:\t1 KiB";
        let clients = [("ours", 1, one), ("ours", 1, one), ("ours", 2, one), ("other", 3, one)];
        assert_eq!(resident(&clients), Some(2048));
        assert_eq!(resident(&[("ours", 1, "drm-engine-gfx:\t5 ns"), ("other", 3, one)]), None);
    }
}
