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
//! `state` has the enums and their diagrams, and this file every transition. `gate` decides whether
//! the contents may be destroyed, and `judging` whether they may serve a guest.

mod event;
mod format1;
mod format2;
mod gate;
mod judging;
mod state;
#[cfg(test)]
mod tests;
mod verdict;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::format1::InodeList;
use self::state::{Contents, LastGuest, Outgoing};
use super::fingerprint::Fingerprint;
use super::guest::{Evidence, Guest, Process};
use super::marks::Mark;
use crate::records::Record;

pub use self::event::{Event, ImageGuest};
pub use self::gate::{Action, Circumstances, Need, Objection};
pub use self::state::{Privacy, Reservation, Transfer};
pub use self::verdict::{Refusal, Verdict};

/// Only guests that take turns at reading make the list grow. The oldest are forgotten first.
const MOST_GUESTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Known {
    #[serde(flatten)]
    guest: Guest,
    /// `None` while it is being served, and if nobody saw its rings stop.
    #[serde(default)]
    stopped_at: Option<Fingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Ownership {
    contents: Contents,
    /// The contents came from a private disk, and stay private whatever this disk's settings are.
    came_private: bool,
    /// The guests that last saw exactly these contents, the most recent last.
    guests: Vec<Known>,
    from_format_1: Option<InodeList>,
    /// A guest that last saw these contents elsewhere, and has not come yet.
    awaited: Option<Fingerprint>,
    last_guest: LastGuest,
    /// What the log calls that guest.
    last_name: Option<String>,
    /// A guest whose data was lost while its VM ran, and that has had no I/O error yet.
    bereft: Option<Guest>,
    hand_over: Option<Reservation>,
    outgoing: Outgoing,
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
    /// The privacy of the contents, on a disk whose settings give it `privacy`.
    pub fn privacy_on(&self, privacy: Privacy) -> Privacy {
        if privacy == Privacy::Shared && self.came_private { Privacy::Private } else { privacy }
    }

    /// Whether the contents hold a guest's data that no other guest may see.
    pub fn has_private_data(&self, privacy: Privacy) -> bool {
        let is_a_guests = matches!(self.contents, Contents::Used(_) | Contents::Received { .. });
        self.came_private || (privacy != Privacy::Shared && is_a_guests)
    }

    /// Whether the disk must be wiped before a newcomer sees it.
    pub fn needs_wipe(&self, privacy: Privacy) -> bool {
        !self.is_whole() || self.has_private_data(privacy)
    }

    /// Whether the disk must be wiped because its guest has left.
    pub fn is_abandoned(&self, privacy: Privacy) -> bool {
        privacy == Privacy::WipedOnDisconnect
            && self.last_guest == LastGuest::Left
            && self.hand_over.is_none()
            && self.outgoing != Outgoing::Unconfirmed
    }

    pub fn is_wiping(&self) -> bool {
        self.contents == Contents::Wiping
    }

    pub fn is_whole(&self) -> bool {
        !matches!(self.contents, Contents::Wiping | Contents::Arriving(_))
    }

    /// Whether some guest could come back and carry on.
    pub fn has_guests(&self) -> bool {
        !self.guests.is_empty() || self.from_format_1.is_some()
    }

    /// Whether a guest has joined, and has not been seen to leave. It may have lost its connection.
    pub fn is_in_use(&self) -> bool {
        matches!(self.last_guest, LastGuest::Present | LastGuest::Migrating)
    }

    /// Whether a guest may come back whose process cannot be watched.
    pub fn may_have_unknown_guest(&self) -> bool {
        self.from_format_1.is_some() || (self.is_in_use() && self.last_process().is_none())
    }

    /// The guest that the next daemon must not take for one that boots.
    pub fn mark(&self) -> Option<Mark> {
        match self.guests.last().filter(|_| self.is_in_use()) {
            Some(&Known { guest, stopped_at }) => Some(Mark { guest, stopped_at }),
            None => self.bereft.map(|guest| Mark { guest, stopped_at: None }),
        }
    }

    pub fn last_name(&self) -> Option<&str> {
        self.last_name.as_deref()
    }

    pub fn last_process(&self) -> Option<Process> {
        self.guests.last()?.guest.process
    }

    /// Returns the last guest's fingerprint, or the awaited guest's if none has connected.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.guests.last().map_or(self.awaited, |last| last.stopped_at)
    }

    /// Whether the contents are those of a guest that has yet to come.
    pub fn awaits_guest(&self) -> bool {
        self.awaited.is_some() && self.guests.is_empty()
    }

    /// Whether the guest that has yet to come can get these contents from nowhere else.
    pub fn has_all_of_awaited_guest(&self) -> bool {
        self.awaits_guest()
            && matches!(
                self.contents,
                Contents::Loaded | Contents::Received { is_only_copy: true, .. }
            )
    }

    /// Whether the guest is expected back: it was saved, or `hand-over` was run for it.
    pub fn is_reserved(&self) -> bool {
        let has_a_guest = self.has_guests() || self.awaits_guest();
        let is_announced = self.hand_over == Some(Reservation::Once) && has_a_guest;
        (is_announced || self.was_migrating()) && self.outgoing != Outgoing::Delivered
    }

    /// Whether the last guest's rings stopped while its memory was being saved or migrated.
    pub fn was_migrating(&self) -> bool {
        matches!(self.last_guest, LastGuest::Migrating | LastGuest::Saved)
    }

    pub fn has_hand_over(&self) -> bool {
        self.hand_over.is_some()
    }

    pub fn is_delivered(&self) -> bool {
        self.outgoing == Outgoing::Delivered
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.outgoing == Outgoing::Unconfirmed
    }

    /// The mirror that has made the contents what they are, until a guest has had them.
    pub fn transfer(&self) -> Option<Transfer> {
        match self.contents {
            Contents::Arriving(transfer) | Contents::Received { transfer, .. } => Some(transfer),
            _ => None,
        }
    }

    /// The fingerprint in the last seal. The source may ask again long after the guest has come.
    pub fn received(&self) -> Option<Fingerprint> {
        match self.contents {
            Contents::Received { .. } => self.awaited,
            Contents::Used(arrived_with) => arrived_with,
            _ => None,
        }
    }

    #[must_use]
    pub fn after(&self, event: Event<'_>) -> Self {
        let mut next = self.clone();
        match event {
            // Only the end of the wipe or the mirror's seal makes the contents fit to be seen.
            Event::Joins(_) | Event::Writes(_) if !self.is_whole() => {}
            Event::Joins(evidence) => next.join(evidence),
            Event::Writes(guest) => {
                next.contents = Contents::Used(self.received());
                next.guests = vec![Known { guest, stopped_at: None }];
                next.from_format_1 = None;
                next.awaited = None;
            }
            Event::Disproved(evidence) => {
                next.forget(evidence);
                // Whoever is now last on the list was there before this one.
                let has_others = !next.guests.is_empty();
                next.last_guest = if has_others { LastGuest::Left } else { LastGuest::Nobody };
            }
            Event::Stops { at, is_migrating } => {
                // After a kill this may come twice, and by then the guest may have been rewound.
                if let Some(last) = next.guests.last_mut().filter(|it| it.stopped_at.is_none()) {
                    last.stopped_at = Some(at);
                    if is_migrating {
                        next.last_guest = LastGuest::Migrating;
                    }
                }
            }
            Event::Leaves => {
                next.last_guest = match self.last_guest {
                    LastGuest::Present => LastGuest::Left,
                    LastGuest::Migrating => LastGuest::Saved,
                    absent => absent,
                };
            }
            Event::WipeBegins => next = self.replaced_by(Contents::Wiping),
            Event::WipeEnds => next = self.replaced_by(Contents::Blank),
            Event::Loaded(guest) => {
                next.contents = Contents::Loaded;
                if let Some(guest) = guest {
                    next.awaited = guest.fingerprint;
                    next.came_private = guest.is_private;
                    next.hand_over = guest.is_reserved.then_some(Reservation::Once);
                }
            }
            Event::Recalled(Mark { guest, stopped_at }) => {
                if stopped_at.is_some() && stopped_at == self.awaited {
                    next.guests.push(Known { guest, stopped_at });
                    next.last_guest = LastGuest::Present;
                } else {
                    next.bereft = Some(guest);
                }
            }
            Event::HadErrors(process) => _ = next.bereft.take_if(|guest| guest.process == process),
            Event::Announced(Reservation::Once) if self.hand_over.is_some() => {}
            Event::Announced(hand_over) => next.hand_over = Some(hand_over),
            Event::SendingBegins => next.outgoing = Outgoing::Unconfirmed,
            Event::Delivered => {
                next.outgoing = Outgoing::Delivered;
                next.hand_over.take_if(|it| *it == Reservation::Once);
                if self.last_guest != LastGuest::Nobody {
                    next.last_guest = LastGuest::Left;
                }
            }
            Event::SendingAbandoned => next.outgoing = Outgoing::None,
            Event::ClaimsGivenUp { is_connected } => next.give_up_claims(is_connected),
            Event::Receives(transfer) => {
                next = self.replaced_by(Contents::Arriving(transfer));
                next.came_private = transfer.is_private;
            }
            Event::Sealed(fingerprint) => {
                if let Some(transfer) = self.transfer() {
                    next.contents = Contents::Received { transfer, is_only_copy: false };
                    next.awaited = fingerprint;
                }
            }
            Event::ReceivingEnds { is_reserved } => {
                if let Contents::Received { transfer, .. } = self.contents {
                    next.contents = Contents::Received { transfer, is_only_copy: true };
                    if is_reserved {
                        next.hand_over.get_or_insert(Reservation::Once);
                    }
                }
            }
        }
        next
    }

    fn join(&mut self, evidence: &Evidence) {
        let is_new_process = !self.guests.iter().any(|known| is_same(&known.guest, evidence));
        if is_new_process && self.hand_over == Some(Reservation::Once) {
            self.hand_over = None;
        }
        let came = self.awaited.take_if(|it| it.has_same_completions(evidence.fingerprint));
        if let Contents::Received { .. } = self.contents {
            // If another guest has got the mirror's copy, the source must not give up its own.
            self.contents = Contents::Used(came);
        }
        self.forget(evidence);
        self.guests.push(Known { guest: evidence.guest(), stopped_at: None });
        if self.guests.len() > MOST_GUESTS {
            self.guests.remove(0);
        }
        self.last_guest = LastGuest::Present;
        self.last_name = Some(evidence.name.clone());
        self.bereft.take_if(|guest| is_same(guest, evidence));
        if self.outgoing == Outgoing::Delivered {
            self.outgoing = Outgoing::None;
        }
    }

    fn give_up_claims(&mut self, is_connected: bool) {
        // A hook counts on its standing announcement for as long as its VM runs.
        let is_running = self.is_in_use() || self.last_guest == LastGuest::Nobody;
        self.hand_over.take_if(|it| *it == Reservation::Once || !is_running);
        if self.last_guest != LastGuest::Nobody {
            self.last_guest = if is_connected { LastGuest::Present } else { LastGuest::Left };
        }
        if self.outgoing == Outgoing::Unconfirmed {
            self.outgoing = Outgoing::None;
        }
        if let Contents::Received { is_only_copy, .. } = &mut self.contents {
            *is_only_copy = false;
        }
    }

    fn forget(&mut self, evidence: &Evidence) {
        self.guests.retain(|it| !is_same(&it.guest, evidence) && !is_heir(&it.guest, evidence));
    }

    /// The state once nothing is left of the present contents.
    fn replaced_by(&self, contents: Contents) -> Self {
        let hand_over = self.hand_over.filter(|&hand_over| hand_over == Reservation::Always);
        let bereft = self.mark().map(|mark| mark.guest);
        Self { contents, hand_over, bereft, ..Self::default() }
    }
}

impl Record for Ownership {
    const KEY: &str = "guests";
}

impl Ownership {
    pub fn from_format_1(value: Value) -> Result<Self> {
        format1::migrate(value)
    }

    pub fn from_format_2(value: Value) -> Result<Self> {
        format2::migrate(value)
    }
}
