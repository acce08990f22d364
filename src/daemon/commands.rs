//! What the control commands do.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json, to_value};

use super::control::{Moved, Request};
use super::link::News;
use super::served::Served;
use super::server::{Server, UNPARK};
use crate::blk::Limits;
use crate::device::{Spec, catalog};
use crate::transfer::OpenDevice;
use crate::volume::{Placement, Report, Rule, Volume};

/// Queues and pins let go of a device without data well within this time.
const RELEASE: Duration = Duration::from_secs(5);

/// Whether the `--from` of a move means this device.
fn means(from: &Spec, slot: &OpenDevice) -> bool {
    match from {
        Spec::Auto => slot.spec != Spec::RAM,
        Spec::Index(..) => slot.spec == *from,
        Spec::Pci(api, address) => {
            slot.info.pci.as_ref() == Some(address) && api.is_none_or(|api| api == slot.info.api)
        }
    }
}

fn park(placement: &Placement, _: &OpenDevice) -> Option<Placement> {
    let parked_from = Some(placement.device.clone());
    (placement.device != Spec::RAM).then_some(Placement { device: Spec::RAM, parked_from })
}

fn unpark(placement: &Placement, _: &OpenDevice) -> Option<Placement> {
    placement.parked_from.clone().map(Placement::from)
}

impl Server {
    pub fn execute(&self, request: Request, report: Report<'_>) -> Result<Value> {
        if matches!(request, Request::Status {} | Request::List {}) {
            return self.carry_out(request, report);
        }
        let _not_leaving = self.commands.read();
        let outcome = self.carry_out(request, report);
        // One that failed halfway may have moved data too.
        let _ = self.record_needs();
        outcome
    }

    fn carry_out(&self, request: Request, report: Report<'_>) -> Result<Value> {
        Ok(match request {
            Request::Status {} => to_value(self.status())?,
            Request::List {} => to_value(self.status().disks)?,
            Request::Add { disk } => {
                ensure!(disk.socket_path.is_some(), "the disk needs a socket-path");
                to_value(self.disk_status(&*self.add(*disk)?))?
            }
            Request::Remove { disk, force } => {
                let _alone = self.membership.lock();
                let disk = self.one(Some(disk))?;
                ensure!(
                    force || disk.backend.vacant().is_some(),
                    "'{}' is in use: stop its guest, or add --force",
                    disk.backend.name
                );
                disk.backend.disk.volume.interrupt();
                disk.close(true).context("the disk is kept")?;
                self.remove(&disk)?;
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
                let volume = &self.one(disk)?.backend.disk.volume;
                volume.save(&file, report)?;
                json!({ "bytes": volume.size() })
            }
            Request::Wipe { disk } => self.one(disk)?.backend.wipe().map(|()| json!({}))?,
            Request::Limit { disk, max_iops, max_bandwidth } => {
                let _alone = self.membership.lock();
                let disk = self.one(disk)?;
                let old = disk.backend.disk.limiter.get();
                let limits = Limits {
                    iops: max_iops.unwrap_or(old.iops),
                    bandwidth: max_bandwidth.map_or(old.bandwidth, |it| it.0),
                };
                disk.set_limits(limits)?;
                to_value(limits)?
            }
            Request::Restart { .. } => bail!("only the parent process can restart"),
        })
    }

    /// The disk of that name, or all.
    fn some(&self, name: Option<String>) -> Result<Vec<Arc<Served>>> {
        let Some(name) = name else { return Ok(self.all()) };
        let disks = self.disks.lock();
        let names = || disks.keys().cloned().collect::<Vec<_>>().join(", ");
        Ok(vec![
            disks
                .get(&name)
                .with_context(|| format!("there is no disk '{name}' (there are: {})", names()))?
                .clone(),
        ])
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
        let (disks, to) = (self.some(disk)?, catalog::resolve_one(to)?.spec());
        let usages = || disks.iter().flat_map(|disk| disk.backend.disk.volume.usage());
        let sources: Vec<_> = usages()
            .filter(|it| it.open.as_ref().is_some_and(|slot| means(from, slot)))
            .map(|it| it.device)
            .collect();
        let held = || usages().map(|usage| usage.device.to_string()).collect::<Vec<_>>().join(", ");
        ensure!(!sources.is_empty(), "no data is on {from}; it is on {}", held());
        ensure!(sources.iter().any(|source| *source != to), "the data is on {to} already");
        let rule = |at: &Placement, slot: &OpenDevice| {
            (means(from, slot) && at.device != to).then(|| to.clone().into())
        };
        let moved = self.relocate(&disks, &rule, report)?;
        let lost = usages().find(|usage| usage.lost_bytes > 0 && sources.contains(&usage.device));
        lost.map_or(Ok(moved), |usage| {
            bail!("the data on {} is lost, and was not moved", usage.device)
        })
    }

    fn relocate(&self, disks: &[Arc<Served>], rule: Rule<'_>, report: Report<'_>) -> Result<Moved> {
        let mut released: Vec<_> = self.pool.all().iter().map(|slot| slot.spec.clone()).collect();
        let (began, mut bytes) = (Instant::now(), 0);
        let destinations =
            Volume::check_relocation(disks.iter().map(|disk| &disk.backend.disk.volume), rule)?;
        for disk in disks {
            bytes += disk
                .backend
                .disk
                .volume
                .relocate(rule, report)
                .with_context(|| disk.backend.name.clone())?;
        }
        drop(destinations);
        let (seconds, ended) = (began.elapsed().as_secs_f64(), Instant::now());
        let usages = self.all().into_iter().flat_map(|disk| disk.backend.disk.volume.usage());
        let in_use: Vec<_> = usages.map(|usage| usage.device).collect();
        released.retain(|device| *device != Spec::RAM && !in_use.contains(device));
        while ended.elapsed() < RELEASE && released.iter().any(|device| self.pool.is_open(device)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        released.retain(|device| !self.pool.is_open(device));
        Ok(Moved { bytes, seconds, released })
    }

    /// Makes way for a new process. Memory that cannot be exported waits for it in RAM.
    pub fn retire(&self, report: Report<'_>) -> Result<Infallible> {
        let _forever = self.commands.write();
        let disks = self.all();
        ensure!(
            disks.iter().all(|disk| !disk.connected),
            "the front end of a connected --fd could not reconnect"
        );
        let rule =
            |at: &Placement, slot: &OpenDevice| park(at, slot).filter(|_| !slot.traits.exports);
        let mortal = |disk: &&Arc<Served>| {
            disk.backend
                .disk
                .volume
                .usage()
                .iter()
                .any(|it| it.open.as_ref().is_some_and(|slot| !slot.traits.exports))
        };
        let carried: Vec<_> = disks.iter().filter(mortal).collect();
        let prepared = carried.iter().try_for_each(|disk| {
            disk.ledger.put(UNPARK, &(), None)?;
            disk.backend.disk.volume.relocate(&rule, report).map(drop)
        });
        if let Err(error) = prepared.and_then(|()| self.faults.forgive()) {
            carried.iter().for_each(|disk| bring_back(disk));
            return Err(
                error.context("cannot carry the data through RAM, so the old process still serves")
            );
        }
        disks.iter().for_each(|disk| drop(disk.hang_up()));
        self.parent.tell(News::Leaving("a restart was asked for".into()));
        crate::sys::process::exit_now(0)
    }

    pub fn return_after_restart(&self, disk: &Served) {
        let _not_leaving = self.commands.read();
        bring_back(disk);
        let _ = self.record_needs();
    }
}

fn bring_back(disk: &Served) {
    let returned = disk.backend.disk.volume.relocate(&unpark, &|_, _| true);
    if let Err(error) = returned.and_then(|_| disk.ledger.delete(UNPARK)) {
        log::warn!("{}: some data stays in RAM until `unpark`: {error:#}", disk.backend.name);
    }
}
