//! The cache itself: its memory, and the ways in which pages leave it other than by eviction.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::eviction::PageStates;
use super::writes::WriteCounters;
use crate::device::block::PAGE;
use crate::device::{Engine, Spec};
use crate::records::{Record, RecordStore};
use crate::store::paged::PagedOptions;
use crate::store::paged::backlog::Changes;
use crate::store::paged::entry::{Entry, PageNumber};
use crate::store::paged::shared::Shared;
use crate::store::paged::space::worst_case;
use crate::store::paged::table::PageTable;
use crate::store::pieces::{
    self, Heap, HeapLens, MIN_MEMORY_LIMIT, Pieces, Placement, Rule, StoreConfig, StoreRecord,
};
use crate::sys::memory_file;
use crate::transfer::{Pool, Reclaimable};

/// How long a cache that has given memory up takes none. The data that the memory is for returns to
/// its card within this time.
const MAKE_WAY_NS: u64 = 15_000_000_000;

/// All that the next process needs to make the cache again, on the same devices or parked.
#[derive(Serialize, Deserialize)]
pub struct CacheRecord {
    layout: StoreRecord,
    limit: u64,
    compresses: bool,
    engine: Engine,
}

impl Record for CacheRecord {
    const KEY: &str = "cache";
}

fn heap_lens(size: u64, limit: u64) -> HeapLens {
    HeapLens { primary: limit.min(worst_case(size)), spill: 0, overflow: 0 }
}

impl CacheRecord {
    /// For a file of `size` bytes. Without a limit, the cache may take a quarter of its devices.
    pub fn new(config: &StoreConfig, size: u64, pool: &Arc<Pool>) -> Result<Self> {
        let shares = config.shares.iter().cloned().map(|share| share.device.into()).collect();
        let parked_on = config.parked_on.clone();
        let StoreConfig { stripe_size, engine, compresses, .. } = *config;
        let devices =
            StoreConfig { shares, block_size: 512, stripe_size, parked_on, ..Default::default() };
        let limit = match config.memory_limit {
            Some(limit) => limit,
            None => (devices.memory_of_devices(pool)? / 4).max(MIN_MEMORY_LIMIT.0),
        };
        let (columns, shares) = devices.columns(pool)?;
        let layout = Heap::first_record(heap_lens(size, limit).primary, &shares, &columns)?;
        Ok(Self { layout, limit, compresses, engine })
    }
}

pub struct Cache {
    pub(in crate::store) shared: Shared,
    pub compresses: bool,
    pub(super) states: PageStates,
    /// Held while pages are entered, and while a write takes pages out.
    pub(super) writes: Mutex<WriteCounters>,
    limit: AtomicU64,
    /// The record stores of the disks that use the cache. Each holds a [`CacheRecord`].
    pub(super) users: Mutex<Vec<Arc<RecordStore>>>,
}

impl Cache {
    /// An empty cache for a file of `size` bytes. It writes no record, and works without its
    /// devices.
    pub(super) fn new(record: &CacheRecord, size: u64, pool: &Arc<Pool>) -> Result<Arc<Self>> {
        let mut pieces = Pieces::new(&record.layout, pool, RecordStore::default());
        pieces.is_cache = true;
        pieces.open_targets(&record.layout);
        let table =
            PageTable::new(memory_file::create("vram-cache-table", 0)?, size, Entry::Absent);
        let table = table.context("cannot map the cache's table")?;
        // Pages are compressed before they are entered, so none is left to compressor threads.
        let engine = record.engine;
        let options = PagedOptions { engine, compresses: false, ..Default::default() };
        let cache = Arc::new(Self {
            shared: Shared::new(size, options, table, Heap::new(pieces))?,
            compresses: record.compresses,
            states: PageStates::new(size.div_ceil(PAGE as u64) as usize)?,
            writes: Mutex::default(),
            limit: record.limit.into(),
            users: Mutex::default(),
        });
        let mut caches = pool.budget.caches.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&cache) as Weak<dyn Reclaimable>);
        Ok(cache)
    }

    pub fn pieces(&self) -> &Pieces {
        self.shared.pieces()
    }

    /// The most device memory that it takes.
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub(super) fn persist(&self) -> Result<()> {
        let users = self.users.lock();
        let (layout, limit, engine) = (self.pieces().record(), self.limit(), self.shared.engine);
        let record = CacheRecord { layout, limit, compresses: self.compresses, engine };
        users.iter().try_for_each(|user| user.persist(&record, None))
    }

    /// Does nothing if the limit is that high already.
    pub fn raise_limit(&self, limit: u64) -> Result<()> {
        let lens = heap_lens(self.shared.size.load(Relaxed), limit);
        self.shared.space.heap.extend(&self.pieces().maintain()?, lens)?;
        self.limit.fetch_max(limit, Relaxed);
        self.persist()
    }

    /// Does [`pieces::retarget`], and records the new targets for each disk.
    pub fn retarget(&self, rule: &dyn Fn(&Placement) -> Option<Placement>) -> Result<bool> {
        let has_changed = pieces::retarget(self.pieces(), rule)?;
        if has_changed {
            self.shared.space.forget_refusals();
            self.persist()?;
        }
        Ok(has_changed)
    }

    /// Grows where `rule` says from now on, and drops the pieces that it would move.
    pub fn relocate(&self, rule: Rule<'_>) -> Result<()> {
        let apply = |at: &Placement| rule(at, &*self.pieces().pool.find(&at.device)?);
        self.retarget(&apply)?;
        self.drop_pieces(|_, at| apply(at).is_some());
        Ok(())
    }

    /// Drops pieces whose memory something else needs, and leaves it time to take that.
    pub fn make_way(&self, is_chosen: impl Fn(usize, &Placement) -> bool) {
        self.drop_pieces(is_chosen);
        self.shared.space.pause_growth(MAKE_WAY_NS);
    }

    /// Frees the pieces that are chosen by their numbers or places, with one pass over the table.
    pub(super) fn drop_pieces(&self, is_chosen: impl Fn(usize, &Placement) -> bool) {
        let (Shared { space, .. }, pieces) = (&self.shared, self.pieces());
        let Ok(maintenance) = pieces.maintain() else { return };
        let _paused = self.shared.pause_background();
        let mut is_dropped = vec![false; pieces.sections.piece_count()];
        for (index, _) in pieces.locations().filter(|(index, it)| is_chosen(*index, &it.placement))
        {
            is_dropped[index] = true;
            space.slabs.lock().lose_piece(index);
        }
        if !is_dropped.contains(&true) {
            return;
        }
        let is_in_dropped =
            |entry: Entry| entry.slot().is_some_and(|it| is_dropped[it.address.piece()]);
        self.remove(self.shared.table.entries().filter(|it| is_in_dropped(it.1)).map(|it| it.0));
        // A write may have taken a page out first. It retires the slot before it unlocks `writes`.
        drop(self.writes.lock());
        self.shared.free_retired_slots();
        space.return_empty_pieces(&maintenance, 0);
    }

    /// Makes every page a miss.
    pub fn clear(&self) {
        self.drop_pieces(|_, _| true);
        self.remove(self.shared.table.entries().map(|(page, _)| page));
    }

    /// Takes pages out, and retires their slots.
    pub(super) fn remove(&self, pages: impl Iterator<Item = PageNumber>) {
        let (table, mut changes) = (&self.shared.table, Changes::default());
        for page in pages.filter(|&page| table.get(page) != Entry::Absent) {
            changes.note(page, table.swap(page, Entry::Absent), Entry::Absent);
        }
        if !changes.is_empty() {
            self.shared.backlog.submit(&mut changes);
        }
    }

    /// Runs `write`, which changes these pages in the file. They are misses from before it begins.
    /// Returns its outcome, and the time of the bytes that it has written.
    pub(super) fn around_write<T>(
        &self,
        pages: Range<PageNumber>,
        write: impl FnOnce() -> T,
    ) -> (T, u64) {
        let mut writes = self.writes.lock();
        writes.begin(pages.clone());
        self.remove(pages.clone());
        drop(writes);
        (write(), self.writes.lock().end(pages))
    }
}

impl Reclaimable for Cache {
    fn bytes_on(&self, device: &Spec) -> u64 {
        let there = self.pieces().locations().filter(|(_, it)| it.placement.device == *device);
        there.map(|(index, _)| self.pieces().piece_len(index)).sum()
    }

    fn reclaim(&self, device: &Spec) {
        self.make_way(|_, at| at.device == *device);
    }
}
