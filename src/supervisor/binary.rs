//! A binary that serving processes are started from.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::api::link::{CAN_BE_PARENT, CAN_TAKE, KNOWS_HOST_DISKS, SUBCOMMAND};
use crate::sys::packet::Packets;
use crate::sys::process::{Role, bequeath, end_with_this_thread, open_without_reading};
use crate::sys::signals;

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// Held open, so that it stays the same when a package replaces the file.
pub struct Binary {
    pub file: File,
    /// It has said that it can take the parent's place too.
    pub can_be_parent: bool,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(open_without_reading(path).context("it cannot be opened")?)
    }

    pub fn new(file: File) -> Result<Self> {
        ensure!(file.metadata()?.is_file(), "it is not an ordinary file");
        Ok(Self { file, can_be_parent: false })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.path());
        command.arg0("vhost-user-vram").arg(SUBCOMMAND).stdin(Stdio::null());
        for systemds in ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"] {
            command.env_remove(systemds);
        }
        command
    }

    /// Asks the binary whether it understands state of this version, and has what it `needs`.
    pub fn can_take(&mut self, version: &Value, needs: &[String], role: Role) -> Result<()> {
        let (mut output, input) = std::io::pipe()?;
        let mut command = self.command();
        command.args(["--can-take", &version.to_string()]).stdout(input.try_clone()?).stderr(input);
        command.args(needs.iter().map(|need| format!("--needs={need}")));
        end_with_this_thread(&mut command);
        signals::unblock_in(&mut command);
        let mut check = command.spawn().context("it does not run")?;
        let began = Instant::now();
        while check.try_wait()?.is_none() {
            if began.elapsed() > CHECK_TIMEOUT {
                check.kill().and_then(|()| check.wait())?;
                bail!("it does not answer");
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        rustix::io::ioctl_fionbio(&output, true)?;
        let mut answer = [0; 4096];
        let len = output.read(&mut answer).unwrap_or(0);
        let answer = String::from_utf8_lossy(&answer[..len]);
        ensure!(
            answer.lines().any(|line| line == CAN_TAKE),
            "it cannot take over state of version {version} (it said '{}')",
            answer.trim()
        );
        ensure!(
            role == Role::Guests || answer.lines().any(|line| line == KNOWS_HOST_DISKS),
            "it is of a release that has no host disks"
        );
        self.can_be_parent = answer.lines().any(|line| line == CAN_BE_PARENT);
        Ok(())
    }

    /// Starts a serving process with its ends of the sockets for its calls and its orders.
    pub fn start(&self, calls: &Packets, orders: &Packets, input: Stdio) -> Result<Child> {
        let fds = [calls.0.as_raw_fd(), orders.0.as_raw_fd()];
        let mut command = self.command();
        // Its own process group keeps the terminal's signals away from it. It starts with the others
        // blocked, and then ignores them.
        command.args(fds.map(|fd| fd.to_string())).stdin(input).process_group(0);
        bequeath(&mut command, fds);
        Ok(command.spawn()?)
    }
}
