//! Moving blocks together, so that whole slabs and then whole pieces become free.
//!
//! Nothing records which page a slot belongs to, as that would double the host memory. Instead
//! many slabs are closed at once, and one pass over the table finds their blocks.

use super::backlog::Changes;
use super::copier::copy_blocks;
use super::entry::{Entry, PageNumber};
use super::excess::Excess;
use super::slabs::{SlabId, slab_of};
use super::slot::{Class, SLAB, Slot};
use super::space::RESERVED_SLABS;
use super::store::Store;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::linear::Area;

const BATCH: usize = 1024;

/// Its user holds [`Store::work_in_background`] or [`Store::quiet`].
pub struct Compaction<'a> {
    pub store: &'a Store,
    pub excess: &'a mut Excess,
    /// Whether to stop early when something else is waiting.
    pub gives_way: bool,
}

impl Compaction<'_> {
    /// Frees slabs by filling the holes of others, and by moving blocks out of slots that are too
    /// large or in the overflow. True if any block has moved.
    pub fn gain_slabs(&mut self) -> bool {
        let slabs = &self.store.space.slabs;
        let mut moved = false;
        for area in Area::ALL {
            let closed = slabs.lock().close_sparse_slabs(area);
            moved |= self.empty(closed, |class| slabs.lock().take_hole(class, area));
        }
        moved | self.refit() | self.empty_overflow()
    }

    /// Brings home as much of the overflow as fits, since it keeps writes from taking room.
    fn empty_overflow(&self) -> bool {
        let space = &self.store.space;
        if !space.has_overflowed() {
            return false;
        }
        let closed = space.slabs.lock().close_emptiest_pieces(Area::Spill, 0, |_, _| 0);
        self.empty(closed, |class| space.take(class, &[Area::Home], RESERVED_SLABS))
    }

    fn refit(&mut self) -> bool {
        let space = &self.store.space;
        let has_a_slab = |&area| space.slabs.lock().free_slabs(area) > 0;
        if !self.excess.is_worth_moving_any() || !space.areas().iter().any(has_a_slab) {
            return false;
        }
        *self.excess = Excess::default();
        for (_, entry) in self.store.table.entries() {
            self.excess.count(entry);
        }
        let is_chosen = |entry| self.excess.is_worth_moving(entry);
        self.move_blocks(is_chosen, |class| space.take(class, space.areas(), 0))
    }

    /// Empties as many pieces as it can while `keep` slabs stay free at home, and brings spilled
    /// blocks home if there is room. True if any block has moved.
    pub fn empty_pieces(&mut self, keep: usize) -> bool {
        let space = &self.store.space;
        let slabs = &space.slabs;
        let is_worthwhile = |area, keep| {
            let slabs = slabs.lock();
            let unused = slabs.free_slabs(area) + slabs.gainable_slabs(area);
            slabs.smallest_piece(area).is_some_and(|piece| unused >= piece + keep)
        };
        let mut moved = self.refit();
        if space.has_overflowed()
            || is_worthwhile(Area::Home, keep)
            || is_worthwhile(Area::Spill, 0)
        {
            moved |= self.gain_slabs();
        }

        let can_grow = if space.can_grow(Area::Home) { space.heap.untaken(Area::Home) } else { 0 };
        let at_home = slabs.lock().free_slabs(Area::Home) + can_grow as usize / SLAB;
        let room = at_home.saturating_sub(keep + space.compressors_slabs(Area::Home));
        let closed = slabs.lock().close_emptiest_pieces(Area::Spill, room, |_, used| used);
        // Only asking the card shows whether it is still full, which would make the search futile.
        if closed.is_empty() || !space.finds_room(Area::Home) {
            slabs.lock().reopen(&closed);
        } else {
            moved |= self.empty(closed, |class| space.take(class, &[Area::Home], RESERVED_SLABS));
        }

        for (area, keep) in [(Area::Home, keep), (Area::Spill, 0)] {
            let room = slabs.lock().free_slabs(area).saturating_sub(keep);
            // A piece's free slabs go with it, and its other slabs need as many elsewhere.
            let closed = slabs.lock().close_emptiest_pieces(area, room, |all, _| all);
            moved |= self.empty(closed, |class| slabs.lock().take(class, area, 0));
        }
        moved
    }

    /// Moves the blocks out of `closed` slabs, and opens those again.
    fn empty(&self, closed: Vec<SlabId>, take: impl Fn(Class) -> Option<Slot>) -> bool {
        let slabs = &self.store.space.slabs;
        let in_use = slabs.lock().in_use(&closed);
        let mut moved = false;
        if let Some(&last) = in_use.iter().max() {
            // Looking in a set for each page of the disk would take several times as long.
            let mut is_closed = vec![false; last as usize + 1];
            for id in in_use {
                is_closed[id as usize] = true;
            }
            let is_in_closed = |slot| is_closed.get(slab_of(slot) as usize) == Some(&true);
            moved = self.move_blocks(|entry| entry.slot().is_some_and(is_in_closed), take);
        }
        slabs.lock().reopen(&closed);
        moved
    }

    /// Moves each block that `is_chosen`, if `take` has a slot for it, and frees its old slot.
    fn move_blocks(
        &self,
        is_chosen: impl Fn(Entry) -> bool,
        take: impl Fn(Class) -> Option<Slot>,
    ) -> bool {
        let table = &self.store.table;
        let mut chosen = Vec::new();
        let mut moved = false;
        let mut leaves = table.leaves().peekable();
        while let Some(leaf) = leaves.next() {
            // A landed page is about to leave its slot anyway.
            let settled = table.entries_of(leaf).filter(|(_, it)| !matches!(it, Entry::Landed(_)));
            chosen.extend(settled.filter(|(_, entry)| is_chosen(*entry)));
            if chosen.len() >= BATCH || leaves.peek().is_none() {
                moved |= self.move_batch(&chosen, &take);
                chosen.clear();
                if self.gives_way && self.store.is_awaited() {
                    break;
                }
            }
        }
        self.store.free_retired_slots();
        moved
    }

    fn move_batch(
        &self,
        chosen: &[(PageNumber, Entry)],
        take: &impl Fn(Class) -> Option<Slot>,
    ) -> bool {
        let store = self.store;
        // An entry that is read again from here on points to a slot that keeps its contents.
        let _no_slot_is_reused = store.grace.reader();
        let mut moves = Vec::new();
        for &(page, entry) in chosen.iter().filter(|(page, it)| store.table.get(*page) == *it) {
            if let Some(from) = entry.slot()
                && let Some(to) = take(Class::holding(entry.stored_len()))
            {
                moves.push((page, entry, from, to));
            }
        }
        let mut buffers = vec![[0; PAGE]; moves.len()];
        let reads = moves.iter().zip(&mut buffers);
        let reads = reads.map(|(&(_, entry, from, _), buffer)| (from, entry.stored_len(), buffer));
        let were_read = copy_blocks(store, Op::Read, reads);
        let writes = moves.iter().zip(&mut buffers);
        let writes = writes.map(|(&(_, entry, _, to), buffer)| (to, entry.stored_len(), buffer));
        let were_written = copy_blocks(store, Op::Write, writes);

        let mut changes = Changes::default();
        let mut unused = Vec::new();
        for (index, (page, old, _, to)) in moves.into_iter().enumerate() {
            let new = old.moved_to(to);
            if were_read[index] && were_written[index] && store.table.replace(page, old, new) {
                changes.note(page, old, new);
            } else {
                unused.push(to);
            }
        }
        store.space.free(&unused);
        let moved = !changes.is_empty();
        if moved {
            store.backlog.hand_in_upkeep(&mut changes);
        }
        moved
    }
}
