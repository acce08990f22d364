//! How much is wasted by blocks whose slots are too large, as they may be on a full disk.

use super::entry::Entry;
use super::slot::{Class, SLAB};

/// The wasted bytes, by the class that the blocks need. Overwrites are not taken off, so it is an
/// upper bound.
pub struct Excess([usize; Class::COUNT]);

impl Default for Excess {
    fn default() -> Self {
        Self([0; Class::COUNT])
    }
}

fn needed_by(entry: Entry) -> Class {
    Class::holding(entry.stored_len())
}

fn wasted_by(entry: Entry) -> usize {
    entry.slot().map_or(0, |slot| slot.class.len().saturating_sub(needed_by(entry).len()))
}

impl Excess {
    #[inline]
    pub fn count(&mut self, entry: Entry) {
        self.0[usize::from(needed_by(entry).0)] += wasted_by(entry);
    }

    /// Moving a class's blocks may take a new slab, so they must give back more than one.
    fn pays(&self, class: Class) -> bool {
        self.0[usize::from(class.0)] >= 2 * SLAB
    }

    pub fn is_worth_moving_any(&self) -> bool {
        Class::all().any(|class| self.pays(class))
    }

    pub fn is_worth_moving(&self, entry: Entry) -> bool {
        wasted_by(entry) > 0 && self.pays(needed_by(entry))
    }
}
