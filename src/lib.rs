//! A vhost-user-blk back end whose disk lives in GPU memory.
//!
//! ```
//! # let folder = tempfile::tempdir()?;
//! # let socket = folder.path().join("disk.sock");
//! let disk = vhost_user_vram::Disk::builder(&socket).size(64 << 20).device("ram").start()?;
//! assert_eq!(disk.size(), 64 << 20);
//! // Front ends can connect to `socket` until the disk is dropped, which wipes it.
//! drop(disk);
//! assert!(!socket.exists());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Disk`] lives in the calling process and ends with it. Surviving crashes, the control socket
//! and confinement belong to the `vhost-user-vram` command. Messages go to the `log` crate.

// Without the command, what only the daemon uses is left for the linker to drop.
#![cfg_attr(not(feature = "command"), allow(unused, irrefutable_let_patterns))]

mod api;
#[cfg(feature = "command")]
mod cli;
mod config;
mod device;
mod disk;
mod export;
mod image;
mod library;
mod mirror;
mod records;
mod server;
mod sharing;
mod store;
mod supervisor;
mod sys;
mod text;
mod transfer;
mod upgrade;

/// The `main` of the `vhost-user-vram` command. No part of the library's interface.
#[cfg(feature = "command")]
#[doc(hidden)]
pub use cli::run_command_line;
pub use library::{Builder, Disk, Error};

/// The targets of `fuzz/`. No part of the library's interface.
#[cfg(feature = "test-hooks")]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::export::vhost::fuzzing::*;
    pub use crate::mirror::fuzzing::stream;
}
