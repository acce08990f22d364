//! Whether a disk's contents may serve a guest.

use super::gate::{Action, Circumstances};
use super::state::{Contents, Privacy};
use super::verdict::{Refusal, Verdict};
use super::{Known, Ownership, is_heir, is_same};
use crate::disk::fingerprint::Fingerprint;
use crate::disk::guest::Evidence;

/// Whether the front end has started all the rings that `remembered` could be about.
fn has_shown_enough(evidence: &Evidence, remembered: Fingerprint) -> bool {
    evidence.is_complete || evidence.fingerprint.has_as_many_rings_as(remembered)
}

fn matches(evidence: &Evidence, remembered: Option<Fingerprint>) -> bool {
    remembered.is_some_and(|remembered| {
        remembered.has_same_completions(evidence.fingerprint)
            && has_shown_enough(evidence, remembered)
    })
}

impl Ownership {
    pub fn judge(&self, evidence: &Evidence, now: Circumstances) -> Verdict {
        let privacy = self.privacy_on(now.privacy);
        let shows_use = evidence.fingerprint.shows_use();
        let known = self.recognise(evidence, privacy);
        if shows_use && self.expects(evidence, known, privacy) {
            return Verdict::Matching;
        }
        let is_returning = match known {
            Some(Known { stopped_at: None, .. }) => true,
            Some(Known { stopped_at: Some(at), .. }) => {
                !shows_use && has_shown_enough(evidence, *at)
            }
            None => self.from_format_1.as_ref().is_some_and(|it| it.contains(evidence, privacy)),
        };
        if is_returning {
            Verdict::Returning
        } else if !self.is_unconfirmed() && matches(evidence, self.awaited) {
            // A mirror has brought these for a guest that has not used its rings since a reset.
            Verdict::Newcomer
        } else if !evidence.is_complete {
            Verdict::Undecided
        } else if let Some(transfer) = self.transfer().filter(|_| shows_use || now.has_receiver) {
            // While a mirror is connected, even a guest with unused rings may be the one it is for.
            Verdict::Refused(Refusal::MirrorUnfinished(transfer.patience))
        } else if shows_use {
            Verdict::Refused(self.why_not(evidence, known, privacy))
        } else if self.bereft.is_some_and(|guest| is_same(&guest, evidence)) {
            Verdict::Refused(Refusal::MayHaveSlept)
        } else if let Err(objection) = self.may(Action::Boot(evidence.process), now) {
            Verdict::Refused(Refusal::Needed(objection))
        } else {
            Verdict::Newcomer
        }
    }

    fn recognise(&self, evidence: &Evidence, privacy: Privacy) -> Option<&Known> {
        self.guests.iter().rfind(|known| {
            is_same(&known.guest, evidence)
                || (privacy == Privacy::Shared && is_heir(&known.guest, evidence))
        })
    }

    /// `--wipe-on-disconnect` promises that the data ends with its VM's process. So such a disk goes
    /// to another process only if the guest was saved, or the host has said that it is coming.
    fn expects(&self, evidence: &Evidence, known: Option<&Known>, privacy: Privacy) -> bool {
        let may_change_process =
            privacy != Privacy::WipedOnDisconnect || self.has_hand_over() || self.was_migrating();
        matches(evidence, self.awaited)
            || known.is_some_and(|known| matches(evidence, known.stopped_at))
            || (may_change_process && self.has_stopped_at(evidence))
    }

    fn has_stopped_at(&self, evidence: &Evidence) -> bool {
        self.guests.iter().any(|known| matches(evidence, known.stopped_at))
    }

    fn why_not(&self, evidence: &Evidence, known: Option<&Known>, privacy: Privacy) -> Refusal {
        if known.is_some() {
            Refusal::Rewound
        } else if self.has_stopped_at(evidence) {
            Refusal::Unannounced
        } else if self.contents == Contents::Loaded && self.fingerprint().is_some() {
            Refusal::ImageOfAnotherMoment
        } else if self.contents == Contents::Loaded {
            Refusal::ImageOfNoGuest
        } else if matches!(self.contents, Contents::Used(_)) {
            Refusal::Overwritten
        } else {
            Refusal::Blank(privacy)
        }
    }
}
