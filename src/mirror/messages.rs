//! What the two ends say to each other, besides blocks. Each message is one frame of JSON.
//!
//! The source begins with an offer. The destination answers every frame once, in order, and only
//! when what it asked for would survive a kill.

use serde::{Deserialize, Serialize};

use crate::disk::Fingerprint;

/// What both ends may count on within one version of the stream. From revision 1, the destination
/// keeps private data private, and answers [`Message::End`].
pub const REVISION: u32 = 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Offer {
    pub size: u64,
    pub block_size: u32,
    /// The transfer that the source could carry on with.
    pub earlier: Option<u64>,
    /// The number for a new transfer, if the destination does not hold that one. A number is never
    /// given to two destinations, since the source knows what is missing from one only.
    pub new: u64,
    /// The source has neither a guest nor the memory of one.
    pub is_vacant: bool,
    /// The fingerprint of a guest that has stopped or left.
    pub stopped_at: Option<Fingerprint>,
    /// The source's [`REVISION`], which is 0 if it has none.
    #[serde(default)]
    pub revision: u32,
    /// The data is for its guest alone, whatever the destination's settings are.
    #[serde(default)]
    pub is_private: bool,
    /// The data is kept for a guest that was saved or handed over.
    #[serde(default)]
    pub is_reserved: bool,
}

/// From the source.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    Offer(Offer),
    /// The blocks so far are the whole disk, as the guest with this fingerprint last saw it.
    Seal(Option<Fingerprint>),
    /// That guest runs again at the source.
    Unseal,
    /// Shows that an idle pipe still works.
    Ping,
    /// The guest has left the source, so the last seal stands.
    End,
}

/// From the destination.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// The destination's [`REVISION`]. It comes first, and only if the offer has one.
    Revision(u32),
    /// To an offer: the disk is as the earlier transfer left it.
    Continues,
    /// To an offer: the disk is blank, and belongs to the new transfer.
    Blank,
    /// To an offer: the guest that stopped at the source runs here already.
    HasTheGuest,
    Done,
    /// Ends the stream.
    Error(String),
}
