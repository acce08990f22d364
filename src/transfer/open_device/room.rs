//! A device's free memory for `status`, which must answer even while the driver does not.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::channel;
use std::time::Duration;

use parking_lot::Mutex;

/// How long a fresh figure is waited for before the last one is given.
const WAIT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Room {
    /// The driver has never answered in time.
    #[default]
    Unanswered,
    /// The driver does not tell.
    Unknown,
    Free(u64),
}

#[derive(Default)]
pub struct RoomGauge {
    last: Mutex<Room>,
    is_asking: AtomicBool,
}

impl RoomGauge {
    /// Runs `ask` on another thread, unless an earlier question is still unanswered.
    pub fn read(self: &Arc<Self>, ask: impl FnOnce() -> Option<u64> + Send + 'static) -> Room {
        if !self.is_asking.swap(true, Acquire) {
            let (answered, wait) = channel();
            let gauge = self.clone();
            let started = crate::sys::spawn("room", move || {
                let room = ask().map_or(Room::Unknown, Room::Free);
                *gauge.last.lock() = room;
                gauge.is_asking.store(false, Release);
                let _ = answered.send(());
            });
            match started {
                Ok(_) => _ = wait.recv_timeout(WAIT),
                Err(_) => self.is_asking.store(false, Release),
            }
        }
        self.last()
    }

    pub fn last(&self) -> Room {
        *self.last.lock()
    }
}
