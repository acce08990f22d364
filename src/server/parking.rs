//! Moving disks' data between devices: `move`, and `park` and `unpark`, which free the GPUs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::served::ServedDisk;
use super::state::Server;
use crate::api::{Moved, ParkingCost, invalid};
use crate::device::Spec;
use crate::disk::Process;
use crate::store::{Placement, Report, Rule, Store};
use crate::sys::sync::Running;
use crate::sys::{host, spawn};
use crate::text::size::Size;
use crate::transfer::OpenDevice;

/// The record that marks a disk whose parked pieces go back as soon as a new process serves.
pub const UNPARK: &str = "unpark";
/// Bytes a second that parking reaches even on a narrow link, and on slow storage.
const RATE_TO_RAM: f64 = 1.5e9;
const RATE_TO_FILES: f64 = 1.5e8;
/// Queues and pins let go of a device without data well within this time.
const RELEASE: Duration = Duration::from_secs(5);

type Disks = [Arc<ServedDisk>];

/// Where a piece that is `at` a GPU goes when it is parked on `place`.
pub fn parked(at: &Placement, place: &Spec) -> Option<Placement> {
    let parked_from = Some(at.device.clone());
    at.device.is_gpu().then(|| Placement { device: place.clone(), parked_from })
}

/// Like [`parked`], for a piece on any device. One that is parked already keeps its way back.
pub fn parked_from_anywhere(at: &Placement, place: &Spec) -> Option<Placement> {
    let parked_from = Some(at.parked_from.clone().unwrap_or(at.device.clone()));
    (at.device != *place).then(|| Placement { device: place.clone(), parked_from })
}

fn unparked(at: &Placement, _: &OpenDevice) -> Option<Placement> {
    at.parked_from.clone().map(Placement::from)
}

pub fn cost(server: &Server) -> ParkingCost {
    let (mut bytes, mut needed) = (0, Vec::new());
    for served in server.all() {
        let usage = served.disk.store.usage();
        let on_gpus: u64 = usage.iter().filter(|it| it.device.is_gpu()).map(|it| it.bytes).sum();
        bytes += on_gpus;
        // Looking for a host disk's users is too slow to do every few seconds.
        let is_always_needed = served.spec.settings.ublk || served.exit_image.is_some();
        if on_gpus > 0 && (is_always_needed || served.check_unneeded().is_err()) {
            needed.push(served.name().into());
        }
    }
    let (rate, fits) = match server.usual_parking_place() {
        Spec::File(_) => (RATE_TO_FILES, true),
        _ => (RATE_TO_RAM, host::available_memory().is_none_or(|room| bytes < room)),
    };
    ParkingCost { bytes, seconds: fits.then(|| bytes as f64 / rate), needed }
}

/// Parks one disk or all under the park request `name`, which ends with `process` at the latest.
pub fn park(
    server: &Server,
    name: &str,
    disk: Option<&str>,
    to: Option<Spec>,
    process: Option<Process>,
    report: Report<'_>,
) -> Result<Moved> {
    // A suspend names no place, and must not pull data out of the file that the user chose.
    let moves_parked_data = to.is_some();
    let place = to.unwrap_or_else(|| server.usual_parking_place());
    if place.is_gpu() {
        let why = format!("data is parked on ram or file:DIR. For {place}, use `move`");
        bail!(invalid(why));
    }
    let opened = server.pool.open(&place)?;
    let place = &opened.spec;
    let _parking = server.locks.parking.lock();
    // A disk that is being added is either among these, or sees the request.
    let membership = server.lock_membership()?;
    let (disks, before) = (server.some(disk)?, server.park_requests());
    before.check_name(name).map_err(invalid)?;
    server.change_park_requests(|requests| requests.add(name, disk, place, process))?;
    drop(membership);
    let rule = |at: &Placement, _: &OpenDevice| match parked(at, place) {
        None if moves_parked_data && at.parked_from.is_some() => parked_from_anywhere(at, place),
        from_a_gpu => from_a_gpu,
    };
    let moved = relocate(server, &disks, &rule, report);
    // A request that ends with its process stays, since its end is what moves the data back.
    if moved.is_err() && process.is_none() {
        server.change_park_requests(|requests| requests.put_back(name, before))?;
    }
    moved
}

/// Ends the park request `name` for one disk or all, and moves back what no other request covers.
pub fn unpark(server: &Server, name: &str, disk: Option<&str>, report: Report) -> Result<Moved> {
    let _parking = server.locks.parking.lock();
    let membership = server.lock_membership()?;
    let mut disks = server.some(disk)?;
    server.change_park_requests(|requests| requests.release(name, disk))?;
    drop(membership);
    let requests = server.park_requests();
    let holds = disks.iter().flat_map(|it| requests.names_on(it.name())).sorted().dedup().collect();
    disks.retain(|served| requests.names_on(served.name()).is_empty());
    Ok(Moved { holds, ..relocate(server, &disks, &unparked, report)? })
}

/// Does for a new disk the `park` or `unpark` that has come since it began on `began_on`.
pub fn catch_up(server: &Server, served: &ServedDisk, began_on: Option<Spec>) {
    if server.park_requests().place_for_new_disks() == began_on {
        return;
    }
    let _parking = server.locks.parking.lock();
    let moved = match server.park_requests().place_for_new_disks() {
        Some(place) => served.disk.store.relocate(&|at, _| parked(at, &place), &|_, _| true),
        None => served.disk.store.relocate(&unparked, &|_, _| true),
    };
    if let Err(error) = moved {
        log::warn!("{}: cannot follow the other disks: {error:#}", served.name());
    }
}

/// Parks what `rule` picks until the next process, or [`bring_back`], moves it back.
pub fn park_for_next_process(served: &ServedDisk, rule: Rule, report: Report) -> Result<()> {
    served.record_store.put(UNPARK, &(), None)?;
    served.disk.store.relocate(rule, report).map(drop)
}

pub fn bring_back(server: &Server, served: &ServedDisk) {
    let _parking = server.locks.parking.lock();
    let stays = !server.park_requests().names_on(served.name()).is_empty();
    let moved = if stays { Ok(0) } else { served.disk.store.relocate(&unparked, &|_, _| true) };
    if let Err(error) = moved.and_then(|_| served.record_store.delete(UNPARK)) {
        log::warn!("{}: some data stays parked until `unpark`: {error:#}", served.name());
    }
}

/// Unparks for a `park -- COMMAND` that was killed before it could do so itself.
pub fn end_abandoned_request(server: &Arc<Server>) {
    if let Some(name) = server.park_requests().find_abandoned()
        && !server.locks.parking.is_locked()
        && let Some(changing) = server.changes.begin()
    {
        let _ = unpark_in_background(server, Some(changing), move |server| {
            log::info!("the process that parked the disks as '{name}' has gone, so that hold ends");
            if let Err(error) = unpark(server, &name, None, &|_, _| true) {
                log::warn!("some data stays parked until `unpark`: {error:#}");
            }
        });
    }
}

/// Runs `work` on a thread of its own. `changing` makes a restart or a shutdown wait for it.
pub fn unpark_in_background(
    server: &Arc<Server>,
    changing: Option<Running>,
    work: impl FnOnce(&Server) + Send + 'static,
) -> Result<()> {
    let server = server.clone();
    spawn("unpark", move || {
        work(&server);
        let _ = server.record_needs();
        drop(changing);
    })?;
    Ok(())
}

pub fn move_between(
    server: &Server,
    disks: &Disks,
    from: &Spec,
    to: &Spec,
    report: Report,
) -> Result<Moved> {
    let destination = server.pool.open(to)?;
    let to = &destination.spec;
    let is_source = |device: &OpenDevice| match from {
        Spec::Auto => device.spec.is_gpu(),
        Spec::Pci(api, address) => {
            device.info.pci.as_ref() == Some(address) && api.is_none_or(|it| it == device.info.api)
        }
        _ => device.spec == *from,
    };
    let usage = || disks.iter().flat_map(|served| served.disk.store.usage());
    let sources = usage().filter(|it| it.open.as_deref().is_some_and(is_source));
    let sources: Vec<_> = sources.map(|it| it.device).collect();
    let devices = usage().map(|it| it.device).join(", ");
    ensure!(!sources.is_empty(), invalid(format!("no data is on {from}; it is on {devices}")));
    ensure!(sources.iter().any(|it| it != to), invalid(format!("the data is on {to} already")));
    let rule = |at: &Placement, device: &OpenDevice| {
        (is_source(device) && at.device != *to).then(|| to.clone().into())
    };
    let moved = relocate(server, disks, &rule, report)?;
    match usage().find(|it| it.lost_bytes > 0 && sources.contains(&it.device)) {
        Some(lost) => bail!("the data on {} is lost, and was not moved", lost.device),
        None => Ok(moved),
    }
}

/// Applies `rule` to all `disks`, if there is room for all. Progress is of the whole.
fn relocate(server: &Server, disks: &Disks, rule: Rule, report: Report) -> Result<Moved> {
    let open_before = server.pool.all().iter().map(|device| device.spec.clone()).collect();
    let began = Instant::now();
    let relocation = Store::check_relocation(disks.iter().map(|it| &it.disk.store), rule)?;
    let total = relocation.bytes;
    log::debug!("{} of {} disks is to move", Size(total), disks.len());
    let unexported = || disks.iter().flat_map(|it| unexported_devices(it)).unique();
    let unexported_before: Vec<_> = unexported().collect();
    let mut bytes = 0;
    for served in disks {
        let name = served.name();
        // A thin disk may have grown since the total was taken.
        let of_all = |done, of_this: u64| report(bytes + done, total.max(bytes + of_this));
        let moved = served.disk.store.relocate(rule, &of_all).inspect_err(|error| {
            log::warn!("{name}: a move has stopped, with {}: {error:#}", whereabouts(served));
        });
        let moved = moved.with_context(|| name.to_owned())?;
        if moved > 0 {
            log::info!("{name}: moved {}, and now has {}", Size(moved), whereabouts(served));
        }
        bytes += moved;
    }
    drop(relocation);
    let lost_in_a_crash = unexported().filter(|it| !unexported_before.contains(it)).collect();
    let seconds = began.elapsed().as_secs_f64();
    let released = await_release(server, open_before);
    Ok(Moved { bytes, seconds, released, lost_in_a_crash, holds: Vec::new() })
}

/// A disk's devices that cannot export their memory to the parent, so it dies with this process.
pub fn unexported_devices(served: &ServedDisk) -> Vec<Spec> {
    let usage = served.disk.store.usage().into_iter();
    let unexported =
        usage.filter(|it| it.open.as_ref().is_some_and(|open| !open.capabilities.exports));
    unexported.map(|it| it.device).collect()
}

/// Where a disk's data is, for the log.
fn whereabouts(served: &ServedDisk) -> String {
    let usage = served.disk.store.usage().into_iter().filter(|it| it.bytes > 0);
    let parts = usage.map(|it| format!("{} on {}", Size(it.bytes), it.device)).join(" and ");
    if parts.is_empty() { "no data".into() } else { parts }
}

/// Waits for the GPUs among `devices` that hold no data any more to be closed, and returns them.
fn await_release(server: &Server, mut devices: Vec<Spec>) -> Vec<Spec> {
    let in_use: Vec<_> = server.usage().map(|usage| usage.device).collect();
    devices.retain(|device| device.is_gpu() && !in_use.contains(device));
    let began = Instant::now();
    while began.elapsed() < RELEASE && devices.iter().any(|device| server.pool.is_open(device)) {
        std::thread::sleep(Duration::from_millis(10));
    }
    devices.retain(|device| !server.pool.is_open(device));
    devices
}
