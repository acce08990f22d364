//! The setting of one check: a fresh daemon with a small disk, and a guest connected to it.
//!
//! No check inherits another's damage, so a report shows exactly which things a card gets wrong.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::guest::{Guest, SIZE_UNIT};
use super::report::Outcome;
use crate::api::status::{DeviceStatus, Home};
use crate::cli::private_daemon::PrivateDaemon;
use crate::device::Info;

/// Small enough for a card that is nearly full, and large enough to be several allocations.
pub const DISK_SIZE: usize = 4 * SIZE_UNIT;
const LOG_LINES: usize = 5;

pub struct Trial<'a> {
    pub device: &'a Info,
    pub guest: Guest,
    pub daemon: &'a PrivateDaemon,
    /// How often the check has killed the serving process. Any other restart is a failure.
    pub kills: u64,
}

pub struct TrialResult {
    pub outcome: Outcome,
    pub daemon_started: bool,
    /// The end of what the daemon logged.
    pub log: Vec<String>,
}

impl Trial<'_> {
    /// Runs `check` on a daemon that has `flags` besides its device and size.
    pub fn run(
        device: &Info,
        flags: &[&str],
        environment: &[(OsString, OsString)],
        check: impl FnOnce(&mut Trial<'_>) -> Result<Outcome>,
    ) -> TrialResult {
        let mut all_flags = vec![
            format!("--device={}", device.spec()),
            format!("--size={DISK_SIZE}"),
            "--seccomp=on".into(),
        ];
        all_flags.extend(flags.iter().map(|flag| flag.to_string()));
        let (mut daemon_started, mut log_file) = (false, None);
        let attempt = || {
            let log = tempfile::tempfile().context("cannot make a temporary file (see TMPDIR)")?;
            let log = log_file.insert(log).try_clone()?;
            let daemon = PrivateDaemon::start(&all_flags, environment, log.into())?;
            daemon_started = true;
            let guest = Guest::connect(&daemon.socket())?;
            let mut trial = Trial { device, guest, daemon: &daemon, kills: 0 };
            let outcome = check(&mut trial)?;
            trial.ensure_healthy()?;
            drop(trial);
            daemon.stop()?;
            anyhow::Ok(outcome)
        };
        let outcome = attempt().unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")));
        let log = log_file.as_ref().map(last_lines).unwrap_or_default();
        TrialResult { outcome, daemon_started, log }
    }

    /// The daemon hides a crash from its guest, so a check that passed may still have caused one.
    fn ensure_healthy(&self) -> Result<()> {
        let status = self.daemon.status()?;
        ensure!(
            status.history.restarts == self.kills,
            "the serving process had to be replaced: {}",
            status.history.last_restart.unwrap_or_default()
        );
        for device in status.devices {
            if let Some(why) = device.failure {
                bail!("{} has failed: {why}", device.device);
            }
        }
        Ok(())
    }

    /// What `status` says about the device under test.
    pub fn device_status(&self) -> Result<DeviceStatus> {
        let mut devices = self.daemon.status()?.devices.into_iter();
        devices.find(|it| it.device == self.device.spec()).context("the device is not open")
    }

    /// Where the disk lives, which must be one device.
    pub fn home(&self) -> Result<Home> {
        let disk = self.daemon.status()?.disks.pop().context("the daemon has no disk")?;
        let [home] = disk.homes.try_into().map_err(|homes: Vec<Home>| {
            anyhow!("the disk is on {} devices, and should be on one", homes.len())
        })?;
        Ok(home)
    }

    /// Keeps the guest busy for as long as `action` takes on another thread.
    pub fn under_load(
        &mut self,
        action: impl FnOnce(&PrivateDaemon) -> Result<()> + Send,
    ) -> Result<()> {
        let daemon = self.daemon;
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| action(daemon));
            while !thread.is_finished() {
                self.guest.mixed_round()?;
            }
            thread.join().ok().context("a thread of the test failed")?
        })
    }
}

fn last_lines(log: &File) -> Vec<String> {
    let mut tail = vec![0; 4096];
    let len = log.metadata().map_or(0, |metadata| metadata.len());
    let read = log.read_at(&mut tail, len.saturating_sub(4096)).unwrap_or(0);
    let text = String::from_utf8_lossy(&tail[..read]);
    let lines: Vec<_> = text.lines().map(String::from).collect();
    lines[lines.len().saturating_sub(LOG_LINES)..].to_vec()
}
