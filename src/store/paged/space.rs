//! Free slots, and the pieces that are taken from the heap to make more.
//!
//! A disk that was full must fit again when it is loaded or mirrored, though its pages never
//! compress quite the same twice. So a disk without a spill has an *overflow* in host RAM, which
//! only such a *refill* may use. While the overflow holds anything, a guest's writes get no more
//! room than their pages have. Otherwise each round of filling, saving and loading would need more
//! than the last.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::entry::{SLAB, SizeClass, Slot};
use super::slabs::{Slabs, slab_of};
use crate::device::block::PAGE;
use crate::store::pieces::{Area, Heap, HeapLens, Maintenance};
use crate::sys::now_ns;
use crate::text::size::{GIB, MIB};
use crate::text::throttled_log::warn_throttled;

/// Free slabs that only a compaction may take. On a full disk, pages that have shrunk could
/// otherwise never leave their old slots, and what they have saved could never be used.
///
/// Refitting such pages may use all but one, and does not always give them back. The last is for
/// recompression, which does.
pub const COMPACTION_SLABS: usize = 3;
/// A batch of blocks may need a new slab for each class.
const COMPRESSORS_SLABS: usize = 64;
/// How long an area counts as full after it could not grow.
const RETRY_GROWTH_NS: u64 = 100_000_000;
/// So many slots are taken or freed under one hold of the lock, which queues wait for.
const AT_ONCE: usize = 512;
/// The most pages of a write that succeed or fail together.
pub const MAX_WRITE_PAGES: usize = 1024;
/// Once this many pages wait for a compressor, writes wait too. A GPU does them in 5 ms.
pub const MAX_WAITING_PAGES: usize = 32 << 10;
/// An entry has room for the addresses of two areas of this size.
const MAX_AREA: u64 = 1536 * GIB;

/// With this much, no write to a disk of `size` bytes can fail for lack of room.
pub fn worst_case(size: u64) -> u64 {
    // No page shrinks, and each piece loses its last page. A slab of each class is partly empty,
    // and the longest write has its new slots while the old ones are still in use.
    size + size / 256 + 16 * MIB
}

/// How much more than `held` bytes of memory the same pages may need when they are written again.
fn overflow_for(held: u64) -> u64 {
    // The CPU and each GPU compress a little differently. And a full disk has filled the last
    // slab of every class, whereas after a refill those may be almost empty, in both areas.
    held / 8 + 2 * (SizeClass::COUNT * SLAB) as u64
}

/// How long the heap's areas are. They take memory only as it is needed.
pub fn heap_lens(size: u64, memory_limit: Option<u64>) -> HeapLens {
    let unlimited = worst_case(size) + size.min(2 * (MAX_WAITING_PAGES * PAGE) as u64);
    let primary = unlimited.min(memory_limit.unwrap_or(u64::MAX)).min(MAX_AREA);
    let spill = (worst_case(size) + 2 * MIB).min(MAX_AREA);
    HeapLens { primary, spill, overflow: overflow_for(primary) }
}

pub struct Space {
    pub heap: Heap,
    /// Nothing is waited for under this lock.
    pub slabs: Mutex<Slabs>,
    /// Held while a piece is added, so that threads which run out together add only one.
    growing: Mutex<()>,
    /// By area.
    full_until: [AtomicU64; 2],
    /// By area: its device has refused the last piece, and the log has said so.
    was_refused: [AtomicBool; 2],
    /// How many refills are running.
    refills: AtomicUsize,
}

impl Space {
    pub fn new(heap: Heap) -> Self {
        let (slabs, growing, full_until, was_refused, refills) = Default::default();
        Self { heap, slabs, growing, full_until, was_refused, refills }
    }

    /// Runs `write` with the use of the overflow. No guest may be writing meanwhile.
    pub fn refill<T>(&self, write: impl FnOnce() -> T) -> T {
        self.refills.fetch_add(1, Relaxed);
        let outcome = write();
        self.refills.fetch_sub(1, Relaxed);
        outcome
    }

    pub fn is_refilling(&self) -> bool {
        self.refills.load(Relaxed) > 0
    }

    pub fn may_spill(&self) -> bool {
        self.heap.has_spill() || self.is_refilling()
    }

    /// The areas in which a write may take room, the preferred one first.
    pub fn areas(&self) -> &'static [Area] {
        if self.may_spill() { &Area::ALL } else { &[Area::Primary] }
    }

    /// Whether a refill has left pieces in the overflow. They may be empty by now.
    pub fn has_overflow_pieces(&self) -> bool {
        !self.may_spill() && self.heap.taken(Area::Spill) > 0
    }

    /// Whether a refill has left pages in the overflow.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflow_pieces() && self.slabs.lock().holds_blocks(Area::Spill)
    }

    pub fn can_grow(&self, area: Area) -> bool {
        let heap = &self.heap;
        // Without a limit, only the card's refusal shows how much the disk could have held.
        let overflow_is_used_up = area == Area::Spill
            && !heap.has_spill()
            && heap.taken(area) >= overflow_for(heap.taken(Area::Primary));
        let is_full = now_ns() < self.full_until[area as usize].load(Relaxed);
        heap.untaken(area) > 0 && !is_full && !overflow_is_used_up
    }

    /// Whether less than an eighth of the primary area is left, or its device has refused a piece.
    pub fn is_nearly_full(&self) -> bool {
        let was_refused = self.was_refused[Area::Primary as usize].load(Relaxed);
        let untaken = if was_refused { 0 } else { self.heap.untaken(Area::Primary) };
        let free = untaken + (self.slabs.lock().free_slabs(Area::Primary) * SLAB) as u64;
        self.heap.taken(Area::Spill) > 0 || free < self.heap.taken(Area::Primary) / 7
    }

    /// The most free slabs that writes leave to the compressors.
    pub fn compressors_slabs(&self, area: Area) -> usize {
        COMPRESSORS_SLABS.min(self.heap.len(area) as usize / SLAB / 8)
    }

    /// How many pages may wait for a compressor. They take a whole page of memory each meanwhile.
    pub fn most_waiting_pages(&self) -> usize {
        let pages = self.heap.len(Area::Primary) as usize / PAGE;
        (pages / 8).clamp(MAX_WRITE_PAGES, MAX_WAITING_PAGES)
    }

    /// Makes the next lack of slots ask the devices again.
    pub fn forget_refusals(&self) {
        self.full_until.iter().for_each(|until| until.store(0, Relaxed));
    }

    /// Lets the primary area take no new piece for so many nanoseconds.
    pub fn pause_growth(&self, time_ns: u64) {
        self.full_until[Area::Primary as usize].store(now_ns() + time_ns, Relaxed);
    }

    /// Adds a piece to `area`, unless that has more than `leave` free slabs. False if it cannot.
    #[cold]
    fn grow(&self, area: Area, leave: usize) -> bool {
        if !self.can_grow(area) {
            return false;
        }
        let _alone = self.growing.lock();
        if self.slabs.lock().free_slabs(area) > leave {
            return true;
        }
        match self.heap.take_piece(area) {
            Ok(Some(piece)) => {
                self.slabs.lock().add_piece(piece);
                self.was_refused[area as usize].store(false, Relaxed);
                return true;
            }
            Err(error) if self.heap.pieces.is_cache => {
                log::debug!("a cache cannot grow: {error:#}")
            }
            Err(error) if !self.was_refused[area as usize].swap(true, Relaxed) => {
                warn_throttled!("a disk cannot grow: {error:#}");
            }
            Ok(None) | Err(_) => {}
        }
        self.full_until[area as usize].store(now_ns() + RETRY_GROWTH_NS, Relaxed);
        false
    }

    /// Whether `area` has more free slabs than [`COMPACTION_SLABS`]. It grows if it must.
    pub fn finds_room(&self, area: Area) -> bool {
        let has_room = self.slabs.lock().free_slabs(area) > COMPACTION_SLABS;
        has_room || self.grow(area, COMPACTION_SLABS)
    }

    /// Adds whole pages of `area` to `slots` until it has the most that is `wanted`, and grows the
    /// area until it has the least. False if it has fewer. `waiting` pages await compression.
    pub fn take_whole_pages(
        &self,
        area: Area,
        slots: &mut Vec<Slot>,
        wanted: RangeInclusive<usize>,
        waiting: usize,
    ) -> bool {
        // Leave one free slab per uncompressed page, up to a cap, so that compression can finish on
        // a full card.
        let compressors_slabs = self.compressors_slabs(area);
        let leave = |taken: usize| COMPACTION_SLABS + compressors_slabs.min(waiting + taken + 1);
        loop {
            let mut slabs = self.slabs.lock();
            slabs.prefetch_holes(
                SizeClass::WHOLE_PAGE,
                area,
                wanted.end().saturating_sub(slots.len()),
            );
            while slots.len() < *wanted.end()
                && let Some(slot) = slabs.take(SizeClass::WHOLE_PAGE, area, leave(slots.len()))
            {
                slots.push(slot);
            }
            drop(slabs);
            if slots.len() >= *wanted.start() {
                return true;
            }
            if !self.grow(area, leave(slots.len())) {
                return false;
            }
        }
    }

    /// A slot of `class` in the first of `areas` that has room, or can get it.
    pub fn take(&self, class: SizeClass, areas: &[Area], leave: usize) -> Option<Slot> {
        for &area in areas {
            loop {
                if let Some(slot) = self.slabs.lock().take(class, area, leave) {
                    return Some(slot);
                }
                if !self.grow(area, leave) {
                    break;
                }
            }
        }
        None
    }

    /// Like [`Self::take`], but failing that a hole of a larger class.
    pub fn take_fitting(&self, class: SizeClass, areas: &[Area], leave: usize) -> Option<Slot> {
        self.take(class, areas, leave).or_else(|| self.slabs.lock().take_any_hole(class, areas))
    }

    /// A slot for each of `classes`, in the primary area if there is room.
    pub fn take_each(&self, classes: &[SizeClass]) -> Vec<Option<Slot>> {
        // A guest's writes go to the compactor while the overflow has pieces, so this is a refill.
        let areas = if self.has_overflow_pieces() { &Area::ALL } else { self.areas() };
        let mut slots = Vec::with_capacity(classes.len());
        for classes in classes.chunks(AT_ONCE) {
            let first = slots.len();
            let mut counts = [0; SizeClass::COUNT];
            for class in classes {
                counts[class.index()] += 1;
            }
            let mut slabs = self.slabs.lock();
            for class in SizeClass::all() {
                slabs.prefetch_holes(class, Area::Primary, counts[class.index()]);
            }
            slots.extend(classes.iter().map(|&it| slabs.take(it, Area::Primary, COMPACTION_SLABS)));
            drop(slabs);
            for (slot, &class) in slots[first..].iter_mut().zip(classes) {
                if slot.is_none() {
                    *slot = self.take(class, areas, COMPACTION_SLABS);
                }
            }
        }
        slots
    }

    /// No entry may point to these slots, and no job or reader may be using them.
    pub fn free(&self, slots: &[Slot]) {
        for slots in slots.chunks(AT_ONCE) {
            let mut slabs = self.slabs.lock();
            slots.iter().for_each(|&slot| slabs.prefetch(slab_of(slot)));
            slots.iter().for_each(|&slot| slabs.free(slot));
        }
    }

    /// Stops giving out the slots of pieces whose device has failed.
    #[cold]
    pub fn notice_losses(&self) {
        // With this lock, no good piece takes the place of one that is about to be counted as lost.
        let _alone = self.growing.lock();
        let pieces = self.slabs.lock().usable_pieces();
        for piece in pieces.into_iter().filter(|piece| !self.heap.is_live(piece.index)) {
            self.slabs.lock().lose_piece(piece.index);
        }
    }

    /// Gives empty pieces back to their devices, but keeps `keep` free slabs.
    pub fn return_empty_pieces(&self, maintenance: &Maintenance<'_>, keep: usize) {
        let empty = self.slabs.lock().remove_empty_pieces(keep);
        for piece in empty {
            if let Err(error) = self.heap.return_piece(maintenance, piece) {
                warn_throttled!("cannot free a disk's memory: {error:#}");
            }
            self.forget_refusals();
        }
    }
}
