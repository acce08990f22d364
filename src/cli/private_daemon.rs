//! A daemon that a subcommand starts for its own use, in a temporary folder.
//!
//! Nothing of it outlives the subcommand. Dropping it stops it and removes the folder, and so do
//! SIGINT, SIGTERM and SIGHUP. If the subcommand is killed outright, the daemon still stops.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use crate::api::status::Status;
use crate::api::{self, Call, Request};
use crate::sys::{process, spawn};

const DISK_SOCKET: &str = "disk.sock";
const CONTROL_SOCKET: &str = "control.sock";
/// A daemon gives a hung device 15 s before it gives up on it, and it may have to do so to stop.
const STOP_DEADLINE: Duration = Duration::from_secs(20);

/// The daemons that are running, where the thread that hears signals can reach them.
static RUNNING: Mutex<Running> =
    Mutex::new(Running { hears_signals: false, by_pid: BTreeMap::new() });

struct Running {
    hears_signals: bool,
    by_pid: BTreeMap<u32, Process>,
}

struct Process {
    child: Child,
    folder: TempDir,
}

pub struct PrivateDaemon {
    pid: u32,
    folder: PathBuf,
}

impl PrivateDaemon {
    /// Starts this binary with one disk that `flags` describe, and waits until it serves.
    ///
    /// `environment` must have been read before any driver was loaded, because NVIDIA's OpenCL
    /// loader cuts `OCL_ICD_FILENAMES` short in place. The daemon's messages go to `log`.
    pub fn start(
        flags: &[String],
        environment: &[(OsString, OsString)],
        log: Stdio,
    ) -> Result<Self> {
        // A signal that comes now waits for the lock, and then finds both folder and process.
        let mut running = RUNNING.lock();
        if !running.hears_signals {
            clean_up_on_signals()?;
            running.hears_signals = true;
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder (see TMPDIR)")?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--socket-path").arg(folder.path().join(DISK_SOCKET));
        command.arg("--control").arg(folder.path().join(CONTROL_SOCKET));
        command.args(flags).env_clear().envs(environment.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        // Its own process group keeps Ctrl-C away from it, so that it is stopped once, by us.
        command.process_group(0);
        process::end_with_this_thread(&mut command);
        let mut child = command.spawn().context("cannot start a daemon")?;
        let output = child.stdout.take();
        let daemon = Self { pid: child.id(), folder: folder.path().into() };
        running.by_pid.insert(daemon.pid, Process { child, folder });
        drop(running);

        let output = BufReader::new(output.context("the daemon has no output")?);
        let ready = output.lines().map_while(Result::ok).any(|line| line == "Ready.");
        ensure!(ready, "the daemon did not start");
        Ok(daemon)
    }

    /// The parent process.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Where the disk is served.
    pub fn socket(&self) -> PathBuf {
        self.folder.join(DISK_SOCKET)
    }

    pub fn ask(&self, request: &Request) -> Result<Value> {
        api::call(&self.folder.join(CONTROL_SOCKET), request)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_value(self.ask(&Request::Status {})?)?)
    }

    /// Does what dropping it does, and fails unless the daemon ended cleanly.
    pub fn stop(&self) -> Result<()> {
        // The lock is kept throughout, so that a signal cannot end this process halfway.
        let mut running = RUNNING.lock();
        running.by_pid.remove(&self.pid).map_or(Ok(()), Process::stop)
    }
}

impl Drop for PrivateDaemon {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl Process {
    fn stop(mut self) -> Result<()> {
        let began = Instant::now();
        let stop = Call {
            path: &self.folder.path().join(CONTROL_SOCKET),
            request: &Request::Stop { discard: true },
            files: &[],
            is_cancelled: &|| began.elapsed() > STOP_DEADLINE,
        };
        // A signal would wait for the disk's front end, which is this process. It will do for a
        // daemon that has no control socket yet.
        if stop.make::<Value>(|_, _| ()).is_err() {
            rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        }
        while began.elapsed() < STOP_DEADLINE {
            if let Some(status) = self.child.try_wait()? {
                ensure!(status.success(), "the daemon ended with {status}");
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        // That is the parent and the serving process, and so the daemon's end.
        rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL)?;
        self.child.wait()?;
        bail!("the daemon did not stop within {STOP_DEADLINE:?}, and was killed")
    }
}

/// Has a signal stop every daemon, and then end this process as it would have anyway.
fn clean_up_on_signals() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    spawn("signals", move || {
        let Some(signal) = signals.forever().next() else { return };
        // Whatever uses a daemon is about to see it fail. That must not be printed as a finding.
        let _silence = std::io::stdout().lock();
        let mut running = RUNNING.lock();
        while let Some((_, process)) = running.by_pid.pop_first() {
            let _ = process.stop();
        }
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    })?;
    Ok(())
}
