//! A disk, however it is exported: its store, limits and counts, who is using it, and whose data is
//! on it. `ownership/rules.rs` says when a disk may be wiped.
//!
//! An export takes an [`Attachment`], shows what it knows of its guest, and is told whether to
//! serve. Each of its queues then runs [`Requests`].

mod accounting;
mod attachment;
mod guest;
mod idle;
mod instance;
mod migration;
mod ownership;
mod requests;
mod settings;

pub use self::accounting::{Limits, Operation, QueueStats};
pub use self::attachment::Attachment;
pub use self::guest::{
    DependentGuest, FileIdentity, Fingerprint, ObservedGuest, Process, RingDigest, RingPlace,
};
pub use self::idle::{IdlePolicy, NAP_NS, Pause, move_to_cpus};
pub use self::instance::{Disk, ExclusiveAccess, OwnershipStatus, WriteObserver};
pub use self::migration::{Receiving, Sending};
#[cfg(test)]
pub use self::ownership::tests as ownership_tests;
pub use self::ownership::{
    Action, DataNeeded, Force, ImageGuest, IncomingMirror, Presence, Refusal, Reservation, Verdict,
};
pub use self::requests::{BATCH, BATCH_JOBS, MAX_IN_FLIGHT, Requests};
pub use self::settings::{Poll, Settings};
