//! The two processes of the daemon.
//!
//! The one that the user starts (`supervisor`, `store`) loads no GPU driver and holds everything
//! that must survive. Its child (`server`, `commands`, `served`) does the work. They talk by `link`.

mod commands;
mod contents;
pub mod control;
mod faults;
mod link;
mod metrics;
mod served;
pub mod server;
pub mod status;
mod store;
pub mod supervisor;

pub use served::Served;
