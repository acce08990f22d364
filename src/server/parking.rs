//! Giving the GPUs back for a while: `park` and `unpark`.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::server::Server;
use crate::api::{Moved, ParkingCost};
use crate::device::Spec;
use crate::disk::Process;
use crate::store::{Placement, Report};
use crate::sys::{memory, spawn};
use crate::transfer::OpenDevice;

/// Bytes a second that parking reaches even on a narrow link, and on slow storage.
const RATE_TO_RAM: f64 = 1.5e9;
const RATE_TO_FILES: f64 = 1.5e8;

/// Where something that is at `placement` goes when it is parked on `place`.
pub fn parked(placement: &Placement, place: &Spec) -> Option<Placement> {
    let parked_from = Some(placement.device.clone());
    placement.device.is_gpu().then(|| Placement { device: place.clone(), parked_from })
}

/// Where something that is parked elsewhere goes when a command names `place`.
fn parked_anew(placement: &Placement, place: &Spec) -> Option<Placement> {
    let is_elsewhere = placement.parked_from.is_some() && placement.device != *place;
    is_elsewhere.then(|| Placement { device: place.clone(), ..placement.clone() })
}

pub fn unparked(placement: &Placement, _: &OpenDevice) -> Option<Placement> {
    placement.parked_from.clone().map(Placement::from)
}

impl Server {
    /// Where data is parked unless a command says otherwise.
    pub fn usual_parking_place(&self) -> Spec {
        self.changeable.lock().park_to.clone().unwrap_or(Spec::RAM)
    }

    pub fn parking_cost(&self) -> ParkingCost {
        let mut bytes = 0;
        let mut needed = Vec::new();
        for served in self.all() {
            let usages = served.disk.store.usage();
            let on_gpus: u64 =
                usages.iter().filter(|it| it.device.is_gpu()).map(|it| it.bytes).sum();
            bytes += on_gpus;
            // Looking for a host disk's users is too slow to do every few seconds.
            let is_needed = served.record.settings.ublk
                || served.record.save_on_exit.is_some()
                || served.check_unneeded().is_err();
            if on_gpus > 0 && is_needed {
                needed.push(served.disk.name().into());
            }
        }
        let (rate, fits) = match self.usual_parking_place() {
            Spec::File(_) => (RATE_TO_FILES, true),
            _ => (RATE_TO_RAM, memory::available().is_none_or(|room| bytes < room)),
        };
        ParkingCost { bytes, seconds: fits.then(|| bytes as f64 / rate), needed }
    }

    /// Parks one disk or all under the name `hold`, which ends with `process` at the latest.
    pub fn park(
        &self,
        hold: &str,
        disk: Option<String>,
        to: Option<Spec>,
        process: Option<Process>,
        report: Report<'_>,
    ) -> Result<Moved> {
        // A suspend names no place, and must not pull data out of the file that the user chose.
        let moves_parked_data = to.is_some();
        let place = to.unwrap_or_else(|| self.usual_parking_place());
        ensure!(!place.is_gpu(), "data is parked on ram or file:DIR. For {place}, use `move`");
        let opened = self.pool.open(&place)?;
        let place = &opened.spec;
        let _alone = self.parking.lock();
        // A disk that is being added is either among these, or sees the hold.
        let membership = self.lock_membership()?;
        let disks = self.some(disk.clone())?;
        let before = self.holds();
        self.change_holds(|holds| holds.take(hold, disk.as_deref(), place, process))?;
        drop(membership);
        let rule = |at: &Placement, _: &OpenDevice| match parked(at, place) {
            None if moves_parked_data => parked_anew(at, place),
            from_a_gpu => from_a_gpu,
        };
        let moved = self.relocate(&disks, &rule, report);
        // A hold that ends with its process stays, since its end is what moves the data back.
        if moved.is_err() && process.is_none() {
            self.change_holds(|holds| {
                holds.put_back(hold, &before);
                Ok(())
            })?;
        }
        moved
    }

    /// Ends a hold on one disk or on all, and moves back what no other hold has.
    pub fn unpark(&self, hold: &str, disk: Option<String>, report: Report<'_>) -> Result<Moved> {
        let _alone = self.parking.lock();
        let membership = self.lock_membership()?;
        let mut disks = self.some(disk.clone())?;
        self.change_holds(|holds| {
            holds.release(hold, disk.as_deref());
            Ok(())
        })?;
        drop(membership);
        let holds = self.holds();
        let others: BTreeSet<_> =
            disks.iter().flat_map(|it| holds.names_on(it.disk.name())).collect();
        disks.retain(|served| holds.names_on(served.disk.name()).is_empty());
        let moved = self.relocate(&disks, &unparked, report)?;
        Ok(Moved { holds: others.into_iter().collect(), ..moved })
    }

    /// Unparks, on a thread of its own, for a `park -- COMMAND` that was killed before it could.
    pub fn end_abandoned_hold(self: &Arc<Self>) {
        let Some(hold) = self.holds().find_abandoned() else { return };
        if self.parking.is_locked() {
            return;
        }
        let Some(changing) = self.changes.begin() else { return };
        let server = self.clone();
        let _ = spawn("unpark", move || {
            log::info!("the process that parked the disks as '{hold}' has gone, so that hold ends");
            if let Err(error) = server.unpark(&hold, None, &|_, _| true) {
                log::warn!("some data stays parked until `unpark`: {error:#}");
            }
            let _ = server.record_needs();
            drop(changing);
        });
    }
}
