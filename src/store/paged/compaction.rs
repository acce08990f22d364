//! Moving blocks together, so that whole slabs and then whole pieces become free.
//!
//! Nothing records which page a slot belongs to, as that would double the host memory. Instead
//! many slabs are closed at once, and one pass over the table finds their blocks.

use std::sync::atomic::Ordering::SeqCst;

use super::backlog::Changes;
use super::entry::{Entry, PageNumber, SLAB, SizeClass, Slot};
use super::excess::Excess;
use super::shared::Shared;
use super::slabs::{SlabId, slab_of};
use super::space::COMPACTION_SLABS;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::pieces::Area;

const BATCH: usize = 1024;

/// Gives a block of this class its new slot.
type TakeSlot<'a> = &'a dyn Fn(SizeClass) -> Option<Slot>;

/// The caller holds [`Shared::work_in_background`] or [`Shared::pause_background`].
pub struct Compaction<'a> {
    pub shared: &'a Shared,
    /// Whether to stop early when something else is waiting.
    pub is_interruptible: bool,
}

impl Compaction<'_> {
    /// Frees slabs by filling the holes of others, and by moving blocks out of slots that are too
    /// large or in the overflow. True if any block has moved.
    pub fn gain_slabs(&self) -> bool {
        let mut moved = self.fill_holes();
        if self.refit() {
            self.fill_holes();
            moved = true;
        }
        moved | self.empty_overflow()
    }

    /// Frees slabs by filling the holes of others. It must follow whatever takes any of the
    /// [`COMPACTION_SLABS`], or writes would fill the holes first, and those slabs would be gone.
    pub fn fill_holes(&self) -> bool {
        let slabs = &self.shared.space.slabs;
        let mut moved = false;
        for area in Area::ALL {
            let closed = slabs.lock().close_sparse_slabs(area);
            // A block whose slot is too large may find a hole only in a slab like its own.
            moved |= self.empty(closed, &|class| slabs.lock().take_any_hole(class, &[area]));
        }
        moved
    }

    /// Empties as much of the overflow as it can, since the overflow keeps writes from taking room.
    fn empty_overflow(&self) -> bool {
        let space = &self.shared.space;
        if !space.has_overflowed() {
            return false;
        }
        let closed = space.slabs.lock().close_emptiest_pieces(Area::Spill, 0, |_, _| 0);
        self.empty_into_primary(closed)
    }

    /// Moves blocks out of slots that are too large for them, if that is worth a pass.
    fn refit(&self) -> bool {
        let space = &self.shared.space;
        let has_a_slab = |&area| space.slabs.lock().free_slabs(area) > 1;
        let pays = self.shared.excess.lock().any_is_worth_moving();
        if !pays || !space.areas().iter().any(has_a_slab) {
            return false;
        }
        let mut excess = Excess::NONE;
        for (_, entry) in self.shared.table.entries() {
            excess.count(entry);
        }
        *self.shared.excess.lock() = excess.clone();
        let is_chosen = |entry| excess.is_worth_moving(entry);
        self.move_blocks(is_chosen, &|class| space.take(class, space.areas(), 1))
    }

    /// Empties as many pieces as it can while `keep` primary slabs stay free, and brings spilled
    /// blocks back if there is room. True if any block has moved.
    pub fn empty_pieces(&self, keep: usize) -> bool {
        let space = &self.shared.space;
        let slabs = &space.slabs;
        let is_worthwhile = |area, keep| {
            let slabs = slabs.lock();
            let unused = slabs.free_slabs(area) + slabs.gainable_slabs(area);
            slabs.smallest_piece(area).is_some_and(|piece| unused >= piece + keep)
        };
        let mut moved = self.refit();
        if space.has_overflowed()
            || is_worthwhile(Area::Primary, keep)
            || is_worthwhile(Area::Spill, 0)
        {
            moved |= self.gain_slabs();
        }

        let can_grow =
            if space.can_grow(Area::Primary) { space.heap.untaken(Area::Primary) } else { 0 };
        let in_primary = slabs.lock().free_slabs(Area::Primary) + can_grow as usize / SLAB;
        let room = in_primary.saturating_sub(keep + space.compressors_slabs(Area::Primary));
        let closed = slabs.lock().close_emptiest_pieces(Area::Spill, room, |_, used| used);
        // Only asking the card shows whether it is still full, which would make the search futile.
        if closed.is_empty() || !space.finds_room(Area::Primary) {
            slabs.lock().reopen(&closed);
        } else {
            moved |= self.empty_into_primary(closed);
        }

        for (area, keep) in [(Area::Primary, keep), (Area::Spill, 0)] {
            let room = slabs.lock().free_slabs(area).saturating_sub(keep);
            // A piece's free slabs go with it, and its other slabs need as many elsewhere.
            let closed = slabs.lock().close_emptiest_pieces(area, room, |all, _| all);
            moved |= self.empty(closed, &|class| slabs.lock().take(class, area, 0));
        }
        moved
    }

    fn empty_into_primary(&self, closed: Vec<SlabId>) -> bool {
        let space = &self.shared.space;
        self.empty(closed, &|class| space.take(class, &[Area::Primary], COMPACTION_SLABS))
    }

    /// Moves the blocks out of `closed` slabs, and opens those again.
    fn empty(&self, closed: Vec<SlabId>, take: TakeSlot<'_>) -> bool {
        let slabs = &self.shared.space.slabs;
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
    fn move_blocks(&self, is_chosen: impl Fn(Entry) -> bool, take: TakeSlot<'_>) -> bool {
        let table = &self.shared.table;
        // A page that awaits compression is about to leave its slot anyway, unless the disk is full.
        // Then the page is stuck, and would keep its slab from ever being freed.
        let are_leaving = self.shared.backlog.compresses && !self.shared.is_full.load(SeqCst);
        let stays = |entry| !(are_leaving && matches!(entry, Entry::Uncompressed(_)));
        let mut chosen = Vec::new();
        let mut moved = false;
        let mut leaves = table.leaves().peekable();
        while let Some(leaf) = leaves.next() {
            chosen.extend(table.entries_of(leaf).filter(|&(_, it)| stays(it) && is_chosen(it)));
            if chosen.len() >= BATCH || leaves.peek().is_none() {
                moved |= self.move_batch(&chosen, take);
                chosen.clear();
                if self.is_interruptible && self.shared.is_awaited() {
                    break;
                }
            }
        }
        self.shared.free_retired_slots();
        moved
    }

    fn move_batch(&self, chosen: &[(PageNumber, Entry)], take: TakeSlot<'_>) -> bool {
        let shared = self.shared;
        // An entry that is read again from here on points to a slot that keeps its contents.
        let _no_slot_is_reused = shared.grace.reader();
        let mut moves = Vec::new();
        for &(page, entry) in chosen.iter().filter(|(page, it)| shared.table.get(*page) == *it) {
            if let Some(from) = entry.slot()
                && let Some(to) = take(SizeClass::holding(entry.stored_len()))
            {
                moves.push((page, entry, from, to));
            }
        }
        let origins = shared.pieces().origins(moves.iter().filter_map(|it| it.1.unchecked_piece()));
        let mut buffers = vec![[0; PAGE]; moves.len()];
        let reads = moves.iter().zip(&mut buffers);
        let reads = reads.map(|(&(_, entry, from, _), buffer)| (from, entry.stored_len(), buffer));
        let were_read = shared.copy_blocks(Op::Read, reads);
        let are_intact = shared.pieces().verify(&origins, shared.engine).is_ok();
        let writes = moves.iter().zip(&mut buffers);
        let writes = writes.map(|(&(_, entry, _, to), buffer)| (to, entry.stored_len(), buffer));
        let were_written = shared.copy_blocks(Op::Write, writes);

        let mut changes = Changes::default();
        let mut unused = Vec::new();
        for (index, (page, old, _, to)) in moves.into_iter().enumerate() {
            let is_copied = are_intact && were_read[index] && were_written[index];
            if !is_copied || !changes.replace(&shared.table, page, old, old.moved_to(to)) {
                unused.push(to);
            }
        }
        shared.space.free(&unused);
        let moved = !changes.is_empty();
        if moved {
            shared.backlog.submit_compacted(&mut changes);
        }
        moved
    }
}
