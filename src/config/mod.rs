//! Settings. One definition serves the flags, the config file and the control protocol.

mod advice;
mod daemon;
mod disk;
mod file;
mod host;
pub mod lenient;

pub use self::daemon::{Config, Defaults, Seccomp};
pub use self::disk::{DiskConfig, PinMode, fit_for_name, is_marked_as_swap};
#[cfg(feature = "command")]
pub use self::file::read_toml;
