//! A disk's bytes. It knows no virtio and no vendor API.
//!
//! `plain` stores them as they are. `packed` compresses them, and keeps the result in the pieces of
//! a plain volume. [`Volume`] and [`Io`] stand for either.

mod either;
mod image;
mod io;
mod loading;
mod packed;
mod plain;
mod range;

pub use self::either::Volume;
pub use self::image::{Image, Mark, is_zero};
pub use self::io::Io;
pub use self::packed::Compression;
pub use self::plain::{
    Blueprint, MIN_MEMORY_LIMIT, Placement, Report, Rule, Share, Usage, check_size,
};
pub use self::range::{Progress, Range};
