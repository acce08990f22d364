//! What `status` reports. Fields may be added, and never removed or renamed.

use std::fmt;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::link::History;
use crate::config::Seccomp;
use crate::device::Spec;
use crate::disk::Limits;
use crate::export::BlockDevice;
use crate::export::vhost::Client;
use crate::mirror::MirrorStatus;
use crate::sharing::CardStatus;
use crate::store::{CacheStatus, Compression};
use crate::text::quote::shown;
use crate::transfer::{CopyMethod, CopyMethodState, Latencies};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Status {
    pub version: String,
    /// Of the serving process.
    pub pid: u32,
    #[serde(flatten)]
    pub history: History,
    pub seccomp: Seccomp,
    pub landlock: Option<Landlock>,
    /// A signal has come, and the daemon ends once its guests have gone.
    #[serde(default)]
    pub stop_deferred: bool,
    pub disks: Vec<DiskStatus>,
    pub devices: Vec<DeviceStatus>,
    /// The cards that hold data, or that data is to return to.
    #[serde(default)]
    pub cards: Vec<CardStatus>,
}

/// Whether the serving process has given up file access, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Landlock {
    On,
    NotInKernel,
    /// The parent is too old to keep the broker's grants from the serving process.
    OldParent,
    /// Landlock would hide which processes have a host disk open.
    HostDisks,
    /// A process that can fork can pass for the operator, and name any file.
    NoSeccomp,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskStatus {
    pub name: String,
    pub socket_path: Option<PathBuf>,
    /// Only a host disk has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_device: Option<BlockDevice>,
    pub size: u64,
    pub serial: String,
    pub read_only: bool,
    /// It takes memory as it is needed, as every compressed disk does.
    pub thin: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backing: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<PathBuf>,
    /// The cache of either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<MirrorStatus>,
    /// Its `--save-on-exit` image, if it has started from one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_from: Option<StartedFrom>,
    pub homes: Vec<DiskPart>,
    /// Like `homes`, for its cache.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cache_homes: Vec<DiskPart>,
    pub io: IoCounts,
    /// The queues that have ever had a request.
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
    pub io: IoCounts,
}

/// A disk's place in the daemon: who made it, and what keeps it parked.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct DiskLife {
    /// The program that added the disk and manages it, such as a VM's hook.
    pub owner: Option<String>,
    /// The names of the park requests that cover the disk.
    pub holds: Vec<String>,
    pub parked_bytes: u64,
    /// How often this serving process has refused a guest whose data is not on the disk.
    pub refused_guests: u64,
}

/// The saved image that a disk has started from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct StartedFrom {
    pub path: PathBuf,
    /// In seconds since 1970.
    pub saved_at: u64,
    /// The daemon that last had the disk was killed, so later writes are missing.
    pub is_stale: bool,
}

impl fmt::Display for StartedFrom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let age = match now.saturating_sub(self.saved_at) {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} minutes", seconds / 60),
            seconds @ ..172_800 => format!("{} hours", seconds / 3600),
            seconds => format!("{} days", seconds / 86_400),
        };
        write!(f, "{}, saved {age} ago", shown(&self.path))?;
        if self.is_stale {
            f.write_str(
                ". It is STALE: the last daemon ended without saving, so later writes are lost",
            )?;
        }
        Ok(())
    }
}

/// Counts since the serving process started.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct IoCounts {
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

impl IoCounts {
    pub fn requests(&self) -> u64 {
        self.reads + self.writes + self.discards + self.others + self.errors
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Percentiles {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}

impl Percentiles {
    pub fn of(latencies: &Latencies) -> Self {
        let [p50_ns, p99_ns, p999_ns] = [0.5, 0.99, 0.999].map(|it| latencies.percentile(it));
        Self { p50_ns, p99_ns, p999_ns }
    }

    pub fn all(self) -> [u64; 3] {
        [self.p50_ns, self.p99_ns, self.p999_ns]
    }
}

/// A disk's part on one device.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskPart {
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

/// A copy method, and the result of its self-test.
#[derive(Serialize, Deserialize)]
pub struct CopyMethodStatus {
    #[serde(rename = "way")]
    pub method: CopyMethod,
    pub state: CopyMethodState,
    pub used: bool,
    pub why: Option<String>,
}

/// The result of the self-test of a GPU's code for compression.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CodecStatus {
    /// `None` if it has passed. Otherwise the CPU compresses and decompresses.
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
    /// The same sample, as in [`DiskStatus::latency_buckets`]. Only the metrics show it.
    #[serde(skip)]
    pub latency_buckets: Vec<(u64, u64)>,
    /// The driver's name and version.
    pub driver: Option<String>,
    /// Empty where the CPU does all the copying.
    #[serde(default, rename = "ways")]
    pub methods: Vec<CopyMethodStatus>,
    #[serde(default)]
    pub proof_ns: u64,
    /// `None` until a compressed disk has wanted it, and on a device that has none.
    #[serde(skip_serializing_if = "Option::is_none")]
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
