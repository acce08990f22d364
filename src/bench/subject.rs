//! The back end under test: a daemon started for the purpose, or one that is running.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use super::Options;
use crate::size::Size;
use crate::volume::Share;

pub struct Subject {
    pub socket: PathBuf,
    pub writable: bool,
    pub description: String,
    pub ready_seconds: Option<f64>,
    pid: u32,
    daemon: Option<(Child, TempDir)>,
}

fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}

impl Subject {
    pub fn existing(socket: &Path, writable: bool) -> Result<Self> {
        let probe = UnixStream::connect(socket)
            .with_context(|| format!("cannot connect to {}", socket.display()))?;
        let (pid, description) =
            (crate::sys::socket::peer_pid(probe), socket.display().to_string());
        Ok(Self {
            socket: socket.into(),
            writable,
            description,
            ready_seconds: None,
            pid,
            daemon: None,
        })
    }

    pub fn start(
        options: &Options,
        environment: &[(OsString, OsString)],
        devices: &[Share],
        size: Option<Size>,
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("bench.sock");
        let mut command = Command::new(std::env::current_exe()?);
        command.env_clear().envs(environment.iter().cloned());
        command.arg("--socket-path").arg(&socket).stdout(Stdio::piped());
        command.args(["--engine", &word(options.engine), "--pin", &word(options.pin)]);
        command.args(size.map(|size| format!("--size={}", size.0)));
        command
            .args(devices.iter().map(|share| format!("--device={}", String::from(share.clone()))));
        crate::sys::process::end_with_this_thread(&mut command);
        let began = Instant::now();
        let mut daemon = command.spawn()?;
        let lines =
            BufReader::new(daemon.stdout.take().context("the daemon has no output")?).lines();
        let lines: Vec<_> =
            lines.map_while(Result::ok).take_while(|line| line != "Ready.").collect();
        let homes = lines.iter().filter(|line| line.ends_with("serving process"));
        let homes: Vec<_> = homes
            .filter_map(|line| Some(line.split_once(" on ")?.1.rsplit_once(": ")?.0))
            .collect();
        let ready_seconds = Some(began.elapsed().as_secs_f64());
        let (pid, description) = (daemon.id(), homes.join(" + "));
        let subject = Self {
            socket,
            writable: true,
            description,
            ready_seconds,
            pid,
            daemon: Some((daemon, folder)),
        };
        ensure!(!homes.is_empty(), "the daemon to measure did not start");
        Ok(subject)
    }

    /// The CPU time that the back end and its children have used, if it is visible.
    pub fn cpu_ns(&self) -> Option<u64> {
        let stats = std::fs::read_dir("/proc").ok()?.flatten();
        let stats =
            stats.filter_map(|entry| std::fs::read_to_string(entry.path().join("stat")).ok());
        let pids = stats.filter_map(|stat| {
            let pid: u32 = stat.split(' ').next()?.parse().ok()?;
            let parent: u32 = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
            (self.pid != 0 && (pid == self.pid || parent == self.pid)).then_some(pid)
        });
        pids.filter_map(crate::sys::process::cpu_time_ns).reduce(|a, b| a + b)
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        if let Some((daemon, _)) = &mut self.daemon {
            let _ = rustix::process::kill_process(Pid::from_child(daemon), Signal::TERM);
            let _ = daemon.wait();
        }
    }
}
