//! What commands need to talk to a running daemon: finding its control socket, sending requests,
//! attaching files, and cancelling on a signal.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use rustix::process::geteuid;
use serde::de::{DeserializeOwned, IgnoredAny};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::output::ProgressMeter;
use crate::api::status::DiskStatus;
use crate::api::{self, Call, Request};
use crate::sys::folders::{self, is_ours_alone};
use crate::text::quote::shown;

/// The control sockets of the package's two services: for guests, and for host disks.
pub const SERVICE: &str = "/run/vhost-user-vram/control.sock";
pub const HOST_SERVICE: &str = "/run/vhost-user-vram-host/control.sock";
const FILE: &str = "control.sock";

#[derive(Default, clap::Args)]
pub struct Daemon {
    /// The daemon's control socket [default: $VHOST_USER_VRAM_CONTROL, your own daemon's, or the
    /// service's]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// The search runs once, so that all requests of a command go to the same daemon.
    #[arg(skip)]
    found: OnceLock<PathBuf>,
}

// A disk of a daemon. Its name may be an argument, or the value of `--disk`.
#[derive(clap::Args)]
pub struct Target {
    /// Which disk [default: the only one; all for status, list, move, park and unpark]
    #[arg(conflicts_with = "disk")]
    name: Option<String>,
    /// The same as NAME
    #[arg(long, value_name = "NAME")]
    disk: Option<String>,
    #[command(flatten)]
    pub daemon: Daemon,
}

impl Target {
    /// The disk's name, if one is given.
    pub fn disk(&self) -> Option<String> {
        self.name.clone().or(self.disk.clone())
    }

    /// The disk that is named, or else all disks.
    pub fn disks(&self) -> Result<Vec<DiskStatus>> {
        let mut disks = self.daemon.disks()?;
        disks.retain(|disk| self.disk().is_none_or(|name| name == disk.name));
        Ok(disks)
    }
}

impl Daemon {
    pub fn at(control: PathBuf) -> Self {
        Self { control: Some(control), found: OnceLock::new() }
    }

    pub fn named_socket(&self) -> Option<PathBuf> {
        self.control.clone().or_else(socket_in_environment)
    }

    pub fn socket(&self) -> Result<&Path> {
        if let Some(path) = self.found.get() {
            return Ok(path);
        }
        let path = self.named_socket().map_or_else(find_socket, Ok)?;
        log::debug!("using the control socket {}", shown(&path));
        Ok(self.found.get_or_init(|| path))
    }

    /// Whether no daemon is running, as opposed to one that we may not use.
    pub fn is_absent(&self) -> bool {
        let absent = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
        match self.socket() {
            Ok(socket) => UnixStream::connect(socket).is_err_and(|it| absent.contains(&it.kind())),
            Err(error) => error.is::<NoDaemon>(),
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send::<_, File>(request, &[])
    }

    /// Sends `files` with a request that says that they are attached.
    pub fn send<T: DeserializeOwned, F: AsFd>(&self, request: &Request, files: &[F]) -> Result<T> {
        let files = &files.iter().map(AsFd::as_fd).collect_vec();
        let mut progress = ProgressMeter::default();
        Call { path: self.socket()?, request, files, is_cancelled: &|| false }
            .make(|done, total| progress.show(done, total))
    }

    /// Sends a request whose result does not matter, as long as it succeeds.
    pub fn tell(&self, request: &Request) -> Result<()> {
        self.ask::<IgnoredAny>(request).map(drop)
    }

    pub fn disks(&self) -> Result<Vec<DiskStatus>> {
        self.ask(&Request::List {})
    }

    /// Fails if a command that destroys the data of `disk`, or of an unnamed disk, could have been
    /// meant for another running daemon.
    pub fn check_is_unambiguous(&self, disk: Option<&str>) -> Result<()> {
        let chosen = self.socket()?;
        if self.named_socket().is_some() {
            return Ok(());
        }
        let could_be_meant = |socket: &PathBuf| {
            let Some(name) = disk else { return true };
            let disks = api::call::<Vec<DiskStatus>>(socket, &Request::List {});
            disks.ok().is_none_or(|disks| disks.iter().any(|it| it.name == name))
        };
        let mut others = usual_sockets();
        // A user who is not root can destroy none of the service's disks.
        others.retain(|path| geteuid().is_root() || path != Path::new(SERVICE));
        others.retain(|path| path != chosen && UnixStream::connect(path).is_ok());
        others.extend(second_sockets());
        others.retain(could_be_meant);
        let all = [chosen.into()].iter().chain(&others).map(|it| shown(it)).join(" or ");
        ensure!(
            others.is_empty(),
            "several daemons are running, and this command destroys data: add --control with {all}"
        );
        Ok(())
    }

    /// Opens the absolute `path` for a request to attach, unless the daemon is to open it itself.
    ///
    /// The daemon opens files in its own folders itself, so that it owns what it saves there. It
    /// could also plant a link there, which we would follow with our greater rights.
    pub fn attach<F>(
        &self,
        path: Option<&Path>,
        open: impl FnOnce(&Path) -> Result<F>,
    ) -> Result<Option<F>> {
        let Some(path) = path else { return Ok(None) };
        let us = geteuid().as_raw();
        let daemons_user = self.socket()?.metadata().map_or(us, |socket| socket.uid());
        let mut is_daemons = false;
        for step in path.ancestors() {
            let Ok(metadata) = step.symlink_metadata() else { continue };
            let is_trusted = metadata.uid() == us || metadata.uid() == 0;
            is_daemons |= !is_trusted && metadata.uid() == daemons_user;
            ensure!(
                is_trusted || !metadata.is_symlink() || metadata.uid() == daemons_user,
                "{} is a link that another user has made: name what it points to instead",
                shown(step)
            );
        }
        log::debug!("{} is in a folder of the daemon's user: {is_daemons}", shown(path));
        (!is_daemons).then(|| open(path)).transpose()
    }
}

pub fn socket_in_environment() -> Option<PathBuf> {
    std::env::var_os("VHOST_USER_VRAM_CONTROL").filter(|it| !it.is_empty()).map(PathBuf::from)
}

/// Where the user's own daemon may have its socket, the best place first.
fn own_folders() -> Vec<PathBuf> {
    folders::user_runtime().into_iter().chain([folders::fallback_runtime()]).collect()
}

fn trusted_folders() -> impl Iterator<Item = PathBuf> {
    own_folders().into_iter().filter(|folder| is_ours_alone(folder))
}

/// The paths that a daemon with no `--control` tries in turn. The second is for when another
/// daemon has the first.
pub fn default_sockets() -> Result<Vec<PathBuf>> {
    let usual = match socket_in_environment() {
        Some(path) => std::path::absolute(path)?,
        None => folders::create_for_sockets()?.join(FILE),
    };
    let second = usual.with_file_name(format!("control-{}.sock", std::process::id()));
    Ok(vec![usual, second])
}

/// The user's own daemon comes first, and then the service. Root tries the service before a daemon
/// of its own, and the service for host disks last.
fn usual_sockets() -> Vec<PathBuf> {
    let own = trusted_folders().map(|folder| folder.join(FILE));
    if geteuid().is_root() {
        return [SERVICE.into()].into_iter().chain(own).chain([HOST_SERVICE.into()]).collect();
    }
    own.chain([SERVICE.into()]).collect()
}

/// The sockets of the running daemons that started while another had the usual one.
fn second_sockets() -> impl Iterator<Item = PathBuf> {
    let entries = trusted_folders().flat_map(std::fs::read_dir).flatten().flatten();
    let seconds = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"control-"));
    seconds.map(|entry| entry.path()).filter(|path| UnixStream::connect(path).is_ok())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "no daemon is running at {0}: start one, as with `vhost-user-vram --size 2G`, or name its socket with --control"
)]
struct NoDaemon(String);

/// The first of the usual sockets that answers.
fn find_socket() -> Result<PathBuf> {
    let mut is_forbidden = false;
    for path in usual_sockets() {
        let Err(error) = UnixStream::connect(&path) else { return Ok(path) };
        log::debug!("no daemon answers at {}: {error}", shown(&path));
        is_forbidden |= error.kind() == ErrorKind::PermissionDenied;
    }
    ensure!(
        !is_forbidden,
        "you may not use the service's socket, {SERVICE}: use sudo, or join its control-group"
    );
    // A second socket is never chosen unasked: the command may be meant for a daemon that has gone.
    if let Some(other) = second_sockets().next().as_deref().map(shown) {
        bail!("no daemon has the usual socket. For the one that runs, add --control {other}");
    }
    bail!(NoDaemon(format!("{} or at {SERVICE}", shown(&own_folders()[0].join(FILE)))))
}

/// Catches the signals that would end a command, so that it can cancel its request and tidy up.
/// Programs that the command starts get them as usual.
pub struct Signals(Arc<AtomicUsize>);

impl Signals {
    pub fn catch() -> std::io::Result<Self> {
        let last = Arc::new(AtomicUsize::new(0));
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            // Under `nohup`, a closed terminal must go on meaning nothing.
            if !crate::sys::signals::is_ignored(signal) {
                signal_hook::flag::register_usize(signal, last.clone(), signal as usize)?;
            }
        }
        Ok(Self(last))
    }

    pub fn is_pending(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    /// The last signal that has come since the last call.
    pub fn take(&self) -> Option<i32> {
        Some(self.0.swap(0, SeqCst) as i32).filter(|&signal| signal != 0)
    }
}

/// Polls `is_done` until it holds. Returns false if `timeout` passes first.
pub fn wait_until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() >= timeout {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}
