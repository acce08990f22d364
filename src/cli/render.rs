//! The status of disks and devices, as text.

use itertools::Itertools;

use super::output::{duration, size, table};
use crate::api::status::{DeviceStatus, DiskPart, DiskStatus, IoCounts, Landlock, Status};
use crate::disk::Limits;
use crate::sharing::CardStatus;
use crate::store::{CacheStatus, Compression};
use crate::text::quote::shown;
use crate::transfer::CopyMethodState;

/// Where a new disk is.
pub fn description(disk: &DiskStatus) -> String {
    let mut lines = String::new();
    if disk.fell_back {
        lines += "No GPU was found, so this disk is in HOST RAM. ";
        lines += "`vhost-user-vram devices` says why.\n";
    }
    for part in &disk.homes {
        let fate = if part.survives_crash { "survives a crash" } else { "is LOST in a crash" };
        lines += &format!("{}: {fate} of the serving process\n", placement(part));
        lines.extend(part.notes.iter().map(|note| format!("  {note}.\n")));
    }
    for part in &disk.cache_homes {
        lines += &format!("Cached on {} ({})\n", part.device, part.name);
    }
    under_headline(disk, &(lines + &origin_and_limit(disk) + &parking(disk)))
}

/// Where new disks are, and what to do next with the first.
pub fn introduction(disks: &[DiskStatus]) -> String {
    let text: String = disks.iter().map(description).collect();
    let Some(first) = disks.first() else { return text };
    if let Some(device) = &first.block_device {
        let link = shown(&device.link);
        return format!("{text}To put a file system on a disk: mkfs.ext4 {link}\n");
    }
    text + "To attach a disk: vhost-user-vram snippet qemu|libvirt|proxmox|cloud-hypervisor\n"
}

/// The devices that hold a disk or its cache.
pub fn devices(disk: &DiskStatus) -> String {
    disk.homes.iter().chain(&disk.cache_homes).map(|part| &part.device).unique().join(",")
}

pub fn list(disks: Vec<DiskStatus>) -> String {
    let row = |disk: &DiskStatus| {
        let client = disk.client.as_ref().map_or("-".into(), |client| client.pid.to_string());
        let link = disk.block_device.as_ref().map(|device| &device.link);
        let socket = disk.socket_path.as_ref().or(link).map_or("-".into(), |path| shown(path));
        let parked = if is_parked(disk) { " (parked)" } else { "" };
        [disk.name.clone(), size(disk.size), devices(disk) + parked, client, socket]
    };
    table("NAME|SIZE|DEVICES|CLIENT|SOCKET", disks.iter().map(row))
}

pub fn version_and_restarts(Status { version, pid, history, .. }: &Status) -> String {
    format!("Version {version}, serving process {pid}, {} restarts", history.restarts)
}

pub fn status(status: Status) -> String {
    let mut text = version_and_restarts(&status);
    text += &status.history.last_restart.map_or("\n".into(), |why| format!(" (last: {why})\n"));
    text.extend(status.landlock.map(|state| format!("Landlock: {}\n", landlock(state))));
    if status.stop_deferred {
        text += "STOPPING: a signal has come, so the daemon ends once its guests have gone\n";
    }
    for disk in &status.disks {
        text += &format!("\n{}", under_headline(disk, &disk_details(disk)));
    }
    let head =
        "DEVICE|USED|IN VRAM|TOTAL|TRANSFERS|DIRECT|STAGED|BY CPU|ERRORS|P50|P99|P99.9|STATE";
    text += &format!("\n{}", table(head, status.devices.iter().map(device_row)));
    for device in &status.devices {
        text.extend(device_remarks(device).iter().map(|it| format!("{}: {it}\n", device.device)));
    }
    text + &cards(&status.cards)
}

/// How each card is shared, and what is off it.
pub fn cards(cards: &[CardStatus]) -> String {
    let mut text = String::new();
    for card in cards {
        let rules = [
            card.keep_free.filter(|&bytes| bytes > 0).map(|it| format!("keep-free {}", size(it))),
            card.vram_limit.map(|bytes| format!("vram-limit {}", size(bytes))),
            card.yield_to_compute.then(|| "yield-to-compute".into()),
        ];
        let (name, rules) = (card.devices.iter().join(" and "), rules.iter().flatten().join(", "));
        if !rules.is_empty() {
            text += &format!("{name}: shared with {rules}\n");
        }
        text.extend(card_remarks(card).iter().map(|remark| format!("{remark}\n")));
    }
    text
}

/// What is off a card and why, and what keeps it from being shared.
pub fn card_remarks(card: &CardStatus) -> Vec<String> {
    let remarks = [
        card.reason.map(|_| card.to_string()),
        card.why_stuck.as_ref().map(|why| format!("data CANNOT MOVE: {why}")),
        card.why_unwatched.as_ref().map(|why| format!("other programs' use is NOT WATCHED: {why}")),
    ];
    let name = card.devices.iter().join(" and ");
    remarks.iter().flatten().map(|remark| format!("{name}: {remark}")).collect()
}

fn landlock(state: Landlock) -> &'static str {
    match state {
        Landlock::On => "on",
        Landlock::NotInKernel => "off, since this kernel does not have it",
        Landlock::OldParent => "off until the daemon is next started, since its parent is older",
        Landlock::HostDisks => "off, as in every daemon of host disks",
        Landlock::NoSeccomp => "off, since --seccomp is not on",
    }
}

/// A line that names the disk, with `details` indented under it.
fn under_headline(disk: &DiskStatus, details: &str) -> String {
    let mut text = format!("Disk '{}': {}", disk.name, size(disk.size));
    if disk.compression.is_some() {
        text += ", compressed";
    } else if disk.thin && disk.cache.is_none() {
        text += ", thin";
    }
    if disk.read_only {
        text += ", read-only";
    }
    if let Some(device) = &disk.block_device {
        let node = device.node.as_deref().map_or("no device for now".into(), shown);
        text += &format!(", at {} ({node})\n", shown(&device.link));
    } else {
        let socket = disk.socket_path.as_deref().map_or("an inherited socket".into(), shown);
        text += &format!(", serial {}, at {socket}\n", disk.serial);
    }
    text.extend(details.lines().map(|line| format!("  {line}\n")));
    text
}

fn disk_details(disk: &DiskStatus) -> String {
    let mut text = format!("Client: {}\nLimits: {}\n", client(disk), limits(disk.limits));
    text += &format!("Pinned: {}\n", size(disk.pinned_bytes));
    text.extend(disk.compression.as_ref().map(|it| format!("Compression: {}\n", compression(it))));
    text.extend(disk.cache.as_ref().map(|it| format!("Cache: {}\n", cache(it))));
    text += &origin_and_limit(disk);
    text.extend(disk.mirror.map(|mirror| match mirror.bytes_left {
        0 => format!("Mirror: {}\n", mirror.stage),
        bytes => format!("Mirror: {}, {} left\n", mirror.stage, size(bytes)),
    }));
    text += &parking(disk);
    let homes = disk.homes.iter().map(|it| ("", it));
    let cache_homes = disk.cache_homes.iter().map(|it| ("Cache: ", it));
    for (label, part @ DiskPart { engine, pin, .. }) in homes.chain(cache_homes) {
        text += &format!("{label}{}\n  engine: {engine}\n    pinning: {pin}\n", placement(part));
    }
    let queues = disk.queues.iter().map(|queue| io_row(queue.index.to_string(), &queue.io));
    let head = "QUEUE|READS|READ|WRITES|WRITTEN|DISCARDS|ERRORS|P50|P99|P99.9";
    text + &table(head, queues.chain([io_row("all".into(), &disk.io)]))
}

fn io_row(label: String, io: &IoCounts) -> [String; 10] {
    let counts = [io.reads, io.writes, io.discards, io.errors];
    let [reads, writes, discards, errors] = counts.map(|count| count.to_string());
    let [read, written] = [io.read_bytes, io.written_bytes].map(size);
    let [p50, p99, p999] = io.latency.all().map(duration);
    [label, reads, read, writes, written, discards, errors, p50, p99, p999]
}

pub fn limits(limits: Limits) -> String {
    match (limits.iops, limits.bandwidth) {
        (0, 0) => "none".into(),
        (iops, 0) => format!("{iops} requests a second"),
        (0, bytes) => format!("{} a second", size(bytes)),
        (iops, bytes) => format!("{iops} requests a second and {} a second", size(bytes)),
    }
}

pub fn client(disk: &DiskStatus) -> String {
    let client = match (&disk.block_device, &disk.client) {
        (Some(it), _) if it.stalled => return "this host, NOT SERVED: the log says why".into(),
        (Some(_), _) => return "this host".into(),
        (None, None) => return "none".into(),
        (None, Some(client)) => client,
    };
    let mut text = format!("{}, queues running: {}", client.who(), client.queues.len());
    if !client.broken_queues.is_empty() {
        text += &format!(", queues {:?} BROKEN until a reset", client.broken_queues);
    }
    if client.orphaned {
        text += ", REFUSED until a reset: its data is not on this disk";
    }
    text.extend(client.problem.as_ref().map(|problem| format!(", PROBLEM: {problem}")));
    text
}

/// Lines about the image that a disk has started from, and whether a write can fail for lack of
/// memory.
fn origin_and_limit(disk: &DiskStatus) -> String {
    let mut text = String::new();
    text.extend(disk.started_from.as_ref().map(|image| format!("Started from {image}\n")));
    text.extend(disk.backing.as_ref().map(|file| format!("Backing file: {}\n", shown(file))));
    text.extend(disk.base.as_ref().map(|file| format!("Base: {}\n", shown(file))));
    text.extend(disk.memory_limit.map(|limit| format!("Memory limit: {}\n", size(limit))));
    if disk.can_run_out {
        text += "A write CAN FAIL when memory runs out, since none is set aside.";
        text += match (&disk.compression, &disk.base) {
            (Some(_), _) => " --spill file:DIR, without --thin, rules that out.\n",
            (_, Some(_)) => " --spill file:DIR rules that out.\n",
            _ => "\n",
        };
    } else if disk.thin && disk.backing.is_none() {
        text += "No write can fail for lack of memory: the spill holds room for it all.\n";
    }
    text
}

/// What a compressed disk stores, and in how much memory.
pub fn compression(it: &Compression) -> String {
    let mut text = format!("{} stored in {}", size(it.stored_bytes), size(it.memory_bytes));
    text.extend(it.ratio.map(|ratio| format!(", ratio {ratio:.2}")));
    for (name, codec) in [("LZ4", it.lz4), ("zstd", it.zstd)] {
        let stored = size(codec.stored_bytes);
        text.extend(codec.ratio.map(|ratio| format!("; {name} has {stored} at {ratio:.2}")));
    }
    if it.spilled_bytes > 0 {
        text += &format!("; {} of that memory is in the spill", size(it.spilled_bytes));
    }
    text
}

pub fn cache(it: &CacheStatus) -> String {
    let [cached, memory, limit] = [it.cached_bytes, it.memory_bytes, it.limit_bytes].map(size);
    let mut text = format!("{} hits, {} misses, ", it.hits, it.misses);
    text += &format!("{cached} cached in {memory} of at most {limit}");
    if it.disks > 1 {
        text += &format!(", shared by {} disks", it.disks);
    }
    if it.has_failed_flush {
        text += "; a flush has FAILED, so the file may have lost writes";
    }
    text
}

pub fn is_parked(disk: &DiskStatus) -> bool {
    disk.life.parked_bytes > 0 || !disk.life.holds.is_empty()
}

/// A line that says that a disk is parked, if it is.
fn parking(disk: &DiskStatus) -> String {
    match (disk.life.parked_bytes, disk.life.holds.as_slice()) {
        (0, []) => String::new(),
        (bytes, []) => format!("PARKED: {}, until its card has room\n", size(bytes)),
        (bytes, names) => format!("PARKED: {}, held by {}\n", size(bytes), names.join(", ")),
    }
}

/// How much of a disk is on one device.
pub fn placement(part: &DiskPart) -> String {
    let text = format!("{} on {} ({})", size(part.bytes), part.device, part.name);
    if part.lost_bytes > 0 { format!("{text}, and {} LOST", size(part.lost_bytes)) } else { text }
}

/// Why a device has failed, if it has.
pub fn failure(device: &DeviceStatus) -> Option<String> {
    device.failure.as_ref().map(|why| format!("{} has FAILED: {why}", device.device))
}

fn device_row(it: &DeviceStatus) -> [String; 13] {
    let name = it.device.to_string();
    let [used, total, pinned, staged, cpu] =
        [it.used_bytes, it.total_bytes, it.pinned_bytes, it.staged_bytes, it.cpu_bytes].map(size);
    let in_vram = it.resident_bytes.map_or("-".into(), size);
    let [transfers, errors] = [it.transfers, it.errors].map(|count| count.to_string());
    let [p50, p99, p999] = it.latency.all().map(duration);
    let state = it.failure.as_ref().map_or("good".into(), |why| format!("FAILED: {why}"));
    [name, used, in_vram, total, transfers, pinned, staged, cpu, errors, p50, p99, p999, state]
}

/// The copy methods that have not passed their check, and the data that has left the card.
fn device_remarks(device: &DeviceStatus) -> Vec<String> {
    let mut remarks = Vec::new();
    for method in &device.methods {
        let Some(why) = &method.why else { continue };
        let state = match &method.state {
            CopyMethodState::Failed => "FAILED its proof".into(),
            state => format!("is {state}"),
        };
        let used = if method.used { "" } else { " and is not used" };
        remarks.push(format!("the copy method '{}' {state}{used} ({why})", method.method));
    }
    if let Some(why) = device.codec.as_ref().and_then(|codec| codec.why_unused.as_ref()) {
        remarks.push(format!("the CPU compresses in the GPU's place ({why})"));
    }
    if let Some(resident) = device.resident_bytes.filter(|&bytes| bytes < device.used_bytes) {
        let missing = size(device.used_bytes - resident);
        remarks.push(format!("the driver counts {missing} of the data as NOT IN VRAM"));
    }
    remarks
}
