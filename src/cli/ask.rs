//! Sending a request to a running daemon.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;

use super::args::Daemon;
use super::files::is_ours_to_open;
use super::locate::other_sockets;
use super::progress::Progress;
use super::signals::Caught;
use crate::api::status::DiskStatus;
use crate::api::{self, Call, Request};
use crate::text::quote::shown;

fn make<T: DeserializeOwned>(
    daemon: &Daemon,
    request: &Request,
    file: Option<BorrowedFd<'_>>,
    is_cancelled: &dyn Fn() -> bool,
    progress: &mut Progress,
) -> Result<T> {
    let call = Call { path: daemon.socket()?, request, files: file.as_slice(), is_cancelled };
    call.make(|done, total| progress.show(done, total))
}

pub fn ask<T: DeserializeOwned>(daemon: &Daemon, request: &Request) -> Result<T> {
    make(daemon, request, None, &|| false, &mut Progress::new())
}

/// For a command that destroys the data of `disk`, or of an unnamed one: it fails if the command
/// could have meant another daemon.
pub fn check_no_other_daemon(daemon: &Daemon, disk: Option<&str>) -> Result<()> {
    let chosen = daemon.socket()?;
    let could_be_meant = |socket: &Path| {
        let (Some(name), Ok(disks)) =
            (disk, api::call::<Vec<DiskStatus>>(socket, &Request::List {}))
        else {
            return true;
        };
        disks.iter().any(|it| it.name == name)
    };
    let others = other_sockets(daemon.control.as_deref(), chosen);
    let others: Vec<_> =
        others.iter().filter(|it| could_be_meant(it)).map(|it| shown(it)).collect();
    ensure!(
        others.is_empty(),
        "several daemons are running, and this command destroys data: add --control with {} or {}",
        shown(chosen),
        others.join(" or ")
    );
    Ok(())
}

/// A signal cancels the request, and makes this return an error.
pub fn ask_until_signal<T: DeserializeOwned>(
    daemon: &Daemon,
    request: &Request,
    signals: &Caught,
    progress: &mut Progress,
) -> Result<T> {
    let is_cancelled = || signals.take().is_some();
    make(daemon, request, None, &is_cancelled, progress)
}

/// For a request that names the file at `path`, which we `open` if the daemon may be unable to.
/// `request` is told whether to say that the file is attached. If it was, it comes back with the
/// result.
pub fn ask_with_file<T: DeserializeOwned, F: AsFd>(
    daemon: &Daemon,
    path: &Path,
    open: impl FnOnce() -> Result<F>,
    request: impl Fn(bool) -> Request,
) -> Result<(T, Option<F>)> {
    if is_ours_to_open(daemon, path)? {
        let file = open()?;
        let result =
            make(daemon, &request(true), Some(file.as_fd()), &|| false, &mut Progress::new())?;
        return Ok((result, Some(file)));
    }
    Ok((ask(daemon, &request(false))?, None))
}
