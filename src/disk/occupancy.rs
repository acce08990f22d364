//! One user of a disk at a time: a front end, or a command that must have none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// A lock whose guard may move between threads, as a connection does.
#[derive(Default)]
pub struct Occupancy {
    taken: Mutex<bool>,
    freed: Condvar,
}

/// Keeps every other user out until it is dropped.
pub struct Occupied(Arc<Occupancy>);

impl Occupancy {
    pub fn is_taken(&self) -> bool {
        *self.taken.lock()
    }

    /// `None` if the present user has not left within `patience`.
    pub fn take(self: &Arc<Self>, patience: Duration) -> Option<Occupied> {
        let mut taken = self.taken.lock();
        self.freed.wait_while_until(&mut taken, |taken| *taken, Instant::now() + patience);
        if *taken {
            return None;
        }
        *taken = true;
        Some(Occupied(self.clone()))
    }
}

impl Occupied {
    /// Never lets another user in, not even one that is waiting already.
    pub fn for_good(self) {
        std::mem::forget(self);
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        *self.0.taken.lock() = false;
        self.0.freed.notify_all();
    }
}
