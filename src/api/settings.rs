//! The daemon's and each disk's settings, checked and with their defaults filled in.
//!
//! These are stored between serving processes. They are separate from [`crate::config`], so that
//! flags can change without touching what a running daemon has stored.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Config, Defaults, DiskConfig, PinMode, Seccomp};
use crate::device::Spec;
use crate::disk::{Limits, Process, Settings};
use crate::records::Record;
use crate::sharing::SharingSettings;

/// What the parent was started with. It may be of any release, so unknown fields are ignored.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct DaemonRecord {
    pub seccomp: Option<Seccomp>,
    pub lock_memory: bool,
    pub is_transient: bool,
    pub config_file: Option<PathBuf>,
    /// The [`fixed_settings`] of that file, when the parent read it.
    pub fixed_in_file: Option<BTreeMap<String, Value>>,
    /// Flags override the file, also when the file is read again.
    pub park_to_flag: Option<Spec>,
    pub sharing_flags: SharingSettings,
    pub changeable: Changeable,
    /// A `restart` replaces the parent too, which then reads its own settings again.
    pub is_parent_replaced: bool,
}

/// The daemon's settings that `reload` cannot change, by their keys in the config file.
pub fn fixed_settings(config: &Config) -> BTreeMap<String, Value> {
    BTreeMap::from([
        ("control".into(), json!(config.control)),
        ("control-group".into(), json!(config.control_group)),
        ("metrics".into(), json!(config.metrics)),
        ("seccomp".into(), json!(config.seccomp.unwrap_or_default())),
        ("host-disks".into(), json!(config.host_disks)),
        ("lock-memory".into(), json!(config.lock_memory)),
    ])
}

/// The daemon's settings that `reload` can change.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Changeable {
    pub defaults: Defaults,
    pub park_to: Option<Spec>,
    #[serde(default)]
    pub sharing: SharingSettings,
}

impl Changeable {
    pub fn of(config: &Config) -> Self {
        let implied = || Defaults::implied_by(config.disk.iter().map(|disk| &disk.socket_group));
        let defaults = config.defaults.clone().unwrap_or_else(implied);
        Self { defaults, park_to: config.park_to.clone(), sharing: config.sharing() }
    }
}

impl Record for Changeable {
    const KEY: &str = "reloaded";
}

/// One disk's settings. This record is written last and deleted first, so a disk that lacks it was
/// being made or removed.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskSpec {
    pub settings: Settings,
    pub limits: Limits,
    /// `None` for the socket of `--fd`.
    pub socket_path: Option<PathBuf>,
    pub socket_group: Option<String>,
    pub save_on_exit: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backing: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<PathBuf>,
    /// The program that added the disk. It can ask to remove only what it owns.
    pub owner: Option<String>,
    /// The disk is removed once this process has ended, and no guest needs the data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends_with: Option<Process>,
    #[serde(rename = "origin")]
    pub layout: RequestedLayout,
}

impl Record for DiskSpec {
    const KEY: &str = "config";
}

/// Where the user asked for the disk to be. The store's own records say where it is.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RequestedLayout {
    pub devices: Vec<Spec>,
    pub stripe_size: u64,
    pub spill: Option<Spec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recompress_after: Option<u32>,
}

impl DiskSpec {
    /// `config` has passed [`DiskConfig::validate`].
    pub fn of(config: &DiskConfig) -> Self {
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
        let layout = RequestedLayout {
            devices: config.shares().into_iter().map(|share| share.device).collect(),
            stripe_size: config.stripe_size.0,
            spill: config.spill.clone(),
            recompress_after: config.recompress_after,
        };
        Self {
            settings,
            limits: Limits { iops: config.max_iops, bandwidth: config.max_bandwidth.0 },
            socket_path: config.socket_path.clone(),
            socket_group: config.socket_group.clone(),
            save_on_exit: config.save_on_exit.clone(),
            backing: config.backing.clone(),
            base: config.base.clone(),
            owner: None,
            ends_with: None,
            layout,
        }
    }
}
