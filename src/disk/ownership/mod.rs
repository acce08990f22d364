//! Whose data is on a disk: a state machine with no side effects.
//!
//! The rule is that a running guest is served only by the contents that it last saw. The disk
//! therefore lists the guests for which that holds. A write strikes every other guest off the list,
//! and a wipe strikes off all. A guest that is not listed may start afresh, but not carry on.
//!
//! While a guest is being served, it is known by its process and its memory. Once its rings have
//! stopped, it may be saved, moved or rewound, and so it is known by its fingerprint instead.
//! Contents that come from an image or a mirror bring such a fingerprint with them.
//!
//! `state.rs` has the states, their diagrams and every transition. `rules.rs` decides when a disk
//! may be wiped, and `verdict.rs` whether it may serve a guest.

mod lock;
mod rules;
mod state;
#[cfg(test)]
pub mod tests;
mod verdict;

pub use self::lock::{LiveOwnership, Presence};
pub use self::rules::{Action, Circumstances, DataNeeded, Force, Need, Objection, Privacy};
pub use self::state::{Contents, Event, ImageGuest, IncomingMirror, Reservation};
pub use self::verdict::{Refusal, Verdict};
