//! Whether a disk's contents may serve a guest, and if not, why.

use std::time::Duration;

use super::rules::Privacy::{self, Private, Shared, WipedOnDisconnect};
use super::rules::{Action, Circumstances, Force, Need, Objection};
use super::state::{Contents, KnownGuest, Ownership};
use crate::disk::guest::ObservedGuest;

/// A source whose guest has left needs only moments to finish its mirror.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The guest's rings stand exactly where they stood when these contents last served it.
    Matching,
    /// The guest is known by its process or its memory, and its rings do not contradict that: it
    /// has reset them, or nobody saw them stop.
    Returning,
    /// The guest has shown no sign of having run before, so it expects nothing of the contents.
    Newcomer,
    /// The verdict depends on rings that the front end may yet start.
    Undecided,
    Refused(Refusal),
}

impl Verdict {
    pub fn serves(self) -> bool {
        matches!(self, Self::Matching | Self::Returning | Self::Newcomer)
    }
}

const RUNNING: &str = "a running guest has reconnected, but";
const REBOOT: &str = "Its requests fail until it resets the device: reboot it";
const LOST: &str = "lost with an earlier daemon, or the guest was restored without its disk, or \
    migrated with no mirror (then run `mirror` on the host that it left)";

/// As much as the disk knows of why its contents are not for a guest.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the guest's rings are not as this disk left them, so it was rewound to a snapshot, as by \
         loadvm, and the disk was not. {REBOOT}"
    )]
    Rewound,
    #[error("{RUNNING} the disk is blank. It was wiped{}, or {LOST}. {REBOOT}", why_wiped(*.0))]
    Blank(Privacy),
    #[error(
        "{RUNNING} the disk is not as it left it. It was written by another guest, or by this one \
         after the snapshot that it was restored from, or its data was {LOST}. {REBOOT}"
    )]
    Overwritten,
    #[error(
        "{RUNNING} from another process, and --wipe-on-disconnect lets that have the data only if \
         `hand-over` was run first. {REBOOT}"
    )]
    Unannounced,
    #[error(
        "the guest's data was wiped or lost while its VM ran, and it may only have woken from a \
         sleep. {REBOOT}"
    )]
    MayHaveSlept,
    /// The guest was admitted, and then started one more ring.
    #[error("{RUNNING} one of its rings holds requests that this disk did not serve. {REBOOT}")]
    UsedElsewhere,
    #[error(
        "{RUNNING} the disk was loaded from an image that is older or newer than the guest, or is \
         another guest's. {REBOOT}"
    )]
    ImageOfAnotherMoment,
    #[error(
        "{RUNNING} the disk was loaded from an image that has no valid note of its guest, so it \
         may not be what this one last saw. {REBOOT}"
    )]
    ImageOfNoGuest,
    /// With the time for which the mirror has asked that guests wait for it.
    #[error(
        "a guest has arrived, but the mirror has not finished bringing its data. Its requests \
         fail until it has: run `mirror` again on the host that the guest left"
    )]
    MirrorUnfinished(Duration),
    /// A newcomer would destroy what somebody else still needs.
    #[error("a new guest has booted, and its requests fail, since the disk {0}")]
    Needed(Objection),
}

fn why_wiped(privacy: Privacy) -> &'static str {
    match privacy {
        Shared => "",
        Private => ", as a private disk is when another guest boots",
        WipedOnDisconnect => ", as --wipe-on-disconnect does unless `hand-over` was run first",
    }
}

impl Refusal {
    /// How long the guest's requests should wait before they fail, since the reason may pass.
    pub fn timeout(self) -> Duration {
        match self {
            Self::MirrorUnfinished(timeout) => timeout,
            Self::Needed(Objection { need: Need::Unconfirmed, .. }) => DELIVERY_TIMEOUT,
            _ => Duration::ZERO,
        }
    }
}

impl Ownership {
    pub fn judge(&self, seen: &ObservedGuest, now: Circumstances) -> Verdict {
        let privacy = self.privacy_on(now.privacy);
        let shows_use = seen.fingerprint.shows_use();
        let known = self.guests.iter().rfind(|KnownGuest { guest, .. }| {
            seen.is(guest) || (privacy == Shared && seen.has_memory_of(guest))
        });
        let is_awaited = seen.matches(self.awaited);
        let matches_itself = known.is_some_and(|known| seen.matches(known.stopped_at));
        let matches_any = self.guests.iter().any(|known| seen.matches(known.stopped_at));
        // `--wipe-on-disconnect` promises that the data ends with its VM's process. So such a disk
        // goes to another process only if the guest was saved or has a reservation.
        let ends_with_process = privacy == WipedOnDisconnect;
        let may_move = !ends_with_process || self.reservation.is_some() || self.was_migrating();
        let is_returning = match known.map(|known| known.stopped_at) {
            Some(None) => true,
            Some(Some(stopped_at)) => !shows_use && seen.has_shown_all(stopped_at),
            None => self.from_format_1.as_ref().is_some_and(|it| it.has(seen, ends_with_process)),
        };
        if shows_use && (is_awaited || matches_itself || (may_move && matches_any)) {
            Verdict::Matching
        } else if is_returning {
            Verdict::Returning
        } else if is_awaited && !self.is_unconfirmed() {
            // A mirror has brought the contents for a guest whose rings are unused since a reset.
            Verdict::Newcomer
        } else if !seen.is_complete {
            Verdict::Undecided
        } else if now.is_backed
            && self.contents == Contents::Blank
            && self.unaware_of_loss.is_some_and(|guest| seen.is(&guest))
        {
            // The guest ran on an earlier daemon, and all that it wrote there is in the file.
            Verdict::Returning
        } else if let Some(mirror) = self.incoming().filter(|_| shows_use || now.has_receiver) {
            // While a mirror is connected, even a guest with unused rings may be the one it is for.
            Verdict::Refused(Refusal::MirrorUnfinished(mirror.timeout))
        } else if shows_use {
            Verdict::Refused(match self.contents {
                _ if known.is_some() => Refusal::Rewound,
                _ if matches_any => Refusal::Unannounced,
                Contents::Loaded if self.fingerprint().is_some() => Refusal::ImageOfAnotherMoment,
                Contents::Loaded => Refusal::ImageOfNoGuest,
                Contents::Used(_) => Refusal::Overwritten,
                _ => Refusal::Blank(privacy),
            })
        } else if self.unaware_of_loss.is_some_and(|guest| seen.is(&guest)) {
            Verdict::Refused(Refusal::MayHaveSlept)
        } else if let Err(objection) = self.may(Action::Boot(seen.process), Force::No, now) {
            Verdict::Refused(Refusal::Needed(objection))
        } else {
            Verdict::Newcomer
        }
    }
}
