//! What `status` reports about devices.

use serde::{Deserialize, Serialize};

use super::{DiskStatus, Percentiles};
use crate::device::{Engine, Spec};
use crate::size::Size;
use crate::transfer::{OpenDevice, Pinning};
use crate::volume::Usage;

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
}

impl Home {
    /// `failure` says why the device is out of use. A disk is `replaceable` if a new serving
    /// process could take it over.
    pub(super) fn of(
        usage: Usage,
        engine: Engine,
        pinning: &Pinning,
        failure: Option<&str>,
        replaceable: bool,
    ) -> Self {
        let open = usage.open.as_deref();
        let engine = match (failure, open) {
            (Some(why), _) => format!("none (failed: {why})"),
            (None, Some(device)) => device.describe(engine),
            (None, None) => "none".into(),
        };
        Self {
            name: open.map_or("not open".into(), |device| device.info.describe()),
            bytes: usage.bytes,
            lost_bytes: usage.lost_bytes,
            survives_crash: replaceable && open.is_some_and(|device| device.traits.exports),
            engine,
            pin: open.map_or("none".into(), |device| pin_mode(device, pinning)),
            device: usage.device,
        }
    }
}

impl DeviceStatus {
    pub(super) fn of(device: &OpenDevice, disks: &[DiskStatus]) -> Self {
        let homes = disks.iter().flat_map(|disk| &disk.homes);
        let traffic = device.traffic();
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
        }
    }
}

fn pin_mode(device: &OpenDevice, pinning: &Pinning) -> String {
    if device.traits.cpu == crate::device::CpuAccess::Always {
        "not needed".into()
    } else if pinning.limit == 0 {
        "staged (pinning is turned off)".into()
    } else if device.traits.pin_from.is_none() {
        "staged (this device does not use guest memory in place)".into()
    } else if let Some(why) = pinning.refusal() {
        format!("some or all staged ({why})")
    } else {
        format!("pinned where busy, up to {}", Size(pinning.limit))
    }
}
