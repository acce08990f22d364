//! The parts of a disk's ownership. Each arrow is an [`Event`](super::Event).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::disk::fingerprint::Fingerprint;

/// What is on the disk.
///
/// ```text
///   Blank ── Loaded ──▶ Loaded ── Writes ──▶ Used ◀── Joins ── Received
///    ▲ │                                      ▲                  ▲ │
///    │ └────────────── Writes ────────────────┘           Sealed │ │ Receives
///    │ WipeEnds                                                  │ ▼
///   Wiping ◀────── WipeBegins ────── any state ── Receives ──▶ Arriving
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", rename_all_fields = "kebab-case")]
pub(super) enum Contents {
    #[default]
    Blank,
    /// An image, which no guest has changed.
    Loaded,
    /// A guest's data. If that guest came with a mirror, this has the fingerprint that it came with.
    Used(Option<Fingerprint>),
    /// Part old and part blank. Nobody may see them.
    Wiping,
    /// Part of a mirror's copy. Nobody may see them.
    Arriving(Transfer),
    /// All of a mirror's copy, which no guest has had yet.
    Received {
        transfer: Transfer,
        /// The mirror has ended, and its source may have given up the original.
        is_only_copy: bool,
    },
}

/// Where the guest is that joined last.
///
/// ```text
///   any state ── Joins ──▶ Present ── Stops, with the dirty log on ──▶ Migrating
///                             │ Leaves                                    │ Leaves
///                             ▼                                           ▼
///                           Left ◀────── Delivered, ClaimsGivenUp ────── Saved
/// ```
///
/// A wipe or an incoming mirror leads from any state back to `Nobody`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum LastGuest {
    #[default]
    Nobody,
    /// It is running or paused. It may have lost its connection.
    Present,
    /// Its rings have stopped while its memory was being saved or migrated.
    Migrating,
    /// Its front end has hung up after that, so the guest lives on in a file or on another host.
    Saved,
    /// Its front end has hung up, with no sign that the guest lives on.
    Left,
}

/// How far the contents have been mirrored to another host.
///
/// ```text
///   None ── SendingBegins ──▶ Unconfirmed ── Delivered ──▶ Delivered
///    ▲                            │                            │
///    ├── SendingAbandoned, ClaimsGivenUp                       │
///    └───────────────────────── Joins ─────────────────────────┘
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Outgoing {
    #[default]
    None,
    /// The guest may be running on the other host, which does not have all of its data yet.
    Unconfirmed,
    Delivered,
}

/// The host's word that a guest which hangs up is not shutting down, and will be back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reservation {
    /// Until another process has taken the guest over.
    Once,
    /// For the disk's life. A VM manager's hook learns of a save only after the guest has gone.
    /// The hook also decides when a guest may boot on the disk.
    Always,
}

/// Whether the next guest may read what the last one left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Privacy {
    Shared,
    /// The disk is wiped before another guest boots on it, as a swap disk is.
    Private,
    /// It is also wiped as soon as its guest has left.
    WipedOnDisconnect,
}

/// One mirror's work on this disk, which may take several connections.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Transfer {
    pub id: u64,
    /// How long a guest that arrives before its data should wait.
    pub patience: Duration,
    /// The source's disk is private.
    #[serde(default)]
    pub is_private: bool,
}
