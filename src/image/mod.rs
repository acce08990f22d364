//! Raw image files, which a disk is saved to and loaded from. Read `copy.rs` first.

mod copy;
mod formats;
mod mark;
mod source;

pub use self::copy::{load, save};
pub use self::mark::Mark;
pub use self::source::Image;
