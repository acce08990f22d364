//! The settings of the whole daemon.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::disk::DiskConfig;
use super::lenient;
use crate::device::Spec;
use crate::disk::Poll;
use crate::store::Share;
use crate::sys::cpus::CpuList;
use crate::sys::socket;
use crate::text::quote::quoted;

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
    /// Where `park` puts the data, such as file:/var/tmp [default: ram]
    #[arg(long, value_name = "SPEC")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub park_to: Option<Spec>,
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
        let groups: Vec<_> = groups.into_iter().collect();
        let common = groups.first().filter(|first| groups.iter().all(|group| group == *first));
        Self { socket_group: common.and_then(|group| (*group).clone()), ..Self::default() }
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
    /// Lets the daemon-wide `flags` override the file.
    pub fn overridden_by(self, flags: Config) -> Self {
        Self {
            control: flags.control.or(self.control),
            control_group: flags.control_group.or(self.control_group),
            park_to: flags.park_to.or(self.park_to),
            defaults: self.defaults,
            metrics: flags.metrics.or(self.metrics),
            seccomp: flags.seccomp.or(self.seccomp),
            lock_memory: flags.lock_memory || self.lock_memory,
            host_disks: flags.host_disks || self.host_disks,
            disk: self.disk,
        }
    }

    pub fn serves_host(&self) -> bool {
        self.host_disks || self.disk.first().is_some_and(|disk| disk.ublk)
    }

    /// What `add` fills in.
    pub fn defaults_for_new_disks(&self) -> Defaults {
        let groups = self.disk.iter().map(|disk| &disk.socket_group);
        self.defaults.clone().unwrap_or_else(|| Defaults::implied_by(groups))
    }

    /// Makes the daemon's own relative paths relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        self.control = self.control.take().map(|control| folder.join(control));
        if let Some(device) = &mut self.park_to {
            device.anchor(folder);
        }
        for share in self.defaults.iter_mut().flat_map(|defaults| &mut defaults.device) {
            share.device.anchor(folder);
        }
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.control_group.is_none() || self.control.is_some(),
            "--control-group needs --control, since the default socket is in a private folder"
        );
        if let Some(path) = &self.control {
            socket::check_path(path)?;
        }
        self.validate_changeable()
    }

    /// Checks what a running daemon can take from a file.
    pub fn validate_changeable(&self) -> Result<()> {
        if let Some(device) = self.park_to.as_ref().filter(|device| device.is_gpu()) {
            bail!("--park-to must be ram or file:DIR, not {device}");
        }
        let mut taken = Taken::default();
        for disk in &self.disk {
            let mut checked = disk
                .validate()
                .and_then(|()| disk.validate_for(self.serves_host()))
                .and_then(|()| taken.add(disk));
            if self.disk.len() > 1 {
                checked = checked.with_context(|| format!("disk {}", quoted(&disk.name())));
            }
            checked?;
        }
        Ok(())
    }
}

impl DiskConfig {
    /// Checks that the disk is of the kind that a daemon serves.
    pub fn validate_for(&self, daemon_serves_host: bool) -> Result<()> {
        ensure!(
            self.ublk || !daemon_serves_host,
            "a daemon of host disks (see --host-disks) has rights that no guest may come near: give \
             --ublk, or add a VM's disk to another daemon, such as the service vhost-user-vram"
        );
        ensure!(
            !self.ublk || daemon_serves_host,
            "a daemon of VMs' disks is kept from root and io_uring, which a host disk needs: give \
             --ublk disks a daemon of their own, such as the service vhost-user-vram-host, and name \
             it with --control"
        );
        let only_for_guests = [
            ("--socket-path", self.socket_path.is_some()),
            ("--socket-group", self.socket_group.is_some()),
            ("--wipe-on-disconnect", self.wipe_on_disconnect),
            ("--migratable", self.migratable),
        ];
        if let Some((flag, _)) = only_for_guests.iter().find(|(_, is_set)| *is_set && self.ublk) {
            bail!("{flag} is for a VM's disk: leave it out with --ublk");
        }
        let name = self.name();
        ensure!(
            !self.ublk || !matches!(name.as_str(), "." | ".."),
            "the name '{name}' cannot be that of a link in /dev: choose another"
        );
        Ok(())
    }
}

/// What no two disks may share. One file by two different paths is found when it is opened.
#[derive(Default)]
struct Taken<'a> {
    names: HashSet<String>,
    /// With the name of the disk that has each.
    sockets: HashMap<&'a PathBuf, String>,
    images: HashMap<&'a PathBuf, String>,
}

impl<'a> Taken<'a> {
    fn add(&mut self, disk: &'a DiskConfig) -> Result<()> {
        let name = disk.name();
        ensure!(
            self.names.insert(name.clone()),
            "there is a disk named '{name}' already: give this one another name"
        );
        if let Some(path) = &disk.socket_path
            && let Some(other) = self.sockets.insert(path, name.clone())
        {
            bail!("'{other}' has that socket already");
        }
        if let Some(path) = &disk.save_on_exit
            && let Some(other) = self.images.insert(path, name)
        {
            bail!("'{other}' is saved to that file already");
        }
        Ok(())
    }
}
