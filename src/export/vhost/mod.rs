//! The vhost-user back end: the socket's protocol, the rings, and a thread for each.

mod admission;
mod backend;
mod chain;
mod client;
mod connection;
mod dirty_log;
#[cfg(feature = "test-hooks")]
pub mod fuzzing;
mod growth;
mod handler;
mod kept;
mod listener;
mod message;
mod ring;
mod session;
mod stop;
mod unshared;
mod vm_name;
mod vring;
mod wire;
mod worker;

pub use self::backend::{Backend, Socket};
pub use self::client::Client;
pub use self::kept::{LastProcess, PersistedConnection};
