//! The parent: the process that the user starts. It keeps a serving process running.
//!
//! All that the parent knows is in its records, of which systemd or a standby process has a backup.
//! So it can be killed or replaced at any instant, and the next parent adopts the serving process.
//! Read `main_loop.rs` first.

mod backup;
mod binary;
mod holder;
mod intake;
mod main_loop;
mod record_table;
mod restart;
mod serving_process;
mod settings;
mod start;

pub use self::backup::is_held_descriptor;
pub use self::binary::Inheritance;
pub use self::holder::run_standby;
pub use self::main_loop::Callbacks;
pub use self::settings::Launch;
pub use self::start::{Parent, Sockets, resume};
