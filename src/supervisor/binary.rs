//! Running a release's binary: to check it, as a serving process, and as the next parent.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::link::{CAN_BE_PARENT, CAN_TAKE, KNOWS_HOST_DISKS, SUBCOMMAND};
use crate::sys::process::{self, Role};
use crate::sys::socket::Packets;
use crate::sys::{memory_file, path_of, signals};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// The variable that names the descriptor of a memory file with the [`Manifest`].
const MANIFEST_VARIABLE: &str = "VHOST_USER_VRAM_WILL";

/// Held open, so that it stays the same when a package replaces the file.
#[derive(Clone)]
pub struct Binary {
    pub file: Arc<File>,
    /// It has said that it can take the parent's place too.
    pub can_be_parent: bool,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(process::open_without_reading(path).context("it cannot be opened")?)
    }

    pub fn new(file: File) -> Result<Self> {
        ensure!(file.metadata()?.is_file(), "it is not an ordinary file");
        Ok(Self { file: Arc::new(file), can_be_parent: false })
    }

    pub fn path(&self) -> PathBuf {
        path_of(&self.file)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.path());
        command.arg0("vhost-user-vram").arg(SUBCOMMAND).stdin(Stdio::null());
        for variable in ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"] {
            command.env_remove(variable);
        }
        command
    }

    /// Asks the binary whether it understands records of this version, and can open `devices`.
    pub fn check(self, version: &Value, devices: &[String], role: Role) -> Result<Self> {
        let (mut output, input) = std::io::pipe()?;
        let mut command = self.command();
        command.args(["--can-take", &version.to_string()]).stdout(input.try_clone()?).stderr(input);
        command.args(devices.iter().map(|device| format!("--needs={device}")));
        process::end_with_this_thread(&mut command);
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
        let says = |wanted| answer.lines().any(|line| line == wanted);
        ensure!(
            says(CAN_TAKE),
            "it cannot take over state of version {version} (it said '{}')",
            answer.trim()
        );
        ensure!(
            role == Role::Guests || says(KNOWS_HOST_DISKS),
            "it is of a release that has no host disks"
        );
        Ok(Self { can_be_parent: says(CAN_BE_PARENT), ..self })
    }

    /// Starts a serving process with its ends of the sockets for its calls and its orders.
    pub fn start(&self, calls: &Packets, orders: &Packets, stdin: Stdio) -> Result<Child> {
        let fds = [calls.0.as_raw_fd(), orders.0.as_raw_fd()];
        let mut command = self.command();
        // Its own process group keeps the terminal's signals away from it. It starts with the other
        // signals blocked, and then ignores them.
        command.args(fds.map(|fd| fd.to_string())).stdin(stdin).process_group(0);
        process::pass_descriptors(&mut command, fds);
        Ok(command.spawn()?)
    }
}

/// Why a process becomes the parent through an `exec`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExecCause {
    /// The parent has replaced itself, in a `restart`.
    Upgrade { standby: Option<u32> },
    /// The parent has died, and this process was its standby.
    Death,
}

/// What [`exec`] tells the next parent. Every later release must read this format.
#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(rename = "occasion")]
    cause: ExecCause,
    descriptors: Vec<(String, RawFd)>,
}

/// The descriptors of a backup, by name.
pub type BackupDescriptors<'a> = [(String, BorrowedFd<'a>)];

/// Runs `binary` in this process, as the next parent, with the descriptors in `held`.
pub fn exec(
    binary: &Path,
    argv: &[OsString],
    held: &BackupDescriptors,
    cause: ExecCause,
) -> Result<Infallible> {
    let (name, arguments) = argv.split_first().context("the daemon has no name")?;
    let descriptors = held.iter().map(|(name, fd)| (name.clone(), fd.as_raw_fd())).collect();
    let mut file = memory_file::create("vram-manifest", 0)?;
    file.write_all(&serde_json::to_vec(&Manifest { cause, descriptors })?)?;
    let mut command = Command::new(binary);
    command.arg0(name).args(arguments).env(MANIFEST_VARIABLE, file.as_raw_fd().to_string());
    let set_flags = |flags| {
        held.iter().map(|it| it.1).chain([file.as_fd()]).try_for_each(|fd| fcntl_setfd(fd, flags))
    };
    let error = set_flags(FdFlags::empty()).map_or_else(Into::into, |()| command.exec());
    let _ = set_flags(FdFlags::CLOEXEC);
    Err(error.into())
}

/// What [`exec`] has passed to this process.
pub struct Inheritance {
    pub(super) cause: ExecCause,
    pub(super) held: Vec<(String, OwnedFd)>,
}

impl Inheritance {
    /// `None` in a process that was started in any other way.
    ///
    /// # Safety
    /// The process has only one thread, since this changes the environment.
    pub unsafe fn take() -> Result<Option<Self>> {
        let Ok(number) = std::env::var(MANIFEST_VARIABLE) else { return Ok(None) };
        // SAFETY: the caller has promised that no other thread reads the environment.
        unsafe { std::env::remove_var(MANIFEST_VARIABLE) };
        let mut file = File::from(process::inherit(number.parse().context(MANIFEST_VARIABLE)?)?);
        file.rewind()?;
        let Manifest { cause, descriptors } = serde_json::from_reader(BufReader::new(file))?;
        let held = descriptors.into_iter().map(|(name, fd)| Ok((name, process::inherit(fd)?)));
        Ok(Some(Self { cause, held: held.collect::<Result<_>>()? }))
    }
}
