//! The back end under test: a daemon started for the purpose, or one that is running.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, PipeReader};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::options::Options;
use super::report::Sample;
use crate::api::status::Status;
use crate::cli::private_daemon::PrivateDaemon;
use crate::config::PinMode;
use crate::sys::process::cpu_time_ns;

/// How a row's daemon differs from the one that the flags describe.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Plain,
    /// `--pin never`.
    Staged,
    /// A `--pin-limit` that covers all guest memory.
    AllPinned,
    /// `--poll always`.
    Polling,
}

/// Starts daemons.
pub struct Launcher<'a> {
    options: &'a Options,
    environment: Vec<(OsString, OsString)>,
}

impl<'a> Launcher<'a> {
    /// Call it before any driver loads: NVIDIA's OpenCL loader cuts `OCL_ICD_FILENAMES` short in
    /// place, and a daemon that inherited the result would miss devices.
    pub fn new(options: &'a Options) -> Self {
        Self { options, environment: std::env::vars_os().collect() }
    }

    pub fn start(&self, variant: Variant) -> Result<Subject> {
        self.start_with(self.flags(variant, self.options.size.map(|size| size.0)), variant)
    }

    /// A disk of `size` bytes. With a `memory_limit`, it is compressed.
    pub fn start_sized(&self, size: u64, memory_limit: Option<u64>) -> Result<Subject> {
        let mut flags = self.flags(Variant::Plain, Some(size));
        if let Some(limit) = memory_limit {
            flags.extend(["--compress".into(), format!("--memory-limit={limit}")]);
        }
        self.start_with(flags, Variant::Plain)
    }

    fn flags(&self, variant: Variant, size: Option<u64>) -> Vec<String> {
        let options = self.options;
        let pin = if variant == Variant::Staged { PinMode::Never } else { options.pin };
        let mut flags =
            vec![format!("--engine={}", word(options.engine)), format!("--pin={}", word(pin))];
        flags.extend(size.map(|size| format!("--size={size}")));
        for share in &options.device {
            flags.push(format!("--device={}", String::from(share.clone())));
        }
        flags
    }

    pub fn start_on_ram(&self, variant: Variant) -> Result<Subject> {
        self.start_with(vec!["--device=ram".into(), "--size=256M".into()], variant)
    }

    fn start_with(&self, mut flags: Vec<String>, variant: Variant) -> Result<Subject> {
        match variant {
            Variant::AllPinned => flags.push("--pin-limit=1T".into()),
            Variant::Polling => flags.push("--poll=always".into()),
            Variant::Plain | Variant::Staged => {}
        }
        let began = Instant::now();
        let (log, log_writer) = std::io::pipe()?;
        let passing_on = crate::sys::spawn("log", move || pass_on_trouble(log))?;
        let daemon = match PrivateDaemon::start(&flags, &self.environment, log_writer.into()) {
            Ok(daemon) => daemon,
            Err(error) => {
                // The daemon's own reason must be out before this process ends.
                let _ = passing_on.join();
                return Err(error);
            }
        };
        let ready_seconds = Some(began.elapsed().as_secs_f64());
        let homes = daemon.status()?.disks.into_iter().flat_map(|disk| disk.homes);
        let homes: Vec<_> = homes.map(|home| format!("{} ({})", home.device, home.name)).collect();
        Ok(Subject {
            socket: daemon.socket(),
            writable: true,
            description: homes.join(" + "),
            ready_seconds,
            pid: daemon.pid(),
            daemon: Some(daemon),
        })
    }
}

/// Prints a daemon's log, without the disk's notes on each of the benchmark's many connections.
fn pass_on_trouble(log: PipeReader) {
    for line in BufReader::new(log).lines().map_while(Result::ok) {
        if !line.starts_with("disk: ") {
            eprintln!("{line}");
        }
    }
}

pub struct Subject {
    pub socket: PathBuf,
    pub writable: bool,
    pub description: String,
    pub ready_seconds: Option<f64>,
    pid: u32,
    daemon: Option<PrivateDaemon>,
}

fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}

impl Subject {
    pub fn existing(socket: &Path, writable: bool) -> Result<Self> {
        let probe = UnixStream::connect(socket)
            .with_context(|| format!("cannot connect to {}", socket.display()))?;
        Ok(Self {
            socket: socket.into(),
            writable,
            description: socket.display().to_string(),
            ready_seconds: None,
            pid: crate::sys::socket::peer_pid(probe),
            daemon: None,
        })
    }

    pub fn status(&self) -> Result<Status> {
        self.daemon.as_ref().context("the back end is not ours")?.status()
    }

    /// Adds to a run the CPU time that all the back end's threads used, if that is visible.
    pub fn with_cpu_time(&self, run: impl FnOnce() -> Result<Sample>) -> Result<Sample> {
        let processes = self.processes();
        let cpu_ns = || processes.iter().copied().filter_map(cpu_time_ns).reduce(|a, b| a + b);
        let before = cpu_ns();
        let sample = run()?;
        let used = cpu_ns().zip(before).map(|(now, then)| now.saturating_sub(then));
        Ok(Sample { daemon_cpu_ns: used, ..sample })
    }

    /// The host memory that the back end's processes have in use, a driver's included.
    pub fn resident_bytes(&self) -> Result<u64> {
        let of_process = |pid: u32| -> Result<u64> {
            let statm = std::fs::read_to_string(format!("/proc/{pid}/statm"))?;
            let pages: u64 = statm.split(' ').nth(1).unwrap_or_default().parse()?;
            Ok(pages * rustix::param::page_size() as u64)
        };
        self.processes().into_iter().map(of_process).sum()
    }

    /// The back end's process and its children.
    fn processes(&self) -> Vec<u32> {
        let stats = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let stats =
            stats.filter_map(|entry| std::fs::read_to_string(entry.path().join("stat")).ok());
        let pids = stats.filter_map(|stat| {
            let pid: u32 = stat.split(' ').next()?.parse().ok()?;
            let parent: u32 = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
            (self.pid != 0 && (pid == self.pid || parent == self.pid)).then_some(pid)
        });
        pids.collect()
    }
}
