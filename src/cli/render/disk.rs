//! Disks, and what was done to them, as text.

use super::text::{duration, indented, table};
use super::{device, files};
use crate::api::Reloaded;
use crate::api::status::{DiskStatus, Io, Status};
use crate::disk::Limits;
use crate::store::Compression;
use crate::text::quote::{abridged, shown};
use crate::text::size::Size;

pub fn limits(limits: Limits) -> String {
    let iops = (limits.iops > 0).then(|| format!("{} requests a second", limits.iops));
    let bandwidth = (limits.bandwidth > 0).then(|| format!("{} a second", Size(limits.bandwidth)));
    let parts: Vec<_> = iops.into_iter().chain(bandwidth).collect();
    if parts.is_empty() { "none".into() } else { parts.join(" and ") }
}

pub fn client(disk: &DiskStatus) -> String {
    match &disk.block_device {
        Some(device) if device.stalled => return "this host, NOT SERVED: the log says why".into(),
        Some(_) => return "this host".into(),
        None => {}
    }
    let Some(client) = &disk.client else { return "none".into() };
    let mut text = format!("{}, {} queues running", client.who(), client.queues.len());
    if !client.broken_queues.is_empty() {
        text += &format!(", queues {:?} BROKEN until a reset", client.broken_queues);
    }
    if client.orphaned {
        text += ", REFUSED until a reset: its data is not on this disk";
    }
    if let Some(problem) = &client.problem {
        text += &format!(", PROBLEM: {problem}");
    }
    text
}

fn headline(disk: &DiskStatus) -> String {
    let is_compressed = disk.compression.is_some();
    let modes = [
        (is_compressed, ", compressed"),
        (disk.thin && !is_compressed, ", thin"),
        (disk.read_only, ", read-only"),
    ];
    let modes: String = modes.iter().filter(|(on, _)| *on).map(|(_, mode)| *mode).collect();
    if let Some(device) = &disk.block_device {
        let node = device.node.as_ref().map_or("no device for now".into(), |node| shown(node));
        let (name, size, link) = (&disk.name, Size(disk.size), shown(&device.link));
        return format!("Disk '{name}': {size}{modes}, at {link} ({node})\n");
    }
    let socket = disk.socket_path.as_ref().map_or("an inherited socket".into(), |path| shown(path));
    format!(
        "Disk '{}': {}{modes}, serial {}, at {socket}\n",
        disk.name,
        Size(disk.size),
        disk.serial
    )
}

/// Where a new disk lives.
pub fn introduction(disk: &DiskStatus) -> String {
    let mut text = String::new();
    if disk.fell_back {
        text +=
            "No GPU was found, so this disk is in HOST RAM. `vhost-user-vram devices` says why.\n";
    }
    for part in &disk.homes {
        text += &device::home_at_start(part);
    }
    text += &files::started_from(disk);
    text += &room(disk);
    text += &parking(disk);
    headline(disk) + &indented(&text)
}

/// What to do next with a new disk.
pub fn how_to_use(disk: &DiskStatus) -> String {
    match &disk.block_device {
        Some(device) => {
            format!("To put a file system on a disk: mkfs.ext4 {}\n", shown(&device.link))
        }
        None => "To attach a disk: vhost-user-vram snippet qemu|libvirt|proxmox|cloud-hypervisor\n"
            .into(),
    }
}

/// For a disk that takes memory as it is needed, whether a write can ever fail for lack of it.
fn room(disk: &DiskStatus) -> String {
    let mut text = String::new();
    if let Some(limit) = disk.memory_limit {
        text += &format!("Memory limit: {}\n", Size(limit));
    }
    if disk.can_run_out {
        text += "A write CAN FAIL when memory runs out, since none is set aside.";
        if disk.compression.is_some() {
            text += " --spill file:DIR, without --thin, rules that out.";
        }
        text += "\n";
    } else if disk.thin {
        text += "No write can fail for lack of memory: the spill holds room for it all.\n";
    }
    text
}

/// What a compressed disk stores, and in how much memory.
pub fn compression(it: &Compression) -> String {
    let mut text = format!("{} stored in {}", Size(it.stored_bytes), Size(it.memory_bytes));
    if let Some(ratio) = it.ratio {
        text += &format!(", ratio {ratio:.2}");
    }
    if it.spilled_bytes > 0 {
        text += &format!("; {} of that memory is in the spill", Size(it.spilled_bytes));
    }
    text
}

/// A line that says that a disk is parked, if it is.
fn parking(disk: &DiskStatus) -> String {
    let life = &disk.life;
    match (life.parked_bytes, life.holds.as_slice()) {
        (0, []) => String::new(),
        (bytes, []) => format!("PARKED: {}, until `unpark`\n", Size(bytes)),
        (bytes, holds) => format!("PARKED: {}, held by {}\n", Size(bytes), holds.join(", ")),
    }
}

pub fn reloaded(outcome: &Reloaded, dry_run: bool) -> String {
    let done = if dry_run { "To do" } else { "Done" };
    let kinds = [
        (done, &outcome.applied),
        ("Not applied", &outcome.not_applied),
        ("FAILED", &outcome.failed),
    ];
    let mut text = String::new();
    for (label, lines) in kinds {
        text.extend(lines.iter().map(|line| format!("{label}: {}\n", abridged(line, 1000))));
    }
    if text.is_empty() { "The daemon runs as the file says.".into() } else { text }
}

pub fn list(disks: &[DiskStatus]) -> String {
    let row = |disk: &DiskStatus| {
        let devices: Vec<_> = disk.homes.iter().map(|home| home.device.to_string()).collect();
        let client = disk.client.as_ref().map_or("-".into(), |client| client.pid.to_string());
        let link = disk.block_device.as_ref().map(|device| &device.link);
        let socket = disk.socket_path.as_ref().or(link).map_or("-".into(), |path| shown(path));
        let parked = if parking(disk).is_empty() { "" } else { " (parked)" };
        [disk.name.clone(), Size(disk.size).to_string(), devices.join(",") + parked, client, socket]
    };
    table(["NAME", "SIZE", "DEVICES", "CLIENT", "SOCKET"], disks.iter().map(row))
}

fn io_row(label: String, io: &Io) -> [String; 10] {
    let [p50, p99, p999] = io.latency.all().map(duration);
    [
        label,
        io.reads.to_string(),
        Size(io.read_bytes).to_string(),
        io.writes.to_string(),
        Size(io.written_bytes).to_string(),
        io.discards.to_string(),
        io.errors.to_string(),
        p50,
        p99,
        p999,
    ]
}

pub fn status(status: &Status) -> String {
    let mut text = format!(
        "Version {}, serving process {}, {} restarts",
        status.version, status.pid, status.history.restarts
    );
    text += &status
        .history
        .last_restart
        .as_ref()
        .map_or("\n".into(), |why| format!(" (last: {why})\n"));
    text += &files::landlock(status);
    if status.stop_deferred {
        text += "STOPPING: a signal has come, so the daemon ends once its guests have gone\n";
    }
    for disk in &status.disks {
        let mut lines = format!(
            "Client: {}\nLimits: {}\nPinned: {}\n",
            client(disk),
            limits(disk.limits),
            Size(disk.pinned_bytes)
        );
        if let Some(it) = &disk.compression {
            lines += &format!("Compression: {}\n", compression(it));
        }
        lines += &files::started_from(disk);
        lines += &room(disk);
        if let Some(mirror) = &disk.mirror {
            lines += &match mirror.bytes_left {
                0 => format!("Mirror: {}\n", mirror.stage),
                bytes => format!("Mirror: {}, {} left\n", mirror.stage, Size(bytes)),
            };
        }
        lines += &parking(disk);
        for part in &disk.homes {
            lines += &device::home_in_status(part);
        }
        let queues = disk.queues.iter().map(|queue| io_row(queue.index.to_string(), &queue.io));
        let head = [
            "QUEUE", "READS", "READ", "WRITES", "WRITTEN", "DISCARDS", "ERRORS", "P50", "P99",
            "P99.9",
        ];
        lines += &table(head, queues.chain([io_row("all".into(), &disk.io)]));
        text += &format!("\n{}{}", headline(disk), indented(&lines));
    }
    text + "\n" + &device::devices(&status.devices)
}
