//! Telling a back end's thread to end.

use std::sync::OnceLock;

use crate::sys::event::Event;

/// What becomes of the front end that is connected.
#[derive(Clone, Copy, PartialEq)]
pub enum Parting {
    HangUp,
    /// The connection stays open in the parent, for the next process.
    Reservation,
    /// The connection stays open in this process, and is served again or closed later.
    Pause,
}

pub struct Stop {
    asked: OnceLock<Parting>,
    /// It wakes the thread, which then looks whether to stop and what else has changed.
    pub event: Event,
}

impl Stop {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { asked: OnceLock::new(), event: Event::new()? })
    }

    pub fn ask(&self, parting: Parting) {
        let _ = self.asked.set(parting);
        self.event.signal();
    }

    pub fn asked(&self) -> Option<Parting> {
        self.asked.get().copied()
    }
}
