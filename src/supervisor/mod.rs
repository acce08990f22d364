//! The process that the user starts. It keeps a serving process running, and replaces it.
//!
//! Its main thread only reacts to events, and never waits for a child, a client or the log. An
//! order stays with it until a child has read it, so none is lost when a child is slow or dies.
//!
//! All that it knows is in its store, of which systemd or a standby has a backup. So it can be
//! killed or replaced at any instant, and the next parent adopts its child.

mod access;
mod backup;
mod binary;
mod child;
mod commands;
mod event;
mod holder;
mod intake;
mod restart;
mod settings;
pub mod standby;
mod start;
mod state;
mod store;
mod succession;

pub use self::backup::is_ours as is_held_descriptor;
pub use self::settings::Launch;
pub use self::start::{Callbacks, Parent, Sockets, resume};
pub use self::succession::Inheritance;
