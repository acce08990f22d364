//! The `devices` subcommand.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::output::{size, table};
use crate::device::{Api, Class, Info, Spec, catalog};
use crate::transfer::Pool;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct ListedDevice {
    pub spec: Spec,
    pub name: String,
    pub class: Class,
    pub pci: Option<String>,
    pub total_bytes: u64,
    /// `None` where the API does not tell.
    free_bytes: Option<u64>,
    max_allocation_bytes: u64,
    survives_crash: bool,
    /// Whether `--device auto` takes this device.
    pub auto: bool,
    /// Why the device does not open, or why its copy methods fail their checks.
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct Listing {
    pub devices: Vec<ListedDevice>,
    /// Why each missing API is missing.
    pub missing: Vec<String>,
}

/// Opens and checks a device as a new disk would, and closes it again.
fn examine(info: &Info) -> ListedDevice {
    let opened = Pool::default().open_found(info.clone());
    let device = opened.as_ref().ok();
    ListedDevice {
        spec: info.spec(),
        name: info.describe(),
        class: info.class,
        pci: info.pci.clone(),
        total_bytes: info.total,
        free_bytes: device.and_then(|device| device.free_memory()),
        max_allocation_bytes: info.max_allocation,
        survives_crash: device.is_some_and(|device| device.capabilities.exports),
        auto: false,
        problem: opened.as_ref().err().map(|error| error.root_cause().to_string()),
    }
}

pub fn list() -> Result<Listing> {
    let (mut devices, mut missing) = (Vec::new(), Vec::new());
    for api in catalog::gpu_apis().into_iter().chain([Api::Ram]) {
        match catalog::list(api) {
            Ok(found) => devices.extend(found.iter().map(examine)),
            // These are variants of OpenCL, whose absence has been explained.
            Err(_) if matches!(api, Api::OpenClSvm | Api::OpenClMap) => {}
            Err(error) => missing.push(error.to_string()),
        }
    }
    let auto = catalog::select(|info| {
        let usable = devices.iter().any(|entry| entry.spec == info.spec() && entry.survives_crash);
        ensure!(usable, "it does not open, or its memory would be lost in a crash");
        Ok(info.spec())
    })?;
    for entry in &mut devices {
        entry.auto = auto.devices.contains(&entry.spec);
    }
    Ok(Listing { devices, missing })
}

pub fn run(json: bool) -> Result<String> {
    let Listing { devices, missing } = list()?;
    if json {
        return Ok(serde_json::to_string_pretty(&Listing { devices, missing })?);
    }
    let row = |entry: ListedDevice| {
        [
            format!("{}{}", entry.spec, if entry.auto { " *" } else { "" }),
            entry.pci.unwrap_or("-".into()),
            size(entry.total_bytes),
            entry.free_bytes.map_or("unknown".into(), size),
            size(entry.max_allocation_bytes),
            if entry.survives_crash { "kept" } else { "lost" }.into(),
            entry.name + &entry.problem.map_or(String::new(), |problem| format!(": {problem}")),
        ]
    };
    let table = table("SPEC|PCI|TOTAL|FREE|LARGEST|IN A CRASH|NAME", devices.into_iter().map(row));
    let legend = "* taken by --device auto. Rows with one PCI address are one card.";
    Ok(format!("{table}\n{legend}\n{}", missing.join("\n")))
}
