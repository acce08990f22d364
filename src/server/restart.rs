//! The serving process's part in a `restart`: making way for a new one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::front_end::detach_all;
use super::parking::{parked, unparked};
use super::relocation::mortal_devices;
use super::served::ServedDisk;
use super::server::Server;
use crate::api::link::{News, RESTART_ASKED};
use crate::device::Spec;
use crate::store::{Placement, Report};
use crate::sys::{process, spawn};
use crate::transfer::OpenDevice;

/// Marks a disk whose parked pieces should go back as soon as a new process serves.
pub(super) const UNPARK: &str = "unpark";
/// How long a `status` that is being answered may hold the exit up.
const LAST_ANSWERS: Duration = Duration::from_millis(200);

impl ServedDisk {
    /// Moves all of the data to `place`, from where the next process moves it back.
    pub(super) fn park_until_next_process(&self, place: &Spec) -> Result<()> {
        let rule = |at: &Placement, _: &OpenDevice| {
            let parked_from = Some(at.parked_from.clone().unwrap_or(at.device.clone()));
            (at.device != *place).then(|| Placement { device: place.clone(), parked_from })
        };
        self.record_store.put(UNPARK, &(), None)?;
        self.disk.store.relocate(&rule, &|_, _| true).map(drop)
    }
}

impl Server {
    /// Ends the process, and leaves its disks and connections to the next.
    pub fn retire(&self, report: Report<'_>) -> Result<Infallible> {
        self.retire_because(RESTART_ASKED, report)
    }

    pub fn retire_because(&self, why: &str, report: Report<'_>) -> Result<Infallible> {
        let _alone = self.leaving.lock();
        ensure!(
            self.all().iter().all(|served| served.backend.outlives_the_process()),
            "the connection of --fd is not kept, and its front end could not connect again"
        );
        self.changes.close();
        self.changes.wait();
        let disks = self.all();
        self.carry_over(&disks, report)
            .inspect_err(|_| self.changes.reopen())
            .context("cannot park the data that would be lost, so the old process still serves")?;
        // This comes before the queues stop, so that it adds nothing to the guests' pause.
        self.answers.close();
        self.answers.wait_for(LAST_ANSWERS);
        self.make_way(why)
    }

    /// Finishes the requests in flight and exits. No command may be changing anything.
    pub fn make_way(&self, why: &str) -> ! {
        detach_all(self.all().iter().map(|served| served.backend.as_ref()));
        self.parent.tell(News::Leaving(why.into()));
        process::exit_now(0)
    }

    /// Parks the memory that cannot be exported. If that fails, it is put back.
    fn carry_over(&self, disks: &[Arc<ServedDisk>], report: Report<'_>) -> Result<()> {
        let place = self.usual_parking_place();
        let rule = |placement: &Placement, device: &OpenDevice| {
            if device.traits.exports { None } else { parked(placement, &place) }
        };
        let is_mortal =
            |served: &&Arc<ServedDisk>| !mortal_devices(std::slice::from_ref(served)).is_empty();
        let carried: Vec<_> = disks.iter().filter(is_mortal).collect();
        let moved = carried.iter().try_for_each(|served| {
            served.record_store.put(UNPARK, &(), None)?;
            served.disk.store.relocate(&rule, report).map(drop)
        });
        let outcome = moved.and_then(|()| self.faults.forgive());
        if outcome.is_err() {
            carried.into_iter().for_each(|served| self.bring_back(served));
        }
        outcome
    }

    pub(super) fn bring_back(&self, served: &ServedDisk) {
        let _alone = self.parking.lock();
        let name = served.disk.name();
        let is_held = !self.holds().names_on(name).is_empty();
        let returned =
            if is_held { Ok(0) } else { served.disk.store.relocate(&unparked, &|_, _| true) };
        if let Err(error) = returned.and_then(|_| served.record_store.delete(UNPARK)) {
            log::warn!("{name}: some data stays parked until `unpark`: {error:#}");
        }
    }

    /// Puts back, on a thread of its own, what the last process parked for the restart.
    pub fn unpark_after_restart(self: &Arc<Self>, served: Arc<ServedDisk>) -> Result<()> {
        let changing = self.changes.begin();
        let server = self.clone();
        spawn("unpark", move || {
            server.bring_back(&served);
            let _ = server.record_needs();
            drop(changing);
        })?;
        Ok(())
    }
}
