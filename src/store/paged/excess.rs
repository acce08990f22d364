//! Counts what blocks waste in slots that are too large, so that a compaction knows when to refit
//! them.

use super::entry::{Entry, SLAB, SizeClass};

/// The bytes that blocks waste in slots that are too large, as they may be on a full disk, by the
/// class that the blocks need. Overwrites are not taken off, so it is an upper bound.
#[derive(Clone)]
pub struct Excess([usize; SizeClass::COUNT]);

impl Excess {
    pub const NONE: Self = Self([0; SizeClass::COUNT]);
    /// Moving a class's blocks may take a new slab, so they must give back more than one.
    const WORTH_MOVING: usize = 2 * SLAB;

    /// The index of the class that a block needs, and the bytes that it wastes.
    fn of(entry: Entry) -> (usize, usize) {
        let needed = SizeClass::holding(entry.stored_len());
        (needed.index(), entry.slot().map_or(0, |it| it.class.len().saturating_sub(needed.len())))
    }

    #[inline]
    pub fn count(&mut self, entry: Entry) {
        let (class, wasted) = Self::of(entry);
        self.0[class] += wasted;
    }

    pub fn any_is_worth_moving(&self) -> bool {
        self.0.iter().any(|&wasted| wasted >= Self::WORTH_MOVING)
    }

    pub fn is_worth_moving(&self, entry: Entry) -> bool {
        let (class, wasted) = Self::of(entry);
        wasted > 0 && self.0[class] >= Self::WORTH_MOVING
    }
}
