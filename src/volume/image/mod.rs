//! Raw image files, which a disk is saved to and loaded from.

mod formats;
mod mark;
mod new_image;
mod source;
mod sparse;

pub use self::new_image::NewImage;
pub use self::source::Image;
pub use self::sparse::{check_new, is_zero, write_sparsely};
