//! A disk's bytes. It knows no virtio and no vendor API.
//!
//! `plain` stores them as they are. `compressed` compresses them, and keeps the result in the pieces of
//! a plain volume. [`Volume`] and [`Io`] stand for either.

mod either;
mod io;
mod linear;
mod loading;
mod paged;
mod range;

pub use self::either::Volume as Store;
pub use self::io::Io;
pub use self::linear::{
    Blueprint, MIN_MEMORY_LIMIT, Placement, Report, Rule, Share, Usage, check_size,
};
pub use self::paged::Compression;
pub use self::range::{Progress, Range};
