//! Moving disks' data between devices: `move`, and `park` and `unpark`, which free the GPUs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::own_disks;
use super::served::ServedDisk;
use super::state::Server;
use crate::api::{Moved, ParkingCost, invalid};
use crate::device::{Spec, catalog};
use crate::disk::Process;
use crate::sharing::{CardStatus, SharingSettings};
use crate::store::{NO_REPORT, Placement, Report, Rule, Store, Usage};
use crate::sys::sync::Running;
use crate::sys::{host, spawn};
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::OpenDevice;

/// The record of a disk whose parked pieces go back as soon as a new process serves.
pub const UNPARK: &str = "unpark";
/// Bytes a second that parking reaches even on a narrow link, and on slow storage.
const RATE_TO_RAM: f64 = 1.5e9;
const RATE_TO_FILES: f64 = 1.5e8;
/// Queues and pins let go of a device without data well within this time.
const RELEASE: Duration = Duration::from_secs(5);

/// Under a load that keeps data moving, a command does not wait for more steps than these.
const MOST_STEPS: usize = 1000;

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

/// Where a parked piece goes back to, unless that card is `crowded`.
fn unparked(at: &Placement, crowded: &[String]) -> Option<Placement> {
    let home = at.parked_from.clone()?;
    (!crowded.contains(&catalog::card_of(&home))).then(|| home.into())
}

fn crowded_cards(server: &Server) -> Vec<String> {
    server.with_tenants(|tenants| server.sharing.crowded_cards(tenants))
}

/// Unparks a disk that has no park request. What a card has no room for returns by itself later.
fn unpark_one(server: &Server, served: &ServedDisk) -> Result<u64> {
    let crowded = crowded_cards(server);
    served.disk.store.relocate(&|at, _| unparked(at, &crowded), NO_REPORT)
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
    let room = host::available_memory().unwrap_or(u64::MAX);
    let beyond_ram = bytes.saturating_sub(host::spare_memory());
    let to_files = match server.park_to() {
        Some(Spec::File(_)) => bytes,
        None if beyond_ram > 0 => beyond_ram.min(server.pool.spare_room_in_state_folder()),
        _ => 0,
    };
    let to_ram = bytes - to_files;
    let seconds = to_ram as f64 / RATE_TO_RAM + to_files as f64 / RATE_TO_FILES;
    ParkingCost { bytes, seconds: (to_ram < room).then_some(seconds), needed }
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
    if let Some(gpu) = to.as_ref().filter(|to| to.is_gpu()) {
        bail!(invalid(format!("data is parked on ram or file:DIR. For {gpu}, use `move`")));
    }
    let opened = to.or(server.park_to()).map(|place| server.pool.open(&place)).transpose()?;
    let place = opened.as_ref().map_or(&Spec::PARKING_PLACE, |device| &device.spec);
    server.locks.waiting_parks.fetch_add(1, Relaxed);
    let _parking = server.locks.parking.lock();
    server.locks.waiting_parks.fetch_sub(1, Relaxed);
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
        // The user may be about to try again.
        server.sharing.postpone_returns();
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
    disks.retain(|served| !requests.cover(served.name()));
    let (began, crowded) = (Instant::now(), crowded_cards(server));
    let rule = |at: &Placement, _: &OpenDevice| unparked(at, &crowded);
    let mut moved = Moved { holds, ..relocate(server, &disks, &rule, report)? };
    if !crowded.is_empty() {
        moved.bytes += settle(server, report);
        moved.seconds = began.elapsed().as_secs_f64();
        moved.crowded_cards = server.sharing.statuses();
        moved.crowded_cards.retain(|card| card.reason.is_some());
    }
    Ok(moved)
}

/// Changes the settings for sharing, and returns once the data has moved as they say.
pub fn limit_cards(
    server: &Server,
    new: SharingSettings,
    report: Report,
) -> Result<Vec<CardStatus>> {
    new.validate().map_err(invalid)?;
    let _parking = server.locks.parking.lock();
    if new != SharingSettings::default() {
        server.change_settings(|settings| settings.sharing = new.or(settings.sharing))?;
    }
    settle(server, report);
    Ok(server.sharing.statuses())
}

/// Moves data until each card holds what it may, and returns the bytes moved. The caller has the
/// parking lock.
fn settle(server: &Server, report: Report) -> u64 {
    std::iter::from_fn(|| step(server, false, report)).take(MOST_STEPS).sum()
}

/// One batch of the daemon's own moves, as in `Sharing::step`. The caller has the parking lock.
pub fn step(server: &Server, may_exchange: bool, report: Report) -> Option<u64> {
    if !server.may_move_by_itself() {
        return None;
    }
    if server.driver.is_some()
        && let Err(error) = own_disks::check_parking_place(server)
    {
        warn_throttled!("no data gives way: {error:#}");
        return None;
    }
    let report = |done, total| server.may_move_by_itself() && report(done, total);
    server.with_tenants(|tenants| server.sharing.step(tenants, may_exchange, &report))
}

/// Has a new disk follow a `park` or `unpark` that came while it was being made on `began_on`.
pub fn catch_up(server: &Server, served: &ServedDisk, began_on: Option<Spec>) {
    if server.park_requests().place_for_new_disks() == began_on {
        return;
    }
    let _parking = server.locks.parking.lock();
    let moved = match server.park_requests().place_for_new_disks() {
        Some(place) => served.disk.store.relocate(&|at, _| parked(at, &place), NO_REPORT),
        None => unpark_one(server, served),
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

/// Undoes [`park_for_next_process`], unless a park request covers the disk.
pub fn bring_back(server: &Server, served: &ServedDisk) {
    let _parking = server.locks.parking.lock();
    let stays = server.park_requests().cover(served.name());
    let moved = if stays { Ok(0) } else { unpark_one(server, served) };
    if let Err(error) = moved.and_then(|_| served.record_store.delete(UNPARK)) {
        log::warn!("{}: some data stays parked for now: {error:#}", served.name());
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
            if let Err(error) = unpark(server, &name, None, NO_REPORT) {
                log::warn!("some data stays parked for now: {error:#}");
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
    // What has given way belongs on its card, and would otherwise return there after the move.
    let is_source_card = |home: &Spec| match from {
        Spec::Auto => true,
        Spec::Pci(api, address) => {
            let is_that_api =
                api.is_none_or(|api| matches!(home, Spec::Index(its, _) if *its == api));
            is_that_api && catalog::card_of(home) == *address
        }
        _ => home == from,
    };
    let has_no_request = server.park_requests().is_empty();
    let has_given_way = |at: &Placement| {
        has_no_request
            && at.parked_from.as_ref().is_some_and(|home| home != to && is_source_card(home))
    };
    let mut pieces = disks.iter().flat_map(|served| served.disk.store.pieces().live_pieces());
    let has_any_given_way = pieces.any(|piece| has_given_way(&piece.placement));
    let usage = || disks.iter().flat_map(|served| served.disk.store.usage_with_cache());
    let sources = usage().filter(|it| it.open.as_deref().is_some_and(is_source));
    let sources: Vec<_> = sources.map(|it| it.device).collect();
    let devices = usage().map(|it| it.device).join(", ");
    if !has_any_given_way {
        ensure!(!sources.is_empty(), invalid(format!("no data is on {from}; it is on {devices}")));
        ensure!(sources.iter().any(|it| it != to), invalid(format!("the data is on {to} already")));
    }
    let rule = |at: &Placement, device: &OpenDevice| {
        ((is_source(device) && at.device != *to) || has_given_way(at)).then(|| to.clone().into())
    };
    let moved = relocate(server, disks, &rule, report)?;
    let mut left = disks.iter().flat_map(|served| served.disk.store.usage());
    if let Some(lost) = left.find(|it| it.lost_bytes > 0 && sources.contains(&it.device)) {
        bail!("the data on {} is lost, and was not moved", lost.device);
    }
    Ok(moved)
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
    Ok(Moved { bytes, seconds, released, lost_in_a_crash, ..Moved::default() })
}

/// A disk's devices that cannot export their memory to the parent, so it dies with this process.
pub fn unexported_devices(served: &ServedDisk) -> Vec<Spec> {
    let is_unexported = |it: &Usage| it.open.as_ref().is_some_and(|it| !it.capabilities.exports);
    served.disk.store.usage().into_iter().filter(is_unexported).map(|it| it.device).collect()
}

/// Where a disk's data is, for the log.
fn whereabouts(served: &ServedDisk) -> String {
    let usage = served.disk.store.usage().into_iter().filter(|it| it.bytes > 0);
    let parts = usage.map(|it| format!("{} on {}", Size(it.bytes), it.device)).join(" and ");
    if parts.is_empty() { "no data".into() } else { parts }
}

/// Waits for the GPUs among `devices` that hold no data any more to be closed, and returns them.
pub fn await_release(server: &Server, mut devices: Vec<Spec>) -> Vec<Spec> {
    let in_use: Vec<_> = server.usage().map(|usage| usage.device).collect();
    devices.retain(|device| device.is_gpu() && !in_use.contains(device));
    let began = Instant::now();
    while began.elapsed() < RELEASE && devices.iter().any(|device| server.pool.is_open(device)) {
        std::thread::sleep(Duration::from_millis(10));
    }
    devices.retain(|device| !server.pool.is_open(device));
    devices
}
