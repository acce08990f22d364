//! Devices, and a disk's parts on them, as text.

use super::text::{duration, table};
use crate::api::status::{DeviceStatus, Home};
use crate::text::size::Size;
use crate::transfer::CopyMethodState;

pub fn home(home: &Home) -> String {
    let lost = if home.lost_bytes > 0 {
        format!(", and {} LOST", Size(home.lost_bytes))
    } else {
        String::new()
    };
    format!("{} on {} ({}){lost}", Size(home.bytes), home.device, home.name)
}

/// What start-up says about a disk's part on one device.
pub fn home_at_start(part: &Home) -> String {
    let protection =
        if part.survives_crash { "survives a crash of" } else { "is LOST in a crash of" };
    let mut text = format!("{}: {protection} the serving process\n", home(part));
    for note in &part.notes {
        text += &format!("  {note}.\n");
    }
    text
}

pub fn home_in_status(part: &Home) -> String {
    format!("{}\n  engine: {}\n  guest memory: {}\n", home(part), part.engine, part.pin)
}

pub fn devices(devices: &[DeviceStatus]) -> String {
    let rows = devices.iter().map(|it| {
        let [used, total, pinned, staged, cpu] =
            [it.used_bytes, it.total_bytes, it.pinned_bytes, it.staged_bytes, it.cpu_bytes]
                .map(|it| Size(it).to_string());
        let [p50, p99, p999] = it.latency.all().map(duration);
        let state = it.failure.as_ref().map_or("good".into(), |why| format!("FAILED: {why}"));
        [
            it.device.to_string(),
            used,
            it.resident_bytes.map_or("-".into(), |bytes| Size(bytes).to_string()),
            total,
            it.transfers.to_string(),
            pinned,
            staged,
            cpu,
            it.errors.to_string(),
            p50,
            p99,
            p999,
            state,
        ]
    });
    let head = [
        "DEVICE",
        "USED",
        "IN VRAM",
        "TOTAL",
        "TRANSFERS",
        "DIRECT",
        "STAGED",
        "BY CPU",
        "ERRORS",
        "P50",
        "P99",
        "P99.9",
        "STATE",
    ];
    let mut text = table(head, rows);
    for device in devices {
        for remark in remarks(device) {
            text += &format!("{}: {remark}\n", device.device);
        }
    }
    text
}

/// The ways that are not simply proved, and the data that has left the card.
fn remarks(device: &DeviceStatus) -> Vec<String> {
    let mut remarks = Vec::new();
    for way in &device.ways {
        let Some(why) = &way.why else { continue };
        let state = if way.state == CopyMethodState::Failed {
            "FAILED its proof".into()
        } else {
            format!("is {}", way.state)
        };
        let used = if way.used { "" } else { " and is not used" };
        remarks.push(format!("the way '{}' {state}{used} ({why})", way.way));
    }
    if let Some(why) = device.codec.as_ref().and_then(|codec| codec.why_unused.as_ref()) {
        remarks.push(format!("the CPU compresses in the GPU's place ({why})"));
    }
    if let Some(resident) = device.resident_bytes.filter(|&bytes| bytes < device.used_bytes) {
        let missing = Size(device.used_bytes - resident);
        remarks.push(format!("the driver counts {missing} of the data as NOT IN VRAM"));
    }
    remarks
}
