//! The gate that every write to a piece passes.
//!
//! The code is in `write_gate.rs`, which takes its atomics and grace periods from `sync`. That lets
//! `loom_model` compile the same file against loom's.

#[cfg(test)]
mod loom_model;
mod write_gate;

pub use self::write_gate::{Frozen, Tracked, WriteGate};

mod sync {
    pub use std::sync::atomic::{AtomicBool, AtomicU64};

    pub use crate::transfer::Grace;
}
