//! The states of a disk's ownership, and every transition. Each arrow in a diagram is an [`Event`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::disk::guest::{DependentGuest, Fingerprint, Guest, InodeList, ObservedGuest, Process};
use crate::records::Record;

/// The list of guests grows only while guests read and none writes. The oldest are forgotten first.
pub const MAX_GUESTS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Ownership {
    pub contents: Contents,
    /// The contents came from a private disk, and stay private whatever this disk's settings are.
    pub came_private: bool,
    /// The guests that last saw exactly these contents, the most recent last.
    pub guests: Vec<KnownGuest>,
    pub from_format_1: Option<InodeList>,
    /// A guest that last saw these contents elsewhere, and has not come yet.
    pub awaited: Option<Fingerprint>,
    pub last_guest: LastGuest,
    /// What the log calls the last guest.
    pub last_name: Option<String>,
    /// A guest whose data was lost while its VM ran, and that has had no I/O error yet.
    #[serde(rename = "bereft")]
    pub unaware_of_loss: Option<Guest>,
    #[serde(rename = "hand-over")]
    pub reservation: Option<Reservation>,
    pub outgoing: Outgoing,
}

impl Record for Ownership {
    const KEY: &str = "guests";
}

/// What is on the disk.
///
/// ```text
///   Blank ── Loaded ──▶ Loaded ── Writes ──▶ Used ◀── Joins ── Received
///    ▲ │                                      ▲                  ▲ │
///    │ └────────────── Writes ────────────────┘        Committed │ │ Receives
///    │ WipeEnds                                                  │ ▼
///   Wiping ◀────── WipeBegins ────── any state ── Receives ──▶ Arriving
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", rename_all_fields = "kebab-case")]
pub enum Contents {
    #[default]
    Blank,
    /// An image, which no guest has changed.
    Loaded,
    /// A guest's data. If a mirror brought that guest, this has the fingerprint that it came with.
    Used(Option<Fingerprint>),
    /// Part old and part blank. Nobody may see the contents.
    Wiping,
    /// Part of a mirror's copy. Nobody may see the contents.
    Arriving(IncomingMirror),
    /// All of a mirror's copy, which no guest has used yet.
    Received {
        #[serde(rename = "transfer")]
        mirror: IncomingMirror,
        /// The mirror has ended, and its source may have wiped the original.
        is_only_copy: bool,
    },
}

/// Where the guest is that joined last. A wipe or an incoming mirror leads back to `Nobody`.
///
/// ```text
///   any state ── Joins ──▶ Present ── Stops, with the dirty log on ──▶ Migrating
///                             │ Leaves                                    │ Leaves
///                             ▼                                           ▼
///                           Left ◀───────── Delivered, Released ─────── LivesOn
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LastGuest {
    #[default]
    Nobody,
    /// It is running or paused. It may have lost its connection.
    Present,
    /// Its rings have stopped while its memory was being saved or migrated.
    Migrating,
    /// Its front end has hung up while `Migrating`, so it lives on in a file or on another host.
    #[serde(rename = "saved")]
    LivesOn,
    /// Its front end has hung up, with no sign that the guest lives on.
    Left,
}

/// How far the contents have been mirrored to another host.
///
/// ```text
///   None ── SendingBegins ──▶ Unconfirmed ── Delivered ──▶ Delivered
///    ▲                            │                            │
///    ├─ SendingAbandoned, Released┘                            │
///    └───────────────────────── Joins ─────────────────────────┘
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outgoing {
    #[default]
    None,
    /// The guest may be running on the other host, which does not have all of its data yet.
    Unconfirmed,
    Delivered,
}

/// The host's promise, made with the command `hand-over`, that a guest which hangs up will be back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reservation {
    /// Until another process has taken the guest over. The contents are then `Need::Reserved`.
    Once,
    /// For the disk's life. A VM manager's hook learns of a save only after the guest has gone.
    /// The hook also decides when a guest may boot on the disk, so this alone makes the contents
    /// only `Need::Awaited`, which lets another guest boot.
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct KnownGuest {
    #[serde(flatten)]
    pub guest: Guest,
    /// `None` while it is being served, and if nobody saw its rings stop.
    pub stopped_at: Option<Fingerprint>,
}

/// A mirror that fills this disk, perhaps over several connections.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct IncomingMirror {
    pub id: u64,
    /// How long a guest that arrives before its data should wait.
    #[serde(rename = "patience")]
    pub timeout: Duration,
    /// The source's disk is private.
    #[serde(default)]
    pub is_private: bool,
}

/// What an image says of the guest whose data it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ImageGuest {
    /// `None` if no running guest can carry on with the image, as when it was saved under I/O.
    pub fingerprint: Option<Fingerprint>,
    /// No other guest may see the data, whatever disk it is loaded into.
    pub is_private: bool,
    /// The guest was saved or has a reservation, and will want the data back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_reserved: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A guest is about to be served, or has moved its rings while being served.
    Joins(&'a ObservedGuest),
    /// A guest that has joined is about to change the contents.
    Writes(Guest),
    /// A guest that is being served has started a ring that was used elsewhere.
    Disproved(&'a ObservedGuest),
    /// The rings of the guest that joined last have all stopped.
    Stops { at: Fingerprint, is_migrating: bool },
    /// The front end of the guest that joined last has hung up.
    Leaves,
    /// The disk is about to be wiped.
    WipeBegins,
    /// The disk is blank.
    WipeEnds,
    /// A new disk has been filled from an image.
    Loaded(Option<ImageGuest>),
    /// A new disk has learnt that a guest depended on the previous disk at its socket.
    Recalled(DependentGuest),
    /// The rings of a refused guest in this process have stopped, and it has had I/O errors.
    HadErrors(Option<Process>),
    /// The operator or a hook has run `hand-over`.
    Reserves(Reservation),
    /// The operator has run `hand-over --cancel`: no absent guest needs the contents.
    Released { is_connected: bool },
    /// A mirror is about to send the contents.
    SendingBegins,
    /// The guest has left, and the other host has confirmed that it has the contents.
    Delivered,
    /// The mirror has failed to start, or was cancelled under a running guest.
    SendingAbandoned,
    /// A mirror is about to change the contents.
    Receives(IncomingMirror),
    /// The mirror has brought the whole disk, as the guest with this fingerprint last saw it.
    Committed(Option<Fingerprint>),
    /// The guest has left the source, which relies on the last commit and gives up its own copy.
    ReceivingEnds { is_reserved: bool },
}

impl Ownership {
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

    /// The guest that the next daemon must not mistake for a freshly booted guest.
    pub fn dependent_guest(&self) -> Option<DependentGuest> {
        match self.guests.last().filter(|_| self.is_in_use()) {
            Some(&KnownGuest { guest, stopped_at }) => Some(DependentGuest { guest, stopped_at }),
            None => self.unaware_of_loss.map(|guest| DependentGuest { guest, stopped_at: None }),
        }
    }

    pub fn last_process(&self) -> Option<Process> {
        self.guests.last()?.guest.process
    }

    /// Returns the last guest's fingerprint, or the awaited guest's if none has connected.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.guests.last().map_or(self.awaited, |last| last.stopped_at)
    }

    /// Whether the contents belong to a guest that has yet to come.
    pub fn awaits_guest(&self) -> bool {
        self.awaited.is_some() && self.guests.is_empty()
    }

    /// Whether the guest is expected back: it was saved, or `hand-over` was run for it.
    pub fn is_reserved(&self) -> bool {
        let has_a_guest = self.has_guests() || self.awaits_guest();
        let is_announced = self.reservation == Some(Reservation::Once) && has_a_guest;
        (is_announced || self.was_migrating()) && !self.is_delivered()
    }

    /// Whether the last guest's rings stopped while its memory was being saved or migrated.
    pub fn was_migrating(&self) -> bool {
        matches!(self.last_guest, LastGuest::Migrating | LastGuest::LivesOn)
    }

    pub fn is_delivered(&self) -> bool {
        self.outgoing == Outgoing::Delivered
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.outgoing == Outgoing::Unconfirmed
    }

    /// The mirror that has brought the contents, until a guest has used them.
    pub fn incoming(&self) -> Option<IncomingMirror> {
        match self.contents {
            Contents::Arriving(mirror) | Contents::Received { mirror, .. } => Some(mirror),
            _ => None,
        }
    }

    /// The fingerprint in the last commit. The source may ask again long after the guest has come.
    pub fn committed(&self) -> Option<Fingerprint> {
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
            // Only the end of the wipe or the mirror's commit makes the contents fit to be seen.
            Event::Joins(_) | Event::Writes(_) if !self.is_whole() => {}
            Event::Joins(seen) => next.join(seen),
            Event::Writes(guest) => {
                next.contents = Contents::Used(self.committed());
                next.guests = vec![KnownGuest { guest, stopped_at: None }];
                next.from_format_1 = None;
                next.awaited = None;
            }
            Event::Disproved(seen) => {
                next.forget(seen);
                // Any guest that is still on the list was there before the disproved one.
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
            Event::Leaves => match self.last_guest {
                LastGuest::Present => next.last_guest = LastGuest::Left,
                LastGuest::Migrating => next.last_guest = LastGuest::LivesOn,
                _ => {}
            },
            Event::WipeBegins => next = self.replaced_by(Contents::Wiping),
            Event::WipeEnds => next = self.replaced_by(Contents::Blank),
            Event::Loaded(None) => next.contents = Contents::Loaded,
            Event::Loaded(Some(guest)) => {
                next.contents = Contents::Loaded;
                next.awaited = guest.fingerprint;
                next.came_private = guest.is_private;
                next.reservation = guest.is_reserved.then_some(Reservation::Once);
            }
            Event::Recalled(DependentGuest { guest, stopped_at }) => {
                if stopped_at.is_some() && stopped_at == self.awaited {
                    next.guests.push(KnownGuest { guest, stopped_at });
                    next.last_guest = LastGuest::Present;
                } else {
                    next.unaware_of_loss = Some(guest);
                }
            }
            Event::HadErrors(by) => _ = next.unaware_of_loss.take_if(|guest| guest.process == by),
            Event::Reserves(Reservation::Once) if self.reservation.is_some() => {}
            Event::Reserves(reservation) => next.reservation = Some(reservation),
            Event::Released { is_connected } => next.release(is_connected),
            Event::SendingBegins => next.outgoing = Outgoing::Unconfirmed,
            Event::Delivered => {
                next.outgoing = Outgoing::Delivered;
                next.reservation.take_if(|it| *it == Reservation::Once);
                if self.last_guest != LastGuest::Nobody {
                    next.last_guest = LastGuest::Left;
                }
            }
            Event::SendingAbandoned => next.outgoing = Outgoing::None,
            Event::Receives(mirror) => {
                next = self.replaced_by(Contents::Arriving(mirror));
                next.came_private = mirror.is_private;
            }
            Event::Committed(fingerprint) => {
                if let Some(mirror) = self.incoming() {
                    next.contents = Contents::Received { mirror, is_only_copy: false };
                    next.awaited = fingerprint;
                }
            }
            Event::ReceivingEnds { is_reserved } => {
                if let Contents::Received { mirror, .. } = self.contents {
                    next.contents = Contents::Received { mirror, is_only_copy: true };
                    if is_reserved {
                        next.reservation.get_or_insert(Reservation::Once);
                    }
                }
            }
        }
        next
    }

    fn join(&mut self, seen: &ObservedGuest) {
        let is_new_process = !self.guests.iter().any(|known| seen.is(&known.guest));
        self.reservation.take_if(|it| is_new_process && *it == Reservation::Once);
        let came_with = self.awaited.take_if(|it| it.digest == seen.fingerprint.digest);
        if let Contents::Received { .. } = self.contents {
            // If another guest has got the mirror's copy, the source must not give up its own.
            self.contents = Contents::Used(came_with);
        }
        self.forget(seen);
        self.guests.push(KnownGuest { guest: seen.guest(), stopped_at: None });
        if self.guests.len() > MAX_GUESTS {
            self.guests.remove(0);
        }
        self.last_guest = LastGuest::Present;
        self.last_name = Some(seen.name.clone());
        self.unaware_of_loss.take_if(|guest| seen.is(guest));
        if self.is_delivered() {
            self.outgoing = Outgoing::None;
        }
    }

    fn release(&mut self, is_connected: bool) {
        // A hook counts on its `Reservation::Always` for as long as its VM runs.
        let is_running = self.is_in_use() || self.last_guest == LastGuest::Nobody;
        self.reservation.take_if(|it| *it == Reservation::Once || !is_running);
        if self.last_guest != LastGuest::Nobody {
            self.last_guest = if is_connected { LastGuest::Present } else { LastGuest::Left };
        }
        if self.is_unconfirmed() {
            self.outgoing = Outgoing::None;
        }
        if let Contents::Received { is_only_copy, .. } = &mut self.contents {
            *is_only_copy = false;
        }
    }

    fn forget(&mut self, seen: &ObservedGuest) {
        self.guests.retain(|known| !seen.is(&known.guest) && !seen.has_memory_of(&known.guest));
    }

    /// The state once nothing is left of the present contents.
    fn replaced_by(&self, contents: Contents) -> Self {
        let reservation = self.reservation.filter(|&it| it == Reservation::Always);
        let unaware_of_loss = self.dependent_guest().map(|it| it.guest);
        Self { contents, reservation, unaware_of_loss, ..Self::default() }
    }
}
