//! Sizes, paths and log messages, as people write and read them.

pub mod amount;
pub mod quote;
pub mod size;
pub mod throttled_log;
