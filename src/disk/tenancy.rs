//! One front end's use of a disk, from its arrival until it has gone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::guest::{Evidence, Guest};
use super::instance::Disk;
use super::occupancy::Occupied;
use super::ownership::{Event, Verdict};

/// No other front end, and no `wipe` or `remove`, gets the disk while this lives.
pub struct Tenancy {
    pub disk: Arc<Disk>,
    occupied: Occupied,
    /// The guest that has joined.
    guest: Mutex<Option<Guest>>,
    /// It is on record that this guest has changed the contents.
    has_written: AtomicBool,
}

impl Tenancy {
    /// `None` if the disk is still occupied after `patience`.
    pub fn begin(disk: &Arc<Disk>, patience: Duration) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            occupied: disk.occupancy.take(patience)?,
            disk: disk.clone(),
            guest: Mutex::new(None),
            has_written: AtomicBool::new(false),
        }))
    }

    /// For the host's own kernel. No guest ever uses such a disk, so there is nobody to tell it
    /// from, and no write needs a record.
    pub fn begin_for_host(disk: &Arc<Disk>, patience: Duration) -> Option<Arc<Self>> {
        let tenancy = Self::begin(disk, patience)?;
        tenancy.has_written.store(true, Release);
        Some(tenancy)
    }

    pub fn judge(&self, evidence: &Evidence) -> Verdict {
        self.disk.judge(evidence)
    }

    /// Lets a newcomer in, after a wipe if it must not see what is there. No queue may be running.
    pub fn admit(&self, evidence: &Evidence) -> Result<()> {
        // It is known already if a kill came between its admission and the connection's record.
        if self.judge(evidence) != Verdict::Returning && self.disk.needs_wipe() {
            self.disk.wipe(&self.occupied)?;
        }
        self.join(evidence)
    }

    /// Records a guest that is returning or was admitted, with the place that its rings have now.
    pub fn join(&self, evidence: &Evidence) -> Result<()> {
        let mut guest = self.guest.lock();
        if *guest != Some(evidence.guest()) {
            self.disk.apply(Event::Joins(evidence))?;
            *guest = Some(evidence.guest());
            self.has_written.store(false, Release);
        }
        Ok(())
    }

    /// Takes back the admission of a guest that has turned out to be no newcomer.
    pub fn disown(&self, evidence: &Evidence) -> Result<()> {
        let mut guest = self.guest.lock();
        *guest = None;
        self.has_written.store(false, Release);
        self.disk.apply(Event::Disproved(evidence))
    }

    /// Must succeed before a request changes the contents. The first call puts it on record that
    /// they are no longer what any other guest saw, and later ones only read a flag.
    #[inline]
    pub fn allow_write(&self) -> Result<()> {
        if self.has_written.load(Acquire) { Ok(()) } else { self.record_first_write() }
    }

    #[cold]
    fn record_first_write(&self) -> Result<()> {
        let guest = self.guest.lock();
        self.disk.apply(Event::Writes(guest.context("no guest has been admitted")?))?;
        self.has_written.store(true, Release);
        Ok(())
    }

    /// The front end of a guest that was served has hung up. No queue may be running.
    pub fn leave(&self) {
        if !self.disk.settings.wipe_on_disconnect {
            return;
        }
        let name = self.disk.name();
        match self.disk.wipe(&self.occupied) {
            Ok(()) => log::info!("{name}: wiped, since its front end has left"),
            Err(error) => log::error!("{name}: cannot wipe: {error:#}"),
        }
    }
}
