//! A disk's bytes: a table from offsets to device memory. It knows no virtio and no vendor API.
//!
//! The disk is cut into *pieces* (`layout`), each of which is one allocation, its *backing*.
//! `tier` holds them. Queues read and write through `io`, without a lock. Each other file adds one
//! operation to [`Volume`], and writes down what a later process needs in `records`.

mod backing;
mod blueprint;
mod create;
mod descriptors;
mod format1;
mod gate;
mod image;
mod io;
mod layout;
mod mover;
mod placing;
mod records;
mod recovery;
mod relocate;
mod resize;
mod restore;
mod room;
mod table;
mod tails;
mod targets;
#[cfg(test)]
mod tests;
mod thin;
mod tier;
mod usage;
mod wipe;

pub use self::blueprint::{Blueprint, Share, check_size};
pub use self::image::{Image, NewImage};
pub use self::io::{Io, Progress, Range};
pub use self::records::Placement;
pub use self::table::{Report, Volume};
pub use self::targets::Rule;
pub use self::usage::Usage;
