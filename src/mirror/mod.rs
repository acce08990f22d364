//! Keeping a copy of a disk in another daemon, so that its guest can migrate there.
//!
//! The source notes which blocks the guest writes (`written`), and sends them over a pipe that its
//! client has made (`sending`). Whenever the guest's rings stand still it sends the rest, and then
//! a *seal* with their fingerprint. The destination (`receiving`) serves a guest only while its
//! last word was a seal, and only the guest with that fingerprint.
//!
//! A stream lasts only as long as both serving processes do, so nothing ever has to find its place
//! in one again. What outlives a kill or a broken pipe is the *transfer*: a random number that both
//! disks keep, and at the source the blocks that the destination has not confirmed. The next stream
//! starts with those, and a frame that was cut short is simply among them.

mod backlog;
mod blocks;
mod copy;
mod frames;
#[cfg(feature = "test-hooks")]
pub mod fuzzing;
mod messages;
mod mirroring;
mod pace;
mod pipe;
mod receiving;
mod sending;
mod standing;
mod tracker;
mod writer;
mod written;

pub use self::mirroring::{Mirroring, refuse};
pub use self::pipe::Pipe;
pub use self::standing::{Stage, Standing};
