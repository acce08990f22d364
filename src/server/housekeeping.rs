//! The thread that does what no command asks for: it removes disks whose user has ended, and
//! repairs.

use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::served::ServedDisk;
use super::state::Server;
use super::stopping::{self, StopCause};
use super::{detach, membership, parking};
use crate::disk::{Action, Force, Process};
use crate::text::quote::shown;
use crate::text::throttled_log::warn_throttled;
use crate::upgrade;

const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(500);
/// How long a daemon that `run` has started stays without a disk.
const LINGER: Duration = Duration::from_secs(2);

pub fn keep_house(server: &Arc<Server>) {
    detach::for_new_settings(server);
    let (mut next_ending, mut last_used) = (Instant::now(), Instant::now());
    loop {
        std::thread::sleep(HOUSEKEEPING_EVERY);
        parking::end_abandoned_request(server);
        stopping::stop_if_due(server);
        if !stopping::is_unused(server) {
            last_used = Instant::now();
        } else if last_used.elapsed() > LINGER {
            let Err(error) = stopping::shut_down(server, StopCause::Unused, || ());
            log::debug!("the daemon stays: {error:#}");
        }
        for served in server.all() {
            let name = served.name();
            if Instant::now() >= next_ending
                && let Err(error) = remove_if_its_user_has_ended(server, &served)
            {
                log::error!("{name}: {error:#}");
                next_ending = Instant::now() + stopping::SAVE_AGAIN;
            }
            served.export.repair();
            if let Err(error) = mend_socket(server, &served) {
                warn_throttled!("{name}: its socket's file is gone: {error:#}");
            }
            upgrade::store::tidy(&served.disk.store);
            if let Err(error) = served.disk.store.free_discarded() {
                warn_throttled!("{name}: cannot free discarded memory: {error:#}");
            }
        }
    }
}

fn remove_if_its_user_has_ended(server: &Server, served: &ServedDisk) -> Result<()> {
    let ServedDisk { disk, export, spec, .. } = served;
    if export.vhost().is_some_and(|backend| backend.has_ended()) && !disk.is_needed_later() {
        end_with_connection(server, served).context("its front end has left")?;
    }
    let is_unneeded = || disk.may(Action::Remove, Force::No).is_ok();
    if spec.ends_with.is_some_and(Process::has_ended) && is_unneeded() {
        if_idle(server, served, || membership::remove(server, served, Action::Remove, Force::No))
            .context("the program that has added it has ended")?;
    }
    Ok(())
}

/// The disk of a connected `--fd` ends with its front end, and the daemon with its only disk.
fn end_with_connection(server: &Server, served: &ServedDisk) -> Result<()> {
    if server.all().len() == 1 && server.pending.lock().is_empty() {
        match stopping::shut_down(server, StopCause::ConnectionEnded(None), || ())? {}
    }
    if_idle(server, served, || membership::remove(server, served, Action::Remove, Force::Yes))
}

/// Makes a disk's socket again if its file has been deleted, as by a cleaner of old files.
fn mend_socket(server: &Server, served: &ServedDisk) -> Result<()> {
    let is_missing = |path: &Path| path.symlink_metadata().is_err_and(|it| it.kind() == NotFound);
    let path = served.spec.socket_path.as_ref().filter(|path| is_missing(path));
    let Some((path, backend)) = path.zip(served.export.vhost()) else { return Ok(()) };
    if_idle(server, served, || {
        backend.listen_at(server.listen(&served.spec)?.into());
        ensure!(!is_missing(path), "systemd has made {}: restart its socket unit", shown(path));
        log::warn!("{}: {} was deleted, and is made again", served.name(), shown(path));
        Ok(())
    })
}

/// Leaves `change` to the next round while a command is busy, or the process is leaving.
fn if_idle(server: &Server, served: &ServedDisk, change: impl Fn() -> Result<()>) -> Result<()> {
    let Some(_changing) = server.changes.begin() else { return Ok(()) };
    let Some(_membership) = server.locks.membership.try_lock() else { return Ok(()) };
    let is_listed = server.all().iter().any(|other| std::ptr::eq(&**other, served));
    if is_listed { change() } else { Ok(()) }
}
