//! The vhost-user back end, which serves a disk to a VMM: the *front end* of the socket.
//!
//! A request touches only its queue's thread. `worker` takes it from a `virtqueue`, which is the
//! rings in guest memory, has `blk` check and run it, and puts it in the used ring.
//!
//! One more thread runs the protocol. `backend` accepts a front end and reads each `message`, and
//! `handler` applies it to the `session`. The session has a `vring` for each queue: what the front
//! end has said of the virtqueue, and its worker. `admission` decides whether the guest is served,
//! and `persist` records the connection for the next serving process.

mod admission;
mod backend;
mod client;
mod dirty_log;
#[cfg(feature = "test-hooks")]
pub mod fuzzing;
mod handler;
mod in_flight;
mod message;
mod persist;
mod session;
mod virtqueue;
mod vring;
mod worker;

pub use self::backend::{Backend, Socket};
pub use self::client::Client;
pub use self::persist::{LastProcess, PersistedConnection};
