//! What `status` reports. Fields may be added, and never removed or renamed.

mod device;
mod io;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::confinement::{self, Landlock};
use super::contents::StartedFrom;
use super::front_end::BlockDevice;
use super::life::DiskLife;
use super::served::ServedDisk;
use super::server::Server;
use crate::api::link::History;
use crate::config::Seccomp;
use crate::device::Spec;
use crate::disk::Limits;
use crate::export::vhost::Client;
use crate::mirror::Standing;
use crate::store::{Compression, Usage};
use crate::transfer::Latencies;

pub use self::device::{CodecStatus, DeviceStatus, Home};
pub use self::io::{Io, Percentiles};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Status {
    pub version: String,
    /// Of the serving process.
    pub pid: u32,
    #[serde(flatten)]
    pub history: History,
    pub seccomp: Seccomp,
    #[serde(default)]
    pub landlock: Option<Landlock>,
    /// A signal has come, and the daemon ends once its guests have gone.
    #[serde(default)]
    pub stop_deferred: bool,
    pub disks: Vec<DiskStatus>,
    pub devices: Vec<DeviceStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskStatus {
    pub name: String,
    pub socket_path: Option<PathBuf>,
    /// Only a host disk has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_device: Option<BlockDevice>,
    pub size: u64,
    pub serial: String,
    pub read_only: bool,
    /// It takes memory as it is needed, as every compressed disk does.
    pub thin: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<u64>,
    /// Too little memory is set aside to rule out that a write finds no room.
    #[serde(default)]
    pub can_run_out: bool,
    /// `auto` found no GPU that it could use.
    pub fell_back: bool,
    pub limits: Limits,
    pub pinned_bytes: u64,
    pub client: Option<Client>,
    /// Its part in a live migration, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Standing>,
    /// Its `--save-on-exit` image, if it has started from one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_from: Option<StartedFrom>,
    pub homes: Vec<Home>,
    pub io: Io,
    /// Those that have ever had a request.
    pub queues: Vec<QueueStatus>,
    /// The requests so far by latency: the nanoseconds that they stayed under, and their number.
    /// The difference between two statuses gives the latencies of the time between.
    #[serde(default)]
    pub latency_buckets: Vec<(u64, u64)>,
    #[serde(flatten)]
    pub life: DiskLife,
}

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    pub index: usize,
    pub io: Io,
}

impl Server {
    pub fn status(&self) -> Status {
        let disks: Vec<_> = self.all().iter().map(|disk| self.disk_status(disk)).collect();
        let homes = || disks.iter().flat_map(|disk| &disk.homes);
        let open = self.pool.all();
        let devices = open.iter().map(|device| DeviceStatus::of(device, homes())).collect();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            history: self.history.clone(),
            seccomp: self.at_start.seccomp.unwrap_or_default(),
            stop_deferred: self.stop.lock().is_deferred(),
            landlock: confinement::landlock(),
            devices,
            disks,
        }
    }

    pub fn disk_status(&self, served: &ServedDisk) -> DiskStatus {
        let disk = &served.disk;
        let failed = self.faults.failed();
        let home = |usage: Usage| {
            let failure = failed.get(&usage.device).map(String::as_str);
            Home::of(usage, disk.settings.engine, &disk.pinning, failure)
        };
        let homes: Vec<_> = disk.store.usage().into_iter().map(home).collect();
        let queues = disk.queues.chunks(1).map(Io::of).enumerate();
        DiskStatus {
            name: disk.name().into(),
            socket_path: served.record.socket_path.clone(),
            block_device: served.backend.block_device(),
            size: disk.store.size(),
            serial: disk.settings.serial.clone(),
            read_only: disk.settings.read_only,
            thin: disk.store.is_thin(),
            compression: disk.store.compression(),
            memory_limit: disk.store.memory_limit(),
            can_run_out: disk.store.can_run_out(),
            fell_back: served.record.origin.is_automatic()
                && homes.iter().all(|it| it.device == Spec::RAM),
            limits: disk.limiter.get(),
            pinned_bytes: disk.pinning.pinned(),
            client: served.backend.client(),
            mirror: served.mirroring.standing(),
            started_from: served.exit_image.started_from(),
            homes,
            life: self.disk_life(served),
            io: Io::of(&disk.queues),
            latency_buckets: Latencies::of(disk.queues.iter().map(|it| &it.latencies)).buckets(),
            queues: queues
                .filter(|(_, io)| io.requests() > 0)
                .map(|(index, io)| QueueStatus { index, io })
                .collect(),
        }
    }
}
