//! The back end under test: a daemon started for the purpose, or one that is running.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::load::{Buffers, FILLING, LoadClient, Work};
use super::plan::Options;
use super::report::{Measure, RUNS, Sample};
use crate::cli::child::pass_on_log;
use crate::cli::harness::{Connection, PrivateDaemon};
use crate::device::Op;
use crate::sys::process::cpu_time_ns;
use crate::text::size::Size;

#[derive(Default)]
pub struct Subject {
    socket: PathBuf,
    pub writable: bool,
    pub description: String,
    pub ready_seconds: Option<f64>,
    pid: u32,
    daemon: Option<PrivateDaemon>,
}

impl Subject {
    pub fn existing(socket: &Path, writable: bool) -> Result<Self> {
        let description = socket.display().to_string();
        let probe = UnixStream::connect(socket).context(format!("cannot connect to {description}"));
        let pid = crate::sys::socket::peer_pid(probe?);
        Ok(Self { socket: socket.into(), writable, description, pid, ..Self::default() })
    }

    /// Starts a daemon as `options` say, with a disk of `size` and the `extra` flags.
    pub fn start(options: &Options, size: Option<Size>, extra: &[&str]) -> Result<Self> {
        Self::start_with(&options.daemon_flags(size, extra), &[])
    }

    /// Starts a daemon with just these flags, and with more variables in its environment.
    pub fn start_with(flags: &[String], variables: &[(&str, &str)]) -> Result<Self> {
        let began = Instant::now();
        // The daemon's log is passed on, without its notes on our many connections, and its warning
        // that we stop it under its guest, which is this process.
        let (log, passing_on) = pass_on_log(|line| {
            !line.starts_with("disk") && !line.starts_with("warning: disk: a guest")
        })?;
        // If it fails, the daemon's own reason must be out before this process ends.
        let daemon = PrivateDaemon::start(flags, variables, log.into());
        let daemon = daemon.inspect_err(|_| drop(passing_on.join()))?;
        let ready_seconds = Some(began.elapsed().as_secs_f64());
        let parts = daemon.disk()?.homes;
        let description = parts.iter().map(|it| format!("{} ({})", it.device, it.name)).join(" + ");
        let (socket, pid) = (daemon.socket.clone(), daemon.pid);
        Ok(Self { socket, writable: true, description, ready_seconds, pid, daemon: Some(daemon) })
    }

    pub fn daemon(&self) -> Result<&PrivateDaemon> {
        self.daemon.as_ref().context("the back end is not ours")
    }

    /// The client's requests use the first `len` bytes of `buffers`.
    pub fn connect(&self, work: Work, buffers: &Buffers, len: usize) -> Result<LoadClient> {
        LoadClient::new(Connection::open(&self.socket, self.writable)?, work, buffers, len)
    }

    /// Fills the disk from the first MiB of `buffers`, if it is writable. Returns its size.
    pub fn fill(&self, buffers: &Buffers) -> Result<u64> {
        let mut client = self.connect(FILLING, buffers, FILLING.bytes())?;
        if self.writable {
            client.fill()?;
        }
        Ok(client.connection.capacity)
    }

    /// The usual runs, of `time` each. The result has no name yet.
    pub fn runs(
        &self,
        client: &mut LoadClient,
        work: Work,
        op: Op,
        time: Duration,
    ) -> Result<Measure> {
        let runs = (0..RUNS).map(|_| self.with_cpu_time(|| client.run(work, op, time)));
        Ok(Measure::of("", op, work.bytes(), runs.try_collect()?))
    }

    /// Adds to a run the CPU time that the back end used.
    pub fn with_cpu_time(&self, run: impl FnOnce() -> Result<Sample>) -> Result<Sample> {
        let (sample, daemon_cpu_ns) = self.cpu_ns_during(run);
        Ok(Sample { daemon_cpu_ns, ..sample? })
    }

    /// Also returns the CPU time that all the back end's threads used meanwhile, if it is visible.
    pub fn cpu_ns_during<T>(&self, work: impl FnOnce() -> T) -> (T, Option<u64>) {
        let so_far = || self.processes().into_iter().filter_map(cpu_time_ns).sum1::<u64>();
        let before = so_far();
        let result = work();
        (result, so_far().zip(before).map(|(now, then)| now.saturating_sub(then)))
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
        let pid_if_ours = |entry: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
            let pid: u32 = stat.split(' ').next()?.parse().ok()?;
            let parent: u32 = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
            (self.pid != 0 && (pid == self.pid || parent == self.pid)).then_some(pid)
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(pid_if_ours).collect()
    }
}
