//! The status as Prometheus's metric families.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::api::link::Reason;
use crate::server::status::{DeviceStatus, DiskStatus, Percentiles, QueueStatus, Status};

/// A family's name, without the common prefix, and its help.
type Family = (&'static str, &'static str);

const RESTARTS: Family = ("restarts_total", "Serving processes that have ended.");
const LAST_RESTART: Family =
    ("last_restart", "1 for the reason why the last serving process ended.");
const DISK_SIZE: Family = ("disk_size_bytes", "The disk's size.");
const DISK_CONNECTED: Family = ("disk_connected", "1 while a front end is connected.");
const DISK_PINNED: Family = ("disk_pinned_bytes", "Guest memory that is pinned.");
const DISK_PARKED: Family = ("disk_parked_bytes", "Data that is parked away from its GPU.");
const DISK_REFUSALS: Family =
    ("disk_refused_guests_total", "Guests refused because their data is not on the disk.");
const DISK_REFUSING: Family = ("disk_refusing", "1 while the connected guest is refused.");
const DISK_MEMORY: Family = ("disk_memory_bytes", "Memory that the disk holds.");
const DISK_MEMORY_LIMIT: Family = ("disk_memory_limit_bytes", "The limit on it, the spill aside.");
const COMPRESSION_STORED: Family =
    ("compression_stored_bytes", "Pages that are not zeros, at their full size.");
const COMPRESSION_MEMORY: Family = ("compression_memory_bytes", "The memory that they take.");
const COMPRESSION_SPILLED: Family = ("compression_spilled_bytes", "The spill's part of that.");
const COMPRESSION_RATIO: Family = ("compression_ratio", "Bytes stored for each byte of memory.");
const DISK_LOST: Family = ("disk_lost_bytes", "Parts of the disk that give I/O errors.");
const DISK_LATENCY: Family = ("disk_latency_seconds", "Request latency since the process started.");
const REQUESTS: Family = ("requests_total", "Requests that succeeded.");
const REQUEST_BYTES: Family = ("request_bytes_total", "Their bytes.");
const REQUEST_ERRORS: Family = ("request_errors_total", "Requests that failed.");
const DEVICE_FAILED: Family = ("device_failed", "1 once the device is out of use.");
const DEVICE_SIZE: Family = ("device_size_bytes", "All of the device's memory.");
const DEVICE_USED: Family = ("device_used_bytes", "Memory that disks hold on the device.");
const DEVICE_FREE: Family = ("device_free_bytes", "Memory that no program uses, where known.");
const DEVICE_RESIDENT: Family =
    ("device_resident_bytes", "Our memory that is in VRAM, where known.");
const DEVICE_WAY: Family = ("device_way_used", "1 if this way of moving data is used.");
const DEVICE_ERRORS: Family = ("device_errors_total", "Transfers that failed.");
const DEVICE_LATENCY: Family = ("device_latency_seconds", "Latency of a sample of the transfers.");
const DEVICE_BYTES: Family = ("device_bytes_total", "Bytes moved, by path.");

#[derive(Default)]
struct Labels(String);

impl Labels {
    /// The name of a `file:` device can hold any character.
    fn and(&self, name: &str, value: impl Display) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }
}

/// The text of each family. The format wants a family's samples together.
#[derive(Default)]
struct Page(BTreeMap<&'static str, String>);

impl Page {
    fn add(&mut self, (name, help): Family, labels: &Labels, value: impl Display) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let head = || format!("# HELP vram_{name} {help}\n# TYPE vram_{name} {kind}\n");
        *self.0.entry(name).or_insert_with(head) +=
            &format!("vram_{name}{{{}}} {value}\n", labels.0);
    }

    fn add_latency(&mut self, family: Family, labels: &Labels, latency: Percentiles) {
        for (percentile, ns) in ["50", "99", "99.9"].into_iter().zip(latency.all()) {
            self.add(family, &labels.and("percentile", percentile), ns as f64 / 1e9);
        }
    }

    fn add_disk(&mut self, disk: &DiskStatus) {
        let labels = Labels::default().and("disk", &disk.name);
        let is_refusing = disk.client.as_ref().is_some_and(|client| client.orphaned);
        self.add(DISK_SIZE, &labels, disk.size);
        self.add(DISK_CONNECTED, &labels, u8::from(disk.client.is_some()));
        self.add(DISK_PINNED, &labels, disk.pinned_bytes);
        self.add(DISK_PARKED, &labels, disk.life.parked_bytes);
        self.add(DISK_REFUSALS, &labels, disk.life.refused_guests);
        self.add(DISK_REFUSING, &labels, u8::from(is_refusing));
        self.add_latency(DISK_LATENCY, &labels, disk.io.latency);
        if let Some(limit) = disk.memory_limit {
            self.add(DISK_MEMORY_LIMIT, &labels, limit);
        }
        if let Some(compression) = disk.compression {
            self.add(COMPRESSION_STORED, &labels, compression.stored_bytes);
            self.add(COMPRESSION_MEMORY, &labels, compression.memory_bytes);
            self.add(COMPRESSION_SPILLED, &labels, compression.spilled_bytes);
            if let Some(ratio) = compression.ratio {
                self.add(COMPRESSION_RATIO, &labels, ratio);
            }
        }
        for home in &disk.homes {
            let labels = labels.and("device", &home.device);
            self.add(DISK_MEMORY, &labels, home.bytes);
            self.add(DISK_LOST, &labels, home.lost_bytes);
        }
        for queue in &disk.queues {
            self.add_queue(&labels, queue);
        }
    }

    fn add_queue(&mut self, disk: &Labels, queue: &QueueStatus) {
        let labels = disk.and("queue", queue.index);
        let io = &queue.io;
        self.add(REQUEST_ERRORS, &labels, io.errors);
        for (op, requests, bytes) in [
            ("read", io.reads, io.read_bytes),
            ("write", io.writes, io.written_bytes),
            ("discard", io.discards, io.discarded_bytes),
            ("other", io.others, 0),
        ] {
            let labels = labels.and("op", op);
            self.add(REQUESTS, &labels, requests);
            self.add(REQUEST_BYTES, &labels, bytes);
        }
    }

    fn add_device(&mut self, device: &DeviceStatus) {
        let labels = Labels::default().and("device", &device.device);
        self.add(DEVICE_FAILED, &labels, u8::from(device.failure.is_some()));
        self.add(DEVICE_SIZE, &labels, device.total_bytes);
        self.add(DEVICE_USED, &labels, device.used_bytes);
        if let Some(bytes) = device.free_bytes {
            self.add(DEVICE_FREE, &labels, bytes);
        }
        if let Some(bytes) = device.resident_bytes {
            self.add(DEVICE_RESIDENT, &labels, bytes);
        }
        for way in &device.ways {
            let labels = labels.and("way", way.way).and("state", way.state);
            self.add(DEVICE_WAY, &labels, u8::from(way.used));
        }
        self.add(DEVICE_ERRORS, &labels, device.errors);
        self.add_latency(DEVICE_LATENCY, &labels, device.latency);
        for (path, bytes) in [
            ("pinned", device.pinned_bytes),
            ("staged", device.staged_bytes),
            ("cpu", device.cpu_bytes),
        ] {
            self.add(DEVICE_BYTES, &labels.and("path", path), bytes);
        }
    }
}

pub fn render(status: &Status) -> String {
    let mut page = Page::default();
    let none = Labels::default();
    page.add(RESTARTS, &none, status.history.restarts);
    for (reason, name) in
        [(Reason::Requested, "requested"), (Reason::Killed, "killed"), (Reason::Failed, "failed")]
    {
        let is_last = status.history.last_reason() == Some(reason);
        page.add(LAST_RESTART, &none.and("reason", name), u8::from(is_last));
    }
    for disk in &status.disks {
        page.add_disk(disk);
    }
    for device in &status.devices {
        page.add_device(device);
    }
    page.0.into_values().collect()
}
