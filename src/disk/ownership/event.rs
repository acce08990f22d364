//! What can happen to a disk's contents and to their guest.

use serde::{Deserialize, Serialize};

use super::state::{Reservation, Transfer};
use crate::disk::fingerprint::Fingerprint;
use crate::disk::guest::{Evidence, Guest, Process};
use crate::disk::marks::Mark;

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
    /// A new disk has found the mark of a guest that depended on the last disk at its socket.
    Recalled(Mark),
    /// The rings of a guest in this process have stopped, after it was refused and saw that.
    HadErrors(Option<Process>),
    Announced(Reservation),
    SendingBegins,
    /// The guest has left, and the other host has confirmed that it has the contents.
    Delivered,
    /// The mirror has failed to start, or was cancelled under a running guest.
    SendingAbandoned,
    /// The operator says that no absent guest needs the contents.
    ClaimsGivenUp {
        /// The last guest is not absent.
        is_connected: bool,
    },
    /// A mirror is about to change the contents.
    Receives(Transfer),
    /// The mirror has brought all that its source had when the guest's rings stood there.
    Sealed(Option<Fingerprint>),
    /// The guest has left the source, which gives up its copy on the strength of the last seal.
    ReceivingEnds {
        /// The source kept the contents for a guest that was saved or handed over.
        is_reserved: bool,
    },
}

impl Event<'_> {
    /// Contents that stand still change only after one of these.
    pub fn may_lead_to_change(self) -> bool {
        matches!(self, Self::Joins(_) | Self::WipeBegins | Self::Receives(_))
    }
}

/// What an image says of the guest whose data it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ImageGuest {
    /// `None` if no running guest can carry on with the image, as when it was saved under I/O.
    pub fingerprint: Option<Fingerprint>,
    /// No other guest may see the data, whatever disk it is loaded into.
    pub is_private: bool,
    /// The guest was saved or handed over, and will want the data back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_reserved: bool,
}
