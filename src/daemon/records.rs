//! The daemon's and each disk's settings, as they are stored between serving processes.
//!
//! They are apart from [`crate::config`], so that flags can change without touching what a running
//! daemon has stored.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{DiskConfig, PinMode, Seccomp};
use crate::device::{Engine, Spec};
use crate::disk::{Limits, Settings};
use crate::ledger::Record;
use crate::sys::cpus::CpuList;

/// What every serving process needs of the parent's settings. The parent may be of any release, so
/// other fields are ignored.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct DaemonRecord {
    pub seccomp: Option<Seccomp>,
    pub lock_memory: bool,
}

/// It is written last and deleted first, so a disk without it was being made or removed.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskRecord {
    pub settings: Settings,
    pub limits: Limits,
    /// `None` for the socket of `--fd`.
    pub socket_path: Option<PathBuf>,
    pub socket_group: Option<String>,
    pub save_on_exit: Option<PathBuf>,
    /// The program that added the disk. It can ask to remove only what it owns.
    pub owner: Option<String>,
    /// The user left the choice of devices to the daemon.
    pub automatic_devices: bool,
}

impl From<&DiskConfig> for DiskRecord {
    fn from(config: &DiskConfig) -> Self {
        let settings = Settings {
            name: config.name(),
            serial: config.serial(),
            block_size: config.block_size.0 as u32,
            read_only: config.read_only,
            queues: config.num_queues,
            engine: config.engine,
            pin_limit: if config.pin == PinMode::Never { 0 } else { config.pin_limit.0 },
            cpus: config.cpus.clone(),
            poll: config.poll,
            wipe_on_disconnect: config.wipe_on_disconnect,
        };
        Self {
            settings,
            limits: config.limits(),
            socket_path: config.socket_path.clone(),
            socket_group: config.socket_group.clone(),
            save_on_exit: config.save_on_exit.clone(),
            owner: None,
            automatic_devices: config.device.iter().all(|share| share.device == Spec::Auto),
        }
    }
}

/// Format 1 stored the flags as they were given.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Format1 {
    socket_path: Option<PathBuf>,
    socket_group: Option<String>,
    name: Option<String>,
    device: Vec<String>,
    num_queues: u16,
    block_size: u32,
    serial: Option<String>,
    read_only: bool,
    engine: Engine,
    pin: String,
    pin_limit: u64,
    save_on_exit: Option<PathBuf>,
    wipe_on_disconnect: bool,
    max_iops: u64,
    max_bandwidth: u64,
    cpus: Option<CpuList>,
}

impl Format1 {
    /// The rules of that release for the default name and serial, which a guest has seen.
    fn name_and_serial(&self) -> (String, String) {
        let unfit = |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c);
        let stem = self.socket_path.as_ref().and_then(|path| path.file_stem());
        let from_socket = stem.map(|stem| stem.to_string_lossy().replace(unfit, "_"));
        let name = self.name.clone().or(from_socket).unwrap_or("disk".into());
        let serial = self.serial.clone().unwrap_or(format!("vram-{name:.15}"));
        (name, serial)
    }
}

impl Record for DiskRecord {
    const KEY: &str = "config";

    fn from_format_1(value: Value) -> Result<Self> {
        let old: Format1 = serde_json::from_value(value)?;
        let (name, serial) = old.name_and_serial();
        let settings = Settings {
            name,
            serial,
            block_size: old.block_size,
            read_only: old.read_only,
            queues: old.num_queues,
            engine: old.engine,
            pin_limit: if old.pin == "never" { 0 } else { old.pin_limit },
            cpus: old.cpus,
            poll: None,
            wipe_on_disconnect: old.wipe_on_disconnect,
        };
        Ok(Self {
            settings,
            limits: Limits { iops: old.max_iops, bandwidth: old.max_bandwidth },
            socket_path: old.socket_path,
            socket_group: old.socket_group,
            save_on_exit: old.save_on_exit,
            owner: None,
            automatic_devices: old.device.iter().all(|share| share.starts_with("auto")),
        })
    }
}
