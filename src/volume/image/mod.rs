//! Raw image files: saving a live disk to one, and loading one into a new disk.

mod load;
mod save;

pub use self::load::image_size;
