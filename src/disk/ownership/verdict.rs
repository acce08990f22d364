//! What a disk can say to a guest, and why it may refuse one.

use std::fmt;
use std::time::Duration;

use super::gate::{Need, Objection};
use super::state::Privacy;

/// A source whose guest has left needs only moments to finish its mirror.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Its rings stand exactly where they stood when these contents last served it.
    Matching,
    /// It is known by its process or its memory, and its rings say nothing against that: it has
    /// reset them, or nobody saw them stop.
    Returning,
    /// It has shown no sign of having run before, so it expects nothing of the contents.
    Newcomer,
    /// It depends on rings that the front end may yet start.
    Undecided,
    Refused(Refusal),
}

impl Verdict {
    pub fn serves(self) -> bool {
        matches!(self, Self::Matching | Self::Returning | Self::Newcomer)
    }
}

/// As much as the disk knows of why its contents are not for a guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Rewound,
    Blank(Privacy),
    Overwritten,
    Unannounced,
    /// It has reset the device, but its VM was running when its data was lost.
    MayHaveSlept,
    /// It was admitted, and then started one more ring.
    UsedElsewhere,
    ImageOfAnotherMoment,
    ImageOfNoGuest,
    /// With the time for which the mirror has asked that guests wait for it.
    MirrorUnfinished(Duration),
    /// A newcomer would destroy what somebody else still needs.
    Needed(Objection),
}

impl Refusal {
    /// How long the guest's requests should wait, since its reason may pass.
    pub fn patience(self) -> Duration {
        match self {
            Self::MirrorUnfinished(patience) => patience,
            Self::Needed(Objection { need: Need::Unconfirmed, .. }) => DELIVERY_PATIENCE,
            _ => Duration::ZERO,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RUNNING: &str = "a running guest has reconnected, but";
        const REBOOT: &str = "Its requests fail until it resets the device: reboot it";
        const NO_MIRROR: &str = "or the guest was restored without its disk, or migrated with no \
            mirror (then run `mirror` on the host that it left)";
        match self {
            Self::Rewound => write!(
                f,
                "the guest's rings are not as this disk left them, so it was rewound to a snapshot, \
                 as by loadvm, and the disk was not. {REBOOT}"
            ),
            Self::Blank(Privacy::Shared) => write!(
                f,
                "{RUNNING} the disk is blank. It was wiped, or lost with an earlier daemon, \
                 {NO_MIRROR}. {REBOOT}"
            ),
            Self::Blank(Privacy::Private) => write!(
                f,
                "{RUNNING} the disk is blank. It was wiped, as a private disk is when another guest \
                 boots, or lost with an earlier daemon, {NO_MIRROR}. {REBOOT}"
            ),
            Self::Blank(Privacy::WipedOnDisconnect) => write!(
                f,
                "{RUNNING} the disk is blank. It was wiped, as --wipe-on-disconnect does unless \
                 `hand-over` was run first, or lost with an earlier daemon, {NO_MIRROR}. {REBOOT}"
            ),
            Self::Overwritten => write!(
                f,
                "{RUNNING} the disk is not as it left it. It was written by another guest, or by \
                 this one after the snapshot that it was restored from, or its data was lost \
                 with an earlier daemon, {NO_MIRROR}. {REBOOT}"
            ),
            Self::Unannounced => write!(
                f,
                "{RUNNING} from another process, and --wipe-on-disconnect lets that have the data \
                 only if `hand-over` was run first. {REBOOT}"
            ),
            Self::MayHaveSlept => write!(
                f,
                "the guest's data was wiped or lost while its VM ran, and it may only have woken \
                 from a sleep. {REBOOT}"
            ),
            Self::UsedElsewhere => write!(
                f,
                "{RUNNING} one of its rings holds requests that this disk did not serve. {REBOOT}"
            ),
            Self::ImageOfAnotherMoment => write!(
                f,
                "{RUNNING} the disk was loaded from an image that is older or newer than the \
                 guest, or is another guest's. {REBOOT}"
            ),
            Self::ImageOfNoGuest => write!(
                f,
                "{RUNNING} the disk was loaded from an image that has no valid note of its guest, \
                 so it may not be what this one last saw. {REBOOT}"
            ),
            Self::MirrorUnfinished(_) => write!(
                f,
                "a guest has arrived, but the mirror has not finished bringing its data. Its \
                 requests fail until it has: run `mirror` again on the host that the guest left"
            ),
            Self::Needed(objection) => {
                write!(
                    f,
                    "a new guest has booted, and its requests fail, since the disk {objection}"
                )
            }
        }
    }
}
