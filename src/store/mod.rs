//! A disk's bytes. It knows no virtio and no vendor API.
//!
//! A store keeps its data in `pieces`, in a `linear` or a `paged` layout, or else in a backing
//! file. That file, and the base under a paged store, are read through a `cache`. [`Store`], [`Io`]
//! and a `snapshot` stand for all of these, so little above knows which a disk has.
//! To follow a request, start at `io.rs`. To see how a store is made, start at `instance.rs`.

mod cache;
mod helpers;
mod instance;
mod io;
mod linear;
mod paged;
pub mod pieces;
mod request;
mod snapshot;
mod source;
#[cfg(test)]
pub mod tests;

pub use self::cache::{BasePart, Cache, CacheStatus, HostFile};
pub use self::instance::{Leftovers, Store};
pub use self::io::Io;
pub use self::paged::Compression;
pub use self::pieces::{
    LivePiece, MIN_MEMORY_LIMIT, NO_REPORT, Placement, Report, Rule, Share, StoreConfig, Usage,
    check_size,
};
pub use self::request::{AsyncIo, Progress, Range, is_zero};
pub use self::source::Source;
