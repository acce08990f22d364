//! Reads how full a card is, and whether a compute program is on it. That needs no context on the
//! card, so it works while we have left it.
//!
//! No driver sends an event when VRAM runs short, so the caller polls.

use std::fs::File;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use nvml_wrapper::Nvml;

use super::drm::{self, DrmCard, VramUsage};
use super::{Api, Spec, catalog};

const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
/// How the names of a daemon's processes begin.
const DAEMON_PREFIX: &str = "vram-";

pub struct Gauge {
    device: Spec,
    address: Option<String>,
    // Each of these has the card's device nodes open.
    nvml: Option<Box<Nvml>>,
    render_node: Option<File>,
}

impl Gauge {
    pub fn new(device: &Spec) -> Self {
        let address = catalog::address_of(device);
        Self { device: device.clone(), address, nvml: None, render_node: None }
    }

    fn card(&self) -> Option<DrmCard> {
        DrmCard::at(self.address.as_ref()?)
    }

    /// Whether the device is a stand-in that a test has given a gauge.
    pub fn is_simulated(&self) -> bool {
        self.simulated().is_some()
    }

    fn simulated(&self) -> Option<(VramUsage, bool)> {
        cfg_select! {
            feature = "test-hooks" => super::sim::read_gauge(&self.device),
            _ => None,
        }
    }

    /// A card that is asleep must not be read, since that may wake it.
    pub fn is_asleep(&self) -> bool {
        self.card().is_some_and(|card| card.is_asleep())
    }

    /// Whether frequent readings would keep the card from powering down.
    pub fn disturbs_sleep(&self) -> bool {
        self.card().is_some_and(|card| !card.is_amd() && card.sleeps_when_idle())
    }

    /// Closes the card's device nodes until the next reading.
    pub fn close(&mut self) {
        self.nvml = None;
        self.render_node = None;
    }

    pub fn vram(&mut self) -> Result<VramUsage> {
        if let Some((vram, _)) = self.simulated() {
            return Ok(vram);
        }
        let card = self.card();
        let hidden = "its driver tells that only to a process with CAP_PERFMON";
        match card.as_ref().and_then(|card| Some((card, card.driver()?))) {
            Some((card, "amdgpu")) => card.amdgpu_vram().context("sysfs has no figures for it"),
            Some((card, "xe")) => drm::xe_vram(self.render_node(card)?).context(hidden),
            Some((card, "i915")) => drm::i915_vram(self.render_node(card)?).context(hidden),
            // A container may have NVIDIA's driver, and not show the card in sysfs.
            Some((_, "nvidia")) | None => {
                let memory = self.through_nvml()?.memory_info().context("NVML")?;
                Ok(VramUsage { total: memory.total, free: memory.free })
            }
            Some((_, driver)) => bail!("it is bound to {driver}"),
        }
    }

    /// Whether a program other than a daemon like this one has started CUDA, OpenCL or ROCm.
    /// Intel's drivers do not tell. `is_open` says whether this process has a context on the card.
    pub fn has_compute_program(&mut self, is_open: bool) -> Result<bool> {
        if let Some((_, has_one)) = self.simulated() {
            return Ok(has_one);
        }
        let own = std::process::id();
        let (processes, is_own_listed) = match self.card().as_ref().and_then(DrmCard::driver) {
            Some("amdgpu") => {
                let processes = drm::rocm_processes();
                let is_own_listed = processes.contains(&own);
                (processes, is_own_listed)
            }
            Some("nvidia") | None => {
                let card = self.through_nvml()?;
                let computing = card.running_compute_processes().context("NVML")?;
                let drawing = card.running_graphics_processes().context("NVML")?;
                // Browsers and desktops are in both lists, and would keep us off the card for good.
                let only_computes = |pid: &u32| drawing.iter().all(|it| it.pid != *pid);
                let processes = computing.iter().map(|it| it.pid).filter(only_computes);
                (processes.collect(), computing.iter().any(|it| it.pid == own))
            }
            Some(_) => return Ok(false),
        };
        let strangers = processes.iter().filter(|&&pid| !is_daemon(pid)).count();
        // In a container the list may have the host's process ids, and one stranger is then us.
        let computes_too = is_open && !matches!(self.device, Spec::Index(Api::Vulkan, _));
        Ok(strangers > usize::from(computes_too && !is_own_listed))
    }

    fn render_node(&mut self, card: &DrmCard) -> Result<&File> {
        let node = self.render_node.take().map_or_else(|| card.open_render_node(), Ok)?;
        Ok(self.render_node.insert(node))
    }

    fn through_nvml(&mut self) -> Result<nvml_wrapper::Device<'_>> {
        let address = self.address.as_ref().context("it has no PCI address")?;
        let nvml = self.nvml.take().map_or_else(start_nvml, Ok)?;
        self.nvml.insert(nvml).device_by_pci_bus_id(address.as_str()).context("NVML")
    }
}

fn start_nvml() -> Result<Box<Nvml>> {
    /// NVML is started and shut down many times. This spares it being loaded anew for each.
    static LOADED: LazyLock<Option<libloading::Library>> = LazyLock::new(|| {
        // SAFETY: this is the library that `Nvml::init` loads too.
        unsafe { libloading::Library::new(NVML_LIBRARY) }.ok()
    });
    LOADED.as_ref().context("NVML does not load: install libnvidia-ml1")?;
    Ok(Nvml::init().context("NVML does not start")?.into())
}

fn is_daemon(pid: u32) -> bool {
    let name = std::fs::read_to_string(format!("/proc/{pid}/comm"));
    name.is_ok_and(|name| name.starts_with(DAEMON_PREFIX))
}
