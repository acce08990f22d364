//! What `status` reports. Fields may be added, and never removed or renamed.

mod device;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::device::{DeviceStatus, Home};
use super::link::History;
use super::served::Served;
use super::server::Server;
use crate::config::Seccomp;
use crate::device::Spec;
use crate::disk::{Limits, QueueStats};
use crate::transfer::Latencies;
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

impl Server {
    pub fn status(&self) -> Status {
        let disks: Vec<_> = self.all().iter().map(|disk| self.disk_status(disk)).collect();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            history: self.history.clone(),
            seccomp: self.seccomp,
            devices: self
                .pool
                .all()
                .iter()
                .map(|device| DeviceStatus::of(device, &disks))
                .collect(),
            disks,
        }
    }

    pub fn disk_status(&self, served: &Served) -> DiskStatus {
        let disk = &served.disk;
        let failed = self.faults.failed();
        let home = |usage: Usage| {
            let failure = failed.get(&usage.device).map(String::as_str);
            Home::of(usage, disk.settings.engine, &disk.pinning, failure, true)
        };
        let homes: Vec<_> = disk.volume.usage().into_iter().map(home).collect();
        let queues = disk.queues.chunks(1).map(Io::of).enumerate();
        DiskStatus {
            name: disk.name().into(),
            socket_path: served.record.socket_path.clone(),
            size: disk.volume.size(),
            serial: disk.settings.serial.clone(),
            read_only: disk.settings.read_only,
            thin: disk.volume.is_thin(),
            fell_back: served.record.automatic_devices
                && homes.iter().all(|it| it.device == Spec::RAM),
            limits: disk.limiter.get(),
            pinned_bytes: disk.pinning.pinned(),
            client: served.backend.client(),
            homes,
            io: Io::of(&disk.queues),
            queues: queues
                .filter(|(_, io)| io.requests() > 0)
                .map(|(index, io)| QueueStatus { index, io })
                .collect(),
        }
    }
}
