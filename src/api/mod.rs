//! What the daemon's processes and its clients say to each other.
//!
//! A control client sends one line of JSON, and gets lines of progress and then one result.
//! `messages.rs` has those requests, and `link.rs` what the two processes tell each other.

mod connection;
pub mod link;
mod messages;
mod note;
mod settings;
pub mod status;

pub use self::connection::*;
pub use self::link::Restarted;
pub use self::messages::*;
pub use self::note::{Description, GuestNote};
pub use self::settings::{Changeable, DaemonRecord, DiskSpec, fixed_settings};
