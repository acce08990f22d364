//! The daemon's own settings: where they come from, and putting them into force.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::store::RecordTable;
use crate::api::link::{
    CONFIG_KEY, FIRST_DISKS_KEY, GRANTS_KEY, LEASE_KEY, METRICS_KEY, Manner, START_KEY,
};
use crate::config::Config;
use crate::records::Record;
use crate::server::broker::{add_lasting_grants, new_lasting_grants};
use crate::server::records::{Changeable, DaemonRecord};
use crate::sys::process::{self, Role};
use crate::text::quote::shown;

pub const CONTROL_KEY: &str = "control";
const LAUNCH_KEY: &str = "parent/launch";
const IN_FORCE_KEY: &str = "parent/settings";

/// How the daemon was started. Every later release must read it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Launch {
    /// The settings of the command line.
    pub flags: Config,
    pub config_file: Option<PathBuf>,
    /// Where to try for a control socket in turn, if the settings name none.
    pub default_controls: Vec<PathBuf>,
    /// The path of the binary, where a package puts the next.
    pub installed: PathBuf,
    /// What a signal means where the daemon runs.
    pub on_signal: Manner,
}

/// What the parent has put into force.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct InForce {
    /// The socket's path, even if the settings name none.
    pub control: Option<PathBuf>,
    is_default_control: bool,
    pub has_control_group: bool,
    metrics: Option<String>,
    lock_memory: bool,
}

impl InForce {
    pub fn of(store: &RecordTable) -> Self {
        store.get(IN_FORCE_KEY).unwrap_or_default()
    }

    /// A new program starts with no memory locked.
    pub fn renew_memory_lock(&self, store: &RecordTable) -> Result<()> {
        if self.lock_memory { lock_memory(store) } else { Ok(()) }
    }
}

fn lock_memory(store: &RecordTable) -> Result<()> {
    if !store.has(LEASE_KEY) {
        return process::lock_memory(Role::Guests);
    }
    process::lock_memory(Role::Host)?;
    store.map_memory_files();
    Ok(())
}

impl Launch {
    pub fn of(store: &RecordTable) -> Result<Self> {
        store.get(LAUNCH_KEY).context("the last parent has left no settings")
    }

    pub fn record(&self, store: &RecordTable) -> Result<()> {
        let flags = Config { disk: Vec::new(), ..self.flags.clone() };
        store.put(LAUNCH_KEY, Self { flags, ..self.clone() }, None)
    }

    /// Reads and checks the settings: those of the file, with the flags on top.
    pub fn read(&self) -> Result<(Config, DaemonRecord)> {
        let park_to_flag = self.flags.park_to.clone();
        let (config, record) = match &self.config_file {
            Some(path) => {
                let in_file = Config::read(path)?;
                let config = in_file.clone().overridden_by(self.flags.clone());
                let record = DaemonRecord::new(&config, Some((path, &in_file)), park_to_flag);
                (config, record)
            }
            None => (self.flags.clone(), DaemonRecord::new(&self.flags, None, park_to_flag)),
        };
        config.validate()?;
        Ok((config, record))
    }

    /// Puts the daemon's own settings into force. After an error, each key is either old or new.
    pub fn apply(&self, config: &Config, record: &DaemonRecord, store: &RecordTable) -> Result<()> {
        // A daemon that has had its first disks removed from the file is still of their kind.
        let is_undecided = config.disk.is_empty() && !config.host_disks;
        ensure!(
            is_undecided || config.serves_host() == store.has(LEASE_KEY),
            "a daemon serves either VMs or the host, and cannot change that: start another"
        );
        let mut in_force = InForce::of(store);
        let applied = self.apply_each(config, &mut in_force, store);
        store.put(IN_FORCE_KEY, &in_force, None)?;
        applied?;
        store.put(CONFIG_KEY, record, None)
    }

    fn apply_each(
        &self,
        config: &Config,
        in_force: &mut InForce,
        store: &RecordTable,
    ) -> Result<()> {
        if config.lock_memory {
            lock_memory(store)?;
        }
        in_force.lock_memory = config.lock_memory;
        if config.metrics != in_force.metrics {
            listen_for_metrics(config.metrics.as_deref(), store)?;
            in_force.metrics = config.metrics.clone();
        }
        match &config.control {
            Some(path) => {
                store.listen(CONTROL_KEY, Some(path), config.control_group.as_deref())?;
                in_force.control = Some(path.clone());
            }
            None if in_force.is_default_control => {}
            None => in_force.control = self.open_default_control(store),
        }
        in_force.is_default_control = config.control.is_none();
        in_force.has_control_group = config.control_group.is_some();
        Ok(())
    }

    /// Nobody asked for this socket, so failing to open it never stops a start.
    fn open_default_control(&self, store: &RecordTable) -> Option<PathBuf> {
        store.delete(CONTROL_KEY);
        let mut first_error = None;
        for path in &self.default_controls {
            match store.listen(CONTROL_KEY, Some(path), None) {
                Ok(_) => {
                    if let Some(error) = first_error {
                        log::warn!(
                            "{error:#}. So commands for this daemon need --control {}",
                            shown(path)
                        );
                    }
                    return Some(path.clone());
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if let Some(error) = first_error {
            log::warn!("{error:#}. So this daemon has no control socket: name one with --control");
        }
        None
    }

    /// Has the next child make the disks of `config`, as at any start.
    pub fn ask_for_disks(&self, config: &Config, store: &RecordTable) -> Result<()> {
        if !store.has(GRANTS_KEY) {
            store.put(GRANTS_KEY, (), Some(new_lasting_grants()?.into()))?;
        }
        let grants = File::from(store.descriptor(GRANTS_KEY)?);
        add_lasting_grants(&grants, &config.disk, self.config_file.as_deref())?;
        store.delete(Changeable::KEY);
        store.delete(FIRST_DISKS_KEY);
        for (index, disk) in config.disk.iter().enumerate() {
            // Keys are sorted as text, and the disks are made in the file's order.
            store.put(&format!("{FIRST_DISKS_KEY}/{index:010}"), disk, None)?;
        }
        store.put(START_KEY, &config.control, None)
    }
}

fn listen_for_metrics(address: Option<&str>, store: &RecordTable) -> Result<()> {
    let Some(address) = address else {
        store.delete(METRICS_KEY);
        return Ok(());
    };
    let listener = std::net::TcpListener::bind(address).with_context(|| {
        format!("cannot serve metrics at '{address}' (write it like 127.0.0.1:9477)")
    })?;
    store.put(METRICS_KEY, (), Some(listener.into()))
}
