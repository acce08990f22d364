//! The ownership as a disk's threads share it, and as it is persisted.

use std::ops::Deref;
use std::path::PathBuf;

use anyhow::Result;

use super::rules::Circumstances;
use super::state::{Event, Ownership};
use crate::disk::guest::{DependentGuest, Fingerprint};
use crate::records::RecordStore;
use crate::text::throttled_log::warn_throttled;

/// What the ownership lock guards. It must stay locked from a decision to the event that follows.
/// The state is read through `Deref`, and changed only by [`Self::apply`].
pub struct LiveOwnership {
    state: Ownership,
    pub now: Circumstances,
    /// The disk's socket, if it has a guest file.
    pub socket: Option<PathBuf>,
    /// Counts the events after which the contents may change: joins, wipes and incoming mirrors.
    generation: u64,
    record_store: RecordStore,
}

impl Deref for LiveOwnership {
    type Target = Ownership;

    fn deref(&self) -> &Ownership {
        &self.state
    }
}

impl LiveOwnership {
    pub fn new(state: Ownership, now: Circumstances, record_store: RecordStore) -> Self {
        Self { state, now, socket: None, generation: 0, record_store }
    }

    /// Moves the state machine on. The new state takes effect only once it is persisted.
    pub fn apply(&mut self, event: Event<'_>) -> Result<()> {
        let next = self.state.after(event);
        if next != self.state {
            self.record_store.persist(&next, None)?;
            let previous = std::mem::replace(&mut self.state, next);
            if self.dependent_guest() != previous.dependent_guest() {
                self.write_guest_file();
            }
            if matches!(event, Event::Joins(_) | Event::WipeBegins | Event::Receives(_)) {
                self.generation += 1;
            }
        }
        Ok(())
    }

    pub fn write_guest_file(&self) {
        if let Some(socket) = &self.socket
            && let Err(error) = DependentGuest::write(socket, self.dependent_guest())
        {
            warn_throttled!(
                "cannot note which guest uses the disk, so after a new start that guest may be \
                 mistaken for another: {error:#}"
            );
        }
    }

    pub fn presence(&self) -> Presence {
        Presence {
            has_left: !self.is_running(self.now),
            stopped_at: self.fingerprint(),
            has_private_data: self.has_private_data(self.now.privacy),
            generation: self.generation,
        }
    }
}

/// Where the guest is at one moment. If two of these are equal, and the guest has stopped or left,
/// then neither the guest nor a wipe has changed the contents between the two moments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Presence {
    /// This is also true if there never was a guest.
    pub has_left: bool,
    /// Where the guest's rings stand, unless they are running or nobody saw them stop.
    pub stopped_at: Option<Fingerprint>,
    pub has_private_data: bool,
    pub generation: u64,
}
