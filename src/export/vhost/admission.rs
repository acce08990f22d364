//! What a connection's rings and memory say about its guest, and how the disk has judged it.
//!
//! A guest is judged each time that its rings come to life, and not only when it connects. While
//! they are stopped, the front end may replace all of its memory, and says nothing of that.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::rand::GetRandomFlags;

use super::persist::Admission;
use super::session::Session;
use super::vring::Vring;
use crate::disk::{
    FileIdentity, Fingerprint, ObservedGuest, Refusal, RingDigest, RingPlace, Verdict,
};
use crate::text::throttled_log::warn_throttled;

/// A front end that is slow to start its last rings must not get its guest refused.
const LAST_RINGS_TIMEOUT: Duration = Duration::from_secs(1);

impl Session {
    /// Admits or refuses the guest, if it can yet. `settled` says that the front end is quiet.
    pub fn judge(&mut self, settled: bool) -> Result<()> {
        ensure!(!self.memory.truncated(), "it has truncated its memory file");
        let is_served = self.state.admission.is_served();
        // A mirror may change the verdict on a guest that is not being served.
        if !std::mem::take(&mut self.has_changed) && is_served {
            return Ok(());
        }
        if !self.vrings.iter().any(Vring::is_live) {
            self.note_stop()?;
        } else if is_served {
            self.follow()?;
        } else {
            self.consider(settled)?;
        }
        // This is persisted before any ring is served. Otherwise the next process would take our
        // own completions for signs that the guest has run on another disk.
        self.persist_state();
        Ok(())
    }

    /// If the guest was being served, has the disk remember where its rings stand. The guest is
    /// judged anew when they start again. No worker may be running.
    pub fn note_stop(&mut self) -> Result<()> {
        for index in 0..self.vrings.len() {
            self.leave_nonce(index)?;
        }
        if self.state.admission.is_served()
            && let Some(fingerprint) = self.final_fingerprint()
        {
            self.attachment.note_stop(fingerprint, self.active_log().is_some())?;
        }
        if self.state.admission == Admission::Refused {
            self.state.paused_at = self.final_fingerprint();
            if self.state.paused_at.is_some_and(Fingerprint::shows_use) {
                self.attachment.note_errors(self.recorder.process)?;
            }
        }
        self.state.admission = Admission::Unjudged;
        self.waiting = None;
        self.vrings.iter_mut().for_each(|vring| vring.state.examined = false);
        Ok(())
    }

    /// Puts a random *nonce* in a used ring that is about to stop, which makes its fingerprint
    /// unlike any other guest's. The worker must have ended, and the front end must not have heard
    /// of the stop, since it may then copy the guest's memory.
    pub fn leave_nonce(&self, index: usize) -> Result<()> {
        let vring = &self.vrings[index];
        let is_ours = self.state.admission.is_served() && vring.state.examined && vring.is_live();
        // After a kill the stop may be on record already, and the ring must stay as recorded.
        if !is_ours || self.attachment.is_stop_noted() {
            return Ok(());
        }
        let Some(virtqueue) = vring.mapped(&self.memory) else { return Ok(()) };
        // A killed process may have done part of an open request, and so the contents are no longer
        // those of any earlier snapshot. Otherwise a ring with no new completion keeps its nonce.
        let has_moved_on = virtqueue.has_open_requests()
            || (!virtqueue.has_nonce() && vring.digest(&self.memory) != Some(RingDigest::UNUSED));
        if has_moved_on && virtqueue.is_next_used_free() {
            let mut nonce = [0; 8];
            rustix::rand::getrandom(&mut nonce, GetRandomFlags::empty())?;
            virtqueue.set_nonce(u64::from_ne_bytes(nonce));
            self.log_writer(vring).inspect(|log| log.mark_used_ring(&virtqueue));
        }
        Ok(())
    }

    /// `None` if some ring that was served cannot be read.
    fn final_fingerprint(&self) -> Option<Fingerprint> {
        let is_lost = |vring: &Vring| vring.state.examined && vring.digest(&self.memory).is_none();
        let has_rings = self.vrings.iter().any(|vring| vring.digest(&self.memory).is_some());
        // A truncation shows only once the memory has been touched, so this read comes first.
        let fingerprint = self.fingerprint(|_| true);
        let is_exact = has_rings && !self.vrings.iter().any(is_lost) && !self.memory.truncated();
        is_exact.then_some(fingerprint)
    }

    fn fingerprint(&self, counts: impl Fn(&Vring) -> bool) -> Fingerprint {
        let counted = self.vrings.iter().enumerate().filter(|(_, vring)| counts(vring));
        Fingerprint::of(counted.filter_map(|(index, it)| Some((index, it.digest(&self.memory)?))))
    }

    /// Checks the new rings of a guest that is being served, and records where its rings lie.
    fn follow(&mut self) -> Result<()> {
        let Some(seen) = self.observe(Fingerprint::default(), true)? else { return Ok(()) };
        let Some(refusal) = self.examine_new_rings() else {
            return self.attachment.follow(&seen);
        };
        self.stop_all();
        self.attachment.disown(&seen)?;
        self.state.has_joined = false;
        self.refuse(refusal);
        Ok(())
    }

    /// Lets the rings that have started since the last call run. Returns why a guest that is being
    /// served must be refused, if a ring shows completions that this connection has not made.
    fn examine_new_rings(&mut self) -> Option<Refusal> {
        let mut refusal = None;
        for vring in self.vrings.iter_mut().filter(|it| it.state.started && !it.state.examined) {
            let Some(digest) = vring.digest(&self.memory) else { continue };
            vring.state.examined = true;
            match vring.state.left_as.take() {
                _ if digest == RingDigest::UNUSED => {}
                Some(left_as) if left_as == digest => {}
                Some(_) => refusal = Some(Refusal::Rewound),
                None if self.state.admission == Admission::Returned => {}
                None => refusal = Some(Refusal::UsedElsewhere),
            }
        }
        refusal
    }

    /// Asks the disk about a guest that is not being served.
    fn consider(&mut self, settled: bool) -> Result<()> {
        let has_all_rings = self.vrings.iter().all(|vring| vring.mapped(&self.memory).is_some());
        let is_refused = self.state.admission == Admission::Refused;
        if is_refused && self.examine_new_rings().is_some() {
            self.state.came_with = None;
        }
        let seen = match self.state.came_with {
            Some(fingerprint) if is_refused => self.observe(fingerprint, true)?,
            None if is_refused => None,
            _ => self.observe_rings(settled || has_all_rings)?,
        };
        let Some(seen) = seen else { return Ok(()) };
        match self.try_to_admit(&seen)? {
            Verdict::Matching | Verdict::Returning | Verdict::Newcomer => {}
            _ if is_refused => {}
            Verdict::Undecided => _ = self.waiting.get_or_insert((Instant::now(), false)),
            Verdict::Refused(refusal) => {
                let for_rings = if has_all_rings { Duration::ZERO } else { LAST_RINGS_TIMEOUT };
                if self.wait_out(refusal) >= refusal.timeout().max(for_rings) {
                    self.examine_new_rings();
                    // Nothing can bring the data of a guest that may have slept.
                    let may_be_served_yet = refusal != Refusal::MayHaveSlept;
                    self.state.came_with = may_be_served_yet.then_some(seen.fingerprint);
                    self.refuse(refusal);
                }
            }
        }
        Ok(())
    }

    fn try_to_admit(&mut self, seen: &ObservedGuest) -> Result<Verdict> {
        let expected = self.attachment.judge(seen);
        if !expected.serves() {
            return Ok(expected);
        }
        self.stop_all();
        let before = self.state.admission;
        // A refused guest stays refused on record, since `came_with` counts only in that state.
        let is_for_its_rings = expected != Verdict::Returning || before == Admission::Admitting;
        if is_for_its_rings && before != Admission::Refused {
            self.state.admission = Admission::Admitting;
            self.persist_state();
        }
        let verdict = self.attachment.admit(seen)?;
        if !verdict.serves() {
            self.state.admission = before;
            return Ok(verdict);
        }
        self.examine_new_rings();
        if !seen.fingerprint.shows_use() {
            // The guest has reset the device, so the rings that it had before count no more.
            self.vrings.iter_mut().for_each(|vring| vring.state.left_as = None);
        }
        if !self.state.has_joined {
            self.attachment.disk.log_visit(format_args!("{} has connected", self.client().who()));
        }
        log::debug!("{}: its guest is served, as {verdict:?}", self.name());
        let admission = if is_for_its_rings { Admission::Admitted } else { Admission::Returned };
        (self.state.admission, self.state.has_joined) = (admission, true);
        (self.state.came_with, self.state.paused_at) = (None, None);
        self.waiting = None;
        Ok(verdict)
    }

    /// Lets the guest's requests wait in case the refusal passes. Returns the time waited.
    fn wait_out(&mut self, refusal: Refusal) -> Duration {
        let (who, timeout) = (self.client().who(), refusal.timeout());
        let (since, is_logged) = self.waiting.get_or_insert((Instant::now(), false));
        if !timeout.is_zero() && !std::mem::replace(is_logged, true) {
            let disk = &self.attachment.disk;
            disk.log_visit(format_args!("{who} waits up to {timeout:?} for a mirror to finish"));
        }
        since.elapsed()
    }

    fn refuse(&mut self, refusal: Refusal) {
        self.state.admission = Admission::Refused;
        self.state.paused_at = None;
        self.waiting = None;
        self.attachment.disk.refusals.add(1);
        warn_throttled!("{}: {} is refused: {refusal}", self.name(), self.client().who());
    }

    fn observe_rings(&self, is_complete: bool) -> Result<Option<ObservedGuest>> {
        let mut fingerprint = self.fingerprint(|vring| vring.state.started);
        if is_complete && fingerprint.shows_use() {
            // A front end may leave some rings stopped, and those still stand as we left them.
            fingerprint = self.fingerprint(|_| true);
        }
        if self.state.paused_at == Some(fingerprint) {
            fingerprint = self.state.came_with.unwrap_or(fingerprint);
        }
        self.observe(fingerprint, is_complete)
    }

    /// `None` while no ring is started and in guest memory.
    fn observe(
        &self,
        fingerprint: Fingerprint,
        is_complete: bool,
    ) -> Result<Option<ObservedGuest>> {
        let first_ring = self.vrings.iter().find(|vring| vring.mapped(&self.memory).is_some());
        let Some(address) = first_ring.map(|it| it.state.layout.used) else { return Ok(None) };
        let (mut files, mut ring) = (Vec::new(), None);
        for (region, file) in self.memory.regions() {
            let file = FileIdentity::of(file)?;
            files.push(file);
            let within = address.checked_sub(region.user_address).filter(|&at| at < region.size);
            if let Some(within) = within {
                ring.get_or_insert(RingPlace { file, offset: region.file_offset + within });
            }
        }
        let (name, process) = (self.client().who(), self.recorder.process);
        Ok(ring.map(|ring| ObservedGuest { name, process, files, ring, fingerprint, is_complete }))
    }
}
