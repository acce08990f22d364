//! Writes on a disk that is full, or nearly so.
//!
//! The keeper compresses the pages first, so that it knows what they need, and has every free slot to
//! choose from. A page that finds none, but fits its old slot, goes there by way of a spare page in
//! host memory: its entry points to that while the slot is rewritten.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::backlog::Changes;
use super::compaction::Compaction;
use super::copier::copy_blocks;
use super::entry::{Entry, PageNumber};
use super::excess::Excess;
use super::slot::{Class, Slot};
use super::space::RESERVED_SLABS;
use super::store::{Quiet, Store, TightWrite};
use super::table::SPARE_PAGES;
use crate::device::Op;
use crate::device::block::{self, Compressed, PAGE};
use crate::store::linear::Area;
use crate::text::throttled_log::warn_throttled;

const POLL: Duration = Duration::from_micros(100);
/// Each attempt follows a compaction that has gained something, so few are ever needed.
const MOST_ATTEMPTS: usize = 64;

/// One page of a write, compressed.
struct Page {
    number: PageNumber,
    compressed: Compressed,
    /// What its slot is to hold.
    stored: [u8; PAGE],
    /// Its entry when a place was last sought for it.
    old: Entry,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// It is one word all over, and needs no slot.
    InTable(u64),
    New(Slot),
    /// Its old slot, by way of this spare page.
    Old(Slot, u16),
    /// The disk holds these very bytes already.
    Unchanged,
}

impl Page {
    fn compress(number: PageNumber, bytes: &[u8; PAGE]) -> Self {
        let mut stored = *bytes;
        let compressed = block::compress(bytes, number, &mut stored);
        Self { number, compressed, stored, old: Entry::Zeros }
    }

    /// How many bytes of a slot it needs.
    fn len(&self) -> usize {
        match self.compressed {
            Compressed::Filled(_) => 0,
            Compressed::Block { len } => len,
            Compressed::Raw { .. } => PAGE,
        }
    }

    fn class(&self) -> Class {
        Class::holding(self.len())
    }
}

/// What the keeper knows of a tight disk.
#[derive(Default)]
pub struct Tight {
    /// Pages that are still in spare pages, since a kill or an error has kept them there.
    pub held: Vec<(PageNumber, u16)>,
    pub excess: Excess,
}

/// Waits until no queue holds a slot, the compressors are done, and no save holds `pages` back.
fn settle<'a>(store: &'a Store, pages: &Range<PageNumber>) -> Quiet<'a> {
    loop {
        // Each queue hands in what it has before it lets this return.
        store.grace.synchronize();
        let is_settled = store.lent.load(SeqCst) == 0 && store.backlog.decompressed_pages() == 0;
        if is_settled || store.errands.lock().stop {
            let quiet = store.quiet();
            if store.table.admits(pages) {
                return quiet;
            }
        }
        store.backlog.hurry();
        std::thread::sleep(POLL);
    }
}

impl Tight {
    /// Does all of a write, or none of it. `Store::is_tight` must be set.
    pub fn write(&mut self, store: &Store, write: &TightWrite) -> bool {
        let (plain, _) = write.bytes.as_chunks::<PAGE>();
        let numbers = write.first_page..write.first_page + plain.len() as u32;
        let mut pages: Vec<_> = numbers
            .clone()
            .zip(plain)
            .map(|(number, bytes)| Page::compress(number, bytes))
            .collect();
        let mut retried_stuck = false;
        for _ in 0..MOST_ATTEMPTS {
            let quiet = settle(store, &numbers);
            store.free_retired_slots();
            store.space.forget_refusals();
            if let Some(places) = self.find_places(store, &quiet, &mut pages, plain) {
                return self.carry_out(store, &quiet, &mut pages, (&places, plain));
            }
            if (Compaction { store, excess: &mut self.excess, gives_way: false }).gain_slabs() {
                retried_stuck = false;
            } else if !retried_stuck && store.backlog.retry_stuck() {
                retried_stuck = true;
            } else {
                break;
            }
        }
        warn_throttled!(
            "a write fails, since the compressed disk is full: discard some of it, raise its \
             limit with `limit --memory-limit`, or free memory on its devices"
        );
        false
    }

    /// A place for every page, or for none.
    fn find_places(
        &mut self,
        store: &Store,
        _: &Quiet<'_>,
        pages: &mut [Page],
        plain: &[[u8; PAGE]],
    ) -> Option<Vec<Place>> {
        let space = &store.space;
        self.held.retain(|&(page, index)| store.table.get(page) == Entry::Held(index));
        let areas = space.areas();
        let gives_more_room = !space.has_overflowed();
        // The pages that have outgrown their slots choose first, since the others can do without.
        let mut places = vec![None; pages.len()];
        let mut fitting = Vec::new();
        for (index, page) in pages.iter_mut().enumerate() {
            page.old = store.table.get(page.number);
            if let Compressed::Filled(word) = page.compressed {
                places[index] = Some(Place::InTable(word));
                continue;
            }
            let class = page.class();
            let old = page.old.slot().filter(|&old| !space.slabs.lock().is_lost(old));
            if let Some(old) = old.filter(|old| old.class >= class) {
                fitting.push((index, old));
            } else if gives_more_room
                && let Some(slot) = take_fitting(store, class, areas, RESERVED_SLABS)
            {
                places[index] = Some(Place::New(slot));
            } else if holds(store, page, &plain[index]) {
                // The GPU may have compressed the same bytes a little better than the CPU does.
                places[index] = Some(Place::Unchanged);
            } else {
                free_new_slots(store, places.iter().flatten());
                return None;
            }
        }
        // Readers may still be looking at a spare page that a discard has just taken its entry from.
        store.grace.synchronize();
        let is_free = |spare: &u16| self.held.iter().all(|(_, held)| held != spare);
        let mut spare_pages = (0..SPARE_PAGES).filter(is_free);
        for (index, old) in fitting {
            places[index] = match space.take(pages[index].class(), areas, RESERVED_SLABS) {
                Some(slot) => Some(Place::New(slot)),
                None => spare_pages.next().map(|spare| Place::Old(old, spare)),
            };
        }
        if places.contains(&None) {
            free_new_slots(store, places.iter().flatten());
        }
        places.into_iter().collect()
    }

    fn carry_out(
        &mut self,
        store: &Store,
        _: &Quiet<'_>,
        pages: &mut [Page],
        (places, plain): (&[Place], &[[u8; PAGE]]),
    ) -> bool {
        let writes = pages.iter_mut().zip(places).filter_map(|(page, place)| match *place {
            Place::New(slot) => Some((slot, page.len(), &mut page.stored)),
            _ => None,
        });
        if copy_blocks(store, Op::Write, writes).contains(&false) {
            free_new_slots(store, places);
            return false;
        }
        // Only a discard can have changed an entry meanwhile. It then counts as the later request.
        let table = &store.table;
        let mut changes = Changes::default();
        let mut detours = Vec::new();
        for ((page, place), bytes) in pages.iter_mut().zip(places).zip(plain) {
            match *place {
                Place::InTable(word) => {
                    if table.replace_with_filled(page.number, page.old, word) {
                        changes.note(page.number, page.old, Entry::filled(word));
                    }
                }
                Place::New(slot) => self.enter(store, page, slot, &mut changes),
                Place::Old(slot, index) => {
                    if let Some(spare) = table.spare_page(index) {
                        spare.copy_from(bytes);
                    }
                    if table.replace(page.number, page.old, Entry::Held(index)) {
                        self.held.push((page.number, index));
                        page.old = Entry::Held(index);
                        detours.push((page, slot));
                    }
                }
                Place::Unchanged => {}
            }
        }
        if !detours.is_empty() {
            // The old slots may be rewritten once nobody is reading them.
            store.grace.synchronize();
            self.store_held(store, detours, &mut changes);
        }
        store.backlog.hand_in(&mut changes);
        true
    }

    /// Points a page's entry to the slot that holds it now, or else gives the slot up.
    fn enter(&mut self, store: &Store, page: &Page, slot: Slot, changes: &mut Changes) {
        let new = Entry::of(page.compressed, slot);
        if store.table.replace(page.number, page.old, new) {
            changes.note(page.number, page.old, new);
            self.excess.count(new);
        } else {
            changes.retire(slot);
        }
    }

    /// Writes pages that are in spare pages to their slots. Those that fail stay where they are.
    fn store_held(
        &mut self,
        store: &Store,
        mut pages: Vec<(&mut Page, Slot)>,
        changes: &mut Changes,
    ) {
        let writes = pages.iter_mut().map(|(page, slot)| (*slot, page.len(), &mut page.stored));
        let were_written = copy_blocks(store, Op::Write, writes);
        for ((page, slot), was_written) in pages.into_iter().zip(were_written) {
            if was_written {
                self.enter(store, page, slot, changes);
            } else {
                changes.retire(slot);
            }
        }
        self.held.retain(|&(page, index)| store.table.get(page) == Entry::Held(index));
        if self.held.is_empty() {
            store.grace.synchronize();
            store.table.clear_spare_pages();
        }
    }

    /// Finds slots for the pages that were left in spare pages.
    pub fn place_held(&mut self, store: &Store) {
        let _quiet = store.quiet();
        let mut pages = Vec::new();
        for &(number, index) in &self.held {
            if let Some(spare) = store.table.spare_page(index)
                && store.table.get(number) == Entry::Held(index)
            {
                let mut bytes = [0; PAGE];
                spare.copy_to(&mut bytes);
                pages.push(Page { old: Entry::Held(index), ..Page::compress(number, &bytes) });
            }
        }
        // Their old slots are free. A slab that is opened for the largest page fits the others too.
        pages.sort_by_key(|page| std::cmp::Reverse(page.len()));
        let placed = pages.iter_mut().filter_map(|page| {
            let class = page.class();
            let hole = store.space.slabs.lock().take_any_hole(class, &Area::ALL);
            Some((page, hole.or_else(|| take_fitting(store, class, &Area::ALL, 0))?))
        });
        let mut changes = Changes::default();
        self.store_held(store, placed.collect(), &mut changes);
        if !changes.is_empty() {
            store.backlog.hand_in_upkeep(&mut changes);
        }
    }
}

/// A slot of `class`, or failing that a larger one.
fn take_fitting(store: &Store, class: Class, areas: &[Area], leave: usize) -> Option<Slot> {
    let exact = store.space.take(class, areas, leave);
    exact.or_else(|| store.space.slabs.lock().take_any_hole(class, areas))
}

fn free_new_slots<'a>(store: &Store, places: impl IntoIterator<Item = &'a Place>) {
    for place in places {
        if let Place::New(slot) = *place {
            store.space.free(&[slot]);
        }
    }
}

/// Whether the page's old block decompresses to `bytes`.
fn holds(store: &Store, page: &Page, bytes: &[u8; PAGE]) -> bool {
    let Entry::Compressed { slot, len } = page.old else { return false };
    let mut stored = [0; PAGE];
    let mut found = [0; PAGE];
    copy_blocks(store, Op::Read, [(slot, len.into(), &mut stored)]) == [true]
        && block::decompress(&stored[..len.into()], page.number, &mut found)
        && found == *bytes
}
