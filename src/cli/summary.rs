//! `status` on one screen: a line for each disk, with trouble first.

use itertools::Itertools;

use super::output::{size, table};
use super::render;
use crate::api::status::{DiskStatus, Status};
use crate::text::quote::abridged;

const WIDTH: usize = 80;

/// What is wrong with a disk, if anything.
fn trouble(disk: &DiskStatus) -> Option<&'static str> {
    let client = disk.client.as_ref();
    let troubles = [
        (disk.homes.iter().any(|part| part.lost_bytes > 0), "DATA LOST"),
        (disk.cache.as_ref().is_some_and(|it| it.has_failed_flush), "FLUSH FAILED"),
        (client.is_some_and(|it| it.orphaned), "GUEST REFUSED"),
        (client.is_some_and(|it| !it.broken_queues.is_empty()), "QUEUE BROKEN"),
        (client.is_some_and(|it| it.problem.is_some()), "CLIENT PROBLEM"),
        (disk.block_device.as_ref().is_some_and(|it| it.stalled), "NOT SERVED"),
        (disk.io.errors > 0, "I/O ERRORS"),
        (disk.started_from.as_ref().is_some_and(|it| it.is_stale), "STALE IMAGE"),
    ];
    troubles.into_iter().find(|(applies, _)| *applies).map(|(_, name)| name)
}

fn row(disk: &DiskStatus) -> [String; 6] {
    let state = match trouble(disk) {
        Some(trouble) => trouble,
        None if render::is_parked(disk) => "parked",
        None if disk.mirror.is_some() => "migrating",
        None if disk.fell_back => "ok, no GPU",
        None => "ok",
    };
    let devices = render::devices(disk);
    let client = match (&disk.block_device, &disk.client) {
        (Some(_), _) => "host".into(),
        (_, client) => client.as_ref().map_or("-".into(), |it| it.pid.to_string()),
    };
    let memory = size(disk.homes.iter().chain(&disk.cache_homes).map(|part| part.bytes).sum());
    [abridged(&disk.name, 14), size(disk.size), memory, abridged(&devices, 8), client, state.into()]
}

pub fn status(mut status: Status) -> String {
    let mut lines = vec![render::version_and_restarts(&status)];
    lines.extend(status.history.last_restart.iter().map(|why| format!("Last restart: {why}")));
    lines.extend(status.stop_deferred.then(|| "STOPPING once its guests have gone".into()));
    lines.extend(status.devices.iter().filter_map(render::failure));
    lines.extend(status.cards.iter().flat_map(render::card_remarks));

    status.disks.sort_by_key(|disk| trouble(disk).is_none());
    let disks = table("NAME|SIZE|MEMORY|ON|CLIENT|STATE", status.disks.iter().map(row));
    lines.push(String::new());
    lines.extend(disks.lines().map(String::from));
    lines.push(String::new());
    for device in &status.devices {
        let (used, total) = (size(device.used_bytes), size(device.total_bytes));
        lines.push(format!("{}: the disks use {used} of {total} ({})", device.device, device.name));
    }
    if status.disks.iter().any(|disk| disk.cache.as_ref().is_some_and(|it| it.disks > 1)) {
        lines.push("Disks on one base share its cache, which MEMORY counts for each.".into());
    }
    let name = status.disks.first().map_or("--verbose", |disk| &disk.name);
    let lines = lines.iter().map(|line| {
        if line.chars().count() > WIDTH { abridged(line, WIDTH - 4) } else { line.clone() }
    });
    format!("{}\nFor details: vhost-user-vram status {name}", lines.format("\n"))
}
