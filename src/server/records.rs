//! The daemon's and each disk's settings, as they are stored between serving processes.
//!
//! They are apart from [`crate::config`], so that flags can change without touching what a running
//! daemon has stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Config, Defaults, DiskConfig, PinMode, Seccomp, is_marked_as_swap};
use crate::device::{Engine, Spec};
use crate::disk::{Limits, Settings};
use crate::records::Record;
use crate::store::Share;
use crate::sys::cpus::CpuList;

/// What the parent was started with. It may be of any release, so unknown fields are ignored.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct DaemonRecord {
    pub seccomp: Option<Seccomp>,
    pub lock_memory: bool,
    pub config_file: Option<PathBuf>,
    /// What that file said then of the settings that only a start can change.
    pub fixed_in_file: Option<FixedSettings>,
    /// A flag overrides the file, also when the file is read again.
    pub park_to_flag: Option<Spec>,
    pub changeable: Option<Changeable>,
    /// A `restart` replaces the parent too, which then reads its own settings again.
    pub is_parent_replaced: bool,
    /// A parent of format 1 has its first disks here, and only the first two fields.
    #[serde(skip_serializing)]
    disk: Vec<FirstDisk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct FirstDisk {
    socket_group: Option<String>,
}

/// By their keys in the config file.
pub type FixedSettings = BTreeMap<String, Value>;

pub fn fixed_settings(config: &Config) -> FixedSettings {
    let settings = [
        ("control", json!(config.control)),
        ("control-group", json!(config.control_group)),
        ("metrics", json!(config.metrics)),
        ("seccomp", json!(config.seccomp.unwrap_or_default())),
        ("host-disks", json!(config.host_disks)),
        ("lock-memory", json!(config.lock_memory)),
    ];
    settings.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

impl DaemonRecord {
    /// `config` is what is in force: the `file`, if there is one, with the flags on top.
    pub fn new(
        config: &Config,
        file: Option<(&Path, &Config)>,
        park_to_flag: Option<Spec>,
    ) -> Self {
        Self {
            seccomp: config.seccomp,
            lock_memory: config.lock_memory,
            config_file: file.map(|(path, _)| path.into()),
            fixed_in_file: file.map(|(_, file)| fixed_settings(file)),
            park_to_flag,
            changeable: Some(Changeable::from(config)),
            is_parent_replaced: true,
            disk: Vec::new(),
        }
    }

    pub fn changeable_at_start(&self) -> Changeable {
        let groups = self.disk.iter().map(|disk| &disk.socket_group);
        let implied = || Changeable { defaults: Defaults::implied_by(groups), park_to: None };
        self.changeable.clone().unwrap_or_else(implied)
    }
}

/// The daemon's settings that `reload` can change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Changeable {
    pub defaults: Defaults,
    pub park_to: Option<Spec>,
}

impl From<&Config> for Changeable {
    fn from(config: &Config) -> Self {
        Self { defaults: config.defaults_for_new_disks(), park_to: config.park_to.clone() }
    }
}

impl Record for Changeable {
    const KEY: &str = "reloaded";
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
    pub origin: Origin,
}

/// What the user asked for when the disk was made. The volume's own records say what is.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Origin {
    pub devices: Vec<Spec>,
    pub stripe_size: u64,
    pub spill: Option<Spec>,
}

impl Origin {
    fn new(shares: &[Share], stripe_size: u64, spill: Option<Spec>) -> Self {
        let mut devices: Vec<_> = shares.iter().map(|share| share.device.clone()).collect();
        if devices.is_empty() {
            devices.push(Spec::Auto);
        }
        Self { devices, stripe_size, spill }
    }

    pub fn is_automatic(&self) -> bool {
        self.devices.iter().all(|device| *device == Spec::Auto)
    }
}

impl From<&DiskConfig> for DiskRecord {
    fn from(config: &DiskConfig) -> Self {
        let settings = Settings {
            name: config.name(),
            serial: config.serial(),
            block_size: config.block_size() as u32,
            read_only: config.read_only,
            queues: config.num_queues,
            engine: config.engine,
            pin_limit: if config.pin == PinMode::Never { 0 } else { config.pin_limit.0 },
            cpus: config.cpus.clone(),
            poll: config.poll,
            wipe_on_disconnect: config.wipe_on_disconnect,
            migratable: config.migratable,
            ublk: config.ublk,
            is_swap: config.is_swap(),
            is_saved_on_exit: config.save_on_exit.is_some(),
        };
        Self {
            settings,
            limits: config.limits(),
            socket_path: config.socket_path.clone(),
            socket_group: config.socket_group.clone(),
            save_on_exit: config.save_on_exit.clone(),
            owner: None,
            origin: Origin::new(&config.device, config.stripe_size.0, config.spill.clone()),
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
    device: Vec<Share>,
    stripe_size: u64,
    spill: Option<Spec>,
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
            migratable: false,
            ublk: false,
            is_swap: false,
            is_saved_on_exit: false,
        };
        let record = Self {
            settings,
            limits: Limits { iops: old.max_iops, bandwidth: old.max_bandwidth },
            socket_path: old.socket_path,
            socket_group: old.socket_group,
            save_on_exit: old.save_on_exit,
            owner: None,
            origin: Origin::new(&old.device, old.stripe_size, old.spill),
        };
        Ok(record.with_settings_of_format_3())
    }

    fn from_format_2(value: Value) -> Result<Self> {
        Ok(serde_json::from_value::<Self>(value)?.with_settings_of_format_3())
    }
}

impl DiskRecord {
    fn with_settings_of_format_3(mut self) -> Self {
        let settings = &mut self.settings;
        settings.is_saved_on_exit = self.save_on_exit.is_some();
        settings.is_swap =
            is_marked_as_swap(&settings.name, &settings.serial, settings.is_saved_on_exit);
        self
    }
}
