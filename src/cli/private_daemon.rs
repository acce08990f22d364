//! A daemon that `bench` or `selftest` starts for its own use, in a temporary folder.
//!
//! Nothing of it outlives the subcommand. Dropping it stops it and removes the folder, and so do
//! SIGINT, SIGTERM and SIGHUP. If the subcommand is killed outright, the daemon still stops.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::de::IgnoredAny;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::client::wait_until;
use crate::api::status::{DiskStatus, Status};
use crate::api::{self, Call, Request};
use crate::sys::{process, spawn};

const CONTROL_SOCKET: &str = "control.sock";
/// A daemon gives a hung device 15 s before it gives up on it, and it may have to do so to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

static ENVIRONMENT: LazyLock<Vec<(OsString, OsString)>> =
    LazyLock::new(|| std::env::vars_os().collect());
/// The running daemons by process id, where the thread that handles signals can reach them.
static RUNNING: Mutex<BTreeMap<u32, (Child, TempDir)>> = Mutex::new(BTreeMap::new());
static HANDLES_SIGNALS: AtomicBool = AtomicBool::new(false);

/// Call this before any driver loads. NVIDIA's OpenCL loader cuts `OCL_ICD_FILENAMES` short in
/// place, and a daemon that inherited the result would miss devices.
pub fn save_environment() {
    LazyLock::force(&ENVIRONMENT);
}

pub struct PrivateDaemon {
    /// The parent process.
    pub pid: u32,
    /// Where the disk is served.
    pub socket: PathBuf,
    pub control: PathBuf,
}

impl PrivateDaemon {
    /// Starts this binary with one disk that `flags` describe, and waits until it serves.
    pub fn start(flags: &[String], log: Stdio) -> Result<Self> {
        // A signal that comes from here on waits for the lock, and finds both folder and process.
        let mut running = RUNNING.lock();
        if !HANDLES_SIGNALS.swap(true, Relaxed) {
            clean_up_on_signals()?;
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder (see TMPDIR)")?;
        let [socket, control] = ["disk.sock", CONTROL_SOCKET].map(|name| folder.path().join(name));
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--socket-path").arg(&socket).arg("--control").arg(&control).args(flags);
        command.env_clear().envs(ENVIRONMENT.iter().cloned());
        // Its own process group keeps Ctrl-C away from it, so that it is stopped once, by us.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).process_group(0);
        process::end_with_this_thread(&mut command);
        log::debug!("starting a daemon with {flags:?}");
        let mut child = command.spawn().context("cannot start a daemon")?;
        let output = child.stdout.take();
        let daemon = Self { pid: child.id(), socket, control };
        running.insert(daemon.pid, (child, folder));
        drop(running);

        let output = BufReader::new(output.context("the daemon has no output")?);
        let ready = output.lines().map_while(Result::ok).any(|line| line == "Ready.");
        ensure!(ready, "the daemon did not start");
        Ok(daemon)
    }

    pub fn status(&self) -> Result<Status> {
        api::call(&self.control, &Request::Status {})
    }

    pub fn disk(&self) -> Result<DiskStatus> {
        self.status()?.disks.pop().context("the daemon has no disk")
    }

    /// Returns the id of the process that was killed.
    pub fn kill_serving_process(&self) -> Result<u32> {
        let pid = self.status()?.pid;
        let process = Pid::from_raw(pid as i32).context("the daemon names no serving process")?;
        kill_process(process, Signal::KILL)?;
        Ok(pid)
    }

    /// Does what dropping it does, and fails unless the daemon ended cleanly.
    pub fn stop(&self) -> Result<()> {
        // The lock is held throughout, so that a signal cannot end this process halfway.
        let mut running = RUNNING.lock();
        running.remove(&self.pid).map_or(Ok(()), |(child, folder)| stop(child, folder))
    }
}

impl Drop for PrivateDaemon {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

fn stop(mut child: Child, folder: TempDir) -> Result<()> {
    let began = Instant::now();
    let (path, request) = (&folder.path().join(CONTROL_SOCKET), &Request::Stop { discard: true });
    let call = Call { path, request, files: &[], is_cancelled: &|| began.elapsed() > STOP_TIMEOUT };
    // After a signal the daemon would wait for the disk's front end, which is this process. But a
    // signal will do for a daemon that has no control socket yet.
    if call.make::<IgnoredAny>(|_, _| ()).is_err() {
        kill_process(Pid::from_child(&child), Signal::TERM)?;
    }
    let time_left = STOP_TIMEOUT.saturating_sub(began.elapsed());
    if !wait_until(time_left, || !matches!(child.try_wait(), Ok(None))) {
        // The daemon ends only if its parent and its serving process both do.
        kill_process_group(Pid::from_child(&child), Signal::KILL)?;
        child.wait()?;
        bail!("the daemon did not stop within {STOP_TIMEOUT:?}, and was killed");
    }
    let status = child.wait()?;
    ensure!(status.success(), "the daemon ended with {status}");
    Ok(())
}

/// Has a signal stop every daemon, and then end this process as it would have anyway.
fn clean_up_on_signals() -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    spawn("signals", move || {
        let Some(signal) = signals.forever().next() else { return };
        // Whatever uses a daemon is about to see it fail. That must not be printed as a finding.
        let _silence = std::io::stdout().lock();
        let mut running = RUNNING.lock();
        while let Some((_, (child, folder))) = running.pop_first() {
            let _ = stop(child, folder);
        }
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    })?;
    Ok(())
}
