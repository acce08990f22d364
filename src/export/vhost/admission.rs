//! What a connection's rings and memory say about its guest, and how the disk has judged it.
//!
//! A guest is judged each time that its rings come to life, and not only when it connects. While
//! they are stopped, the front end may replace all of its memory, and says nothing of that.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::rand::GetRandomFlags;
use serde::{Deserialize, Serialize};

use super::dirty_log::Marker;
use super::session::Session;
use super::vring::Vring;
use crate::disk::{Evidence, FileIdentity, Fingerprint, Refusal, RingDigest, RingPlace, Verdict};
use crate::text::throttled_log::warn_throttled;

/// A front end that is slow to start its last rings must not get its guest refused.
const LAST_RINGS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Admission {
    /// No ring is live, or its requests wait until the disk can decide.
    #[default]
    Unjudged,
    /// It is being admitted for what its rings show. The disk knows it from then on, so a kill must
    /// not lose how it came.
    Waiting,
    /// It is served for what its rings have shown. One that starts later may still disprove that.
    Admitted,
    /// It is served since the disk knows its process or its memory.
    Returned,
    /// Its requests fail until it resets the device, or its data comes after all.
    Refused,
}

impl Admission {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Admitted | Self::Returned)
    }
}

/// What has been decided about a connection's guest.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Judgement {
    pub admission: Admission,
    /// It is the disk's guest, even while its rings are stopped. So its hang-up is a departure.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_joined: bool,
    /// How a refused guest's rings stood before our errors changed them. A mirror may yet bring the
    /// contents that it saw then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    came_with: Option<Fingerprint>,
    /// Where that guest's rings have stopped since. If they start there again, it is still the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    paused_at: Option<Fingerprint>,
}

/// The guest's requests are waiting for a verdict.
pub struct Held {
    since: Instant,
    is_explained: bool,
}

impl Session {
    /// Decides what can be decided. `settled` says that the front end has gone quiet.
    pub(super) fn judge(&mut self, settled: bool) -> Result<()> {
        if !self.vrings.iter().any(Vring::is_live) {
            self.note_stop()
        } else if self.judgement.admission.is_served() {
            self.follow()
        } else {
            self.consider(settled)
        }
    }

    /// No queue may be running. If the guest was being served, the disk remembers where its rings
    /// stand. It is judged anew when they start again.
    pub(super) fn note_stop(&mut self) -> Result<()> {
        for index in 0..self.vrings.len() {
            self.leave_nonce(index)?;
        }
        if self.judgement.admission.is_served()
            && let Some(fingerprint) = self.final_fingerprint()
        {
            self.attachment.note_stop(fingerprint, self.logging.active().is_some())?;
        }
        if self.judgement.admission == Admission::Refused {
            self.judgement.paused_at = self.final_fingerprint();
            if self.judgement.paused_at.is_some_and(Fingerprint::shows_use) {
                self.attachment.note_errors(self.process)?;
            }
        }
        self.judgement.admission = Admission::Unjudged;
        self.held = None;
        for vring in &mut self.vrings {
            vring.state.examined = false;
        }
        Ok(())
    }

    /// Makes a ring that is about to stop unlike any other guest's. Its thread must have ended. The
    /// front end may copy the guest's memory as soon as it hears that the ring has stopped.
    pub(super) fn leave_nonce(&self, index: usize) -> Result<()> {
        let vring = &self.vrings[index];
        let is_ours =
            self.judgement.admission.is_served() && vring.state.examined && vring.is_live();
        // After a kill the stop may be on record already, and the ring must stay as recorded.
        if !is_ours || self.attachment.is_stop_noted() {
            return Ok(());
        }
        let Some(ring) = vring.mapped(&self.memory) else { return Ok(()) };
        // A killed process may have done part of an open request, and so the contents are no longer
        // those of any earlier snapshot. Otherwise a ring with no new completion keeps its nonce.
        let has_moved_on = ring.has_open_requests()
            || (!ring.has_nonce() && vring.digest(&self.memory) != Some(RingDigest::UNUSED));
        if has_moved_on && ring.is_next_used_free() {
            let mut nonce = [0; 8];
            rustix::rand::getrandom(&mut nonce, GetRandomFlags::empty())?;
            ring.set_nonce(u64::from_ne_bytes(nonce));
            let log = self.logging.active();
            if let Some(marker) =
                log.and_then(|log| Marker::new(log, &self.memory, vring.state.log_address))
            {
                marker.used_ring(&ring);
            }
        }
        Ok(())
    }

    /// `None` if some ring that was served cannot be read.
    fn final_fingerprint(&self) -> Option<Fingerprint> {
        let is_lost = |vring: &Vring| vring.state.examined && vring.digest(&self.memory).is_none();
        let has_rings = self.vrings.iter().any(|vring| vring.digest(&self.memory).is_some());
        let fingerprint = self.fingerprint(|_| true);
        let is_exact = has_rings && !self.vrings.iter().any(is_lost) && !self.memory.truncated();
        is_exact.then_some(fingerprint)
    }

    fn fingerprint(&self, counts: impl Fn(&Vring) -> bool) -> Fingerprint {
        let counted = self.vrings.iter().enumerate().filter(|(_, vring)| counts(vring));
        Fingerprint::of(
            counted.filter_map(|(index, vring)| Some((index, vring.digest(&self.memory)?))),
        )
    }

    /// Keeps up with a guest that is being served.
    fn follow(&mut self) -> Result<()> {
        let Some(evidence) = self.evidence(Fingerprint::default(), true)? else { return Ok(()) };
        match self.examine_new_rings() {
            None => self.attachment.follow(&evidence),
            Some(refusal) => {
                self.stop_all();
                self.attachment.disown(&evidence)?;
                self.judgement.has_joined = false;
                self.refuse(refusal);
                Ok(())
            }
        }
    }

    /// Lets the rings that have started since the last call run. If one shows completions that this
    /// connection has not made, it says what that means for a guest that is being served.
    fn examine_new_rings(&mut self) -> Option<Refusal> {
        let mut refusal = None;
        for vring in self.vrings.iter_mut().filter(|it| it.state.started && !it.state.examined) {
            let Some(digest) = vring.digest(&self.memory) else { continue };
            vring.state.examined = true;
            match vring.state.left_as.take() {
                _ if digest == RingDigest::UNUSED => {}
                Some(left_as) if left_as == digest => {}
                Some(_) => refusal = Some(Refusal::Rewound),
                None if self.judgement.admission == Admission::Returned => {}
                None => refusal = Some(Refusal::UsedElsewhere),
            }
        }
        refusal
    }

    /// Asks the disk about a guest that is not being served.
    fn consider(&mut self, settled: bool) -> Result<()> {
        let has_all_rings = self.vrings.iter().all(|vring| vring.mapped(&self.memory).is_some());
        let is_refused = self.judgement.admission == Admission::Refused;
        if is_refused && self.examine_new_rings().is_some() {
            self.judgement.came_with = None;
        }
        let evidence = match self.judgement.came_with {
            Some(fingerprint) if is_refused => self.evidence(fingerprint, true)?,
            None if is_refused => None,
            _ => self.evidence_of_rings(settled || has_all_rings)?,
        };
        let Some(evidence) = evidence else { return Ok(()) };
        match self.try_to_admit(&evidence)? {
            Verdict::Matching | Verdict::Returning | Verdict::Newcomer => {}
            _ if is_refused => {}
            Verdict::Undecided => _ = self.hold(),
            Verdict::Refused(refusal) => {
                let for_rings = if has_all_rings { Duration::ZERO } else { LAST_RINGS };
                if self.hold_for(refusal) >= refusal.patience().max(for_rings) {
                    self.examine_new_rings();
                    // Nothing can bring the data of a guest that may have slept.
                    let may_be_served_yet = refusal != Refusal::MayHaveSlept;
                    self.judgement.came_with = may_be_served_yet.then_some(evidence.fingerprint);
                    self.refuse(refusal);
                }
            }
        }
        Ok(())
    }

    fn try_to_admit(&mut self, evidence: &Evidence) -> Result<Verdict> {
        let expected = self.attachment.judge(evidence);
        if !expected.serves() {
            return Ok(expected);
        }
        self.stop_all();
        let before = self.judgement.admission;
        // A refused guest stays so on record, since only then does it count how it came.
        let is_for_its_rings = expected != Verdict::Returning || before == Admission::Waiting;
        if is_for_its_rings && before != Admission::Refused {
            self.judgement.admission = Admission::Waiting;
            self.recorder.state(self.record());
        }
        let verdict = self.attachment.admit(evidence)?;
        if !verdict.serves() {
            self.judgement.admission = before;
            return Ok(verdict);
        }
        self.examine_new_rings();
        if !evidence.fingerprint.shows_use() {
            // The guest has reset the device, so the rings that it had before count no more.
            for vring in &mut self.vrings {
                vring.state.left_as = None;
            }
        }
        if !self.judgement.has_joined {
            self.attachment.disk.log_visit(format_args!("{} has connected", self.client().who()));
        }
        let admission = if is_for_its_rings { Admission::Admitted } else { Admission::Returned };
        self.judgement = Judgement { admission, has_joined: true, ..Judgement::default() };
        self.held = None;
        Ok(verdict)
    }

    fn hold(&mut self) -> &mut Held {
        self.held.get_or_insert_with(|| Held { since: Instant::now(), is_explained: false })
    }

    /// Returns how long the guest has been held.
    fn hold_for(&mut self, refusal: Refusal) -> Duration {
        let patience = refusal.patience();
        if !patience.is_zero() && !std::mem::replace(&mut self.hold().is_explained, true) {
            let who = self.client().who();
            self.attachment
                .disk
                .log_visit(format_args!("{who} waits up to {patience:?} for a mirror to finish"));
        }
        self.hold().since.elapsed()
    }

    fn refuse(&mut self, refusal: Refusal) {
        self.judgement.admission = Admission::Refused;
        self.judgement.paused_at = None;
        self.held = None;
        let disk = &self.attachment.disk;
        disk.refusals.add(1);
        warn_throttled!("{}: {} is refused: {refusal}", disk.name(), self.client().who());
    }

    fn evidence_of_rings(&self, is_complete: bool) -> Result<Option<Evidence>> {
        let mut fingerprint = self.fingerprint(|vring| vring.state.started);
        if is_complete && fingerprint.shows_use() {
            // A front end may leave some rings stopped, and those still stand as we left them.
            fingerprint = self.fingerprint(|_| true);
        }
        if self.judgement.paused_at == Some(fingerprint) {
            fingerprint = self.judgement.came_with.unwrap_or(fingerprint);
        }
        self.evidence(fingerprint, is_complete)
    }

    /// `None` while no ring is started and in guest memory.
    fn evidence(&self, fingerprint: Fingerprint, is_complete: bool) -> Result<Option<Evidence>> {
        let first_ring = self.vrings.iter().find(|vring| vring.mapped(&self.memory).is_some());
        let Some(address) = first_ring.map(|vring| vring.state.spec.used) else { return Ok(None) };
        let mut files = Vec::new();
        let mut ring = None;
        for (region, file) in self.memory.regions() {
            let file = FileIdentity::of(file)?;
            files.push(file);
            let within = address.checked_sub(region.user_address).filter(|&at| at < region.size);
            if let Some(within) = within {
                ring.get_or_insert(RingPlace { file, offset: region.file_offset + within });
            }
        }
        let (name, process) = (self.client().who(), self.process);
        Ok(ring.map(|ring| Evidence { name, process, files, ring, fingerprint, is_complete }))
    }
}
