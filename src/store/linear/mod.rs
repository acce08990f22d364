//! A disk whose bytes are stored as they are: a table from offsets to device memory.
//!
//! The disk is cut into *pieces* (`layout`), each of which is one allocation, its *backing*.
//! `tier` holds them. Queues read and write through `io`, without a lock. Each other file adds one
//! operation to [`PlainVolume`], and writes down what a later process needs in `records`.

mod backing;
mod blueprint;
mod create;
mod descriptors;
mod encryption;
mod format1;
mod gate;
mod heap;
mod heap_io;
mod io;
mod layout;
mod load;
mod mover;
mod placing;
mod records;
mod recovery;
mod relocate;
mod reservations;
mod resize;
mod restore;
mod room;
mod save;
mod stale_copies;
mod table;
mod tails;
mod targets;
#[cfg(test)]
mod tests;
mod thin;
mod tier;
mod usage;
mod wipe;

pub use self::blueprint::{Blueprint, MIN_MEMORY_LIMIT, Share, check_size};
pub use self::heap::{Area, Heap, HeapAddress, HeapLens, HeapPiece, Origins};
pub use self::heap_io::HeapIo;
pub use self::io::PlainIo;
pub use self::records::Placement;
pub use self::relocate::Relocation;
pub use self::resize::{check_growth, check_higher_limit};
pub use self::table::{Maintenance, PlainVolume, Report};
pub use self::targets::Rule;
pub use self::usage::Usage;
