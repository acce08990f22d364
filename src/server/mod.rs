//! The serving process: the supervisor's child, which loads the GPU drivers and serves the disks.
//!
//! `startup` makes the disks or takes them over, and `orders` is the main loop, which runs
//! `commands`. All share the `Server` in `state`, which has a `ServedDisk` for each disk. The
//! process ends in `detach`, which leaves the disks to the next process, or in `stopping`.

pub mod broker;
mod commands;
mod detach;
mod faults;
mod host_files;
mod housekeeping;
mod loading;
mod membership;
mod metrics;
mod opening;
mod orders;
mod own_disks;
mod park_requests;
mod parking;
mod reload;
mod saving;
mod served;
#[cfg(feature = "command")]
pub mod startup;
mod state;
mod status;
mod stopping;
pub mod stow;
mod watcher;

pub use self::opening::{OpenedImage, is_foreign_qcow2};
pub use self::saving::Replacement;
pub use self::served::{Resources, ServedDisk, Start};
