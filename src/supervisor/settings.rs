//! The daemon's own settings: where they come from, and how they are applied.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record_table::RecordTable;
use crate::api::link::{
    CONFIG_KEY, FIRST_DISKS_KEY, GRANTS_KEY, LEASE_KEY, METRICS_KEY, Manner, START_KEY,
};
use crate::api::{Changeable, DaemonRecord, fixed_settings};
use crate::config::Config;
use crate::records::Record;
use crate::server::broker::{add_lasting_grants, new_lasting_grants};
use crate::sys::process::{self, Role};
use crate::text::quote::shown;

pub const CONTROL_KEY: &str = "control";
const LAUNCH_KEY: &str = "parent/launch";
const APPLIED_KEY: &str = "parent/settings";

/// How the daemon was started. Every later release must read it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Launch {
    /// The settings of the command line.
    pub flags: Config,
    pub config_file: Option<PathBuf>,
    /// Where to try for a control socket in turn, if the settings name none.
    pub default_controls: Vec<PathBuf>,
    /// The path of the binary, where a package puts the next release.
    pub installed: PathBuf,
    /// How the daemon stops on a signal, which depends on what has started it.
    pub on_signal: Manner,
}

/// The settings that the parent has applied.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Applied {
    /// The socket's path, even if the settings name none.
    pub control: Option<PathBuf>,
    is_default_control: bool,
    pub has_control_group: bool,
    metrics: Option<String>,
    lock_memory: bool,
}

impl Applied {
    pub fn from_records(records: &RecordTable) -> Self {
        records.get(APPLIED_KEY).unwrap_or_default()
    }

    /// Applies one key of `config` after the other, and notes each once it is in force.
    fn update(&mut self, config: &Config, launch: &Launch, records: &RecordTable) -> Result<()> {
        if config.lock_memory {
            lock_memory(records)?;
        }
        self.lock_memory = config.lock_memory;
        if config.metrics != self.metrics {
            if let Some(address) = &config.metrics {
                let listener = std::net::TcpListener::bind(address).with_context(|| {
                    format!("cannot serve metrics at '{address}' (write it like 127.0.0.1:9477)")
                })?;
                records.put(METRICS_KEY, (), Some(listener.into()))?;
            } else {
                records.delete(METRICS_KEY);
            }
            self.metrics = config.metrics.clone();
        }
        match &config.control {
            Some(path) => {
                records.listen(CONTROL_KEY, Some(path), config.control_group.as_deref())?;
                self.control = Some(path.clone());
            }
            None if self.is_default_control => {}
            None => self.control = launch.open_default_control(records),
        }
        self.is_default_control = config.control.is_none();
        self.has_control_group = config.control_group.is_some();
        Ok(())
    }
}

/// Call it after an `exec` or a new start, which begin with no memory locked.
pub fn renew_memory_lock(records: &RecordTable) {
    if Applied::from_records(records).lock_memory {
        let _ = lock_memory(records).inspect_err(|error| log::error!("{error:#}"));
    }
}

fn lock_memory(records: &RecordTable) -> Result<()> {
    process::lock_memory(records.role())?;
    if records.role() == Role::Host {
        records.lock().map_memory_files();
    }
    Ok(())
}

impl Launch {
    pub fn from_records(records: &RecordTable) -> Result<Self> {
        records.get(LAUNCH_KEY).context("the last parent has left no settings")
    }

    pub fn persist(&self, records: &RecordTable) -> Result<()> {
        let flags = Config { disk: Vec::new(), ..self.flags.clone() };
        records.put(LAUNCH_KEY, Self { flags, ..self.clone() }, None)
    }

    /// Reads and checks the settings: those of the file, with the flags on top.
    pub fn read(&self) -> Result<(Config, DaemonRecord)> {
        let in_file = self.config_file.as_deref().map(Config::read).transpose()?;
        let flags = || self.flags.clone();
        let config = in_file.clone().map_or_else(flags, |in_file| in_file.overridden_by(flags()));
        config.validate()?;
        let record = DaemonRecord {
            seccomp: config.seccomp,
            lock_memory: config.lock_memory,
            is_transient: config.transient,
            config_file: self.config_file.clone(),
            fixed_in_file: in_file.as_ref().map(fixed_settings),
            park_to_flag: self.flags.park_to.clone(),
            sharing_flags: self.flags.sharing(),
            changeable: Changeable::of(&config),
            is_parent_replaced: true,
        };
        Ok((config, record))
    }

    /// Applies the daemon's own settings. After an error, each key is either old or new.
    pub fn apply(&self, config: &Config, new: &DaemonRecord, records: &RecordTable) -> Result<()> {
        // A file that no longer lists any disk does not change whom the daemon serves.
        let is_undecided = config.disk.is_empty() && !config.host_disks;
        ensure!(
            is_undecided || config.serves_host() == records.has(LEASE_KEY),
            "a daemon serves either VMs or the host, and cannot change that: start another"
        );
        let mut applied = Applied::from_records(records);
        let outcome = applied.update(config, self, records);
        records.put(APPLIED_KEY, &applied, None)?;
        outcome?;
        records.put(CONFIG_KEY, new, None)
    }

    /// Reads the config file again, and applies the keys that only the parent can apply. The other
    /// keys are for `reload`, and stay as they are in the record `old`.
    pub fn reconfigure(&self, old: &Value, records: &RecordTable) -> Result<()> {
        let Some(path) = &self.config_file else { return Ok(()) };
        // Reading a pipe again could take for ever.
        ensure!(path.is_file(), "{} is not an ordinary file", path.display());
        let (config, mut new) = self.read()?;
        new.changeable = serde_json::from_value(old["changeable"].clone())?;
        self.apply(&config, &new, records).with_context(|| path.display().to_string())
    }

    /// Nobody asked for this socket, so failing to open it never stops a start.
    fn open_default_control(&self, records: &RecordTable) -> Option<PathBuf> {
        records.delete(CONTROL_KEY);
        let mut errors = Vec::new();
        let found = self.default_controls.iter().find(|path| {
            records.listen(CONTROL_KEY, Some(path), None).map_err(|it| errors.push(it)).is_ok()
        });
        if let Some(error) = errors.first() {
            let advice = match found {
                Some(path) => format!("commands for this daemon need --control {}", shown(path)),
                None => "this daemon has no control socket: name one with --control".into(),
            };
            log::warn!("{error:#}. So {advice}");
        }
        found.cloned()
    }

    /// Has the next serving process make the disks of `config`, as at any start.
    pub fn ask_for_disks(&self, config: &Config, records: &RecordTable) -> Result<()> {
        if !records.has(GRANTS_KEY) {
            records.put(GRANTS_KEY, (), Some(new_lasting_grants()?.into()))?;
        }
        let grants = File::from(records.descriptor(GRANTS_KEY)?);
        add_lasting_grants(&grants, &config.disk, self.config_file.as_deref())?;
        records.delete(Changeable::KEY);
        records.delete(FIRST_DISKS_KEY);
        for (index, disk) in config.disk.iter().enumerate() {
            // Keys are sorted as text, and the disks are made in the file's order.
            records.put(&format!("{FIRST_DISKS_KEY}/{index:010}"), disk, None)?;
        }
        records.put(START_KEY, &config.control, None)
    }
}
