//! A disk's settings, as earlier releases recorded them.

use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{DiskSpec, Layout};
use crate::config::is_marked_as_swap;
use crate::device::{Engine, Spec};
use crate::disk::{Limits, Settings};
use crate::store::Share;
use crate::sys::cpus::CpuList;

/// Format 1 stored the flags as they were given.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Format1 {
    socket_path: Option<PathBuf>,
    socket_group: Option<String>,
    name: Option<String>,
    device: Vec<Share>,
    stripe_size: u64,
    spill: Option<Spec>,
    num_queues: u16,
    block_size: u32,
    serial: Option<String>,
    read_only: bool,
    engine: Engine,
    pin: String,
    pin_limit: u64,
    save_on_exit: Option<PathBuf>,
    wipe_on_disconnect: bool,
    max_iops: u64,
    max_bandwidth: u64,
    cpus: Option<CpuList>,
}

fn from_format_1(value: Value) -> Result<DiskSpec> {
    let old: Format1 = serde_json::from_value(value)?;
    // The default name and serial follow that release's rules, since a guest has seen them.
    let unfit = |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c);
    let stem = old.socket_path.as_ref().and_then(|path| path.file_stem());
    let from_socket = stem.map(|stem| stem.to_string_lossy().replace(unfit, "_"));
    let name = old.name.or(from_socket).unwrap_or("disk".into());
    let serial = old.serial.unwrap_or(format!("vram-{name:.15}"));
    let settings = Settings {
        name,
        serial,
        block_size: old.block_size,
        read_only: old.read_only,
        queues: old.num_queues,
        engine: old.engine,
        pin_limit: if old.pin == "never" { 0 } else { old.pin_limit },
        cpus: old.cpus,
        poll: None,
        wipe_on_disconnect: old.wipe_on_disconnect,
        migratable: false,
        ublk: false,
        is_swap: false,
        is_saved_on_exit: false,
    };
    Ok(DiskSpec {
        settings,
        limits: Limits { iops: old.max_iops, bandwidth: old.max_bandwidth },
        socket_path: old.socket_path,
        socket_group: old.socket_group,
        save_on_exit: old.save_on_exit,
        owner: None,
        layout: Layout::new(&old.device, old.stripe_size, old.spill),
    })
}

/// Converts a disk's settings from `format`.
pub fn migrate(format: u64, value: Value) -> Result<Value> {
    let mut record =
        if format == 1 { from_format_1(value)? } else { serde_json::from_value(value)? };
    let settings = &mut record.settings;
    settings.is_saved_on_exit = record.save_on_exit.is_some();
    settings.is_swap =
        is_marked_as_swap(&settings.name, &settings.serial, settings.is_saved_on_exit);
    Ok(serde_json::to_value(record)?)
}
