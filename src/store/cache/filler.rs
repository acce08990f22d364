//! The thread that enters pages in a cache, and evicts others to make room for them.
//!
//! No request waits for it. Pages that it has no room for, or no time, are simply not cached.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::eviction::Eviction;
use super::pages::Cache;
use crate::device::block::{self, PAGE};
use crate::device::{Compressed, Op};
use crate::store::paged::backlog::Changes;
use crate::store::paged::compaction::Compaction;
use crate::store::paged::entry::{Entry, PageNumber, SizeClass, Slot};
use crate::store::paged::shared::Shared;
use crate::store::paged::space::COMPACTION_SLABS;
use crate::store::pieces::Area;
use crate::store::request::is_zero;
use crate::sys::direct_file::AlignedBuffer;

/// The most pages that wait in host memory to be entered.
const MOST_WAITING: usize = 4096;
const BATCH: usize = 512;
/// Fewer pages than a batch gather for this long, so that the thread wakes once for many misses.
const GATHERING: Duration = Duration::from_millis(1);
/// A helper waits this long for room among the waiting pages. A longer wait means a stuck device.
const PATIENCE: Duration = Duration::from_millis(100);
const TIDY_EVERY: Duration = Duration::from_secs(1);
/// Freeing slots takes a grace period, so one page in this many is evicted at once.
const EVICTED_SHARE: usize = 64;
/// Pages of zeros take no device memory, so this many pages for each that fits limit the table.
const MOST_LISTED_PER_PAGE: usize = 8;

/// Consecutive pages of the file, ready to be entered.
pub struct Fill {
    first: PageNumber,
    /// What each page's slot is to hold.
    stored: AlignedBuffer,
    /// For each page, `None` if it stays as it is.
    forms: Vec<Option<Compressed>>,
    /// When the file held these bytes, as `WriteCounters` counts.
    time: u64,
    /// The pages that a request has asked for. The others came along.
    requested: Range<PageNumber>,
}

impl Fill {
    /// It compresses on the calling thread, since there are many helpers and only one filler.
    pub fn new(
        cache: &Cache,
        first: PageNumber,
        mut pages: AlignedBuffer,
        time: u64,
        requested: Range<PageNumber>,
    ) -> Self {
        let form = |(number, page): (PageNumber, &mut [u8; PAGE])| match cache.compresses {
            true => Some(block::compress(&page.clone(), number, page)),
            false => is_zero(page).then_some(Compressed::Filled(0)),
        };
        let forms = (first..).zip(pages.as_chunks_mut().0).map(form).collect();
        Self { first, stored: pages, forms, time, requested }
    }
}

#[derive(Default)]
struct Waiting {
    fills: VecDeque<Fill>,
    pages: usize,
    /// A helper has waited in vain, and the filler has taken nothing since.
    is_stuck: bool,
    is_stopped: bool,
}

#[derive(Default)]
pub struct FillQueue {
    waiting: Mutex<Waiting>,
    has_fills: Condvar,
    has_room: Condvar,
}

impl FillQueue {
    pub fn offer(&self, fill: Fill) {
        let mut waiting = self.waiting.lock();
        let must_wait = |it: &mut Waiting| it.pages >= MOST_WAITING && !it.is_stuck;
        self.has_room.wait_while_for(&mut waiting, must_wait, PATIENCE);
        waiting.is_stuck = waiting.pages >= MOST_WAITING;
        if !waiting.is_stuck {
            let before = waiting.pages;
            waiting.pages += fill.forms.len();
            waiting.fills.push_back(fill);
            if before == 0 || (before < BATCH && waiting.pages >= BATCH) {
                self.has_fills.notify_one();
            }
        }
    }

    pub fn stop(&self) {
        self.waiting.lock().is_stopped = true;
        self.has_fills.notify_one();
    }

    /// Waits for fills. Empty after a while without any, and `None` once the filler is to stop.
    fn next_batch(&self) -> Option<Vec<Fill>> {
        let mut waiting = self.waiting.lock();
        for (enough, timeout) in [(1, TIDY_EVERY), (BATCH, GATHERING)] {
            let is_too_early = |it: &mut Waiting| it.pages < enough && !it.is_stopped;
            self.has_fills.wait_while_for(&mut waiting, is_too_early, timeout);
        }
        let (mut batch, before) = (Vec::new(), waiting.pages);
        while before - waiting.pages < BATCH
            && let Some(fill) = waiting.fills.pop_front()
        {
            waiting.pages -= fill.forms.len();
            batch.push(fill);
        }
        waiting.is_stuck = false;
        self.has_room.notify_all();
        (!waiting.is_stopped).then_some(batch)
    }
}

/// A page on its way into the cache.
struct Arrival {
    page: PageNumber,
    form: Option<Compressed>,
    slot: Option<Slot>,
    time: u64,
    was_requested: bool,
}

struct Filler<'a> {
    cache: &'a Cache,
    eviction: Eviction<'a>,
}

pub fn run(cache: &Cache, queue: &FillQueue) {
    let mut filler = Filler { cache, eviction: Eviction::new(&cache.states) };
    let mut tidied_at = Instant::now();
    while let Some(mut fills) = queue.next_batch() {
        if !fills.is_empty() {
            filler.fill(&mut fills);
        }
        if tidied_at.elapsed() >= TIDY_EVERY {
            cache.drop_pieces(|index, _| !cache.shared.space.heap.is_live(index));
            cache.shared.table.drop_blank_leaves(&cache.shared.grace);
            tidied_at = Instant::now();
        }
    }
}

impl Filler<'_> {
    fn fill(&mut self, fills: &mut [Fill]) {
        let shared = &self.cache.shared;
        let _working = shared.work_in_background();
        shared.free_expired_slots();
        if self.eviction.listed() > MOST_LISTED_PER_PAGE * self.cache.limit() as usize / PAGE {
            self.evict(BATCH);
        }

        let (mut arrivals, mut blocks, mut has_room) = (Vec::new(), Vec::new(), true);
        for Fill { first, stored, forms, time, requested } in fills {
            for ((page, bytes), &form) in (*first..).zip(stored.as_chunks_mut().0).zip(&*forms) {
                let is_prepared = shared.table.prepare(&(page..page + 1)).is_ok();
                if !is_prepared || shared.table.get(page) != Entry::Absent {
                    continue;
                }
                let len = form.map_or(PAGE, Compressed::stored_len);
                let mut slot = None;
                if len > 0 {
                    slot = has_room.then(|| self.find_slot(SizeClass::holding(len))).flatten();
                    has_room = slot.is_some();
                    let Some(slot) = slot else { continue };
                    blocks.push((slot, len, bytes));
                }
                let was_requested = requested.contains(&page);
                arrivals.push(Arrival { page, form, slot, time: *time, was_requested });
            }
        }
        if shared.copy_blocks(Op::Write, blocks).contains(&false) {
            return shared.space.free(&Vec::from_iter(arrivals.iter().filter_map(|it| it.slot)));
        }
        self.enter(arrivals);
    }

    /// Enters the pages that are still what the file holds.
    fn enter(&mut self, arrivals: Vec<Arrival>) {
        let Shared { table, backlog, space, .. } = &self.cache.shared;
        let (mut changes, mut unused) = (Changes::default(), Vec::new());
        let writes = self.cache.writes.lock();
        for Arrival { page, form, slot, time, was_requested } in arrivals {
            let mut enter = || match (form, slot) {
                (Some(Compressed::Filled(word)), _) => {
                    changes.set_filled(table, page, Entry::Absent, word)
                }
                (_, Some(slot)) => {
                    let new = form.map_or(Entry::Uncompressed(slot), |form| Entry::of(form, slot));
                    changes.replace(table, page, Entry::Absent, new)
                }
                (_, None) => false,
            };
            if writes.is_current(page, time) && enter() {
                self.eviction.admit(page, was_requested);
            } else {
                unused.extend(slot);
            }
        }
        drop(writes);
        backlog.submit(&mut changes);
        space.free(&unused);
    }

    /// `None` if the cache has no memory, and can get none.
    fn find_slot(&mut self, class: SizeClass) -> Option<Slot> {
        let shared = &self.cache.shared;
        let leave = if self.cache.compresses { COMPACTION_SLABS } else { 0 };
        let take = || shared.space.take(class, &[Area::Primary], leave);
        loop {
            if let Some(slot) = take() {
                return Some(slot);
            }
            if shared.space.heap.taken(Area::Primary) == 0 {
                return None;
            }
            let has_evicted = self.evict(self.eviction.listed() / EVICTED_SHARE + 1);
            shared.free_retired_slots();
            if let Some(slot) = take() {
                return Some(slot);
            }
            if !has_evicted {
                return None;
            }
            if self.cache.compresses {
                // The holes are all of other sizes.
                Compaction { shared, is_interruptible: true }.gain_slabs();
            }
        }
    }

    /// False if no page was listed.
    fn evict(&mut self, count: usize) -> bool {
        let has_pages = self.eviction.listed() > 0;
        self.cache.remove(std::iter::from_fn(|| self.eviction.next_victim()).take(count));
        has_pages
    }
}
