//! Sending a request to a running daemon.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::args::Daemon;
use super::locate::control_socket;
use super::progress::Progress;
use super::signals::Caught;
use crate::daemon::control::{Call, Request};

fn make<T: DeserializeOwned>(
    daemon: &Daemon,
    request: &Request,
    file: Option<BorrowedFd<'_>>,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<T> {
    let path = control_socket(daemon.control.clone())?;
    let mut progress = Progress::new();
    let call = Call { path: &path, request, file, is_cancelled };
    Ok(serde_json::from_value(call.make(|done, total| progress.show(done, total))?)?)
}

/// Whether a daemon of version 0.1 has refused a request for having this `field`.
fn is_unknown(field: &str, error: &anyhow::Error) -> bool {
    error.to_string().contains(&format!("unknown field `{field}`"))
}

pub fn ask<T: DeserializeOwned>(daemon: &Daemon, request: &Request) -> Result<T> {
    make(daemon, request, None, &|| false)
}

/// A signal cancels the request, and makes this return an error.
pub fn ask_until_signal<T: DeserializeOwned>(
    daemon: &Daemon,
    request: &Request,
    signals: &Caught,
) -> Result<T> {
    let is_cancelled = || signals.take().is_some();
    match (make(daemon, request, None, &is_cancelled), request.without_hold()) {
        // The package's suspend hook names its hold, also to a daemon that awaits its upgrade.
        (Err(error), Some(plain)) if is_unknown("hold", &error) => {
            make(daemon, &plain, None, &is_cancelled)
        }
        (outcome, _) => outcome,
    }
}

/// For a request that names a `file` that we have opened, since the daemon may be unable to.
/// `request` is told whether to say that it is attached, and that is returned with the result. A
/// daemon of version 0.1 can only open the path itself.
pub fn ask_with_file<T: DeserializeOwned>(
    daemon: &Daemon,
    file: BorrowedFd<'_>,
    request: impl Fn(bool) -> Request,
) -> Result<(T, bool)> {
    match make(daemon, &request(true), Some(file), &|| false) {
        Ok(result) => Ok((result, true)),
        Err(error) if is_unknown("attached", &error) => Ok((ask(daemon, &request(false))?, false)),
        Err(error) => Err(error),
    }
}
