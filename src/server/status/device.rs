//! What `status` reports about devices.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::io::Percentiles;
use crate::device::{Class, CpuAccess, Engine, Spec};
use crate::store::Usage;
use crate::text::size::Size;
use crate::transfer::{CopyMethod, CopyMethodState, OpenDevice, Pinning, Verdict};

/// A disk's part on one device.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Home {
    pub device: Spec,
    pub name: String,
    pub bytes: u64,
    pub lost_bytes: u64,
    pub survives_crash: bool,
    pub engine: String,
    pub pin: String,
    /// What the user should know of this device: its cost, and any doubts.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// One way of moving data, and what became of its proof.
#[derive(Serialize, Deserialize)]
pub struct CopyMethodStatus {
    pub way: CopyMethod,
    pub state: CopyMethodState,
    pub used: bool,
    pub why: Option<String>,
}

/// What became of the proof of a GPU's code for compression.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CodecStatus {
    /// `None` if it has passed. Otherwise the CPU packs and unpacks.
    pub why_unused: Option<String>,
}

/// A device's work for all disks, since it was opened.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DeviceStatus {
    pub device: Spec,
    pub name: String,
    pub pci: Option<String>,
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub failure: Option<String>,
    pub transfers: u64,
    pub pinned_bytes: u64,
    pub staged_bytes: u64,
    pub cpu_bytes: u64,
    pub errors: u64,
    /// Of a sample of the transfers.
    #[serde(flatten)]
    pub latency: Percentiles,
    /// The driver's name and version.
    pub driver: Option<String>,
    /// Empty where the CPU does all the copying.
    #[serde(default)]
    pub ways: Vec<CopyMethodStatus>,
    #[serde(default)]
    pub proof_ns: u64,
    /// `None` until a compressed disk has wanted it, and on a device that has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub codec: Option<CodecStatus>,
    /// How much of the serving process's memory is in the card's own, where the driver tells.
    pub resident_bytes: Option<u64>,
    /// What no program uses, where the driver tells.
    pub free_bytes: Option<u64>,
    /// Whether the driver tells how much of the card is free.
    #[serde(default)]
    pub room_known: bool,
    pub idle_cost: Option<String>,
}

impl Home {
    /// `failure` says why the device is out of use.
    pub(super) fn of(
        usage: Usage,
        engine: Engine,
        pinning: &Pinning,
        failure: Option<&str>,
    ) -> Self {
        let open = usage.open.as_ref();
        let engine = match (failure, open) {
            (Some(why), _) => format!("none (failed: {why})"),
            (None, Some(device)) => device.describe(engine),
            (None, None) => "none".into(),
        };
        Self {
            name: open.map_or("not open".into(), |device| device.info.describe()),
            bytes: usage.bytes,
            lost_bytes: usage.lost_bytes,
            survives_crash: open.is_some_and(|device| device.traits.exports),
            engine,
            pin: open.map_or("none".into(), |device| pin_mode(device, pinning)),
            notes: open.map(notes).unwrap_or_default(),
            device: usage.device,
        }
    }
}

impl DeviceStatus {
    pub(super) fn of<'a>(device: &Arc<OpenDevice>, homes: impl Iterator<Item = &'a Home>) -> Self {
        let traffic = device.traffic();
        let free_bytes = device.recent_free_memory();
        let way = |verdict: &Verdict| CopyMethodStatus {
            way: verdict.way,
            state: verdict.state,
            used: device.ways().allows(verdict.way),
            why: verdict.why.clone(),
        };
        Self {
            device: device.spec.clone(),
            name: device.info.name.clone(),
            pci: device.info.pci.clone(),
            total_bytes: device.info.total,
            used_bytes: homes
                .filter(|home| home.device == device.spec)
                .map(|home| home.bytes)
                .sum(),
            failure: device.failure().map(ToString::to_string),
            transfers: traffic.transfers,
            pinned_bytes: traffic.pinned_bytes,
            staged_bytes: traffic.staged_bytes,
            cpu_bytes: traffic.cpu_bytes,
            errors: traffic.errors,
            latency: traffic.latencies.into(),
            driver: device.driver_version.clone(),
            ways: device.ways().verdicts().iter().map(way).collect(),
            proof_ns: device.proof_time().as_nanos() as u64,
            codec: device
                .codec_verdict()
                .map(|verdict| CodecStatus { why_unused: verdict.err().map(String::from) }),
            resident_bytes: device.resident_memory(),
            free_bytes,
            room_known: !device.room_is_unknown(),
            idle_cost: device.idle_cost(),
        }
    }
}

fn notes(device: &Arc<OpenDevice>) -> Vec<String> {
    let mut notes = Vec::from_iter(device.idle_cost().or_else(|| device.sleep_cost()));
    if device.info.class == Class::Discrete
        && device.recent_free_memory().is_none()
        && device.room_is_unknown()
    {
        let doubt = "The driver does not tell how much VRAM is free. If other programs need it, \
                     part of the disk may end up in host RAM";
        notes.push(doubt.into());
    }
    notes
}

fn pin_mode(device: &OpenDevice, pinning: &Pinning) -> String {
    if device.traits.cpu == CpuAccess::Always {
        "not needed".into()
    } else if pinning.limit == 0 {
        "staged (pinning is turned off)".into()
    } else if device.traits.pin_from.is_none() {
        let why =
            device.ways().verdict(CopyMethod::Pinned).and_then(|verdict| verdict.why.as_deref());
        format!("staged ({})", why.unwrap_or("this device does not use guest memory in place"))
    } else if let Some(why) = pinning.refusal() {
        format!("some or all staged ({why})")
    } else {
        format!("pinned where busy, up to {}", Size(pinning.limit))
    }
}
