//! Raw image files: saving a live disk to one, and loading one into a new disk.

mod formats;
mod load;
mod mark;
mod save;
mod source;

pub use self::source::Image;
