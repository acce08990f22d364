//! Keeping a copy of a disk in another daemon, so that its guest can migrate there.
//!
//! The source notes which blocks the guest writes (`tracker`), and sends them over a pipe that its
//! client has made (`sending`). Whenever the guest's rings stand still it sends the rest, and then
//! a commit with their fingerprint. The destination (`receiving`) serves a guest only if no block
//! has come since a commit, and only the guest with that fingerprint.
//!
//! A *stream* lasts only as long as both serving processes do, and is never resumed. What outlives
//! a kill or a broken pipe is the *mirror*: a random id that both disks keep, and at the source the
//! blocks that the destination has not confirmed. The next stream starts with those blocks, and a
//! frame that was cut short is simply among them.

mod copy;
#[cfg(feature = "test-hooks")]
pub mod fuzzing;
mod mirroring;
mod pipe;
mod protocol;
mod receiving;
mod sending;
mod status;
mod throttle;
mod tracker;

pub use self::mirroring::Mirroring;
pub use self::pipe::Pipe;
pub use self::status::{MirrorStatus, Stage};
