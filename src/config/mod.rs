//! Settings as users type them. One definition serves flags, the config file and control requests.
//!
//! `disk.rs` has the settings of one disk, `file.rs` reads the config file, and `check.rs` compares
//! the settings with the host.

mod check;
mod disk;
mod file;
pub mod lenient;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::device::Spec;
use crate::disk::Poll;
use crate::sharing::SharingSettings;
use crate::store::Share;
use crate::sys::host::CpuList;
use crate::sys::socket;
use crate::text::quote::{quoted, shown};
use crate::text::size::Size;

pub use self::disk::{DiskConfig, PinMode, fit_for_name, is_named_as_swap};
pub use self::file::read_toml;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Seccomp {
    /// Refuse system calls that serving does not need
    #[default]
    On,
    /// Allow them, and have the kernel log each
    Log,
    Off,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[command(next_help_heading = "Daemon")]
pub struct Config {
    /// Where to open the control socket [default: $VHOST_USER_VRAM_CONTROL, or in the user's
    /// runtime folder]
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
    /// Let this group look, park and unpark, and nothing else
    #[arg(long, value_name = "GROUP")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_group: Option<String>,
    /// Where data goes when it leaves a card: ram or file:DIR [default: RAM while there is plenty,
    /// then the state folder]
    #[arg(long, value_name = "SPEC")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub park_to: Option<Spec>,
    /// Move data off a card, to keep this much free once another program grows; 0 turns that off
    /// [default: an eighth of the card, from 512M to 4G]
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_free: Option<Size>,
    /// The most that all disks together hold on each card; 0 is no limit
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vram_limit: Option<Size>,
    /// Leave a card for as long as a CUDA, OpenCL or ROCm program is on it
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub yield_to_compute: bool,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9477
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<String>,
    /// The serving process's system call filter [default: on]
    #[arg(long, value_name = "MODE")]
    pub seccomp: Option<Seccomp>,
    /// Keep the daemon's own memory from being swapped; guests' memory is not locked
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch")]
    pub lock_memory: bool,
    /// Serve disks to this host, and none to VMs; a first disk with --ublk implies it
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub host_disks: bool,

    /// For `run`: start with no disk, and end whenever there is none
    #[arg(long, hide = true, conflicts_with_all = ["config", "DiskConfig"])]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub transient: bool,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Defaults>,
    #[arg(skip)]
    pub disk: Vec<DiskConfig>,
}

/// What a disk gets if it does not say otherwise, whether it is in the file or is added later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Defaults {
    pub socket_group: Option<String>,
    #[serde(deserialize_with = "lenient::one_or_many")]
    pub device: Vec<Share>,
    pub cpus: Option<CpuList>,
    pub poll: Option<Poll>,
}

impl Defaults {
    /// For a daemon that states none: the socket group that all of its first disks have.
    pub fn implied_by<'a>(groups: impl IntoIterator<Item = &'a Option<String>>) -> Self {
        let common = groups.into_iter().all_equal_value().ok();
        Self { socket_group: common.cloned().flatten(), ..Self::default() }
    }

    pub fn apply(&self, disk: &mut DiskConfig) {
        if !disk.ublk {
            disk.socket_group = disk.socket_group.take().or(self.socket_group.clone());
        }
        disk.cpus = disk.cpus.take().or(self.cpus.clone());
        disk.poll = disk.poll.or(self.poll);
        if disk.device.is_empty() {
            disk.device = self.device.clone();
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_from(File::open(path).with_context(|| shown(path))?, path)
    }

    /// Reads a file that was opened at `path`. Relative paths in it are relative to its folder.
    pub fn read_from(file: File, path: &Path) -> Result<Self> {
        let mut config: Self = read_toml(file).with_context(|| shown(path))?;
        let absolute = std::path::absolute(path).with_context(|| shown(path))?;
        let folder = absolute.parent().unwrap_or(&absolute);
        config.anchor(folder);
        for (number, disk) in (1..).zip(&mut config.disk) {
            disk.anchor(folder);
            let which = || format!("{}: [[disk]] number {number}", shown(path));
            disk.choose_socket(config.control.as_deref()).with_context(which)?;
            config.defaults.iter().for_each(|defaults| defaults.apply(disk));
        }
        Ok(config)
    }

    /// Lets the daemon-wide `flags` override the file.
    pub fn overridden_by(self, flags: Config) -> Self {
        Self {
            control: flags.control.or(self.control),
            control_group: flags.control_group.or(self.control_group),
            park_to: flags.park_to.or(self.park_to),
            keep_free: flags.keep_free.or(self.keep_free),
            vram_limit: flags.vram_limit.or(self.vram_limit),
            yield_to_compute: flags.yield_to_compute || self.yield_to_compute,
            metrics: flags.metrics.or(self.metrics),
            seccomp: flags.seccomp.or(self.seccomp),
            lock_memory: flags.lock_memory || self.lock_memory,
            host_disks: flags.host_disks || self.host_disks,
            ..self
        }
    }

    pub fn sharing(&self) -> SharingSettings {
        let yield_to_compute = self.yield_to_compute.then_some(true);
        SharingSettings { keep_free: self.keep_free, vram_limit: self.vram_limit, yield_to_compute }
    }

    pub fn serves_host(&self) -> bool {
        self.host_disks || self.disk.first().is_some_and(|disk| disk.ublk)
    }

    /// Makes the daemon's own relative paths relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        self.control = self.control.take().map(|control| folder.join(control));
        let shares = self.defaults.iter_mut().flat_map(|defaults| &mut defaults.device);
        for device in shares.map(|share| &mut share.device).chain(&mut self.park_to) {
            device.anchor(folder);
        }
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.control_group.is_none() || self.control.is_some(),
            "--control-group needs --control, since the default socket is in a private folder"
        );
        self.control.as_deref().map(socket::check_path).transpose()?;
        self.validate_changeable()
    }

    /// Checks what a running daemon can take from a file.
    pub fn validate_changeable(&self) -> Result<()> {
        if let Some(device) = self.park_to.as_ref().filter(|device| device.is_gpu()) {
            bail!("--park-to must be ram or file:DIR, not {device}");
        }
        self.sharing().validate()?;
        // The maps say which disk has each path. Two paths to one file are found when it is opened.
        let (mut names, mut sockets, mut images) = (HashSet::new(), HashMap::new(), HashMap::new());
        let mut check = |disk: &DiskConfig, name: &str| {
            disk.validate()?;
            disk.validate_for(self.serves_host())?;
            let is_new = names.insert(name.to_owned());
            ensure!(is_new, "there is a disk named '{name}' already: give this one another name");
            let (socket, image) = (disk.socket_path.clone(), disk.save_on_exit.clone());
            if let Some(other) = socket.and_then(|path| sockets.insert(path, name.to_owned())) {
                bail!("'{other}' has that socket already");
            }
            if let Some(other) = image.and_then(|path| images.insert(path, name.to_owned())) {
                bail!("'{other}' is saved to that file already");
            }
            Ok(())
        };
        if let [only] = &self.disk[..] {
            return check(only, &only.name());
        }
        self.disk.iter().try_for_each(|it| check(it, &it.name()).with_context(|| label(it)))
    }
}

fn label(disk: &DiskConfig) -> String {
    format!("disk {}", quoted(&disk.name()))
}
