//! The daemon's and each disk's settings, as they are stored between serving processes.
//!
//! They are apart from [`crate::config`], so that flags can change without touching what a running
//! daemon has stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Config, Defaults, DiskConfig, PinMode, Seccomp};
use crate::device::Spec;
use crate::disk::{Limits, Settings};
use crate::records::Record;
use crate::store::Share;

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
    pub fn new(shares: &[Share], stripe_size: u64, spill: Option<Spec>) -> Self {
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

impl Record for DiskRecord {
    const KEY: &str = "config";
}
