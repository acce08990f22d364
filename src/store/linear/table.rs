//! The table of pieces, and the rules for changing it.
//!
//! The order of the locks: `maintenance`, `targets`, `strays` or `seals`, and the brief others.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::backing::Backing;
use super::descriptors::KeptDescriptor;
use super::gate::Frozen;
use super::records::{Format, LISTED_TIERS, Role, VolumeRecord, VolumeRecordStore};
use super::reservations::Reservation;
use super::stale_copies::StaleCopy;
use super::tails::Tails;
use super::targets::Targets;
use super::tier::Tier;
use crate::device::Spec;
use crate::records::RecordStore;
use crate::sys::journal::Journal;
use crate::transfer::{Grace, Pool};

/// Is told the bytes done and the total, and returns false to cancel.
pub type Report<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

#[derive(PartialEq)]
enum Life {
    InUse,
    /// Its records may be another disk's by now, so nothing may write them or save it.
    Released,
}

/// The sole right to move, free, save or wipe the pieces of a volume that has not been released.
pub struct Maintenance<'a> {
    _guard: MutexGuard<'a, Life>,
}

pub struct PlainVolume {
    /// The first tier, which leads to the others.
    pub(super) tiers: Tier,
    pub(super) tails: Tails,
    /// A disk in format 1 has none, nor has one that cannot outlive its process.
    pub(super) journal: OnceLock<(Arc<Journal>, KeptDescriptor)>,
    /// Tells when the queues have stopped using what was taken out of the table.
    pub grace: Arc<Grace>,
    pub(super) pool: Arc<Pool>,
    pub(super) record_store: VolumeRecordStore,
    thin: bool,
    pub(super) memory_limit: Mutex<Option<u64>>,
    in_format_1: AtomicBool,
    /// Queue threads take this lock to grow a thin disk, so no holder may wait for them.
    pub(super) targets: Mutex<Targets>,
    /// The devices whose seals are on record, and whether each was found intact.
    pub(super) seals: Mutex<HashMap<Spec, bool>>,
    /// Pieces past the disk's end that may be on record, from a resize that did not finish.
    pub(super) strays: Mutex<Vec<usize>>,
    /// Empty unless the disk is thin, and has room set aside for each piece.
    pub(super) reservations: Mutex<BTreeMap<usize, Reservation>>,
    /// What a kill in the middle of a move has left behind.
    pub(super) stale_copies: Mutex<Vec<StaleCopy>>,
    maintenance: Mutex<Life>,
    /// No piece is left in a file that an earlier release made without encryption.
    pub(super) is_all_encrypted: AtomicBool,
    /// Cancels moves and saves.
    pub(super) interrupted: AtomicBool,
    /// The last piece at whose gate a write had to wait. A save takes that one next.
    pub(super) wanted: AtomicUsize,
}

impl PlainVolume {
    /// A volume whose pieces are all empty, and which has no targets yet.
    pub(super) fn empty(
        record: &VolumeRecord,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Self {
        let tiers = Tier::new(&record.first_tier, record.stripe_size, None);
        for later in &record.later_tiers {
            tiers.append(Tier::new(later, record.stripe_size, Some(&tiers)));
        }
        Self {
            tiers,
            tails: Tails::default(),
            journal: OnceLock::new(),
            grace: Grace::new(),
            pool: pool.clone(),
            record_store: VolumeRecordStore(record_store),
            thin: !record.targets.is_empty(),
            memory_limit: Mutex::new(record.memory_limit),
            in_format_1: AtomicBool::new(record.format == Format::One),
            targets: Mutex::default(),
            seals: Mutex::default(),
            strays: Mutex::default(),
            reservations: Mutex::default(),
            stale_copies: Mutex::default(),
            maintenance: Mutex::new(Life::InUse),
            is_all_encrypted: AtomicBool::new(false),
            interrupted: AtomicBool::new(false),
            wanted: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.tiers.end()
    }

    pub fn is_thin(&self) -> bool {
        self.thin
    }

    pub fn memory_limit(&self) -> Option<u64> {
        *self.memory_limit.lock()
    }

    /// Whether a piece keeps its memory even while it holds nothing.
    pub(super) fn is_reserved(&self, index: usize) -> bool {
        !self.thin || self.tiers.role_of(index) == Role::ReservedSpill
    }

    pub(super) fn format(&self) -> Format {
        if self.in_format_1.load(SeqCst) { Format::One } else { Format::Two }
    }

    pub(super) fn describe(&self, targets: &Targets) -> VolumeRecord {
        VolumeRecord {
            format: self.format(),
            first_tier: self.tiers.record(),
            later_tiers: self.tiers.chain().take(LISTED_TIERS).skip(1).map(Tier::record).collect(),
            stripe_size: self.tiers.layout.stripe_size,
            targets: targets.placements(),
            memory_limit: self.memory_limit(),
        }
    }

    /// Writes down the layout with these targets, and goes on in `format`. The lock on the targets
    /// keeps the disk from growing meanwhile.
    pub(super) fn record(&self, targets: &MutexGuard<'_, Targets>, format: Format) -> Result<()> {
        self.record_store.put_volume(&VolumeRecord { format, ..self.describe(targets) })?;
        self.in_format_1.store(format == Format::One, SeqCst);
        Ok(())
    }

    /// The pieces that are not empty, with their numbers.
    pub(super) fn backings(&self) -> impl Iterator<Item = (usize, Arc<Backing>)> {
        let pieces = self.tiers.pieces();
        pieces.filter_map(|(index, piece)| Some((index, piece.backing.snapshot()?)))
    }

    pub(super) fn maintain(&self) -> Result<Maintenance<'_>> {
        let guard = self.maintenance.lock();
        ensure!(*guard == Life::InUse, "the disk has been removed");
        Ok(Maintenance { _guard: guard })
    }

    pub(super) fn try_maintain(&self) -> Option<Maintenance<'_>> {
        let guard = self.maintenance.try_lock().filter(|life| **life == Life::InUse)?;
        Some(Maintenance { _guard: guard })
    }

    /// Cancels what is running, and takes the right for the last time.
    pub(super) fn maintain_for_the_last_time(&self) -> Maintenance<'_> {
        self.interrupted.store(true, Relaxed);
        let mut guard = self.maintenance.lock();
        *guard = Life::Released;
        Maintenance { _guard: guard }
    }

    pub(super) fn freeze<'a>(&'a self, _: &'a Maintenance<'_>, index: usize) -> Frozen<'a> {
        self.tiers.piece(index).gate.freeze(&self.grace)
    }

    /// Changes a piece's entry and thaws it. The old memory is wiped once no job can be using it.
    pub(super) fn switch(&self, index: usize, frozen: Frozen<'_>, backing: Option<Backing>) {
        let emptied = backing.is_none();
        let keeps_tail = backing.as_ref().is_some_and(Backing::has_tail);
        let retired = self.tiers.piece(index).backing.replace(backing.map(Arc::new));
        if emptied {
            // Once an empty piece has thawed, a write may give it a new tail at any moment.
            self.tails.discard(index);
        }
        drop(frozen);
        for old in self.grace.reclaim([retired]) {
            if let Some(memory) = old.memory() {
                memory.extent.scrub();
            }
        }
        if !emptied && !keeps_tail {
            // Until now, a read may have been using the old memory's tail.
            self.tails.discard(index);
        }
    }

    /// Cancels the move or save that is running, and waits for its end. One that was waiting for
    /// its turn may start afterwards.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Relaxed);
        drop(self.maintenance.lock());
        self.interrupted.store(false, Relaxed);
    }

    /// Reports how far a move or a save has come, and fails if it has been cancelled.
    pub(super) fn report_progress(&self, report: Report<'_>, done: u64, total: u64) -> Result<()> {
        if self.interrupted.load(Relaxed) || !report(done, total) {
            bail!("cancelled");
        }
        Ok(())
    }
}
