//! Statuses and results as text.

mod benchmark;
mod device;
mod disk;
mod files;
mod text;

pub use self::benchmark::benchmark;
pub use self::device::home;
pub use self::disk::{
    client, compression, how_to_use, introduction, limits, list, reloaded, status,
};
pub use self::text::{count, duration, table};
