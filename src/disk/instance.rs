//! The disk itself.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::custody::Custody;
use super::limiter::{Limiter, Limits};
use super::occupancy::{Occupancy, Occupied};
use super::sending::WriteObserver;
use super::settings::Settings;
use super::stats::QueueStats;
use crate::records::{RecordStore, Records};
use crate::store::Store;
use crate::sys::activity::Activity;
use crate::sys::cpus::{self, CpuList};
use crate::text::throttled_log::Allowance;
use crate::transfer::{Counter, Pinning};

/// Front ends retry a lost connection at least this often.
const RECONNECT: Duration = Duration::from_secs(3);
/// A front end that has just left may take this long to be cleaned up after.
pub(super) const CLEAN_UP: Duration = Duration::from_secs(2);

pub struct Disk {
    pub settings: Settings,
    pub store: Store,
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
    pub(super) custody: Custody,
    write_observer: OnceLock<Arc<dyn WriteObserver>>,
    /// Until then, a front end that lost its connection may be on its way back.
    expected_until: Mutex<Instant>,
    visits_logged: Allowance,
}

impl Disk {
    /// `records` are what an earlier process left of this disk, and are empty for a new one.
    /// Nothing is written.
    pub fn new(
        settings: Settings,
        limits: Limits,
        store: Store,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Arc<Self>> {
        let ownership = records.take_record()?.map(|(ownership, _)| ownership).unwrap_or_default();
        let limiter = Limiter::default();
        limiter.set(limits);
        Ok(Arc::new(Self {
            store,
            limiter,
            queues: (0..settings.queues).map(|_| QueueStats::default()).collect(),
            refusals: Counter::default(),
            pinning: Pinning::new(settings.pin_limit),
            replays: Arc::default(),
            occupancy: Arc::default(),
            custody: Custody::new(ownership, &settings, record_store),
            write_observer: OnceLock::new(),
            expected_until: Mutex::new(Instant::now()),
            visits_logged: Allowance::new(),
            settings,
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

    /// False if the disk has an observer already. It may be set while the queues run: a write that
    /// it is not told of has ended before this returns.
    pub fn observe_writes(&self, observer: Arc<dyn WriteObserver>) -> bool {
        let is_first = self.write_observer.set(observer).is_ok();
        // This pairs with the fence that a queue has between a write's end and its look.
        fence(SeqCst);
        is_first
    }

    #[inline]
    pub fn write_observer(&self) -> Option<&dyn WriteObserver> {
        self.write_observer.get().map(Arc::as_ref)
    }

    /// Gives a guest whose connection may have been lost a moment to come back, before the disk
    /// counts as vacant. The gate does better for a guest whose process it can see.
    pub fn expect_return(&self) {
        if self.custody.lock().ownership().may_have_unknown_guest() {
            *self.expected_until.lock() = Instant::now() + RECONNECT;
        }
    }

    /// Keeps front ends out while the result lives. `None` if one is in.
    pub(super) fn keep_vacant(&self) -> Option<Occupied> {
        let expected_until = *self.expected_until.lock();
        std::thread::sleep(expected_until.saturating_duration_since(Instant::now()));
        self.occupancy.take(CLEAN_UP)
    }

    /// Keeps front ends out of a disk that no front end can reach any more. It may have to
    /// wait for a wipe.
    pub fn take_from_front_ends(&self) -> Occupied {
        loop {
            if let Some(occupied) = self.occupancy.take(CLEAN_UP) {
                return occupied;
            }
        }
    }

    /// Waits until nothing that a kill has left half done is on the disk.
    pub(super) fn settle(&self) -> Result<()> {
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

    /// Succeeds once the contents may be copied.
    pub fn make_whole(&self) -> Result<()> {
        self.settle()?;
        ensure!(
            self.custody.lock().ownership().is_whole(),
            "'{}' holds only part of a mirror's copy: let that finish, or wipe the disk",
            self.name()
        );
        Ok(())
    }

    pub fn is_wiping(&self) -> bool {
        self.custody.lock().ownership().is_wiping()
    }

    /// Where a queue's thread should run: on its own CPU, near the disk's GPUs, or anywhere.
    pub fn cpus_for(&self, queue: usize) -> Vec<usize> {
        if let Some(CpuList(list)) = &self.settings.cpus {
            return vec![list[queue % list.len()]];
        }
        let usage = self.store.usage();
        let addresses = usage.iter().filter_map(|it| it.open.as_ref()?.info.pci.as_deref());
        addresses.flat_map(cpus::near).collect()
    }
}
