//! The two processes of the daemon.
//!
//! The one that the user starts (`supervisor`) loads no GPU driver and holds everything that must
//! survive. Its child, the serving process (all the rest), does the work. They talk by `link`.

mod adding;
pub mod broker;
mod commands;
pub mod confinement;
pub mod contents;
mod device_nodes;
mod ending;
mod faults;
mod front_end;
mod hand_over;
mod holds;
mod host_disks;
mod housekeeping;
mod leftover_jobs;
pub mod life;
mod metrics;
mod mirroring;
mod orders;
mod own_storage;
mod parking;
pub mod records;
mod reload;
mod relocation;
mod restart;
mod served;
mod server;
pub mod startup;
pub mod status;
mod stopping;
pub mod stow;

pub use contents::files::Replacement;
pub use contents::{GuestNote, Start};
pub use served::{Audience, ServedDisk};
