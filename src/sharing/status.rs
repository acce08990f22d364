//! What `status`, `top`, the log and the metrics say of a card.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::device::Spec;
use crate::text::size::Size;

/// Why data is off a card that nobody has parked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    KeepFree,
    VramLimit,
    ComputeProgram,
    /// The card has room again, or has failed to take the data.
    Returning,
}

impl Reason {
    pub const ALL: [Self; 4] =
        [Self::KeepFree, Self::VramLimit, Self::ComputeProgram, Self::Returning];

    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::KeepFree => "keep-free",
            Self::VramLimit => "vram-limit",
            Self::ComputeProgram => "compute-program",
            Self::Returning => "returning",
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CardStatus {
    /// Its PCI address, or else the name of its device.
    pub card: String,
    pub devices: Vec<Spec>,
    /// What all disks hold on it.
    pub held_bytes: u64,
    /// What belongs on it and is parked, apart from the disks that have a park request.
    pub parked_bytes: u64,
    /// `None` while the daemon is on the card with all of that data.
    pub reason: Option<Reason>,
    /// The daemon has nothing on the card, not even a context.
    pub has_left: bool,
    /// `None` while the card is not being watched.
    pub keep_free: Option<u64>,
    pub vram_limit: Option<u64>,
    pub yield_to_compute: bool,
    /// Why the daemon cannot tell what other programs use.
    pub why_unwatched: Option<String>,
    /// Why the last move to or from the card has failed.
    pub why_stuck: Option<String>,
}

impl fmt::Display for CardStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (held, parked) = (Size(self.held_bytes), Size(self.parked_bytes));
        let Some(reason) = self.reason else {
            return write!(f, "all data is on the card ({held})");
        };
        if self.has_left {
            write!(f, "the daemon has left the card, and {parked} is parked")?;
        } else {
            write!(f, "{held} is on the card, and {parked} is parked")?;
        }
        let [keep_free, limit] = [self.keep_free, self.vram_limit].map(|it| Size(it.unwrap_or(0)));
        match reason {
            Reason::KeepFree => write!(f, ", to keep {keep_free} free for other programs"),
            Reason::VramLimit => write!(f, ", since --vram-limit is {limit}"),
            Reason::ComputeProgram => write!(f, ", since a compute program is running"),
            Reason::Returning => write!(f, ", and waits to return"),
        }
    }
}
