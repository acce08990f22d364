//! A store's device memory, whichever layout it has: allocation, moves, spill, the memory limit,
//! preallocation and reset markers.
//!
//! Memory comes in *pieces* of 4 to 32 MiB, each of which is one allocation. A linear store asks
//! [`Pieces`] for the piece that an offset falls in. A paged store asks the [`Heap`] for any piece.
//! Either way, memory is taken in `Pieces::grow`, moved in `move_piece` and given back in
//! `Pieces::free`. Read `layout.rs` first, and then `table.rs`.

mod config;
mod copying;
mod descriptors;
mod gate;
mod growth;
mod heap;
mod heat;
mod io;
mod layout;
mod memory;
mod moves;
mod records;
mod restore;
mod table;
mod targets;

pub use self::config::{
    MIN_MEMORY_LIMIT, SMALLEST_PIECE, Share, StoreConfig, check_size, divide, piece_size,
};
pub use self::copying::{Goal, Move, move_piece};
pub use self::descriptors::{PersistedDescriptor, spare_descriptors};
pub use self::gate::{Frozen, WriteGate};
pub use self::heap::{Area, Heap, HeapLens, HeapPiece};
pub use self::io::PieceIo;
pub use self::layout::Address;
pub use self::memory::{DisplacedPage, Location, PieceMemory};
pub use self::moves::{Relocation, Rule, check_relocation, move_chosen, relocate, retarget};
pub use self::records::{
    Evidence, Marker, PieceRecord, Placement, SectionRecord, SectionRole, StoreRecord,
};
pub use self::restore::{Inspect, restore};
pub use self::table::{
    ContentsLock, LivePiece, Maintenance, NO_REPORT, Origins, Pieces, Report, Usage,
};
