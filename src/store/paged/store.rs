//! What the queues, the compressors and the keeper of one disk share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::backlog::Backlog;
use super::entry::PageNumber;
use super::fetch_buffers::FetchBuffers;
use super::sizing::{MAX_WAITING_PAGES, MAX_WRITE_PAGES};
use super::space::Space;
use super::table::Table;
use crate::device::Engine;
use crate::device::block::PAGE;
use crate::store::linear::{Area, Heap};
use crate::transfer::Grace;

/// A write that found no room to land, for the keeper to do.
pub struct TightWrite {
    pub first_page: PageNumber,
    pub bytes: Vec<u8>,
    pub succeeded: OnceLock<bool>,
}

/// What the keeper is asked for.
#[derive(Default)]
pub struct Errands {
    pub writes: VecDeque<Arc<TightWrite>>,
    pub stop: bool,
}

/// While this lives, neither a compressor nor a compaction is at work.
pub struct Quiet<'a> {
    _guard: RwLockWriteGuard<'a, ()>,
}

/// The order of the locks: the heap's maintenance, `background`, the space's `growing`, and then the
/// others, which are brief. Whoever has `background` may only try for the maintenance.
pub struct Store {
    pub size: AtomicU64,
    pub engine: Engine,
    pub table: Table,
    pub space: Space,
    pub backlog: Backlog,
    pub fetch_buffers: FetchBuffers,
    /// Tells when nobody is using what an old entry pointed to. The heap has a grace of its own,
    /// so a reader of this one may wait for a piece that is being moved.
    pub grace: Arc<Grace>,
    /// Slots that queues have taken, and neither given back nor handed in as landed.
    pub lent: AtomicUsize,
    /// The keeper needs every slot: queues give back what they have, and take no more. So it is
    /// during a tight write, and after a takeover until held pages have their slots again.
    pub is_tight: AtomicBool,
    pub errands: Mutex<Errands>,
    pub wake_keeper: Condvar,
    background: RwLock<()>,
    /// How many threads are waiting for [`Self::quiet`].
    waiting_for_quiet: AtomicUsize,
}

impl Store {
    pub fn new(size: u64, engine: Engine, table: Table, heap: Heap) -> Result<Self> {
        Ok(Self {
            size: AtomicU64::new(size),
            engine,
            table,
            space: Space::new(heap),
            backlog: Backlog::default(),
            fetch_buffers: FetchBuffers::new()?,
            grace: Grace::new(),
            lent: AtomicUsize::new(0),
            is_tight: AtomicBool::new(false),
            errands: Mutex::default(),
            wake_keeper: Condvar::new(),
            background: RwLock::new(()),
            waiting_for_quiet: AtomicUsize::new(0),
        })
    }

    /// How many pages may wait for a compressor. They take a whole page of memory each meanwhile.
    pub fn most_waiting_pages(&self) -> usize {
        let pages_at_home = self.space.heap.len(Area::Home) as usize / PAGE;
        (pages_at_home / 8).clamp(MAX_WRITE_PAGES, MAX_WAITING_PAGES)
    }

    /// To be held during each stretch of compressing or compacting.
    pub fn work_in_background(&self) -> RwLockReadGuard<'_, ()> {
        self.background.read()
    }

    pub fn quiet(&self) -> Quiet<'_> {
        self.waiting_for_quiet.fetch_add(1, SeqCst);
        let guard = self.background.write();
        self.waiting_for_quiet.fetch_sub(1, SeqCst);
        Quiet { _guard: guard }
    }

    /// Whether a long stretch of background work is keeping something more urgent waiting.
    pub fn is_awaited(&self) -> bool {
        let errands = self.errands.lock();
        errands.stop || !errands.writes.is_empty() || self.waiting_for_quiet.load(SeqCst) > 0
    }

    /// Frees every retired slot. The caller must be no reader.
    pub fn free_retired_slots(&self) {
        let retired = self.backlog.take_all_retired();
        self.grace.synchronize();
        self.space.free(&retired);
    }

    pub fn ask_keeper(&self, write: Arc<TightWrite>) {
        let mut errands = self.errands.lock();
        if errands.stop {
            let _ = write.succeeded.set(false);
        } else {
            errands.writes.push_back(write);
            self.wake_keeper.notify_one();
        }
    }
}
