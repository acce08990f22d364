//! Copies of a file's pages in device memory, for `--backing` and `--base`.
//!
//! A cache is a paged store's table and heap, in which an absent page is a miss. It holds nothing
//! that the file lacks. So no piece of it is recorded or moved: a crash, a reset or a card that is
//! wanted only empties it.
//!
//! - `io` is a queue's side. It serves hits, and gives the rest to helper threads.
//! - `file` is what the helpers do for one disk: reading, writing through and flushing.
//! - `filler` is the one thread that enters pages, and `eviction` chooses those that make room.
//! - `writes` keeps a page that was read before a write from being entered after it.

mod eviction;
mod file;
mod filler;
mod io;
mod pages;
mod writes;

pub use self::file::{BasePart, CacheStatus, CachedFile, HostFile};
pub use self::io::CachedIo;
pub use self::pages::Cache;
