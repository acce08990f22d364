//! The two processes of the daemon.
//!
//! The one that the user starts (`supervisor`) loads no GPU driver and holds everything that must
//! survive. Its child, the serving process (all the rest), does the work. They talk by `link`.

mod commands;
mod contents;
pub mod control;
mod faults;
pub mod life;
mod link;
mod metrics;
mod orders;
mod records;
mod restart;
mod served;
mod server;
pub mod startup;
pub mod status;
pub mod supervisor;

pub use served::Served;
