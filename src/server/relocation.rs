//! Moving the data of several disks as one operation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::served::ServedDisk;
use super::server::Server;
use crate::api::Moved;
use crate::device::Spec;
use crate::store::{Placement, Report, Rule, Store};
use crate::text::size::Size;
use crate::transfer::OpenDevice;

/// Queues and pins let go of a device without data well within this time.
const RELEASE: Duration = Duration::from_secs(5);

/// Whether the `--from` of a move means this device.
fn means(from: &Spec, device: &OpenDevice) -> bool {
    match from {
        Spec::Auto => device.spec.is_gpu(),
        Spec::Pci(api, address) => {
            device.info.pci.as_ref() == Some(address)
                && api.is_none_or(|api| api == device.info.api)
        }
        _ => device.spec == *from,
    }
}

/// Where a disk's data is, for the log.
fn whereabouts(served: &ServedDisk) -> String {
    let usages = served.disk.store.usage().into_iter().filter(|usage| usage.bytes > 0);
    let parts: Vec<_> =
        usages.map(|usage| format!("{} on {}", Size(usage.bytes), usage.device)).collect();
    if parts.is_empty() { "no data".into() } else { parts.join(" and ") }
}

/// The devices of `disks` whose memory dies with this process.
pub fn mortal_devices(disks: &[Arc<ServedDisk>]) -> Vec<Spec> {
    let mut devices = Vec::new();
    for usage in disks.iter().flat_map(|served| served.disk.store.usage()) {
        let is_mortal = usage.open.is_some_and(|device| !device.traits.exports);
        if is_mortal && !devices.contains(&usage.device) {
            devices.push(usage.device);
        }
    }
    devices
}

impl Server {
    pub fn move_between(
        &self,
        disk: Option<String>,
        from: &Spec,
        to: &Spec,
        report: Report<'_>,
    ) -> Result<Moved> {
        let disks = self.some(disk)?;
        let destination = self.pool.open(to)?;
        let to = &destination.spec;
        let usages = || disks.iter().flat_map(|served| served.disk.store.usage());
        let sources: Vec<_> = usages()
            .filter(|usage| usage.open.as_ref().is_some_and(|device| means(from, device)))
            .map(|usage| usage.device)
            .collect();
        let held = || usages().map(|usage| usage.device.to_string()).collect::<Vec<_>>().join(", ");
        ensure!(!sources.is_empty(), "no data is on {from}; it is on {}", held());
        ensure!(sources.iter().any(|source| source != to), "the data is on {to} already");
        let rule = |at: &Placement, device: &OpenDevice| {
            (means(from, device) && at.device != *to).then(|| to.clone().into())
        };
        let moved = self.relocate(&disks, &rule, report)?;
        match usages().find(|usage| usage.lost_bytes > 0 && sources.contains(&usage.device)) {
            Some(lost) => bail!("the data on {} is lost, and was not moved", lost.device),
            None => Ok(moved),
        }
    }

    /// Applies `rule` to all `disks`, if there is room for all. Progress is of the whole.
    pub fn relocate(
        &self,
        disks: &[Arc<ServedDisk>],
        rule: Rule<'_>,
        report: Report<'_>,
    ) -> Result<Moved> {
        let open_before = self.pool.all().iter().map(|device| device.spec.clone()).collect();
        let began = Instant::now();
        let volumes = disks.iter().map(|served| &served.disk.store);
        let relocation = Store::check_relocation(volumes, rule)?;
        let total = relocation.bytes;
        let mortal_before = mortal_devices(disks);
        let mut bytes = 0;
        for served in disks {
            let name = served.disk.name();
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
        let mut lost_in_a_crash = mortal_devices(disks);
        lost_in_a_crash.retain(|device| !mortal_before.contains(device));
        let seconds = began.elapsed().as_secs_f64();
        let released = self.await_release(open_before);
        Ok(Moved { bytes, seconds, released, lost_in_a_crash, holds: Vec::new() })
    }

    /// Waits for the GPUs among `devices` that hold no data any more to be closed, and returns them.
    fn await_release(&self, mut devices: Vec<Spec>) -> Vec<Spec> {
        let usages = self.all().into_iter().flat_map(|served| served.disk.store.usage());
        let in_use: Vec<_> = usages.map(|usage| usage.device).collect();
        devices.retain(|device| device.is_gpu() && !in_use.contains(device));
        let began = Instant::now();
        while began.elapsed() < RELEASE && devices.iter().any(|device| self.pool.is_open(device)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        devices.retain(|device| !self.pool.is_open(device));
        devices
    }
}
