//! Read-copy-update for memory that devices may still be copying.
//!
//! The code is in `rcu.rs`, which takes its atomics and locks from `sync`. That lets
//! [`loom_model`] compile the same file against loom's.

#[cfg(test)]
pub mod loom_model;
mod rcu;

pub use rcu::{Grace, Rcu, Reader, Retired};

mod sync {
    pub use std::sync::atomic::{AtomicPtr, AtomicU64, fence};

    pub use parking_lot::Mutex;

    /// Polls until other threads have made `done` true.
    pub fn wait_until(done: impl Fn() -> bool) {
        let began = crate::sys::now_ns();
        while !done() {
            crate::transfer::timing::back_off(crate::sys::now_ns() - began);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    #[should_panic = "read by two disks"]
    fn an_entry_refuses_the_reader_of_another_grace() {
        let entry = Rcu::<u8>::default();
        entry.get(&Grace::new().reader());
        entry.get(&Grace::new().reader());
    }

    #[test]
    #[should_panic = "another disk's grace"]
    fn an_entry_is_not_reclaimed_by_a_grace_that_would_not_wait_for_its_readers() {
        let entry = Rcu::default();
        let grace = Grace::new();
        grace.reclaim([entry.replace(Some(Arc::new(1)))]);
        entry.get(&grace.reader());
        Grace::new().reclaim([entry.replace(None)]);
    }
}
