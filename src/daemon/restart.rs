//! The serving process's part in a `restart`: making way for a new one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::commands::{park, unpark};
use super::link::{News, RESTART_ASKED};
use super::served::Served;
use super::server::Server;
use crate::sys::{process, spawn};
use crate::transfer::OpenDevice;
use crate::volume::{Placement, Report};

/// Marks a disk whose parked pieces should go back as soon as a new process serves.
pub(super) const UNPARK: &str = "unpark";
/// How long a `status` that is being answered may hold the exit up.
const LAST_ANSWERS: Duration = Duration::from_millis(200);

fn dies_with_the_process(served: &Served) -> bool {
    let usages = served.disk.volume.usage();
    usages.iter().filter_map(|usage| usage.open.as_ref()).any(|device| !device.traits.exports)
}

fn bring_back(served: &Served) {
    let returned = served.disk.volume.relocate(&unpark, &|_, _| true);
    if let Err(error) = returned.and_then(|_| served.ledger.delete(UNPARK)) {
        log::warn!("{}: some data stays in RAM until `unpark`: {error:#}", served.disk.name());
    }
}

impl Server {
    /// Ends the process, and leaves its disks and connections to the next.
    pub fn retire(&self, report: Report<'_>) -> Result<Infallible> {
        let _alone = self.leaving.lock();
        self.changes.close();
        self.changes.wait();
        let disks = self.all();
        self.carry_through_ram(&disks, report)
            .inspect_err(|_| self.changes.reopen())
            .context("cannot carry the data through RAM, so the old process still serves")?;
        // This comes before the queues stop, so that it adds nothing to the guests' pause.
        self.answers.close();
        self.answers.wait_for(LAST_ANSWERS);
        for served in &disks {
            served.backend.hand_over();
        }
        self.parent.tell(News::Leaving(RESTART_ASKED.into()));
        process::exit_now(0)
    }

    /// Parks the memory that cannot be exported. If that fails, it is put back.
    fn carry_through_ram(&self, disks: &[Arc<Served>], report: Report<'_>) -> Result<()> {
        let rule = |placement: &Placement, device: &OpenDevice| {
            if device.traits.exports { None } else { park(placement, device) }
        };
        let carried: Vec<_> = disks.iter().filter(|served| dies_with_the_process(served)).collect();
        let parked = carried.iter().try_for_each(|served| {
            served.ledger.put(UNPARK, &(), None)?;
            served.disk.volume.relocate(&rule, report).map(drop)
        });
        let outcome = parked.and_then(|()| self.faults.forgive());
        if outcome.is_err() {
            carried.into_iter().for_each(|served| bring_back(served));
        }
        outcome
    }

    /// Puts back, on a thread of its own, what the last process parked for the restart.
    pub fn unpark_after_restart(self: &Arc<Self>, served: Arc<Served>) -> Result<()> {
        let changing = self.changes.begin();
        let server = self.clone();
        spawn("unpark", move || {
            bring_back(&served);
            let _ = server.record_needs();
            drop(changing);
        })?;
        Ok(())
    }
}
