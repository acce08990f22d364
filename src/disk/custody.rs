//! The ownership of a disk's contents as its threads share it, and as it is kept on record.

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};

use super::fingerprint::Fingerprint;
use super::guest::Evidence;
use super::ownership::{Circumstances, Event, Ownership, Privacy, Verdict};
use crate::ledger::Ledger;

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
    pub privacy: Privacy,
    pub has_sender: bool,
    pub has_receiver: bool,
    changes: u64,
    ledger: Ledger,
}

impl Custody {
    pub fn new(ownership: Ownership, privacy: Privacy, ledger: Ledger) -> Self {
        Self(Mutex::new(State {
            ownership,
            privacy,
            has_sender: false,
            has_receiver: false,
            changes: 0,
            ledger,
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

    pub fn judge(&self, evidence: &Evidence) -> Verdict {
        let circumstances =
            Circumstances { privacy: self.privacy, has_receiver: self.has_receiver };
        self.ownership.judge(evidence, circumstances)
    }

    /// Moves the state machine on. The new state counts only once a kill cannot undo it.
    pub fn apply(&mut self, event: Event<'_>) -> Result<()> {
        let next = self.ownership.after(event);
        if next != self.ownership {
            self.ledger.keep(&next, None)?;
            self.ownership = next;
            self.changes += u64::from(event.may_lead_to_change());
        }
        Ok(())
    }

    pub fn rewrite_record(&self) -> Result<()> {
        self.ledger.keep(&self.ownership, None)
    }

    /// A guest that has lost its connection may come back for as long as its process lives.
    pub fn presence(&self, is_occupied: bool) -> Presence {
        let ownership = &self.ownership;
        let has_ended = || ownership.last_process().is_some_and(|process| process.has_ended());
        let guest = if !ownership.is_in_use() || (!is_occupied && has_ended()) {
            GuestState::Left(ownership.fingerprint())
        } else {
            ownership.fingerprint().map_or(GuestState::Running, GuestState::Stopped)
        };
        Presence { guest, changes: self.changes }
    }
}
