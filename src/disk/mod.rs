//! A disk that knows no front end: its volume, limits and counts, who is using it, and whose data
//! is on it.
//!
//! A front end takes a [`Attachment`], shows what it knows of its guest, and is told whether to serve.

mod attachment;
mod custody;
mod destroying;
mod fingerprint;
mod guest;
mod instance;
mod keeping;
mod limiter;
mod marks;
mod occupancy;
pub mod ownership;
mod pace;
mod poll;
mod receiving;
mod requests;
mod sending;
mod settings;
mod stats;
mod unreported;

pub use self::attachment::Attachment;
pub use self::custody::GuestState;
pub use self::destroying::{DataNeeded, Force};
pub use self::fingerprint::{Fingerprint, RingDigest};
pub use self::guest::{Evidence, FileIdentity, Process, RingPlace};
pub use self::instance::Disk;
pub use self::keeping::Claims;
pub use self::limiter::Limits;
pub use self::marks::{Mark, delete_marks_of_ended_guests};
pub use self::occupancy::Occupied;
pub use self::ownership::{Action, ImageGuest, Refusal, Reservation, Transfer, Verdict};
pub use self::pace::{NAP_NS, Pace, Pause, move_to_cpus};
pub use self::poll::Poll;
pub use self::receiving::Receiving;
pub use self::requests::{BATCH, BATCH_JOBS, MAX_IN_FLIGHT, Requests};
pub use self::sending::{Sending, WriteObserver};
pub use self::settings::Settings;
pub use self::stats::{Operation, QueueStats};
