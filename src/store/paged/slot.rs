//! Places in the heap.

use crate::device::block::PAGE;
use crate::store::linear::HeapAddress;
use crate::store::range::Range;

/// Every slot's size is a multiple of this. Rounding up to it wastes about 2% of typical blocks.
pub const GRAIN: usize = 64;
/// Larger slabs would waste less at their ends, but each size of slot has one that is partly empty.
pub const SLAB: usize = 64 << 10;

/// A size of slot, in grains.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub struct Class(pub u8);

impl Class {
    /// For pages that have just landed, and for those that do not shrink.
    pub const WHOLE_PAGE: Self = Self((PAGE / GRAIN) as u8);

    /// The length of an array that has a place for each.
    pub const COUNT: usize = Self::WHOLE_PAGE.0 as usize + 1;

    /// The smallest that holds `len` bytes.
    #[inline]
    pub fn holding(len: usize) -> Self {
        Self(len.div_ceil(GRAIN) as u8)
    }

    #[inline]
    pub fn len(self) -> usize {
        usize::from(self.0) * GRAIN
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=Self::WHOLE_PAGE.0).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub address: HeapAddress,
    pub class: Class,
}

impl Slot {
    /// What a device copies to move a block of `len` bytes in or out.
    #[inline]
    pub fn range(self, len: usize) -> Range {
        Range { offset: self.address.0, len: len.next_multiple_of(crate::device::ALIGNMENT) as u64 }
    }
}
