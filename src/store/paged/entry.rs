//! A page's word in the table, and the slot that it points to. Later releases must read this
//! layout.
//!
//! | Bits 63 and 62 | Kind | The bits below, from the lowest |
//! |---|---|---|
//! | 0 | No slot | Bits 61 and 60: 0 absent, 1 repeated (32: the value), 2 patterned, 3 buffered (16: the index) |
//! | 1 | Uncompressed | 30: the address in pages |
//! | 2 | Compressed | 36: the address in grains; 12: the length; 7: the slot's class; 1: whether it is zstd's |
//! | 3 | Incompressible | 30: the address in pages; 32: the checksum |

use super::zstd_block;
use crate::device::Compressed;
use crate::device::block::{self, PAGE};
use crate::store::pieces::Address;
use crate::store::request::Range;

/// Every slot's size is a multiple of this. Rounding up to it wastes about 2% of typical blocks.
pub const GRAIN: usize = 64;
/// Larger slabs would waste less at their ends, but each size of slot has one that is partly empty.
pub const SLAB: usize = 64 << 10;

/// A size of slot, in grains.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub struct SizeClass(pub u8);

impl SizeClass {
    /// For uncompressed pages, and for those that do not shrink.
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

    #[inline]
    pub fn slots_in_a_slab(self) -> usize {
        SLAB / self.len()
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=Self::WHOLE_PAGE.0).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub address: Address,
    pub class: SizeClass,
}

impl Slot {
    /// What a device copies to move a block of `len` bytes in or out.
    #[inline]
    pub fn range(self, len: usize) -> Range {
        Range { offset: self.address.0, len: len.next_multiple_of(crate::device::ALIGNMENT) as u64 }
    }
}

/// A page's position on the disk, in pages. It is also the salt of its checksum.
pub type PageNumber = u32;

/// The page that has the byte at `offset` of the disk.
#[inline]
pub fn page_at(offset: u64) -> PageNumber {
    (offset / PAGE as u64) as PageNumber
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    /// Only the file below has the page: a base image, or the file that a cache is for. In a store
    /// with no file below, this word stands for `Zeros`.
    Absent,
    /// Over a file, it is stored as a repeated 0.
    Zeros,
    /// These four bytes all over.
    Repeated(u32),
    /// Eight bytes all over. They do not fit in here, so the table keeps them beside the entry.
    Patterned,
    /// As it was written, in this buffer of the table's file.
    Buffered(u16),
    /// As it was written, with no checksum. If the store compresses, a compressor will get to it.
    Uncompressed(Slot),
    /// A block of `len` bytes. On a full disk its slot may be larger than it needs.
    Compressed { slot: Slot, len: u16, is_zstd: bool },
    /// As it was written, since it does not shrink.
    Incompressible { slot: Slot, check: u32 },
}

#[inline]
fn bits(word: u64, lowest: u32, count: u32) -> u64 {
    (word >> lowest) & ((1 << count) - 1)
}

impl Entry {
    #[inline]
    pub fn from_word(word: u64) -> Self {
        let whole_page = || Slot {
            address: Address(bits(word, 0, 30) * PAGE as u64),
            class: SizeClass::WHOLE_PAGE,
        };
        match (bits(word, 62, 2), bits(word, 60, 2)) {
            (0, 0) => Self::Absent,
            (0, 1) if word as u32 == 0 => Self::Zeros,
            (0, 1) => Self::Repeated(word as u32),
            (0, 2) => Self::Patterned,
            (0, _) => Self::Buffered(word as u16),
            (1, _) => Self::Uncompressed(whole_page()),
            (2, _) => {
                let address = Address(bits(word, 0, 36) * GRAIN as u64);
                let slot = Slot { address, class: SizeClass(bits(word, 48, 7) as u8) };
                let (len, is_zstd) = (bits(word, 36, 12) as u16, bits(word, 55, 1) == 1);
                Self::Compressed { slot, len, is_zstd }
            }
            _ => Self::Incompressible { slot: whole_page(), check: bits(word, 30, 32) as u32 },
        }
    }

    #[inline]
    pub fn to_word(self) -> u64 {
        match self {
            Self::Absent => 0,
            Self::Zeros => 1 << 60,
            Self::Repeated(value) => 1 << 60 | u64::from(value),
            Self::Patterned => 2 << 60,
            Self::Buffered(index) => 3 << 60 | u64::from(index),
            Self::Uncompressed(slot) => 1 << 62 | (slot.address.0 / PAGE as u64),
            Self::Compressed { slot, len, is_zstd } => {
                let grain = slot.address.0 / GRAIN as u64;
                let class = u64::from(slot.class.0);
                2 << 62 | u64::from(is_zstd) << 55 | class << 48 | u64::from(len) << 36 | grain
            }
            Self::Incompressible { slot, check } => {
                3 << 62 | u64::from(check) << 30 | (slot.address.0 / PAGE as u64)
            }
        }
    }

    /// For a page that is `word` all over.
    pub fn filled(word: u64) -> Self {
        match word {
            0 => Self::Zeros,
            _ if word.rotate_left(32) == word => Self::Repeated(word as u32),
            _ => Self::Patterned,
        }
    }

    /// For a page that has been compressed, and whose bytes, if it has any, are in `slot`.
    #[inline]
    pub fn of(compressed: Compressed, slot: Slot) -> Self {
        match compressed {
            Compressed::Filled(word) => Self::filled(word),
            Compressed::Block { len } => Self::Compressed { slot, len: len as u16, is_zstd: false },
            Compressed::Incompressible { check } => Self::Incompressible { slot, check },
        }
    }

    #[inline]
    pub fn slot(self) -> Option<Slot> {
        match self {
            Self::Uncompressed(slot) | Self::Incompressible { slot, .. } => Some(slot),
            Self::Compressed { slot, .. } => Some(slot),
            _ => None,
        }
    }

    /// How many bytes of its slot it uses.
    #[inline]
    pub fn stored_len(self) -> usize {
        match self {
            Self::Compressed { len, .. } => len.into(),
            Self::Uncompressed(_) | Self::Incompressible { .. } => PAGE,
            _ => 0,
        }
    }

    /// What `block::decompress` checks this page's bytes against.
    #[inline]
    pub fn key(self, page: PageNumber) -> u32 {
        if let Self::Incompressible { check, .. } = self { check ^ page } else { page }
    }

    #[inline]
    pub fn is_zstd(self) -> bool {
        matches!(self, Self::Compressed { is_zstd: true, .. })
    }

    /// Restores a compressed or raw page from the start of its slot, and says whether it is intact.
    /// It spoils `stored`.
    pub fn decompress(
        self,
        page: PageNumber,
        stored: &mut [u8; PAGE],
        bytes: &mut [u8; PAGE],
    ) -> bool {
        let stored = &mut stored[..self.stored_len()];
        if self.is_zstd() {
            zstd_block::decompress(stored, page, bytes)
        } else {
            block::decompress(stored, self.key(page), bytes)
        }
    }

    /// The piece that holds the page, if only its reset marker can tell that the page is intact.
    pub fn unchecked_piece(self) -> Option<usize> {
        if let Self::Uncompressed(slot) = self { Some(slot.address.piece()) } else { None }
    }

    /// The same page, after its bytes were copied to `slot`.
    pub fn moved_to(self, slot: Slot) -> Self {
        match self {
            Self::Uncompressed(_) => Self::Uncompressed(slot),
            Self::Compressed { len, is_zstd, .. } => Self::Compressed { slot, len, is_zstd },
            Self::Incompressible { check, .. } => Self::Incompressible { slot, check },
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_keeps_its_stored_form_even_at_the_heaps_end() {
        let slot = |address, class| Slot { address: Address(address), class: SizeClass(class) };
        let last_page = slot((1 << 42) - 4096, 64);
        for (entry, word) in [
            (Entry::Absent, 0),
            (Entry::Zeros, 0x1000_0000_0000_0000),
            (Entry::Repeated(0xdead_beef), 0x1000_0000_dead_beef),
            (Entry::Patterned, 0x2000_0000_0000_0000),
            (Entry::Buffered(2047), 0x3000_0000_0000_07ff),
            (Entry::Uncompressed(last_page), 0x4000_0000_3fff_ffff),
            (
                Entry::Compressed { slot: slot((1 << 42) - 64, 1), len: 21, is_zstd: false },
                0x8001_015f_ffff_ffff,
            ),
            (
                Entry::Compressed { slot: slot(0, 64), len: 3840, is_zstd: true },
                0x80c0_f000_0000_0000,
            ),
            (Entry::Incompressible { slot: last_page, check: u32::MAX }, u64::MAX),
            (Entry::Incompressible { slot: slot(4096, 64), check: 1 }, 0xc000_0000_4000_0001),
        ] {
            assert_eq!((entry.to_word(), Entry::from_word(word)), (word, entry));
        }
    }
}
