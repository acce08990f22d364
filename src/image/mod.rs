//! Raw image files, which a disk is saved to and loaded from.

mod formats;
mod mark;
mod partitions;
mod source;
mod sparse;

pub use self::mark::Mark;
pub use self::source::Image;
pub use self::sparse::{check_new, is_zero, write_sparsely};
