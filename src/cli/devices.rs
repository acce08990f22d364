//! The `devices` subcommand.

use anyhow::Result;
use serde::Serialize;

use super::{render, say, say_json};
use crate::device::{Api, Class, Info, Spec, catalog};
use crate::size::Size;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Entry {
    spec: Spec,
    name: String,
    class: Class,
    pci: Option<String>,
    total_bytes: u64,
    /// `None` where the API does not tell.
    free_bytes: Option<u64>,
    max_allocation_bytes: u64,
    survives_crash: bool,
    /// `auto` takes it.
    auto: bool,
    /// Why it does not open.
    problem: Option<String>,
}

#[derive(Serialize)]
struct Listing {
    devices: Vec<Entry>,
    /// Why each missing API is missing.
    missing: Vec<String>,
}

fn examine(info: &Info, auto: &[Info]) -> Entry {
    let device = catalog::open(info);
    Entry {
        spec: info.spec(),
        name: info.describe(),
        class: info.class,
        pci: info.pci.clone(),
        total_bytes: info.total,
        free_bytes: device.as_ref().ok().and_then(|device| device.free_memory()),
        max_allocation_bytes: info.max_allocation,
        survives_crash: device.as_ref().is_ok_and(|device| device.traits().exports),
        auto: auto.iter().any(|chosen| chosen.spec() == info.spec()),
        problem: device.err().map(|error| error.to_string()),
    }
}

pub fn run(json: bool) -> Result<()> {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for api in Api::GPU.into_iter().chain([Api::Ram]) {
        match catalog::list(api) {
            Ok(devices) => found.extend(devices),
            // These are ways of using OpenCL, whose absence has been explained.
            Err(_) if matches!(api, Api::OpenClSvm | Api::OpenClMap) => {}
            Err(error) => missing.push(error.to_string()),
        }
    }
    let auto = catalog::choose(found.clone());
    let listing =
        Listing { devices: found.iter().map(|info| examine(info, &auto)).collect(), missing };
    if json {
        return say_json(&listing);
    }
    let rows = listing.devices.iter().map(|entry| {
        [
            format!("{}{}", entry.spec, if entry.auto { " *" } else { "" }),
            entry.pci.clone().unwrap_or("-".into()),
            Size(entry.total_bytes).to_string(),
            entry.free_bytes.map_or("unknown".into(), |bytes| Size(bytes).to_string()),
            Size(entry.max_allocation_bytes).to_string(),
            if entry.survives_crash { "kept" } else { "lost" }.into(),
            entry
                .problem
                .as_ref()
                .map_or(entry.name.clone(), |problem| format!("{}: {problem}", entry.name)),
        ]
    });
    let table =
        render::table(["SPEC", "PCI", "TOTAL", "FREE", "LARGEST", "IN A CRASH", "NAME"], rows);
    say(format!(
        "{table}\n* taken by --device auto. Rows with one PCI address are one card.\n{}",
        listing.missing.join("\n")
    ));
    Ok(())
}
