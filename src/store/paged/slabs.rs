//! Which slots are free. This is bookkeeping alone, and touches no device.
//!
//! A piece is cut into *slabs*, and each slab that is in use into slots of one class.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::entry::{SLAB, SizeClass, Slot};
use crate::store::pieces::{Address, Area, HeapPiece};
use crate::sys::cache::prefetch;

/// A slab's address, in slabs.
pub type SlabId = u32;

pub fn slab_of(slot: Slot) -> SlabId {
    (slot.address.0 / SLAB as u64) as SlabId
}

fn address_of(id: SlabId) -> Address {
    Address(u64::from(id) * SLAB as u64)
}

/// A bit for each slot of a slab, set if it is in use.
#[derive(Default)]
struct Taken {
    first: [u64; Self::FIRST_WORDS],
    /// Only the smallest slots are so many that they need these.
    rest: Box<[u64]>,
}

impl Taken {
    const FIRST_WORDS: usize = 4;

    fn none_of(slots: usize) -> Self {
        let rest = vec![0; slots.div_ceil(64).saturating_sub(Self::FIRST_WORDS)];
        Self { first: [0; Self::FIRST_WORDS], rest: rest.into() }
    }

    /// Sets or clears the bit of slot `number`, and says whether that has changed anything.
    #[inline]
    fn set(&mut self, number: usize, is_taken: bool) -> bool {
        let word = match (number / 64).checked_sub(Self::FIRST_WORDS) {
            None => &mut self.first[number / 64],
            Some(index) => &mut self.rest[index],
        };
        let bit = 1 << (number % 64);
        let before = *word;
        *word = if is_taken { before | bit } else { before & !bit };
        *word != before
    }

    #[inline]
    fn lowest_free(&self) -> Option<usize> {
        let mut words = self.first.iter().chain(&self.rest).enumerate();
        let (index, word) = words.find(|(_, word)| **word != u64::MAX)?;
        Some(index * 64 + word.trailing_ones() as usize)
    }
}

/// Random writes free and take slots all over the heap, under one lock. So a slab is one cache
/// line, which can be asked for before it is needed.
#[derive(Default)]
#[repr(align(64))]
struct Slab {
    /// `None` while the slab is free.
    class: Option<SizeClass>,
    capacity: u16,
    used: u16,
    /// Its place in its class's list of slabs with holes, while it is there.
    position: u32,
    /// It is being emptied, or its piece is lost, so it gives no slots.
    closed: bool,
    taken: Taken,
}

const _: () = assert!(size_of::<Slab>() == 64);

struct Piece {
    heap: HeapPiece,
    slabs: Box<[Slab]>,
    lost: bool,
}

impl Piece {
    fn ids(&self) -> impl Iterator<Item = SlabId> + use<> {
        let first = (Address::new(self.heap.index, 0).0 / SLAB as u64) as SlabId;
        first..first + self.slabs.len() as SlabId
    }

    fn used_slabs(&self) -> usize {
        self.slabs.iter().filter(|slab| slab.class.is_some()).count()
    }
}

/// The open slabs of one class that have free slots, which are called holes.
#[derive(Clone, Default)]
struct Holes {
    slabs: Vec<SlabId>,
    count: usize,
}

/// Where an area's slots can be taken from.
struct Room {
    free: BTreeSet<SlabId>,
    /// By class.
    holes: Vec<Holes>,
}

impl Default for Room {
    fn default() -> Self {
        Self { free: BTreeSet::new(), holes: vec![Holes::default(); SizeClass::COUNT] }
    }
}

#[derive(Default)]
pub struct Slabs {
    /// By their numbers in the heap.
    pieces: Vec<Option<Piece>>,
    /// By area.
    rooms: [Room; 2],
}

impl Slabs {
    /// The slab, and its area's room.
    #[inline]
    fn find(&mut self, id: SlabId) -> Option<(&mut Slab, &mut Room)> {
        let address = address_of(id);
        let piece = self.pieces.get_mut(address.piece())?.as_mut()?;
        let slab = piece.slabs.get_mut(address.offset() / SLAB)?;
        Some((slab, &mut self.rooms[piece.heap.area as usize]))
    }

    fn piece(&self, index: usize) -> Option<&Piece> {
        self.pieces.get(index)?.as_ref()
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.iter().flatten()
    }

    /// Changes a slab's state, and keeps its room's lists in step.
    fn change(&mut self, id: SlabId, change: impl FnOnce(&mut Slab)) {
        let Some((slab, room)) = self.find(id) else { return };
        // The slab that takes this one's place in a list of holes, and that place.
        let mut moved = None;
        match slab.class {
            _ if slab.closed => {}
            None => _ = room.free.remove(&id),
            Some(class) if slab.used < slab.capacity => {
                let holes = &mut room.holes[class.index()];
                holes.count -= usize::from(slab.capacity - slab.used);
                holes.slabs.swap_remove(slab.position as usize);
                moved = holes.slabs.get(slab.position as usize).map(|&id| (id, slab.position));
            }
            Some(_) => {}
        }
        change(slab);
        match slab.class {
            _ if slab.closed => {}
            None => _ = room.free.insert(id),
            Some(class) if slab.used < slab.capacity => {
                let holes = &mut room.holes[class.index()];
                slab.position = holes.slabs.len() as u32;
                holes.slabs.push(id);
                holes.count += usize::from(slab.capacity - slab.used);
            }
            Some(_) => {}
        }
        if let Some((id, position)) = moved
            && let Some((moved, _)) = self.find(id)
        {
            moved.position = position;
        }
    }

    fn close(&mut self, ids: impl IntoIterator<Item = SlabId>) {
        ids.into_iter().for_each(|id| self.change(id, |slab| slab.closed = true));
    }

    /// Cuts a free slab into slots.
    fn open(&mut self, id: SlabId, class: SizeClass) {
        let address = address_of(id);
        let Some(piece) = self.piece(address.piece()) else { return };
        let capacity = piece.heap.len.saturating_sub(address.offset()).min(SLAB) / class.len();
        self.change(id, |slab| {
            slab.class = Some(class);
            slab.capacity = capacity as u16;
            slab.taken = Taken::none_of(capacity);
        });
    }

    pub fn add_piece(&mut self, heap: HeapPiece) {
        self.add_closed_piece(heap);
        let ids: Vec<_> = self.piece(heap.index).into_iter().flat_map(Piece::ids).collect();
        self.reopen(&ids);
    }

    /// Adds a piece that gives no slots until it is reopened.
    pub fn add_closed_piece(&mut self, heap: HeapPiece) {
        let closed = |_| Slab { closed: true, ..Slab::default() };
        let slabs = (0..heap.len.div_ceil(SLAB)).map(closed).collect();
        if self.pieces.len() <= heap.index {
            self.pieces.resize_with(heap.index + 1, || None);
        }
        self.pieces[heap.index] = Some(Piece { heap, slabs, lost: false });
    }

    pub fn has_piece(&self, index: usize) -> bool {
        self.piece(index).is_some()
    }

    /// The pieces that are not known to be lost.
    pub fn usable_pieces(&self) -> Vec<HeapPiece> {
        self.pieces().filter(|piece| !piece.lost).map(|piece| piece.heap).collect()
    }

    /// The piece gives no slots any more.
    pub fn lose_piece(&mut self, index: usize) {
        let Some(Some(piece)) = self.pieces.get_mut(index) else { return };
        piece.lost = true;
        let ids = piece.ids();
        self.close(ids);
    }

    pub fn area_of(&self, slot: Slot) -> Option<Area> {
        Some(self.piece(slot.address.piece())?.heap.area)
    }

    pub fn is_lost(&self, slot: Slot) -> bool {
        self.piece(slot.address.piece()).is_none_or(|piece| piece.lost)
    }

    /// Takes out the pieces that hold nothing, as long as `keep` free primary slabs remain.
    pub fn remove_empty_pieces(&mut self, keep: usize) -> Vec<HeapPiece> {
        let mut removed = Vec::new();
        for index in (0..self.pieces.len()).rev() {
            let Some(piece) = self.piece(index).filter(|piece| piece.used_slabs() == 0) else {
                continue;
            };
            let is_needed = piece.heap.area == Area::Primary
                && !piece.lost
                && self.free_slabs(Area::Primary) < keep + piece.slabs.len();
            if !is_needed {
                removed.push(piece.heap);
                self.close(piece.ids());
                self.pieces[index] = None;
            }
        }
        removed
    }

    #[inline]
    pub fn prefetch(&self, id: SlabId) {
        let address = address_of(id);
        let piece = self.piece(address.piece());
        if let Some(slab) = piece.and_then(|piece| piece.slabs.get(address.offset() / SLAB)) {
            prefetch(std::ptr::from_ref(slab).cast());
        }
    }

    /// Prefetches the slabs that the next `count` slots of `class` may come from.
    pub fn prefetch_holes(&self, class: SizeClass, area: Area, count: usize) {
        for &id in self.rooms[area as usize].holes[class.index()].slabs.iter().rev().take(count) {
            self.prefetch(id);
        }
    }

    /// A slot of `class`. It opens a free slab only if more than `leave` are there.
    #[inline]
    pub fn take(&mut self, class: SizeClass, area: Area, leave: usize) -> Option<Slot> {
        let room = &self.rooms[area as usize];
        if room.holes[class.index()].slabs.is_empty() {
            let &free = room.free.first().filter(|_| room.free.len() > leave)?;
            self.open(free, class);
        }
        let &id = self.rooms[area as usize].holes[class.index()].slabs.last()?;
        let (slab, room) = self.find(id)?;
        // The slab has a hole, so the lowest clear bit is below its capacity.
        let number = slab.taken.lowest_free()?;
        slab.taken.set(number, true);
        slab.used += 1;
        room.holes[class.index()].count -= 1;
        if slab.used == slab.capacity {
            room.holes[class.index()].slabs.pop();
        }
        Some(Slot { address: Address(address_of(id).0 + (number * class.len()) as u64), class })
    }

    /// The smallest hole in `areas` of `class` or a larger one. It opens no free slab.
    pub fn take_any_hole(&mut self, class: SizeClass, areas: &[Area]) -> Option<Slot> {
        let fitting = SizeClass::all().filter(|&other| other >= class);
        let take_hole = |(class, &area)| self.take(class, area, usize::MAX);
        fitting.cartesian_product(areas).find_map(take_hole)
    }

    #[inline]
    pub fn free(&mut self, slot: Slot) {
        let id = slab_of(slot);
        let number = slot.address.offset() % SLAB / slot.class.len();
        let Some((slab, room)) = self.find(id) else { return };
        let was_taken = slab.class == Some(slot.class) && slab.taken.set(number, false);
        // Going on would give one slot to two pages. The next process rebuilds all this instead.
        assert!(was_taken, "{slot:?} is freed twice");
        if !slab.closed && slab.used > 1 && slab.used < slab.capacity {
            // The common case leaves the slab in the list that it is in.
            slab.used -= 1;
            room.holes[slot.class.index()].count += 1;
            return;
        }
        self.change(id, |slab| {
            slab.used -= 1;
            if slab.used == 0 {
                *slab = Slab { closed: slab.closed, ..Slab::default() };
            }
        });
    }

    /// Counts a slot as in use that an earlier process took. All slabs must be closed meanwhile.
    #[inline]
    pub fn adopt(&mut self, slot: Slot) -> Result<()> {
        let id = slab_of(slot);
        let within = slot.address.offset() % SLAB;
        let is_sound = (SizeClass(1)..=SizeClass::WHOLE_PAGE).contains(&slot.class)
            && within.is_multiple_of(slot.class.len());
        ensure!(is_sound, "{slot:?} is no slot");
        if self.find(id).is_some_and(|(slab, _)| slab.class.is_none()) {
            self.open(id, slot.class);
        }
        let number = within / slot.class.len();
        let overlaps = || format!("{slot:?} overlaps another, or is not in the heap");
        let (slab, _) = self.find(id).with_context(overlaps)?;
        let fits = slab.class == Some(slot.class) && number < slab.capacity.into();
        ensure!(fits && slab.taken.set(number, true), overlaps());
        slab.used += 1;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        !Area::ALL.into_iter().any(|area| self.holds_blocks(area))
    }

    pub fn holds_blocks(&self, area: Area) -> bool {
        self.pieces().any(|piece| piece.heap.area == area && piece.used_slabs() > 0)
    }

    pub fn free_slabs(&self, area: Area) -> usize {
        self.rooms[area as usize].free.len()
    }

    /// How many more slabs would be free if their blocks went into the holes of others.
    pub fn gainable_slabs(&self, area: Area) -> usize {
        let room = &self.rooms[area as usize];
        SizeClass::all()
            .map(|class| room.holes[class.index()].count / class.slots_in_a_slab())
            .sum()
    }

    /// The fewest slabs that any of the area's pieces has.
    pub fn smallest_piece(&self, area: Area) -> Option<usize> {
        self.pieces().filter(|piece| piece.heap.area == area).map(|piece| piece.slabs.len()).min()
    }

    /// Closes the emptiest slabs of each class, as far as the others have holes for their blocks.
    pub fn close_sparse_slabs(&mut self, area: Area) -> Vec<SlabId> {
        let mut closed = Vec::new();
        for class in SizeClass::all() {
            let Holes { slabs, count: mut holes } =
                self.rooms[area as usize].holes[class.index()].clone();
            let mut candidates = Vec::new();
            for id in slabs {
                candidates.extend(self.find(id).map(|(slab, _)| (slab.used, slab.capacity, id)));
            }
            candidates.sort_unstable();
            for (_, capacity, id) in candidates {
                // Its own holes go with it, and its blocks fill as many others.
                let Some(left) = holes.checked_sub(capacity.into()) else { break };
                holes = left;
                self.close([id]);
                closed.push(id);
            }
        }
        closed
    }

    /// Closes the emptiest pieces of an area, as long as `room` lasts. Each piece takes as many
    /// slabs of it as `cost` says, which is told how many the piece has and how many are in use.
    pub fn close_emptiest_pieces(
        &mut self,
        area: Area,
        mut room: usize,
        cost: fn(usize, usize) -> usize,
    ) -> Vec<SlabId> {
        let mut candidates: Vec<_> =
            self.pieces().filter(|piece| piece.heap.area == area && !piece.lost).collect();
        candidates.sort_by_cached_key(|piece| piece.used_slabs());
        let mut closed = Vec::new();
        for piece in candidates {
            if let Some(left) = room.checked_sub(cost(piece.slabs.len(), piece.used_slabs())) {
                room = left;
                closed.extend(piece.ids());
            }
        }
        self.close(closed.iter().copied());
        closed
    }

    /// Those of `ids` that hold anything.
    pub fn in_use(&mut self, ids: &[SlabId]) -> Vec<SlabId> {
        let holds_blocks = |id: &SlabId| self.find(*id).is_some_and(|(slab, _)| slab.used > 0);
        ids.iter().copied().filter(holds_blocks).collect()
    }

    pub fn reopen_all(&mut self) {
        let all: Vec<_> = self.pieces().flat_map(Piece::ids).collect();
        self.reopen(&all);
    }

    /// Lets slabs give slots again, unless their pieces are lost.
    pub fn reopen(&mut self, ids: &[SlabId]) {
        for &id in ids {
            if self.piece(address_of(id).piece()).is_some_and(|piece| !piece.lost) {
                self.change(id, |slab| slab.closed = false);
            }
        }
    }

    /// Roughly, the host memory that this takes.
    pub fn host_bytes(&self) -> u64 {
        // Besides itself, a slab has a place in a list.
        let slabs: usize = self.pieces().map(|piece| piece.slabs.len()).sum();
        (slabs * (size_of::<Slab>() + 8)) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const PIECE: usize = (1 << 20) - 4096;

    #[test]
    fn slots_never_overlap_or_leave_their_piece_and_all_come_back() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut slabs = Slabs::default();
            for index in 0..3 {
                slabs.add_piece(HeapPiece { index, len: PIECE, area: Area::Primary });
            }
            let mut live: Vec<Slot> = Vec::new();
            let mut ends = BTreeMap::new();
            let mut closed = Vec::new();
            for step in 0..8000 {
                if step % 500 == 0 {
                    slabs.reopen(&closed);
                    closed = slabs.close_sparse_slabs(Area::Primary);
                }
                if rng.u8(..) < if step < 4000 { 80 } else { 160 } && !live.is_empty() {
                    let slot = live.swap_remove(rng.usize(..live.len()));
                    ends.remove(&slot.address.0);
                    slabs.free(slot);
                    continue;
                }
                let class = SizeClass([1, 23, 47, 60, 64][rng.usize(..5)]);
                let slot = slabs
                    .take(class, Area::Primary, 0)
                    .or_else(|| slabs.take_any_hole(class, &Area::ALL));
                let Some(slot) = slot else { continue };
                let end = slot.address.0 + slot.class.len() as u64;
                assert!(slot.class >= class && !closed.contains(&slab_of(slot)), "seed {seed}");
                assert!(slot.address.offset() + slot.class.len() <= PIECE, "seed {seed}");
                let before = ends.range(..end).next_back();
                assert!(before.is_none_or(|(_, &end)| end <= slot.address.0), "seed {seed}");
                ends.insert(slot.address.0, end);
                live.push(slot);
            }
            slabs.reopen(&closed);

            let mut rebuilt = Slabs::default();
            for piece in slabs.usable_pieces() {
                rebuilt.add_closed_piece(piece);
            }
            for &slot in &live {
                rebuilt.adopt(slot).unwrap();
                assert!(rebuilt.adopt(slot).is_err());
            }
            rebuilt.reopen_all();
            for class in SizeClass::all() {
                assert_eq!(
                    rebuilt.rooms[0].holes[class.index()].count,
                    slabs.rooms[0].holes[class.index()].count
                );
            }
            assert_eq!(rebuilt.rooms[0].free, slabs.rooms[0].free);

            for slot in live {
                slabs.free(slot);
            }
            assert_eq!(slabs.free_slabs(Area::Primary), 48);
            assert_eq!(slabs.remove_empty_pieces(16).len(), 2);
        }
    }
}
