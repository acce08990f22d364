//! Keeping a disk's contents for a guest that is away: saved, handed over or migrating.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::custody::{Presence, State};
use super::instance::Disk;
use super::ownership::{Event, HandOver, ImageGuest};

/// Who may still need a disk's contents, though no guest is using them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Claims {
    /// A hand-over is announced.
    pub is_spared: bool,
    /// They came from an image or a mirror, for a guest that has not been served yet.
    pub awaits_guest: bool,
    /// A mirror is bringing them, or has, and no guest has been served yet.
    pub is_received: bool,
    /// A mirror has brought only part of them so far.
    pub is_incomplete: bool,
    /// A mirror has begun to send them, and the other host has not confirmed.
    pub is_owed: bool,
    /// Their guest has left, and another host has confirmed that it has them.
    pub is_delivered: bool,
    /// Their guest stopped while its memory was being migrated.
    pub was_migrating: bool,
}

impl Disk {
    pub fn presence(&self) -> Presence {
        self.custody.lock().presence(self.occupancy.is_taken())
    }

    pub fn claims(&self) -> Claims {
        let custody = self.custody.lock();
        let ownership = custody.ownership();
        Claims {
            is_spared: ownership.is_spared(),
            is_delivered: ownership.is_delivered(),
            awaits_guest: ownership.awaits_guest(),
            is_received: custody.has_receiver || ownership.transfer().is_some(),
            is_incomplete: !ownership.is_whole() && !ownership.is_wiping(),
            is_owed: ownership.is_owed(),
            was_migrating: ownership.was_migrating(),
        }
    }

    /// Fails if a mirror still needs the contents.
    pub fn check_not_needed(&self) -> Result<()> {
        let custody = self.custody.lock();
        self.check_no_mirror(&custody)?;
        self.check_not_owed(&custody)
    }

    /// Whether a mirror or an announced guest still needs the contents, though their front end has left.
    pub fn is_needed(&self) -> bool {
        self.check_not_needed().is_err()
            || self.custody.lock().ownership().is_kept_for_absent_guest()
    }

    pub(super) fn check_no_mirror(&self, custody: &State) -> Result<()> {
        let has_mirror = custody.has_sender || custody.has_receiver;
        ensure!(!has_mirror, "a mirror is copying '{}': let it finish, or stop it", self.name());
        Ok(())
    }

    pub(super) fn check_not_owed(&self, custody: &State) -> Result<()> {
        ensure!(
            !custody.ownership().is_owed(),
            "'{}' holds the data of a guest that may have migrated, and its mirror has not finished: \
             run `mirror` again, or give that data up with `hand-over --cancel`",
            self.name()
        );
        Ok(())
    }

    /// From now on `--wipe-on-disconnect` spares the contents for the guest that they belong to.
    pub fn announce(&self, hand_over: HandOver) -> Result<()> {
        let mut custody = self.custody.lock();
        ensure!(
            hand_over == HandOver::Always || custody.ownership().has_guests(),
            "'{}' has no guest to hand over: announce that before the guest leaves",
            self.name()
        );
        custody.apply(Event::Announced(hand_over))
    }

    /// Takes back an announcement and an unfinished mirror's claim, and does the wipe that they have
    /// put off. True if there was one.
    pub fn give_up_claims(&self) -> Result<bool> {
        {
            let mut custody = self.custody.lock();
            self.check_no_mirror(&custody)?;
            custody.apply(Event::ClaimsGivenUp)?;
        }
        self.wipe_if_abandoned()
    }

    /// A new disk has been filled from an image. Call it before any front end can connect.
    pub fn note_image(&self, guest: Option<ImageGuest>) -> Result<()> {
        self.custody.lock().apply(Event::Loaded(guest))
    }

    /// The guest whom an image can serve, if its saving began at `began` and has just ended.
    pub fn guest_of_image(&self, began: Presence) -> Option<ImageGuest> {
        let custody = self.custody.lock();
        let fingerprint = custody.presence(self.occupancy.is_taken()).at_rest_since(began);
        let fingerprint = fingerprint.filter(|fingerprint| fingerprint.shows_use());
        let is_private = custody.ownership().needs_wipe(custody.privacy);
        (fingerprint.is_some() || is_private).then_some(ImageGuest { fingerprint, is_private })
    }
}
