//! Settings. One definition serves the flags, the config file and the control protocol.

mod disk;
mod file;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::disk::{DiskConfig, PinMode};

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
        for (index, disk) in self.disk.iter().enumerate() {
            let checked = disk.validate().and_then(|()| {
                self.disk[..index].iter().try_for_each(|other| disk.check_distinct(other))
            });
            if self.disk.len() == 1 {
                checked
            } else {
                checked.with_context(|| format!("disk '{}'", disk.name()))
            }?;
        }
        Ok(())
    }
}
