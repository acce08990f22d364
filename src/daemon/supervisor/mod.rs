//! The process that the user starts. It keeps a serving process running, and replaces it.
//!
//! Its main thread only reacts to events, and never waits for a child, a client or the log. An
//! order stays with it until a child has read it, so none is lost when a child is slow or dies.

mod access;
mod binary;
mod child;
mod commands;
mod event;
mod restart;
mod start;
mod state;
mod store;

pub use self::start::{Launch, run};
