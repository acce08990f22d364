//! The settings of the whole daemon.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::disk::DiskConfig;
use super::lenient;
use crate::quote::quoted;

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
    /// Open a control socket, for the owner alone
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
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
    #[arg(skip)]
    pub disk: Vec<DiskConfig>,
}

impl Config {
    /// Lets the daemon-wide `flags` override the file.
    pub fn overridden_by(self, flags: Config) -> Self {
        Self {
            control: flags.control.or(self.control),
            metrics: flags.metrics.or(self.metrics),
            seccomp: flags.seccomp.or(self.seccomp),
            lock_memory: flags.lock_memory || self.lock_memory,
            disk: self.disk,
        }
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(
            !self.disk.is_empty() || self.control.is_some(),
            "there is no [[disk]], and no control socket to add one by"
        );
        let mut taken = Taken::default();
        for disk in &self.disk {
            let mut checked = disk.validate().and_then(|()| taken.add(disk));
            if self.disk.len() > 1 {
                checked = checked.with_context(|| format!("disk {}", quoted(&disk.name())));
            }
            checked?;
        }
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
