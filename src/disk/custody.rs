//! The ownership of a disk's contents as its threads share it, and as it is kept on record.

use std::path::PathBuf;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};

use super::fingerprint::Fingerprint;
use super::guest::Evidence;
use super::marks::Mark;
use super::ownership::{Action, Circumstances, Event, Objection, Ownership, Privacy, Verdict};
use super::settings::Settings;
use crate::records::RecordStore;
use crate::text::throttled_log::warn_throttled;

/// Where the guest is that the contents belong to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GuestState {
    /// It may change the contents at any moment.
    Running,
    /// It is paused, or is about to leave.
    Stopped(Fingerprint),
    /// There is no fingerprint if there never was a guest, or if nobody saw its rings stop.
    Left(Option<Fingerprint>),
}

impl GuestState {
    /// Where its rings stand, unless it is running or nobody saw them stop.
    pub fn stopped_at(self) -> Option<Fingerprint> {
        match self {
            Self::Running => None,
            Self::Stopped(fingerprint) => Some(fingerprint),
            Self::Left(fingerprint) => fingerprint,
        }
    }
}

/// If two of these are equal, and the guest is not running, then neither it nor a wipe has changed
/// the contents between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Presence {
    pub guest: GuestState,
    pub(super) has_private_data: bool,
    changes: u64,
}

impl Presence {
    /// The guest's fingerprint, if the contents have stood still from `earlier` until this.
    pub(super) fn at_rest_since(self, earlier: Self) -> Option<Fingerprint> {
        if self.changes == earlier.changes { earlier.guest.stopped_at() } else { None }
    }
}

pub struct Custody(Mutex<State>);

/// A decision and the event that follows from it must be made under one lock.
pub struct State {
    ownership: Ownership,
    /// As the disk's settings give it.
    pub privacy: Privacy,
    is_read_only: bool,
    is_saved_on_exit: bool,
    /// The front end of the guest that joined last is connected.
    pub is_connected: bool,
    pub has_sender: bool,
    pub has_receiver: bool,
    /// The disk's socket, if its guest is marked for the next daemon.
    pub marked_at: Option<PathBuf>,
    changes: u64,
    record_store: RecordStore,
}

impl Custody {
    pub fn new(ownership: Ownership, settings: &Settings, record_store: RecordStore) -> Self {
        Self(Mutex::new(State {
            ownership,
            privacy: settings.privacy(),
            is_read_only: settings.read_only,
            is_saved_on_exit: settings.is_saved_on_exit,
            is_connected: false,
            has_sender: false,
            has_receiver: false,
            marked_at: None,
            changes: 0,
            record_store,
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    pub fn ownership(&self) -> &Ownership {
        &self.ownership
    }

    pub fn circumstances(&self) -> Circumstances {
        Circumstances {
            privacy: self.privacy,
            is_read_only: self.is_read_only,
            is_saved_on_exit: self.is_saved_on_exit,
            is_connected: self.is_connected,
            is_running: self.is_running(),
            has_sender: self.has_sender,
            has_receiver: self.has_receiver,
        }
    }

    /// A guest that has lost its connection may come back for as long as its process lives.
    fn is_running(&self) -> bool {
        let has_ended = || self.ownership.last_process().is_some_and(|process| process.has_ended());
        self.ownership.is_in_use() && (self.is_connected || !has_ended())
    }

    pub fn judge(&self, evidence: &Evidence) -> Verdict {
        self.ownership.judge(evidence, self.circumstances())
    }

    pub fn may(&self, action: Action) -> Result<(), Objection> {
        self.ownership.may(action, self.circumstances())
    }

    /// Moves the state machine on. The new state counts only once a kill cannot undo it.
    pub fn apply(&mut self, event: Event<'_>) -> Result<()> {
        let next = self.ownership.after(event);
        if next != self.ownership {
            self.record_store.persist(&next, None)?;
            let has_new_mark = next.mark() != self.ownership.mark();
            self.ownership = next;
            if has_new_mark {
                self.write_mark();
            }
            self.changes += u64::from(event.may_lead_to_change());
        }
        Ok(())
    }

    pub fn write_mark(&self) {
        if let Some(socket) = &self.marked_at
            && let Err(error) = Mark::write(socket, self.ownership.mark())
        {
            warn_throttled!(
                "the next daemon would take a guest that wakes for one that boots: {error:#}"
            );
        }
    }

    pub fn presence(&self) -> Presence {
        let fingerprint = self.ownership.fingerprint();
        let guest = if self.is_running() {
            fingerprint.map_or(GuestState::Running, GuestState::Stopped)
        } else {
            GuestState::Left(fingerprint)
        };
        let has_private_data = self.ownership.has_private_data(self.privacy);
        Presence { guest, has_private_data, changes: self.changes }
    }
}
