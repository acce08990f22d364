//! Whose data is on a disk: a state machine with no side effects.
//!
//! The rule is that a running guest is served only by the contents that it last saw. The disk
//! therefore lists the guests for which that holds. A write strikes every other guest off the list,
//! and a wipe strikes off all. A guest that is not listed may start afresh, but not carry on.
//!
//! While a guest is being served, it is known by its process and its memory. Once its rings have
//! stopped, it may be saved, moved or rewound, and so it is known by its [`Fingerprint`] instead.
//! Contents that come from an image or a mirror bring such a fingerprint with them.
//!
//! This file has the state and its changes, and `judging` draws the verdicts from it.

mod event;
mod format1;
mod judging;
#[cfg(test)]
mod tests;
mod verdict;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::event::{Event, HandOver, ImageGuest, Transfer};
use self::format1::InodeList;
pub use self::verdict::{Circumstances, Privacy, Refusal, Verdict};
use super::fingerprint::Fingerprint;
use super::guest::{Evidence, Guest, Process};
use crate::ledger::{Record, is_default};

/// Only guests that take turns at reading make the list grow. The oldest are forgotten first.
const MOST_GUESTS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Contents {
    /// No guest has been served since the disk was made or wiped.
    #[default]
    Untouched,
    Used,
    /// A wipe has begun, so they are part old and part blank. Nobody may see them.
    Wiping,
    /// A mirror has begun to change them. Nobody may see them.
    Arriving,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Known {
    #[serde(flatten)]
    guest: Guest,
    /// `None` while it is being served, and if nobody saw its rings stop.
    #[serde(default, skip_serializing_if = "is_default")]
    stopped_at: Option<Fingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Ownership {
    contents: Contents,
    /// Those that last saw exactly these contents, the most recent last.
    guests: Vec<Known>,
    from_format_1: Option<InodeList>,
    /// The most recent guest's front end has hung up.
    #[serde(skip_serializing_if = "is_default")]
    has_left: bool,
    /// The most recent guest's rings stopped while its memory was being migrated.
    #[serde(skip_serializing_if = "is_default")]
    was_migrating: bool,
    #[serde(skip_serializing_if = "is_default")]
    hand_over: Option<HandOver>,
    /// A guest that last saw these contents elsewhere, and has not come yet.
    #[serde(skip_serializing_if = "is_default")]
    awaited: Option<Fingerprint>,
    /// The contents are still those of the image that they were loaded from.
    #[serde(skip_serializing_if = "is_default")]
    is_from_image: bool,
    /// The mirror that has made the contents what they are, until a guest has had them.
    #[serde(skip_serializing_if = "is_default")]
    transfer: Option<Transfer>,
    /// What that mirror said last. Its source may ask again long after the guest has come.
    #[serde(skip_serializing_if = "is_default")]
    received: Option<Fingerprint>,
    /// That mirror has ended, so these may be the only copy.
    #[serde(skip_serializing_if = "is_default")]
    is_received_for_good: bool,
    /// A mirror has begun to send the contents, and the other host has not confirmed that it has all.
    #[serde(skip_serializing_if = "is_default")]
    is_owed: bool,
    /// It has confirmed, and no guest has been served here since.
    #[serde(skip_serializing_if = "is_default")]
    is_delivered: bool,
}

/// Whether `evidence` is of the very guest that was `known`, whatever it has done to its rings.
fn is_same(known: &Guest, evidence: &Evidence) -> bool {
    match (known.process, evidence.process) {
        (Some(then), Some(now)) => then.is(now) && evidence.files.contains(&known.ring.file),
        // Across process namespaces, the file is all that there is to go by.
        (None, None) => evidence.ring.file == known.ring.file,
        _ => false,
    }
}

/// Whether `evidence` is of another process that has taken the known guest's memory over, as in
/// cloud-hypervisor's local migration. A guest chooses where its rings lie, so this is no proof.
fn is_heir(known: &Guest, evidence: &Evidence) -> bool {
    evidence.ring == known.ring
}

impl Ownership {
    /// Whether the disk must be wiped before a newcomer sees it.
    pub fn needs_wipe(&self, privacy: Privacy) -> bool {
        !self.is_whole() || (privacy == Privacy::Private && self.contents == Contents::Used)
    }

    /// Whether the disk must be wiped because its guest has left.
    pub fn is_abandoned(&self, privacy: Privacy) -> bool {
        privacy == Privacy::Private && self.has_left && self.hand_over.is_none() && !self.is_owed
    }

    pub fn is_wiping(&self) -> bool {
        self.contents == Contents::Wiping
    }

    pub fn is_whole(&self) -> bool {
        !matches!(self.contents, Contents::Wiping | Contents::Arriving)
    }

    /// Whether some guest could come back and carry on.
    pub fn has_guests(&self) -> bool {
        !self.guests.is_empty() || self.from_format_1.is_some()
    }

    /// Whether a guest has joined, and has not been seen to leave. It may have lost its connection.
    pub fn is_in_use(&self) -> bool {
        !self.guests.is_empty() && !self.has_left
    }

    pub fn last_process(&self) -> Option<Process> {
        self.guests.last()?.guest.process
    }

    /// That of the guest whom a copy of the contents would serve.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.guests.last().map_or(self.awaited, |last| last.stopped_at)
    }

    /// Whether the contents are those of a guest that has yet to come.
    pub fn awaits_guest(&self) -> bool {
        self.awaited.is_some() && self.guests.is_empty()
    }

    /// Whether the contents are kept for a guest that has been saved or handed over.
    pub fn is_kept_for_absent_guest(&self) -> bool {
        self.is_spared() && self.has_guests() && !self.is_delivered
    }

    /// Whether the guest that has yet to come can get these contents from nowhere else.
    pub fn has_all_of_awaited_guest(&self) -> bool {
        self.awaits_guest() && (self.is_from_image || self.is_received_for_good)
    }

    pub fn was_migrating(&self) -> bool {
        self.was_migrating
    }

    pub fn is_spared(&self) -> bool {
        self.hand_over.is_some()
    }

    pub fn is_delivered(&self) -> bool {
        self.is_delivered
    }

    pub fn is_owed(&self) -> bool {
        self.is_owed
    }

    pub fn transfer(&self) -> Option<Transfer> {
        self.transfer
    }

    pub fn received(&self) -> Option<Fingerprint> {
        self.received
    }

    #[must_use]
    pub fn after(&self, event: Event<'_>) -> Self {
        let mut next = self.clone();
        match event {
            // Only the end of the wipe or the mirror's seal makes the contents fit to be seen.
            Event::Joins(_) | Event::Writes(_) if !self.is_whole() => {}
            Event::Joins(evidence) => next.join(evidence),
            Event::Writes(guest) => {
                next.contents = Contents::Used;
                next.guests = vec![Known { guest, stopped_at: None }];
                next.from_format_1 = None;
                next.awaited = None;
                next.is_from_image = false;
            }
            Event::Disproved(evidence) => {
                next.forget(evidence);
                // Whoever is now last on the list was there before this one.
                next.has_left = !next.guests.is_empty();
            }
            Event::Stops { at, is_migrating } => {
                // After a kill this may come twice, and by then the guest may have been rewound.
                if let Some(last) = next.guests.last_mut().filter(|it| it.stopped_at.is_none()) {
                    last.stopped_at = Some(at);
                    next.was_migrating = is_migrating;
                }
            }
            Event::Leaves => next.has_left = !self.guests.is_empty(),
            Event::WipeBegins => next = self.replaced_by(Contents::Wiping),
            Event::WipeEnds => next = self.replaced_by(Contents::Untouched),
            Event::Loaded(guest) => {
                next.is_from_image = true;
                next.awaited = guest.and_then(|guest| guest.fingerprint);
                if guest.is_some_and(|guest| guest.is_private) {
                    next.contents = Contents::Used;
                }
            }
            Event::Announced(HandOver::Once) if self.hand_over.is_some() => {}
            Event::Announced(hand_over) => next.hand_over = Some(hand_over),
            Event::SendingBegins => next.is_owed = true,
            Event::Delivered => {
                next.is_owed = false;
                next.is_delivered = true;
                next.hand_over.take_if(|it| *it == HandOver::Once);
            }
            Event::SendingAbandoned => next.is_owed = false,
            Event::ClaimsGivenUp => {
                // A hook counts on its standing announcement for as long as its VM runs.
                next.hand_over.take_if(|it| *it == HandOver::Once || self.has_left);
                next.is_owed = false;
                next.was_migrating = false;
            }
            Event::Receives(transfer) => {
                next = self.replaced_by(Contents::Arriving);
                next.transfer = Some(transfer);
            }
            Event::Sealed(_) if self.transfer.is_none() => {}
            Event::Sealed(fingerprint) => {
                next.contents = Contents::Used;
                next.awaited = fingerprint;
                next.received = fingerprint;
            }
            Event::ReceivingEnds => next.is_received_for_good = self.transfer.is_some(),
        }
        next
    }

    fn join(&mut self, evidence: &Evidence) {
        let is_new_process = !self.guests.iter().any(|known| is_same(&known.guest, evidence));
        if is_new_process && self.hand_over == Some(HandOver::Once) {
            self.hand_over = None;
        }
        let came = self.awaited.take_if(|it| it.has_same_completions(evidence.fingerprint));
        if self.transfer.take().is_some() && came.is_none() {
            // Another guest has got the mirror's copy, so the source must not give up its own.
            self.received = None;
        }
        self.forget(evidence);
        self.guests.push(Known { guest: evidence.guest(), stopped_at: None });
        if self.guests.len() > MOST_GUESTS {
            self.guests.remove(0);
        }
        self.contents = Contents::Used;
        self.has_left = false;
        self.was_migrating = false;
        self.is_delivered = false;
    }

    fn forget(&mut self, evidence: &Evidence) {
        self.guests.retain(|it| !is_same(&it.guest, evidence) && !is_heir(&it.guest, evidence));
    }

    /// The state once nothing is left of the present contents.
    fn replaced_by(&self, contents: Contents) -> Self {
        let hand_over = self.hand_over.filter(|&hand_over| hand_over == HandOver::Always);
        Self { contents, hand_over, ..Self::default() }
    }
}

impl Record for Ownership {
    const KEY: &str = "guests";

    fn from_format_1(value: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Old {
            files: Vec<(u64, u64)>,
            wiping: bool,
        }
        let Old { files, wiping } = serde_json::from_value(value)?;
        if wiping {
            return Ok(Self::default().after(Event::WipeBegins));
        }
        // An empty list is no proof of blank contents: format 1 also emptied it to refuse a guest.
        let from_format_1 = InodeList::as_of_now(files);
        Ok(Self { contents: Contents::Used, from_format_1, ..Self::default() })
    }
}
