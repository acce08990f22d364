//! What can happen to a disk's contents and to their guest.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::disk::fingerprint::Fingerprint;
use crate::disk::guest::{Evidence, Guest};

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A guest is about to be served, or has moved its rings while it is.
    Joins(&'a Evidence),
    /// A guest that has joined is about to change the contents.
    Writes(Guest),
    /// A guest that is being served has started a ring that was used elsewhere.
    Disproved(&'a Evidence),
    /// The rings of the guest that joined last have all stopped.
    Stops {
        at: Fingerprint,
        is_migrating: bool,
    },
    /// The front end of the guest that joined last has hung up.
    Leaves,
    WipeBegins,
    WipeEnds,
    /// A new disk has been filled from an image.
    Loaded(Option<ImageGuest>),
    Announced(HandOver),
    SendingBegins,
    /// The guest has left, and the other host has confirmed that it has the contents.
    Delivered,
    /// The mirror has failed to start, or was cancelled under a running guest.
    SendingAbandoned,
    /// The operator says that no absent guest needs the contents.
    ClaimsGivenUp,
    /// A mirror is about to change the contents.
    Receives(Transfer),
    /// The mirror has brought all that its source had when the guest's rings stood there.
    Sealed(Option<Fingerprint>),
    /// The guest has left the source, which gives up its copy on the strength of the last seal.
    ReceivingEnds,
}

impl Event<'_> {
    /// Contents that stand still change only after one of these.
    pub fn may_lead_to_change(self) -> bool {
        matches!(self, Self::Joins(_) | Self::WipeBegins | Self::Receives(_))
    }
}

/// The host's word that a guest which hangs up is not shutting down, and will be back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HandOver {
    /// Until another process has taken the guest over.
    Once,
    /// For the disk's life. A VM manager's hook learns of a save only after the guest has gone.
    Always,
}

/// One mirror's work on this disk, which may take several connections.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub id: u64,
    /// How long a guest that arrives before its data should wait.
    pub patience: Duration,
}

/// What an image says of the guest whose data it holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ImageGuest {
    /// `None` if no running guest can carry on with the image, as when it was saved under I/O.
    pub fingerprint: Option<Fingerprint>,
    /// No other guest may see the data, whatever disk it is loaded into.
    pub is_private: bool,
}
