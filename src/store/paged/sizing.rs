//! How much memory a compressed disk may come to need.

use super::slot::{Class, SLAB};
use crate::device::block::PAGE;
use crate::store::linear::HeapLens;
use crate::text::size::{GIB, MIB};

/// The most pages of a write that succeed or fail together.
pub const MAX_WRITE_PAGES: usize = 1024;
/// Once this many pages wait for a compressor, writes wait too. At the GPU's pace that is 5 ms' worth.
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
pub fn overflow_for(held: u64) -> u64 {
    // The CPU and each GPU compress a little differently. And a full disk has filled the last slab of
    // every class, whereas those may now be almost empty, both at home and in the overflow.
    held / 8 + 2 * (Class::COUNT * SLAB) as u64
}

/// How long the heap's areas are. They take memory only as it is needed.
pub fn heap_lens(size: u64, memory_limit: Option<u64>) -> HeapLens {
    let unlimited = worst_case(size) + size.min(2 * (MAX_WAITING_PAGES * PAGE) as u64);
    let home = unlimited.min(memory_limit.unwrap_or(u64::MAX)).min(MAX_AREA);
    HeapLens {
        home,
        spill: (worst_case(size) + 2 * MIB).min(MAX_AREA),
        overflow: overflow_for(home),
    }
}
