//! Setting the parent up: its signals, its sockets and its first records.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use anyhow::{Context, Result, ensure};
use rustix::process::Resource;
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::event::Event;
use super::state::{FirstStart, Supervisor};
use super::store::Store;
use crate::config::Config;
use crate::daemon::broker::lasting_grants;
use crate::daemon::control;
use crate::daemon::link::{CONFIG_KEY, FIRST_DISKS_KEY, GRANTS_KEY, LEASE_KEY, METRICS_KEY};
use crate::daemon::records::DaemonRecord;
use crate::quote::shown;
use crate::sys::process::Role;
use crate::sys::{process, spawn};

const CONTROL_KEY: &str = "control";

/// What a daemon is started with.
pub struct Launch {
    pub config: Config,
    pub record: DaemonRecord,
    /// Sockets that came open: systemd's by their paths, and that of `--fd` with none.
    pub inherited: Vec<(Option<PathBuf>, OwnedFd)>,
    /// For a daemon that serves host disks: the number and the file of its lease.
    pub lease: Option<(u32, OwnedFd)>,
    /// Where to try for a control socket in turn, if the config names none.
    pub default_controls: Vec<PathBuf>,
    /// Gets each disk's status, once all are served.
    pub announce: fn(Vec<Value>),
}

/// Runs the daemon until it is told to stop.
pub fn run(launch: Launch) -> Result<()> {
    let Launch { config, record, inherited, lease, default_controls, announce } = launch;
    let config = &config;
    let (events, inbox) = channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?;
    let stop = events.clone();
    // A closed terminal is no reason to destroy a disk, and a full file system is reported.
    process::ignore_signals(&[SIGHUP, SIGXFSZ]);
    spawn("signals", move || signals.forever().try_for_each(|_| stop.send(Event::Stop)).is_ok())?;
    process::raise_limit(Resource::Nofile);
    let role = if lease.is_some() { Role::Host } else { Role::Guests };
    if config.lock_memory {
        process::lock_memory(role)?;
    }
    let store = Arc::new(Store::new(inherited, config.lock_memory && role == Role::Host));
    if let Some((number, file)) = lease {
        store.put(LEASE_KEY, number.into(), Some(file));
    }
    let first = FirstStart { announce, disks: Vec::new(), reads_input: reads_input(config) };
    let mut supervisor = Supervisor::new(&store, &events, first, config.control_group.is_some())?;
    process::harden()?;
    let outcome = store_settings(config, &record, &store)
        .and_then(|()| open_sockets(config, &default_controls, &store, events))
        .and_then(|()| supervisor.run(&inbox));
    store.clear();
    outcome
}

/// Whether some disk is to be loaded from standard input.
fn reads_input(config: &Config) -> bool {
    let names = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new);
    config.disk.iter().filter_map(|disk| disk.load.as_deref()).any(|path| names.contains(&path))
}

fn store_settings(config: &Config, record: &DaemonRecord, store: &Store) -> Result<()> {
    store.put(CONFIG_KEY, serde_json::to_value(record)?, None);
    let grants = lasting_grants(config, record.config_file.as_deref())?;
    store.put(GRANTS_KEY, Value::Null, Some(grants.into()));
    for (index, disk) in config.disk.iter().enumerate() {
        // Keys are sorted as text, and the disks are made in the file's order.
        store.put(&format!("{FIRST_DISKS_KEY}/{index:010}"), serde_json::to_value(disk)?, None);
    }
    Ok(())
}

fn open_sockets(
    config: &Config,
    default_controls: &[PathBuf],
    store: &Store,
    events: Sender<Event>,
) -> Result<()> {
    if let Some(address) = &config.metrics {
        let listener = std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot serve metrics at '{address}' (write it like 127.0.0.1:9477)")
        })?;
        store.put(METRICS_KEY, Value::Null, Some(listener.into()));
    }
    let listener = match &config.control {
        Some(path) => {
            Some(store.listen(CONTROL_KEY.into(), Some(path), config.control_group.as_deref())?)
        }
        None => open_default_control(default_controls, store),
    };
    ensure!(
        listener.is_some() || !config.disk.is_empty(),
        "there is no [[disk]], and no control socket to add one by"
    );
    if let Some(listener) = listener {
        control::accept(listener.into(), move |client, request| {
            let _ = events.send(Event::Request(client, request));
        })?;
    }
    Ok(())
}

/// Nobody asked for this socket, so failing to open it never stops a start.
fn open_default_control(paths: &[PathBuf], store: &Store) -> Option<OwnedFd> {
    let mut first_error = None;
    for path in paths {
        match store.listen(CONTROL_KEY.into(), Some(path), None) {
            Ok(listener) => {
                if let Some(error) = first_error {
                    log::warn!(
                        "{error:#}. So commands for this daemon need --control {}",
                        shown(path)
                    );
                }
                return Some(listener);
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    if let Some(error) = first_error {
        log::warn!("{error:#}. So this daemon has no control socket: name one with --control");
    }
    None
}
