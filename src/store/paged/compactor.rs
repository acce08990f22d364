//! The thread that returns a paged store's spare memory, and does the writes that queues cannot.
//!
//! On a full disk it compresses a write's pages first, so that it knows what they need, and has
//! every free slot to choose from. A page that finds none, but fits its old slot, goes there by way
//! of a buffer in host memory: its entry points to the buffer while the slot is rewritten.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::backlog::Changes;
use super::compaction::Compaction;
use super::entry::{Entry, PageNumber, SLAB, SizeClass, Slot, page_at};
use super::shared::{Paused, Shared, SlowWrite};
use super::space::COMPACTION_SLABS;
use super::table::BUFFER_PAGES;
use super::{recompressor, zstd_block};
use crate::device::block::{self, PAGE};
use crate::device::{Compressed, Op};
use crate::store::pieces::Area;
use crate::text::throttled_log::warn_throttled;

const ROUND: Duration = Duration::from_millis(500);
/// Slabs for one write and for its compressed block, so that it need not wait for a new piece.
const FOR_A_LONE_WRITE: usize = 2;
/// How often a disk that is idle looks whether another program has freed memory for it.
const ROUNDS_BETWEEN_LOOKS: u64 = 10;
const POLL: Duration = Duration::from_micros(100);
/// Each attempt at a write follows a compaction that has gained something, so few are ever needed.
const MOST_ATTEMPTS: usize = 64;

/// One page of a write.
struct Page {
    number: PageNumber,
    bytes: [u8; PAGE],
    /// `None` in a store that does not compress.
    compressed: Option<Compressed>,
    is_zstd: bool,
    /// What its slot is to hold.
    stored: [u8; PAGE],
    /// Its entry when a place was last sought for it.
    old: Entry,
}

impl Page {
    fn new(shared: &Shared, number: PageNumber, bytes: [u8; PAGE], old: Entry) -> Self {
        let mut stored = bytes;
        let compressed =
            shared.backlog.compresses.then(|| block::compress(&bytes, number, &mut stored));
        Self { number, bytes, compressed, is_zstd: false, stored, old }
    }

    /// Lets zstd have it, if that makes it shorter.
    fn recompress(&mut self) {
        let mut stored = [0; PAGE];
        let len = zstd_block::compress(&self.bytes, self.number, &mut stored);
        if let Some(len) = len.filter(|&len| len < self.len()) {
            self.compressed = Some(Compressed::Block { len });
            (self.is_zstd, self.stored) = (true, stored);
        }
    }

    fn entry(&self, slot: Slot) -> Entry {
        match self.compressed {
            None => Entry::Uncompressed(slot),
            Some(Compressed::Block { len }) => {
                Entry::Compressed { slot, len: len as u16, is_zstd: self.is_zstd }
            }
            Some(compressed) => Entry::of(compressed, slot),
        }
    }

    /// How many bytes of a slot it needs.
    fn len(&self) -> usize {
        self.compressed.map_or(PAGE, Compressed::stored_len)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// It is one word all over, and needs no slot.
    InTable(u64),
    New(Slot),
    /// Its old slot, by way of this buffer.
    Old(Slot, u16),
    /// The disk holds these very bytes already.
    Unchanged,
}

/// What has been tried for a write that finds no room.
#[derive(Default)]
struct Attempts {
    count: usize,
    has_retried_stuck_pages: bool,
    uses_zstd: bool,
}

#[derive(Default)]
pub struct Compactor {
    /// Pages that are still in buffers, since a kill or an error has kept them there.
    pub buffered: Vec<(PageNumber, u16)>,
}

impl Compactor {
    pub fn run(mut self, shared: &Shared) {
        let mut seen_activity = shared.backlog.activity();
        let mut has_more_to_do = true;
        let mut rounds = 0u64;
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                let activity = shared.backlog.activity();
                let recent = activity - std::mem::replace(&mut seen_activity, activity);
                rounds += 1;
                let looks_for_room =
                    rounds.is_multiple_of(ROUNDS_BETWEEN_LOOKS) && wants_room(shared);
                if recent > 0 || has_more_to_do || looks_for_room {
                    // A busy round leaves room for more writes, so a quiet one has to follow it.
                    has_more_to_do = self.tidy(shared, recent as usize) || recent > 0;
                }
                next_round = Instant::now() + ROUND;
            }
            let mut inbox = shared.inbox.lock();
            if inbox.stop {
                return inbox.writes.drain(..).for_each(|write| _ = write.succeeded.set(false));
            }
            shared.is_full.store(!inbox.writes.is_empty(), SeqCst);
            if let Some(write) = inbox.writes.pop_front() {
                drop(inbox);
                let _ = write.succeeded.set(self.write(shared, &write));
            } else {
                shared.wake_compactor.wait_until(&mut inbox, next_round);
            }
        }
    }

    /// Returns the memory that is not needed after `recent` changes in a round. True if another
    /// round might return more.
    fn tidy(&mut self, shared: &Shared, recent: usize) -> bool {
        let Shared { space, backlog, .. } = shared;
        if !self.buffered.is_empty() {
            self.place_buffered(shared);
        }
        // A disk that starts with buffered pages keeps writes from taking their slots until here.
        shared.is_full.store(false, SeqCst);
        let _working = shared.work_in_background();
        space.notice_losses();
        shared.free_retired_slots();
        let keep = slabs_to_keep(shared, recent);
        let moved = Compaction { shared, is_interruptible: true }.empty_pieces(keep);
        if backlog.has_stuck_pages() && space.areas().iter().any(|&area| space.finds_room(area)) {
            backlog.retry_stuck();
        }
        let Some(maintenance) = shared.pieces().try_maintain() else { return true };
        space.return_empty_pieces(&maintenance, keep);
        shared.table.drop_blank_leaves(&shared.grace);
        moved
    }

    /// Does all of a write, or none of it. [`Shared::is_full`] must be set.
    fn write(&mut self, shared: &Shared, write: &SlowWrite) -> bool {
        let first = page_at(write.offset);
        let numbers = first..first + write.bytes.len().div_ceil(PAGE) as u32;
        let (whole, part) = write.bytes.as_chunks::<PAGE>();
        let page = |(number, bytes): (_, &_)| Page::new(shared, number, *bytes, Entry::Zeros);
        let mut pages: Vec<_> = numbers.clone().zip(whole).map(page).collect();
        let mut attempts = Attempts::default();
        while attempts.count < MOST_ATTEMPTS {
            attempts.count += 1;
            let paused = settle(shared, &numbers);
            shared.free_retired_slots();
            shared.space.forget_refusals();
            pages.iter_mut().for_each(|page| page.old = shared.table.get(page.number));
            if !part.is_empty() {
                // The merged page replaces only the very entry that it was merged with.
                let old = shared.table.get(first);
                let Some(mut bytes) = shared.read_page(first, old) else { return false };
                bytes[write.offset as usize % PAGE..][..part.len()].copy_from_slice(part);
                pages = vec![Page::new(shared, first, bytes, old)];
            }
            if attempts.uses_zstd {
                pages.iter_mut().filter(|page| !page.is_zstd).for_each(Page::recompress);
            }
            if let Some(places) = self.find_places(shared, &paused, &pages) {
                return self.carry_out(shared, &paused, &mut pages, &places);
            }
            if !self.seek_room(shared, &paused, &mut attempts) {
                break;
            }
        }
        warn_throttled!(
            "a write fails, since the disk is full: discard some of it, raise its \
             limit with `limit --memory-limit`, or free memory on its devices"
        );
        false
    }

    /// Takes the cheapest step that may let a write fit. False if none is left.
    fn seek_room(&mut self, shared: &Shared, _: &Paused<'_>, attempts: &mut Attempts) -> bool {
        let compaction = Compaction { shared, is_interruptible: false };
        if compaction.gain_slabs() {
            attempts.has_retried_stuck_pages = false;
        } else if !attempts.has_retried_stuck_pages && shared.backlog.retry_stuck() {
            attempts.has_retried_stuck_pages = true;
        } else if shared.recompress_after.is_some() && !attempts.uses_zstd {
            attempts.uses_zstd = true;
        } else if attempts.uses_zstd && recompressor::make_room(shared) {
            // This ends, since no page is recompressed twice.
            *attempts = Attempts { uses_zstd: true, ..Attempts::default() };
        } else {
            return false;
        }
        true
    }

    /// A place for every page, or for none.
    fn find_places(&mut self, shared: &Shared, _: &Paused, pages: &[Page]) -> Option<Vec<Place>> {
        let space = &shared.space;
        self.prune_buffered(shared);
        let areas = space.areas();
        let gives_more_room = !space.has_overflowed();
        // The pages that have outgrown their slots choose first, since the others can do without.
        let mut places = vec![None; pages.len()];
        let mut fitting = Vec::new();
        for (index, page) in pages.iter().enumerate() {
            let class = SizeClass::holding(page.len());
            let old = page.old.slot().filter(|&old| !space.slabs.lock().is_lost(old));
            if let Some(Compressed::Filled(word)) = page.compressed {
                places[index] = Some(Place::InTable(word));
            } else if let Some(old) = old.filter(|old| old.class >= class) {
                fitting.push((index, class, old));
            } else if gives_more_room
                && let Some(slot) = space.take_fitting(class, areas, COMPACTION_SLABS)
            {
                places[index] = Some(Place::New(slot));
            } else if matches!(page.old, Entry::Compressed { .. })
                && shared.read_page(page.number, page.old) == Some(page.bytes)
            {
                // The GPU may have compressed the same bytes a little better than the CPU does.
                places[index] = Some(Place::Unchanged);
            } else {
                free_new_slots(shared, places.iter().flatten());
                return None;
            }
        }
        // Readers may still be looking at a buffer that a discard has just taken its entry from.
        shared.grace.synchronize();
        let mut buffers =
            (0..BUFFER_PAGES).filter(|it| self.buffered.iter().all(|used| used.1 != *it));
        for (index, class, old) in fitting {
            let new = space.take(class, areas, COMPACTION_SLABS).map(Place::New);
            places[index] = new.or_else(|| Some(Place::Old(old, buffers.next()?)));
        }
        if places.contains(&None) {
            free_new_slots(shared, places.iter().flatten());
        }
        places.into_iter().collect()
    }

    fn carry_out(
        &mut self,
        shared: &Shared,
        _: &Paused<'_>,
        pages: &mut [Page],
        places: &[Place],
    ) -> bool {
        let writes = pages.iter_mut().zip(places).filter_map(|(page, place)| match *place {
            Place::New(slot) => Some((slot, page.len(), &mut page.stored)),
            _ => None,
        });
        if shared.copy_blocks(Op::Write, writes).contains(&false) {
            free_new_slots(shared, places);
            return false;
        }
        // Only a discard can have changed an entry meanwhile. It then counts as the later request.
        let table = &shared.table;
        let mut changes = Changes::default();
        let mut buffered = Vec::new();
        for (page, place) in pages.iter_mut().zip(places) {
            match *place {
                Place::InTable(word) => {
                    changes.set_filled(table, page.number, page.old, word);
                }
                Place::New(slot) => self.enter(shared, page, slot, &mut changes),
                Place::Old(slot, index) => {
                    if let Some(buffer) = table.buffer(index) {
                        buffer.copy_from(&page.bytes);
                    }
                    if table.replace(page.number, page.old, Entry::Buffered(index)) {
                        changes.count(page.old, Entry::Buffered(index));
                        self.buffered.push((page.number, index));
                        page.old = Entry::Buffered(index);
                        buffered.push((page, slot));
                    }
                }
                Place::Unchanged => {}
            }
        }
        if !buffered.is_empty() {
            // The old slots may be rewritten once nobody is reading them.
            shared.grace.synchronize();
            self.store_buffered(shared, buffered, &mut changes);
        }
        shared.backlog.submit(&mut changes);
        true
    }

    /// Points a page's entry to the slot that holds its new bytes, or else retires the slot.
    fn enter(&mut self, shared: &Shared, page: &Page, slot: Slot, changes: &mut Changes) {
        let new = page.entry(slot);
        if changes.replace(&shared.table, page.number, page.old, new) {
            shared.excess.lock().count(new);
            shared.table.age(page.number).inspect(|age| age.note_write());
        } else {
            changes.retired.push(slot);
        }
    }

    /// Writes buffered pages to their slots. Those that fail stay in their buffers.
    fn store_buffered(
        &mut self,
        shared: &Shared,
        mut pages: Vec<(&mut Page, Slot)>,
        changes: &mut Changes,
    ) {
        let writes = pages.iter_mut().map(|(page, slot)| (*slot, page.len(), &mut page.stored));
        let were_written = shared.copy_blocks(Op::Write, writes);
        for ((page, slot), was_written) in pages.into_iter().zip(were_written) {
            if was_written {
                self.enter(shared, page, slot, changes);
            } else {
                changes.retired.push(slot);
            }
        }
        self.prune_buffered(shared);
        if self.buffered.is_empty() {
            shared.grace.synchronize();
            shared.table.clear_buffers();
        }
    }

    /// Forgets the buffered pages that have been stored or discarded meanwhile.
    fn prune_buffered(&mut self, shared: &Shared) {
        self.buffered.retain(|&(page, index)| shared.table.get(page) == Entry::Buffered(index));
    }

    /// Finds slots for the pages that were left in buffers.
    fn place_buffered(&mut self, shared: &Shared) {
        let _paused = shared.pause_background();
        self.prune_buffered(shared);
        let read = |&(page, index): &(PageNumber, u16)| {
            let old = Entry::Buffered(index);
            Some(Page::new(shared, page, shared.read_page(page, old)?, old))
        };
        let mut pages: Vec<_> = self.buffered.iter().filter_map(read).collect();
        if shared.recompress_after.is_some() {
            // A page may have fitted its slot only that way.
            pages.iter_mut().for_each(Page::recompress);
        }
        // Their old slots are free. A slab that is opened for the largest page fits the others too.
        pages.sort_by_key(|page| std::cmp::Reverse(page.len()));
        let placed = pages.iter_mut().filter_map(|page| {
            let class = SizeClass::holding(page.len());
            let hole = shared.space.slabs.lock().take_any_hole(class, &Area::ALL);
            Some((page, hole.or_else(|| shared.space.take_fitting(class, &Area::ALL, 0))?))
        });
        let mut changes = Changes::default();
        self.store_buffered(shared, placed.collect(), &mut changes);
        if !changes.is_empty() {
            shared.backlog.submit_compacted(&mut changes);
        }
    }
}

fn wants_room(shared: &Shared) -> bool {
    let heap = &shared.space.heap;
    let is_cramped = heap.taken(Area::Spill) > 0 || shared.backlog.has_stuck_pages();
    is_cramped && heap.untaken(Area::Primary) > 0
}

/// Under load, holes fill up by themselves, and a piece that is returned would soon be taken again.
fn slabs_to_keep(Shared { space, .. }: &Shared, recent: usize) -> usize {
    if recent == 0 && space.slabs.lock().is_empty() {
        return 0;
    }
    let in_use = space.heap.taken(Area::Primary) as usize;
    let for_writes = (recent * PAGE).min(2 * space.most_waiting_pages() * PAGE + in_use / 8);
    COMPACTION_SLABS + FOR_A_LONE_WRITE + for_writes / SLAB
}

/// Waits until no queue holds a slot, the compressors are done, and no save holds `pages` back.
fn settle<'a>(shared: &'a Shared, pages: &Range<PageNumber>) -> Paused<'a> {
    loop {
        // Each queue submits its changes before it lets this return.
        shared.grace.synchronize();
        let is_settled = shared.lent.load(SeqCst) == 0 && shared.backlog.waiting_pages() == 0;
        if is_settled || shared.inbox.lock().stop {
            let paused = shared.pause_background();
            if shared.table.admits(pages) {
                return paused;
            }
        }
        shared.backlog.hurry();
        std::thread::sleep(POLL);
    }
}

fn free_new_slots<'a>(shared: &Shared, places: impl IntoIterator<Item = &'a Place>) {
    for place in places {
        if let Place::New(slot) = *place {
            shared.space.free(&[slot]);
        }
    }
}
