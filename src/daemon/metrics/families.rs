//! The status as Prometheus's metric families.

use std::collections::BTreeMap;

use crate::daemon::status::Status;

const PERCENTILES: [&str; 3] = ["50", "99", "99.9"];

/// Disk and device names hold nothing that a label would have to escape.
pub fn render(status: &Status) -> String {
    let mut families: BTreeMap<&str, String> = BTreeMap::new();
    let mut add = |name, help: &str, labels: &str, value: f64| {
        let kind = if str::ends_with(name, "_total") { "counter" } else { "gauge" };
        let head = || format!("# HELP vram_{name} {help}\n# TYPE vram_{name} {kind}\n");
        *families.entry(name).or_insert_with(head) += &format!("vram_{name}{{{labels}}} {value}\n");
    };
    add("restarts_total", "Serving processes that have ended.", "", status.history.restarts as f64);
    for disk in &status.disks {
        let at = format!("disk=\"{}\"", disk.name);
        add("disk_size_bytes", "The disk's size.", &at, disk.size as f64);
        add(
            "disk_connected",
            "1 while a front end is connected.",
            &at,
            f64::from(disk.client.is_some()),
        );
        add("disk_pinned_bytes", "Guest memory that is pinned.", &at, disk.pinned_bytes as f64);
        for home in &disk.homes {
            let at = format!("{at},device=\"{}\"", home.device);
            add("disk_memory_bytes", "Memory that the disk holds.", &at, home.bytes as f64);
            add(
                "disk_lost_bytes",
                "Parts of the disk that give I/O errors.",
                &at,
                home.lost_bytes as f64,
            );
        }
        for (percentile, ns) in PERCENTILES.into_iter().zip(disk.io.latency.all()) {
            let at = format!("{at},percentile=\"{percentile}\"");
            add(
                "disk_latency_seconds",
                "Request latency since the process started.",
                &at,
                ns as f64 / 1e9,
            );
        }
        for queue in &disk.queues {
            let (at, io) = (format!("{at},queue=\"{}\"", queue.index), &queue.io);
            add("request_errors_total", "Requests that failed.", &at, io.errors as f64);
            for (op, requests, bytes) in [
                ("read", io.reads, io.read_bytes),
                ("write", io.writes, io.written_bytes),
                ("discard", io.discards, io.discarded_bytes),
                ("other", io.others, 0),
            ] {
                let at = format!("{at},op=\"{op}\"");
                add("requests_total", "Requests that succeeded.", &at, requests as f64);
                add("request_bytes_total", "Their bytes.", &at, bytes as f64);
            }
        }
    }
    for device in &status.devices {
        let at = format!("device=\"{}\"", device.device);
        add(
            "device_failed",
            "1 once the device is out of use.",
            &at,
            f64::from(device.failure.is_some()),
        );
        add(
            "device_used_bytes",
            "Memory that disks hold on the device.",
            &at,
            device.used_bytes as f64,
        );
        if let Some(bytes) = device.resident_bytes {
            add(
                "device_resident_bytes",
                "Our memory that is in VRAM, where the driver tells.",
                &at,
                bytes as f64,
            );
        }
        for way in &device.ways {
            let at = format!("{at},way=\"{}\",state=\"{}\"", way.way, way.state);
            add(
                "device_way_used",
                "1 if this way of moving data is used.",
                &at,
                f64::from(way.used),
            );
        }
        add("device_errors_total", "Transfers that failed.", &at, device.errors as f64);
        for (percentile, ns) in PERCENTILES.into_iter().zip(device.latency.all()) {
            let at = format!("{at},percentile=\"{percentile}\"");
            add(
                "device_latency_seconds",
                "Latency of a sample of the transfers.",
                &at,
                ns as f64 / 1e9,
            );
        }
        for (path, bytes) in [
            ("pinned", device.pinned_bytes),
            ("staged", device.staged_bytes),
            ("cpu", device.cpu_bytes),
        ] {
            add(
                "device_bytes_total",
                "Bytes moved, by path.",
                &format!("{at},path=\"{path}\""),
                bytes as f64,
            );
        }
    }
    families.into_values().collect()
}
