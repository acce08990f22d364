//! What `bench` and `selftest` share: a daemon of their own, and libblkio as its front end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use blkio::{Blkio, Blkioq, Completion, MemoryRegion};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::de::IgnoredAny;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::child::await_ready;
use super::client::wait_until;
use crate::api::status::{DiskStatus, Status};
use crate::api::{self, Call, Request};
use crate::sys::mapping::Mapping;
use crate::sys::memory_file::{create_sealed, punch_hole};
use crate::sys::{process, spawn};
use crate::text::quote::shown;

const CONTROL_SOCKET: &str = "control.sock";
/// Longer than the 15 s that a stopping daemon may spend waiting for a hung device.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than the 15 s after which the daemon fails the requests of a hung device.
const IO_TIMEOUT: Duration = Duration::from_secs(30);

static ENVIRONMENT: OnceLock<Vec<(OsString, OsString)>> = OnceLock::new();
/// The running daemons by process id, where the thread that handles signals can reach them.
static RUNNING: Mutex<BTreeMap<u32, (Child, TempDir)>> = Mutex::new(BTreeMap::new());
static HANDLES_SIGNALS: AtomicBool = AtomicBool::new(false);

/// Call this before any driver loads. NVIDIA's OpenCL loader cuts `OCL_ICD_FILENAMES` short in
/// place, and a daemon that inherited the result would miss devices.
pub fn save_environment() -> &'static [(OsString, OsString)] {
    ENVIRONMENT.get_or_init(|| std::env::vars_os().collect())
}

/// A daemon in a temporary folder.
///
/// Nothing of it outlives the subcommand. Dropping it stops it and removes the folder, and so do
/// SIGINT, SIGTERM and SIGHUP. If the subcommand is killed outright, the daemon still stops.
pub struct PrivateDaemon {
    /// The parent process.
    pub pid: u32,
    /// Where the disk is served.
    pub socket: PathBuf,
    pub control: PathBuf,
}

impl PrivateDaemon {
    /// Starts this binary with one disk that `flags` describe, and waits until it serves.
    pub fn start(flags: &[String], variables: &[(&str, &str)], log: Stdio) -> Result<Self> {
        // A signal that comes from here on waits for the lock, and finds both folder and process.
        let mut running = RUNNING.lock();
        if !HANDLES_SIGNALS.swap(true, Relaxed) {
            clean_up_on_signals()?;
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder (see TMPDIR)")?;
        let [socket, control] = ["disk.sock", CONTROL_SOCKET].map(|name| folder.path().join(name));
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--socket-path").arg(&socket).arg("--control").arg(&control).args(flags);
        command.env_clear().envs(save_environment().iter().cloned());
        command.envs(variables.iter().copied());
        // Its own process group keeps Ctrl-C away from it, so that it is stopped once, by us.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).process_group(0);
        process::end_with_this_thread(&mut command);
        log::debug!("starting a daemon with {flags:?}");
        let mut child = command.spawn().context("cannot start a daemon")?;
        let output = child.stdout.take();
        let daemon = Self { pid: child.id(), socket, control };
        running.insert(daemon.pid, (child, folder));
        drop(running);

        let is_ready = await_ready(output.context("the daemon has no output")?);
        ensure!(is_ready, "the daemon did not start");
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

    /// Stops the daemon and removes its folder. Fails unless the daemon ended cleanly.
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
    let (path, request) =
        (&folder.path().join(CONTROL_SOCKET), &Request::Stop { discard: true, if_unused: false });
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

/// Memory that a back end can map, as it maps a guest's.
pub struct SharedMemory {
    pub mapping: Mapping,
    pub file: File,
}

impl SharedMemory {
    /// A page takes no host memory until it is written.
    pub fn new(len: usize) -> Result<Self> {
        let file = create_sealed("guest", len as u64)?;
        let mapping = Mapping::shared(&file, 0, len).context("cannot map the buffers")?;
        Ok(Self { mapping, file })
    }

    /// Gives pages back to the host, as a balloon does.
    pub fn punch(&self, offset: usize, len: usize) -> Result<()> {
        punch_hole(&self.file, offset as u64, len as u64).context("cannot punch a hole")
    }
}

/// A front end's connection. It must be dropped before the memory that it has shared.
pub struct Connection {
    /// Empty until [`Self::start`]. They are declared first, so that they end before `blkio`.
    pub queues: Vec<Blkioq>,
    blkio: Blkio,
    pub capacity: u64,
    pub block_size: usize,
}

impl Connection {
    pub fn open(socket: &Path, writable: bool) -> Result<Self> {
        let mut blkio = Blkio::new("virtio-blk-vhost-user")?;
        blkio.set_str("path", socket.to_str().context("the socket's path is not UTF-8")?)?;
        blkio.set_bool("read-only", !writable)?;
        blkio.connect().with_context(|| format!("cannot use {}", shown(socket)))?;
        let capacity = blkio.get_u64("capacity")?;
        let block_size = blkio.get_i32("request-alignment")? as usize;
        Ok(Self { queues: Vec::new(), blkio, capacity, block_size })
    }

    /// Starts `count` queues, or as many as the back end has. Without `interrupts` they poll.
    pub fn start(&mut self, count: usize, interrupts: bool) -> Result<()> {
        let count = self.blkio.get_i32("max-queues")?.min(count as i32);
        self.blkio.set_i32("queue-size", 1024)?;
        self.blkio.set_i32("num-queues", if interrupts { count } else { 0 })?;
        self.blkio.set_i32("num-poll-queues", if interrupts { 0 } else { count })?;
        let started = self.blkio.start()?;
        self.queues = if interrupts { started.queues } else { started.poll_queues };
        Ok(())
    }

    /// Has the back end map the first `len` bytes of `memory`.
    pub fn share(&mut self, memory: &SharedMemory, len: usize) -> Result<()> {
        let (addr, fd) = (memory.mapping.as_ptr() as usize, memory.file.as_raw_fd());
        let region = MemoryRegion { addr, iova: 0, len, fd, fd_offset: 0, flags: 0 };
        Ok(self.blkio.map_mem_region(&region)?)
    }
}

/// Submits what is queued, and waits until `at_least` requests have completed.
#[inline]
pub fn complete<'a>(
    queue: &mut Blkioq,
    room: &'a mut [MaybeUninit<Completion>],
    at_least: usize,
) -> Result<&'a [Completion]> {
    let count = queue.do_io(room, at_least, Some(&mut { IO_TIMEOUT }), None);
    let count = count.with_context(|| format!("the back end gave no answer in {IO_TIMEOUT:?}"))?;
    // SAFETY: `do_io` has filled this many.
    Ok(unsafe { room[..count].assume_init_ref() })
}
