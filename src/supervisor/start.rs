//! The three ways in which a parent begins: a new daemon, a service that systemd has started again,
//! and a process that has inherited the daemon.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Result, ensure};
use rustix::process::Resource;
use serde_json::Value;

use super::event::Event;
use super::holder::Holder;
use super::settings::{CONTROL_KEY, InForce, Launch};
use super::standby;
use super::state::{FirstStart, Supervisor};
use super::store::RecordTable;
use super::succession::{self, Inheritance, Occasion};
use crate::api::link::{DEFERRED_STOP_KEY, LEASE_KEY, VERSION_KEY};
use crate::config::Config;
use crate::server::records::DaemonRecord;
use crate::sys::{process, signals, systemd};

/// `EX_TEMPFAIL` of sysexits.h. The units start the service again for any failure but 1.
const TRY_AGAIN: i32 = 75;

/// The sockets that a daemon is started with: systemd's by their paths, and that of `--fd` with none.
pub type Sockets = Vec<(Option<PathBuf>, OwnedFd)>;

/// What the command line does for the parent.
#[derive(Clone, Copy)]
pub struct Callbacks {
    /// Gets each disk's status, once all are served.
    pub announce: fn(Vec<Value>),
    /// Gets the path of the control socket, once that answers.
    pub on_control: fn(PathBuf),
}

/// A parent that has its records, and has not begun to act on them.
pub struct Parent {
    store: Arc<RecordTable>,
}

impl Parent {
    /// `held` is what systemd or an earlier parent has passed on, and is empty for a new daemon.
    pub fn new(held: Vec<(String, OwnedFd)>) -> Result<Self> {
        signals::block();
        // A parent with a thread missing would hang. The next parent does better.
        std::panic::set_hook(Box::new(|panic| {
            log::error!("the parent process {}", panic.to_string().replace('\n', " "));
            process::exit_now(101)
        }));
        process::raise_limit(Resource::Nofile);
        process::harden()?;
        let holder =
            || if systemd::descriptor_store_size() > 0 { Holder::Systemd } else { Holder::Nobody };
        let mut store = RecordTable::new(held, holder())?;
        if !store.is_empty() && !store.has(VERSION_KEY) {
            // The last parent has died before its first child had made the disks.
            store.clear();
            store = RecordTable::new(Vec::new(), holder())?;
        }
        Ok(Self { store: Arc::new(store) })
    }

    /// Whether the disks of an earlier parent are waiting.
    pub fn has_disks(&self) -> bool {
        self.store.has(VERSION_KEY)
    }

    /// Runs a new daemon until it is told to stop. A daemon of host disks has the number and the file
    /// of its `lease`.
    pub fn start(
        &self,
        launch: &Launch,
        (config, record): (Config, DaemonRecord),
        sockets: Sockets,
        lease: Option<(u32, OwnedFd)>,
        callbacks: Callbacks,
    ) -> Result<()> {
        let store = &self.store;
        let start = || {
            if let Some((number, file)) = lease {
                store.put(LEASE_KEY, number, Some(file))?;
            }
            store.inherit(sockets)?;
            launch.apply(&config, &record, store)?;
            ensure!(
                store.has(CONTROL_KEY) || !config.disk.is_empty(),
                "there is no [[disk]], and no control socket to add one by"
            );
            launch.ask_for_disks(&config, store)?;
            self.run(launch, FirstStart::new(callbacks, reads_input(&config)), callbacks)
        };
        start().map_err(|error| self.fail(error))
    }

    /// Ends the daemon, unless it has disks. The next parent may do better with those.
    fn fail(&self, error: anyhow::Error) -> anyhow::Error {
        if self.has_disks() {
            log::error!("{error:#}");
            process::exit_now(TRY_AGAIN);
        }
        self.store.clear();
        error
    }

    /// Carries on with the disks that systemd has kept, under the settings of this start. Settings
    /// that are wrong must not cost the disks, so then the old ones stay.
    pub fn start_again(
        &self,
        launch: &Launch,
        sockets: Sockets,
        callbacks: Callbacks,
    ) -> Result<()> {
        let store = &self.store;
        store.delete(DEFERRED_STOP_KEY);
        store.inherit(sockets).map_err(|error| self.fail(error))?;
        let applied = launch.read().and_then(|(config, record)| {
            launch.apply(&config, &record, store)?;
            launch.ask_for_disks(&config, store)
        });
        if let Err(error) = applied {
            log::error!("{error:#}. The disks are served with the old settings");
            self.renew_memory_lock();
        }
        self.run(launch, FirstStart::new(callbacks, false), callbacks)
            .map_err(|error| self.fail(error))
    }

    fn run(&self, launch: &Launch, first: FirstStart, callbacks: Callbacks) -> Result<()> {
        let (mut supervisor, inbox) = self.supervisor(launch, Some(first))?;
        supervisor.protect(None);
        supervisor.adopt_child()?;
        supervisor.run(&inbox, callbacks)
    }

    fn renew_memory_lock(&self) {
        if let Err(error) = InForce::of(&self.store).renew_memory_lock(&self.store) {
            log::error!("{error:#}");
        }
    }

    fn supervisor(
        &self,
        launch: &Launch,
        first: Option<FirstStart>,
    ) -> Result<(Supervisor, Receiver<Event>)> {
        launch.record(&self.store)?;
        let (events, inbox) = channel();
        Ok((Supervisor::new(&self.store, &events, launch, first)?, inbox))
    }
}

/// Runs the daemon that this process has inherited, until it is told to stop.
pub fn resume(inheritance: Inheritance, callbacks: Callbacks) -> Result<()> {
    let Inheritance { occasion, mut held } = inheritance;
    // The kernel has named the process after the descriptor that it was run from.
    let _ = rustix::thread::set_name(c"vhost-user-vram");
    let earlier_standby = held.extract_if(.., |(name, _)| name == succession::STANDBY).next();
    let parent = Parent::new(held)?;
    if !parent.has_disks() {
        parent.store.clear();
        return Ok(());
    }
    carry_on(&parent, occasion, earlier_standby.map(|(_, socket)| socket), callbacks)
        .map_err(|error| parent.fail(error))
}

fn carry_on(
    parent: &Parent,
    occasion: Occasion,
    earlier_standby: Option<OwnedFd>,
    callbacks: Callbacks,
) -> Result<()> {
    let launch = Launch::of(&parent.store)?;
    let (mut supervisor, inbox) = parent.supervisor(&launch, None)?;
    supervisor.protect(earlier_standby);
    supervisor.adopt_child()?;
    match occasion {
        Occasion::Upgrade { standby } => standby.into_iter().for_each(standby::collect),
        Occasion::Death if supervisor.were_both_killed() => {
            parent.store.clear();
            return Ok(());
        }
        Occasion::Death => log::warn!(
            "the parent process has died, and process {} has taken its place",
            std::process::id()
        ),
    }
    supervisor.finish_restart(&launch, occasion);
    parent.renew_memory_lock();
    supervisor.run(&inbox, callbacks)
}

/// Whether some disk is to be loaded from standard input.
fn reads_input(config: &Config) -> bool {
    let names = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new);
    config.disk.iter().filter_map(|disk| disk.load.as_deref()).any(|path| names.contains(&path))
}
