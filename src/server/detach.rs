//! Detaching: the serving process exits, and leaves its disks and connections to the next one.
//!
//! It does so for a `restart`, and by itself whenever only a new process can do what is needed.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::parking::{self, unexported_devices};
use super::served::ServedDisk;
use super::state::Server;
use crate::api::link::{DISKS_PARKED, News, RESTART_ASKED, SETTINGS_CHANGED};
use crate::device::{Spec, drm};
use crate::export::Export;
use crate::store::{NO_REPORT, Placement, Report};
use crate::sys::{process, sandbox};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::OpenDevice;

/// How long a `status` that is being answered may hold up a restart.
const LAST_ANSWERS: Duration = Duration::from_millis(200);
/// How long a process that has parked its disks waits for commands that only look.
const OTHER_ANSWERS: Duration = Duration::from_secs(1);

/// Exits, and gives the parent `why` as the reason. After an error the process serves on.
pub fn detach(server: &Server, why: &str, report: Report<'_>) -> Result<Infallible> {
    let _leaving = server.locks.leaving.lock();
    ensure!(
        server.all().iter().all(|served| served.export.outlives_the_process()),
        "the connection of --fd is not kept, and its front end could not connect again"
    );
    log::debug!("detaching once the running commands have ended: {why}");
    server.changes.close();
    server.changes.wait();
    // The watcher may be in the middle of a step. It begins no other.
    drop(server.locks.parking.lock());
    park_unexported_memory(server, report)
        .inspect_err(|_| server.changes.reopen())
        .context("cannot park the data that would be lost, so the old process still serves")?;
    // This comes before the queues stop, so that it adds nothing to the guests' pause.
    server.answers.close();
    server.answers.wait_for(LAST_ANSWERS);
    exit(server, why)
}

/// Finishes the requests in flight and exits. No command may be changing anything.
fn exit(server: &Server, why: &str) -> ! {
    Export::detach_all(server.all().iter().map(|served| &served.export));
    server.parent.tell(News::Leaving(why.into()));
    process::exit_now(0)
}

/// Moves the data that would die with this process. If that fails, the data is moved back.
fn park_unexported_memory(server: &Server, report: Report<'_>) -> Result<()> {
    let place = server.park_to().unwrap_or(Spec::PARKING_PLACE);
    let rule = |at: &Placement, device: &OpenDevice| {
        if device.capabilities.exports { None } else { parking::parked(at, &place) }
    };
    let mut disks = server.all();
    disks.retain(|served| !unexported_devices(served).is_empty());
    let parked = disks.iter().try_for_each(|it| parking::park_for_next_process(it, &rule, report));
    let undo = |_: &_| disks.iter().for_each(|served| parking::bring_back(server, served));
    parked.and_then(|()| server.faults.forgive()).inspect_err(undo)
}

/// Detaches if a disk's record has settings that this process does not use.
pub fn for_new_settings(server: &Server) {
    if server.has_new_settings.swap(false, Relaxed) {
        let Err(error) = detach(server, SETTINGS_CHANGED, NO_REPORT);
        log::warn!("the new settings wait for a `restart`: {error:#}");
    }
}

/// Detaches once leftover jobs have ended, since only a takeover puts their memory back into use.
pub fn after_leftover_jobs(server: &Server) {
    let device = server.faults.wait_for_leftover_jobs();
    log::info!("the copies that were left on {device} have ended");
    let Err(error) = detach(server, RESTART_ASKED, NO_REPORT);
    log::error!("requests for {device} wait for a `restart`: {error:#}");
}

/// While disks are parked, their card may be given to a VM, and it returns with new nodes in
/// `/dev`. Under Landlock only a new process can open those, and it gets the unread order.
pub fn for_new_device_nodes(server: &Server) {
    if is_away(server)
        && sandbox::has_new_devices()
        && !server.changes.is_closed()
        && server.changes.count() == 0
        && server.all().iter().all(|served| keeps_its_connection(served))
    {
        log::info!("a GPU has new nodes in /dev, so a new serving process takes over");
        let Err(error) = detach(server, RESTART_ASKED, NO_REPORT);
        warn_throttled!("{error:#}");
    }
}

fn keeps_its_connection(served: &ServedDisk) -> bool {
    served.export.client().is_none_or(|client| client.kept)
}

/// Has `answer` end a command that has changed something. Then detaches, if that command has left
/// the disks parked with a GPU's device node open.
///
/// A driver's library keeps its nodes open until the process ends, even with no context left. The
/// card cannot be unbound from its driver, reset or passed to a VM meanwhile. The new process loads
/// no driver until `unpark`. It gets the client's next request, so the answer to that request shows
/// that the nodes are closed.
pub fn answer_and_close_device_nodes(server: &Server, answer: impl FnOnce()) {
    let leaving = if needs_no_gpu(server) { server.locks.leaving.try_lock() } else { None };
    let is_wanted = leaving.is_some() && drm::has_gpu_node_open();
    // This keeps the watcher from bringing data back meanwhile.
    let parking = if is_wanted { server.locks.parking.try_lock_for(OTHER_ANSWERS) } else { None };
    let is_leaving = parking.is_some() && stop_taking_orders(server);
    answer();
    if is_leaving {
        exit(server, DISKS_PARKED);
    }
}

/// Whether disks are parked, and none has anything on a GPU.
fn needs_no_gpu(server: &Server) -> bool {
    is_away(server) && server.usage().all(|it| !it.device.is_gpu())
}

/// Whether disks are parked, at somebody's request or because the daemon has left a card.
fn is_away(server: &Server) -> bool {
    !server.park_requests().is_empty() || server.sharing.statuses().iter().any(|it| it.has_left)
}

/// Fails if a new process would cost something.
fn check_detach_is_safe(server: &Server) -> Result<()> {
    ensure!(
        !server.is_locked_for_swap(),
        "it needs memory to start, while the host may be swapping to a disk"
    );
    for served in server.all() {
        let name = served.name();
        let stays_connected = keeps_its_connection(&served) && served.export.outlives_the_process();
        ensure!(stays_connected, "on '{name}', its front end would lose the connection");
        ensure!(unexported_devices(&served).is_empty(), "on '{name}', its data would be lost");
    }
    Ok(())
}

/// Leaves all further orders to the next process. False if this process has to stay.
fn stop_taking_orders(server: &Server) -> bool {
    if let Err(reason) = check_detach_is_safe(server) {
        log::warn!(
            "the GPU's memory is free, but its device nodes stay open until a `restart`, since a \
             new serving process is not safe now: {reason}"
        );
        return false;
    }
    let began = Instant::now();
    // Any other command that changes something, such as a mirror, gets here at its own end.
    while server.changes.count() == 0 && began.elapsed() < OTHER_ANSWERS {
        // Such a command may also have run from start to end meanwhile, so this checks again.
        let is_still_wanted = || server.changes.count() == 0 && needs_no_gpu(server);
        if server.answers.close_if(|running| running == 1 && is_still_wanted()) {
            server.changes.close();
            return true;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    false
}
