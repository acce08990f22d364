//! What `status` reports.

pub use crate::server::status::*;
