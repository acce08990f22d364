//! A disk's bytes. It knows no virtio and no vendor API.

mod image;
mod plain;
mod range;

pub use self::image::{Image, NewImage, is_zero};
pub use self::plain::{
    Blueprint, Placement, PlainIo as Io, PlainVolume as Volume, Report, Rule, Share, Usage,
    check_size,
};
pub use self::range::{Progress, Range};
