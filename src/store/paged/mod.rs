//! A disk whose pages are stored compressed.
//!
//! The *table* has one word for each page, which says what the page is and where. Device memory
//! is a *heap* of pieces, cut into *slabs*, and each slab into *slots* of one size.
//!
//! 1. A write *lands* as it is in a free slot, and its entry then points there (`writing`).
//! 2. A *compressor* later compresses it into a smaller slot, unless it was overwritten (`compressor`).
//! 3. A slot that no entry points to is free again after a grace period (`backlog`).
//! 4. The *keeper* empties sparse pieces and returns them (`compaction`), and takes over the
//!    writes that find no room to land (`tight`).
//!
//! No slot that an entry points to is ever written, and an entry changes in one atomic step. So
//! every instant is a valid state to be killed in. The parent holds the table, and the next
//! process works out from it which slots are free.

mod backlog;
mod compaction;
mod compressor;
mod copier;
mod entry;
mod excess;
mod fetch_buffers;
mod image;
mod io;
mod keeper;
mod reading;
mod sizing;
mod slabs;
mod slot;
mod space;
mod store;
mod table;
mod tasks;
mod tight;
mod volume;
mod writing;

pub use self::io::CompressedIo;
pub use self::volume::{CompressedVolume, Compression};
