//! The disk itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::guest::Evidence;
use super::limiter::{Limiter, Limits};
use super::occupancy::{Occupancy, Occupied};
use super::ownership::{Event, Ownership, Privacy, Verdict};
use super::settings::Settings;
use super::stats::QueueStats;
use crate::activity::Activity;
use crate::ledger::{Ledger, Records};
use crate::sys::cpus::{self, CpuList};
use crate::throttled_log::Allowance;
use crate::transfer::{Counter, Pinning};
use crate::volume::Volume;

/// Front ends retry a lost connection at least this often.
const RECONNECT: Duration = Duration::from_secs(3);
/// A front end that has just left may take this long to be cleaned up after.
const CLEAN_UP: Duration = Duration::from_secs(2);

pub struct Disk {
    pub settings: Settings,
    pub volume: Volume,
    pub limiter: Limiter,
    /// One for each queue on offer.
    pub queues: Box<[QueueStats]>,
    /// Guests that were refused because their data is not on the disk.
    pub refusals: Counter,
    pub pinning: Arc<Pinning>,
    /// Queues that are doing again what a killed process had in flight. Until they are done, a
    /// sector may be part old and part new.
    pub replays: Arc<Activity>,
    pub(super) occupancy: Arc<Occupancy>,
    ownership: Mutex<Ownership>,
    /// Until then, a front end that lost its connection may be on its way back.
    expected_until: Mutex<Instant>,
    visits_logged: Allowance,
    ledger: Ledger,
}

impl Disk {
    /// `records` are what an earlier process left of this disk, and are empty for a new one.
    /// Nothing is written.
    pub fn new(
        settings: Settings,
        limits: Limits,
        volume: Volume,
        records: &mut Records,
        ledger: Ledger,
    ) -> Result<Arc<Self>> {
        let ownership = records.take_record()?.map(|(ownership, _)| ownership).unwrap_or_default();
        let limiter = Limiter::default();
        limiter.set(limits);
        Ok(Arc::new(Self {
            volume,
            limiter,
            queues: (0..settings.queues).map(|_| QueueStats::default()).collect(),
            refusals: Counter::default(),
            pinning: Pinning::new(settings.pin_limit),
            replays: Arc::default(),
            occupancy: Arc::default(),
            ownership: Mutex::new(ownership),
            expected_until: Mutex::new(Instant::now()),
            visits_logged: Allowance::new(),
            settings,
            ledger,
        }))
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// Logs the coming or going of a front end, which it can repeat at will.
    pub fn log_visit(&self, message: std::fmt::Arguments<'_>) {
        if let Some(suffix) = self.visits_logged.take() {
            log::info!("{}: {message}{suffix}", self.name());
        }
    }

    /// Writes the disk's records again, in this release's format.
    pub fn rewrite_records(&self) -> Result<()> {
        self.ledger.keep(&*self.ownership.lock(), None)
    }

    /// Gives a guest whose connection may have been lost a moment to come back, before the disk
    /// counts as vacant.
    pub fn expect_return(&self) {
        if self.ownership.lock().has_guests() {
            *self.expected_until.lock() = Instant::now() + RECONNECT;
        }
    }

    /// Keeps front ends out while the result lives. `None` if one is in.
    pub fn keep_vacant(&self) -> Option<Occupied> {
        let expected_until = *self.expected_until.lock();
        std::thread::sleep(expected_until.saturating_duration_since(Instant::now()));
        self.occupancy.take(CLEAN_UP)
    }

    /// Like [`Self::keep_vacant`], for a disk that no front end can reach any more. It may have to
    /// wait for a wipe.
    pub fn take_from_front_ends(&self) -> Occupied {
        loop {
            if let Some(occupied) = self.occupancy.take(CLEAN_UP) {
                return occupied;
            }
        }
    }

    /// Blanks the disk. If a kill interrupts this, the record says so, and nobody sees the
    /// contents before [`Self::finish_wipe`] has run.
    pub fn wipe(&self, _: &Occupied) -> Result<()> {
        self.apply(Event::WipeBegins)?;
        self.volume.wipe()?;
        self.apply(Event::WipeEnds)
    }

    /// Completes a wipe that a kill or an error interrupted.
    pub fn finish_wipe(&self, occupied: &Occupied) -> Result<()> {
        if self.is_wiping() {
            self.wipe(occupied).context("cannot finish an interrupted wipe")?;
        }
        Ok(())
    }

    /// Waits until nothing that a kill has left half done is on the disk, so that it may be saved.
    pub fn make_whole(&self) -> Result<()> {
        self.replays.wait();
        while self.is_wiping() {
            // A front end that is in has not been admitted, and may stay for ever.
            match self.occupancy.take(CLEAN_UP) {
                Some(occupied) => self.finish_wipe(&occupied)?,
                None => ensure!(!self.is_wiping(), "'{}' is being wiped: try again", self.name()),
            }
        }
        Ok(())
    }

    pub fn is_wiping(&self) -> bool {
        self.ownership.lock().is_wiping()
    }

    fn privacy(&self) -> Privacy {
        if self.settings.wipe_on_disconnect { Privacy::Private } else { Privacy::Shared }
    }

    pub(super) fn judge(&self, evidence: &Evidence) -> Verdict {
        self.ownership.lock().judge(evidence, self.privacy())
    }

    pub(super) fn needs_wipe(&self) -> bool {
        self.ownership.lock().needs_wipe(self.privacy())
    }

    /// Moves the state machine on. The new state counts only once a kill cannot undo it.
    pub(super) fn apply(&self, event: Event<'_>) -> Result<()> {
        let mut ownership = self.ownership.lock();
        let next = ownership.after(event);
        if next != *ownership {
            self.ledger.keep(&next, None)?;
            *ownership = next;
        }
        Ok(())
    }

    /// Where a queue's thread should run: on its own CPU, near the disk's GPUs, or anywhere.
    pub fn cpus_for(&self, queue: usize) -> Vec<usize> {
        if let Some(CpuList(list)) = &self.settings.cpus {
            return vec![list[queue % list.len()]];
        }
        let usage = self.volume.usage();
        let addresses = usage.iter().filter_map(|it| it.open.as_ref()?.info.pci.as_deref());
        addresses.flat_map(cpus::near).collect()
    }
}
