//! The three ways in which a parent begins: as a new daemon, as a service that systemd has started
//! again, and as the successor of an earlier parent.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustix::process::Resource;

use super::binary::{ExecCause, Inheritance};
use super::holder::{self, Holder, STANDBY};
use super::main_loop::{Callbacks, FirstStart, Supervisor};
use super::record_table::RecordTable;
use super::settings::{CONTROL_KEY, Launch, renew_memory_lock};
use crate::api::DaemonRecord;
use crate::api::link::{DEFERRED_STOP_KEY, LEASE_KEY, VERSION_KEY};
use crate::config::Config;
use crate::sys::socket::Packets;
use crate::sys::{process, signals};

/// `EX_TEMPFAIL` of sysexits.h. The units start the service again for any exit status but 1.
const TRY_AGAIN: i32 = 75;

/// The sockets that a daemon is started with: systemd's with their paths, and `--fd` with none.
pub type Sockets = Vec<(Option<PathBuf>, OwnedFd)>;

/// A parent that has its records, and has not begun to act on them.
pub struct Parent {
    records: Arc<RecordTable>,
}

impl Parent {
    /// `held` is what systemd or an earlier parent has passed on, and is empty for a new daemon.
    pub fn new(held: Vec<(String, OwnedFd)>) -> Result<Self> {
        signals::block();
        // A parent with a thread missing would hang, so a panic makes way for the next parent.
        process::exit_on_panic("the parent process");
        process::raise_limit(Resource::Nofile);
        process::harden()?;
        let mut records = RecordTable::new(held, Holder::at_start())?;
        if !records.lock().entries().is_empty() && !records.has(VERSION_KEY) {
            log::debug!("the last parent died before the disks were made, so its records go");
            records.clear();
            records = RecordTable::new(Vec::new(), Holder::at_start())?;
        }
        Ok(Self { records: Arc::new(records) })
    }

    /// Whether the disks of an earlier parent are waiting.
    pub fn has_disks(&self) -> bool {
        self.records.has(VERSION_KEY)
    }

    /// Runs a new daemon, with the settings from [`Launch::read`], until it is told to stop. A
    /// daemon of host disks has the number and the file of its `lease`.
    pub fn start(
        &self,
        launch: &Launch,
        (config, record): (Config, DaemonRecord),
        sockets: Sockets,
        lease: Option<(u32, OwnedFd)>,
        callbacks: Callbacks,
    ) -> Result<()> {
        self.keeping_disks_on_error(|records| {
            if let Some((number, file)) = lease {
                records.put(LEASE_KEY, number, Some(file))?;
            }
            records.set_inherited_sockets(sockets)?;
            launch.apply(&config, &record, records)?;
            ensure!(
                records.has(CONTROL_KEY) || !config.disk.is_empty(),
                "there is no [[disk]], and no control socket to add one by"
            );
            launch.ask_for_disks(&config, records)?;
            let first = FirstStart { reads_stdin: reads_stdin(&config), disks: Vec::new() };
            Supervisor::new(records, launch, callbacks, Some(first), None)?.run()
        })
    }

    /// Carries on with the disks that systemd has kept, under the settings of this start. Settings
    /// that are wrong must not cost the disks, so then the old ones stay.
    pub fn start_again(
        &self,
        launch: &Launch,
        sockets: Sockets,
        callbacks: Callbacks,
    ) -> Result<()> {
        self.keeping_disks_on_error(|records| {
            records.delete(DEFERRED_STOP_KEY);
            records.set_inherited_sockets(sockets)?;
            let applied = launch.read().and_then(|(config, record)| {
                launch.apply(&config, &record, records)?;
                launch.ask_for_disks(&config, records)
            });
            if let Err(error) = applied {
                log::error!("{error:#}. The disks are served with the old settings");
                renew_memory_lock(records);
            }
            Supervisor::new(records, launch, callbacks, Some(FirstStart::default()), None)?.run()
        })
    }

    /// An error in `run` ends the daemon only if it has no disks. Otherwise just this process
    /// exits, and the next parent tries again.
    fn keeping_disks_on_error(
        &self,
        run: impl FnOnce(&Arc<RecordTable>) -> Result<()>,
    ) -> Result<()> {
        run(&self.records).inspect_err(|error| {
            if self.has_disks() {
                log::error!("{error:#}");
                process::exit_now(TRY_AGAIN);
            }
            self.records.clear();
        })
    }
}

/// Runs the daemon that this process has inherited through an `exec`, until it is told to stop.
pub fn resume(inheritance: Inheritance, callbacks: Callbacks) -> Result<()> {
    let Inheritance { cause, mut held } = inheritance;
    // The kernel has named the process after the descriptor that it was run from.
    let _ = rustix::thread::set_name(c"vhost-user-vram");
    let standby = held.extract_if(.., |(name, _)| name == STANDBY).next().map(|it| Packets(it.1));
    let parent = Parent::new(held)?;
    if !parent.has_disks() {
        parent.records.clear();
        return Ok(());
    }
    parent.keeping_disks_on_error(|records| {
        let launch = Launch::from_records(records)?;
        let mut supervisor = Supervisor::new(records, &launch, callbacks, None, standby)?;
        match cause {
            ExecCause::Upgrade { standby } => standby.into_iter().for_each(holder::reap_standby),
            ExecCause::Death if supervisor.were_both_killed() => {
                log::debug!("both processes were killed, so the daemon ends");
                records.clear();
                return Ok(());
            }
            ExecCause::Death => log::warn!(
                "the parent process has died, and process {} has taken its place",
                std::process::id()
            ),
        }
        supervisor.finish_restart(cause);
        renew_memory_lock(records);
        supervisor.run()
    })
}

/// Whether some disk is to be loaded from standard input.
fn reads_stdin(config: &Config) -> bool {
    let names = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new);
    config.disk.iter().filter_map(|disk| disk.load.as_deref()).any(|path| names.contains(&path))
}
