//! Raw image files: saving a live disk to one, and loading one into a new disk.

mod formats;
mod load;
mod mark;
mod new_image;
mod save;
mod source;

pub use self::new_image::NewImage;
pub use self::source::Image;
