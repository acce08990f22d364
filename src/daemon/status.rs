//! What `status` reports. Fields may be added, and never removed or renamed.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::link::History;
use super::served::Served;
use super::server::Server;
use crate::blk::{Limits, QueueStats};
use crate::config::Seccomp;
use crate::device::Spec;
use crate::size::Size;
use crate::transfer::{Latencies, Pinning, Slot};
use crate::vhost::Client;
use crate::volume::Usage;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Status {
    pub version: String,
    /// Of the serving process.
    pub pid: u32,
    #[serde(flatten)]
    pub history: History,
    pub seccomp: Seccomp,
    pub disks: Vec<DiskStatus>,
    pub devices: Vec<DeviceStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskStatus {
    pub name: String,
    pub socket_path: Option<PathBuf>,
    pub size: u64,
    pub serial: String,
    pub read_only: bool,
    pub thin: bool,
    /// `auto` found no GPU.
    pub fell_back: bool,
    pub limits: Limits,
    pub pinned_bytes: u64,
    pub client: Option<Client>,
    pub homes: Vec<Home>,
    pub io: Io,
    /// Those that have ever had a request.
    pub queues: Vec<QueueStatus>,
}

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

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    pub index: usize,
    pub io: Io,
}

/// Counts since the serving process started.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Io {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
    pub discards: u64,
    pub discarded_bytes: u64,
    pub others: u64,
    pub errors: u64,
    #[serde(flatten)]
    pub latency: Percentiles,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Percentiles {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}

impl From<Latencies> for Percentiles {
    fn from(latencies: Latencies) -> Self {
        let [p50_ns, p99_ns, p999_ns] = [0.5, 0.99, 0.999].map(|it| latencies.percentile(it));
        Self { p50_ns, p99_ns, p999_ns }
    }
}

impl Percentiles {
    pub fn all(self) -> [u64; 3] {
        [self.p50_ns, self.p99_ns, self.p999_ns]
    }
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

impl Io {
    fn of(queues: &[QueueStats]) -> Self {
        let sum = |count: fn(&QueueStats) -> u64| queues.iter().map(count).sum();
        Self {
            reads: sum(|it| it.reads.requests.get()),
            read_bytes: sum(|it| it.reads.bytes.get()),
            writes: sum(|it| it.writes.requests.get()),
            written_bytes: sum(|it| it.writes.bytes.get()),
            discards: sum(|it| it.discards.requests.get()),
            discarded_bytes: sum(|it| it.discards.bytes.get()),
            others: sum(|it| it.others.requests.get()),
            errors: sum(|it| it.errors.get()),
            latency: Latencies::of(queues.iter().map(|it| &it.latencies)).into(),
        }
    }

    pub fn requests(&self) -> u64 {
        self.reads + self.writes + self.discards + self.others + self.errors
    }
}

fn pin_mode(slot: &Slot, pinning: &Pinning) -> String {
    if slot.traits.cpu == crate::device::CpuAccess::Always {
        "not needed".into()
    } else if pinning.limit == 0 {
        "staged (pinning is turned off)".into()
    } else if slot.traits.pin_from.is_none() {
        "staged (this device does not use guest memory in place)".into()
    } else if let Some(why) = pinning.refusal() {
        format!("some or all staged ({why})")
    } else {
        format!("pinned where busy, up to {}", Size(pinning.limit))
    }
}

impl Server {
    pub fn status(&self) -> Status {
        let disks: Vec<_> = self.all().iter().map(|disk| self.disk_status(disk)).collect();
        let device = |slot: &Slot| {
            let homes = disks.iter().flat_map(|disk| &disk.homes);
            let traffic = slot.traffic();
            DeviceStatus {
                device: slot.spec.clone(),
                name: slot.info.name.clone(),
                pci: slot.info.pci.clone(),
                total_bytes: slot.info.total,
                used_bytes: homes
                    .filter(|home| home.device == slot.spec)
                    .map(|home| home.bytes)
                    .sum(),
                failure: slot.failure().map(ToString::to_string),
                transfers: traffic.transfers,
                pinned_bytes: traffic.pinned_bytes,
                staged_bytes: traffic.staged_bytes,
                cpu_bytes: traffic.cpu_bytes,
                errors: traffic.errors,
                latency: traffic.latencies.into(),
            }
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            history: self.history.clone(),
            seccomp: self.seccomp,
            devices: self.pool.all().iter().map(|slot| device(slot)).collect(),
            disks,
        }
    }

    pub fn disk_status(&self, served: &Served) -> DiskStatus {
        let (backend, config, failed) = (&served.backend, &served.config, self.faults.failed());
        let home = |usage: Usage| {
            let slot = usage.slot.as_deref();
            let why = failed.get(&usage.device).map(|why| format!("none (failed: {why})"));
            Home {
                name: slot.map_or("not open".into(), |slot| slot.info.describe()),
                bytes: usage.bytes,
                lost_bytes: usage.lost_bytes,
                survives_crash: !served.connected && slot.is_some_and(|slot| slot.traits.exports),
                engine: why
                    .or(slot.map(|slot| slot.describe(backend.engine)))
                    .unwrap_or("none".into()),
                pin: slot.map_or("none".into(), |slot| pin_mode(slot, &backend.pinning)),
                device: usage.device,
            }
        };
        let homes: Vec<_> = backend.disk.volume.usage().into_iter().map(home).collect();
        let queues = backend.disk.queues.chunks(1).map(Io::of).enumerate();
        DiskStatus {
            name: backend.name.clone(),
            socket_path: config.socket_path.clone(),
            size: backend.disk.volume.size(),
            serial: backend.disk.serial.clone(),
            read_only: config.read_only,
            thin: config.thin,
            fell_back: config.device.iter().all(|it| it.device == Spec::Auto)
                && homes.iter().all(|it| it.device == Spec::RAM),
            limits: backend.disk.limiter.get(),
            pinned_bytes: backend.pinning.pinned(),
            client: backend.client.lock().clone(),
            homes,
            io: Io::of(&backend.disk.queues),
            queues: queues
                .filter(|(_, io)| io.requests() > 0)
                .map(|(index, io)| QueueStatus { index, io })
                .collect(),
        }
    }
}
