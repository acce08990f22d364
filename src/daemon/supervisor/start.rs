//! Setting the parent up: its signals, its sockets and its first records.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use anyhow::{Context, Result};
use rustix::process::Resource;
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::event::Event;
use super::state::{FirstStart, Supervisor};
use super::store::Store;
use crate::config::Config;
use crate::daemon::control;
use crate::daemon::link::{CONFIG_KEY, FIRST_DISKS_KEY, METRICS_KEY};
use crate::sys::{process, spawn};

/// Runs the daemon until it is told to stop. Once it serves, `announce` gets each disk's status.
pub fn run(
    config: &Config,
    inherited: Vec<(Option<PathBuf>, OwnedFd)>,
    announce: fn(Vec<Value>),
) -> Result<()> {
    let (events, inbox) = channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?;
    let stop = events.clone();
    // A closed terminal is no reason to destroy a disk, and a full file system is reported.
    process::ignore_signals(&[SIGHUP, SIGXFSZ]);
    spawn("signals", move || signals.forever().try_for_each(|_| stop.send(Event::Stop)).is_ok())?;
    process::raise_limit(Resource::Nofile);
    if config.lock_memory {
        process::lock_memory()?;
    }
    let store = Arc::new(Store::new(inherited));
    let first = FirstStart { announce, disks: Vec::new(), reads_input: reads_input(config) };
    let mut supervisor = Supervisor::new(&store, &events, first)?;
    process::harden()?;
    let outcome = store_settings(config, &store)
        .and_then(|()| open_sockets(config, &store, events))
        .and_then(|()| supervisor.run(&inbox));
    store.clear();
    outcome
}

/// Whether some disk is to be loaded from standard input.
fn reads_input(config: &Config) -> bool {
    let names = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new);
    config.disk.iter().filter_map(|disk| disk.load.as_deref()).any(|path| names.contains(&path))
}

fn store_settings(config: &Config, store: &Store) -> Result<()> {
    let daemon = json!({ "seccomp": config.seccomp, "lock-memory": config.lock_memory });
    store.put(CONFIG_KEY, daemon, None);
    for (index, disk) in config.disk.iter().enumerate() {
        // Keys are sorted as text, and the disks are made in the file's order.
        store.put(&format!("{FIRST_DISKS_KEY}/{index:010}"), serde_json::to_value(disk)?, None);
    }
    Ok(())
}

fn open_sockets(config: &Config, store: &Store, events: Sender<Event>) -> Result<()> {
    if let Some(address) = &config.metrics {
        let listener = std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot serve metrics at '{address}' (write it like 127.0.0.1:9477)")
        })?;
        store.put(METRICS_KEY, Value::Null, Some(listener.into()));
    }
    if let Some(path) = &config.control {
        let listener = store.listen("control".into(), Some(path), None)?;
        control::accept(listener.into(), move |client, request| {
            let _ = events.send(Event::Request(client, request));
        })?;
    }
    Ok(())
}
