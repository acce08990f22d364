//! What the control commands do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json, to_value};

use super::control::{Moved, Request};
use super::served::Served;
use super::server::Server;
use crate::device::Spec;
use crate::disk::Limits;
use crate::quote::quoted;
use crate::transfer::OpenDevice;
use crate::volume::{Placement, Report, Rule, Volume};

/// Queues and pins let go of a device without data well within this time.
const RELEASE: Duration = Duration::from_secs(5);

/// Whether the `--from` of a move means this device.
fn means(from: &Spec, device: &OpenDevice) -> bool {
    match from {
        Spec::Auto => device.spec != Spec::RAM,
        Spec::Index(..) => device.spec == *from,
        Spec::Pci(api, address) => {
            device.info.pci.as_ref() == Some(address)
                && api.is_none_or(|api| api == device.info.api)
        }
    }
}

pub(super) fn park(placement: &Placement, _: &OpenDevice) -> Option<Placement> {
    let parked_from = Some(placement.device.clone());
    (placement.device != Spec::RAM).then_some(Placement { device: Spec::RAM, parked_from })
}

pub(super) fn unpark(placement: &Placement, _: &OpenDevice) -> Option<Placement> {
    placement.parked_from.clone().map(Placement::from)
}

impl Server {
    pub fn execute(&self, request: Request, report: Report<'_>) -> Result<Value> {
        Ok(match request {
            Request::Status {} => to_value(self.status())?,
            Request::List {} => to_value(self.status().disks)?,
            Request::Add { disk, owner } => {
                ensure!(disk.socket_path.is_some(), "the disk needs a socket-path");
                to_value(self.disk_status(&*self.add(&disk, owner)?))?
            }
            Request::Remove { disk, force, owner } => {
                self.remove_by_name(disk, force, owner)?;
                json!({})
            }
            Request::Move { disk, from, to } => {
                to_value(self.move_between(disk, &from, &to, report)?)?
            }
            Request::Park { disk } => to_value(self.relocate(&self.some(disk)?, &park, report)?)?,
            Request::Unpark { disk } => {
                to_value(self.relocate(&self.some(disk)?, &unpark, report)?)?
            }
            Request::Save { disk, file } => {
                let disk = &self.one(disk)?.disk;
                disk.make_whole()?;
                disk.volume.save(&file, report)?;
                json!({ "bytes": disk.volume.size() })
            }
            Request::Wipe { disk } => {
                let disk = &self.one(disk)?.disk;
                let occupied = disk.keep_vacant().with_context(|| {
                    format!("'{}' is in use: stop its guest or unplug the disk first", disk.name())
                })?;
                disk.wipe(&occupied)?;
                json!({})
            }
            Request::Limit { disk, max_iops, max_bandwidth } => {
                let _alone = self.lock_membership()?;
                let served = self.one(disk)?;
                let old = served.disk.limiter.get();
                let limits = Limits {
                    iops: max_iops.unwrap_or(old.iops),
                    bandwidth: max_bandwidth.map_or(old.bandwidth, |it| it.0),
                };
                served.set_limits(limits)?;
                to_value(limits)?
            }
            Request::Restart { .. } => bail!("only the parent process can restart"),
        })
    }

    fn remove_by_name(&self, name: String, force: bool, owner: Option<String>) -> Result<()> {
        let _alone = self.lock_membership()?;
        let actual_owner = self.disks.lock().get(&name).and_then(|it| it.record.owner.clone());
        if owner.is_some() && owner != actual_owner {
            return Ok(());
        }
        let served = self.one(Some(name))?;
        let disk = &served.disk;
        let occupied = if force {
            disk.volume.interrupt();
            served.hang_up()
        } else {
            // From here on a front end that connects has to wait, and is refused in the end.
            let occupied = disk.keep_vacant().with_context(|| {
                format!("'{}' is in use: stop its guest, or add --force", disk.name())
            })?;
            disk.volume.interrupt();
            served.backend.hang_up();
            occupied
        };
        if let Err(error) = served.save_on_exit(&occupied) {
            drop(occupied);
            served.backend.start(None)?;
            return Err(error.context("the disk is kept"));
        }
        self.remove(&served, occupied)
    }

    /// The disk of that name, or all.
    fn some(&self, name: Option<String>) -> Result<Vec<Arc<Served>>> {
        let Some(name) = name else { return Ok(self.all()) };
        let disks = self.disks.lock();
        if let Some(served) = disks.get(&name) {
            return Ok(vec![served.clone()]);
        }
        let names: Vec<_> = disks.keys().map(String::as_str).collect();
        bail!("there is no disk {} (there are: {})", quoted(&name), names.join(", "))
    }

    /// The disk of that name, or the only one.
    fn one(&self, name: Option<String>) -> Result<Arc<Served>> {
        match &self.some(name)?[..] {
            [disk] => Ok(disk.clone()),
            [] => bail!("the daemon has no disk"),
            _ => bail!("the daemon has several disks: name one with --disk"),
        }
    }

    fn move_between(
        &self,
        disk: Option<String>,
        from: &Spec,
        to: &Spec,
        report: Report<'_>,
    ) -> Result<Moved> {
        let disks = self.some(disk)?;
        let destination = self.pool.open(to)?;
        let to = destination.spec.clone();
        let usages = || disks.iter().flat_map(|served| served.disk.volume.usage());
        let sources: Vec<_> = usages()
            .filter(|usage| usage.open.as_ref().is_some_and(|device| means(from, device)))
            .map(|usage| usage.device)
            .collect();
        let held = || usages().map(|usage| usage.device.to_string()).collect::<Vec<_>>().join(", ");
        ensure!(!sources.is_empty(), "no data is on {from}; it is on {}", held());
        ensure!(sources.iter().any(|source| *source != to), "the data is on {to} already");
        let rule = |at: &Placement, device: &OpenDevice| {
            (means(from, device) && at.device != to).then(|| to.clone().into())
        };
        let moved = self.relocate(&disks, &rule, report)?;
        match usages().find(|usage| usage.lost_bytes > 0 && sources.contains(&usage.device)) {
            Some(lost) => bail!("the data on {} is lost, and was not moved", lost.device),
            None => Ok(moved),
        }
    }

    fn relocate(&self, disks: &[Arc<Served>], rule: Rule<'_>, report: Report<'_>) -> Result<Moved> {
        let open_before = self.pool.all().iter().map(|device| device.spec.clone()).collect();
        let began = Instant::now();
        let volumes = disks.iter().map(|served| &served.disk.volume);
        let destinations = Volume::check_relocation(volumes, rule)?;
        let mut bytes = 0;
        for served in disks {
            let moved = served.disk.volume.relocate(rule, report);
            bytes += moved.with_context(|| served.disk.name().to_owned())?;
        }
        drop(destinations);
        let seconds = began.elapsed().as_secs_f64();
        Ok(Moved { bytes, seconds, released: self.await_release(open_before) })
    }

    /// Waits for those of `devices` that hold no data any more to be closed, and returns them.
    fn await_release(&self, mut devices: Vec<Spec>) -> Vec<Spec> {
        let usages = self.all().into_iter().flat_map(|served| served.disk.volume.usage());
        let in_use: Vec<_> = usages.map(|usage| usage.device).collect();
        devices.retain(|device| *device != Spec::RAM && !in_use.contains(device));
        let began = Instant::now();
        while began.elapsed() < RELEASE && devices.iter().any(|device| self.pool.is_open(device)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        devices.retain(|device| !self.pool.is_open(device));
        devices
    }
}
