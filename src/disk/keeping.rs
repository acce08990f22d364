//! Keeping a disk's contents for a guest that is away: saved, handed over or migrating.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::custody::Presence;
use super::guest::Process;
use super::instance::Disk;
use super::marks::Mark;
use super::ownership::{Event, ImageGuest, Need, Privacy, Reservation};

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
        self.custody.lock().presence()
    }

    pub fn claims(&self) -> Claims {
        let custody = self.custody.lock();
        let ownership = custody.ownership();
        Claims {
            is_spared: ownership.has_hand_over(),
            is_delivered: ownership.is_delivered(),
            awaits_guest: ownership.awaits_guest(),
            is_received: custody.has_receiver || ownership.transfer().is_some(),
            is_incomplete: !ownership.is_whole() && !ownership.is_wiping(),
            is_owed: ownership.is_unconfirmed(),
            was_migrating: ownership.was_migrating(),
        }
    }

    /// Whether a mirror or a guest that is away still needs the contents.
    pub fn is_needed(&self) -> bool {
        use Need::{Awaited, Mirroring, Reserved, Unconfirmed};
        let custody = self.custody.lock();
        let mut needs = custody.ownership().needs(custody.circumstances());
        needs.any(|need| matches!(need, Mirroring | Unconfirmed | Reserved | Awaited))
    }

    /// Whether the contents are kept for a guest that was saved or handed over.
    pub fn is_reserved(&self) -> bool {
        self.custody.lock().ownership().is_reserved()
    }

    /// Whether what a guest writes to this disk is for that guest alone.
    pub fn is_private(&self) -> bool {
        let custody = self.custody.lock();
        custody.ownership().privacy_on(custody.privacy) != Privacy::Shared
    }

    /// From now on the contents are kept for the guest that they belong to.
    pub fn announce(&self, hand_over: Reservation) -> Result<()> {
        let mut custody = self.custody.lock();
        ensure!(
            hand_over == Reservation::Always || custody.ownership().has_guests(),
            "'{}' has no guest to hand over: announce that before the guest leaves",
            self.name()
        );
        custody.apply(Event::Announced(hand_over))
    }

    /// Gives up the claims of an absent guest and of an unfinished mirror, and does the wipe that
    /// they have put off. True if there was one.
    pub fn give_up_claims(&self) -> Result<bool> {
        {
            let mut custody = self.custody.lock();
            let has_mirror = custody.has_sender || custody.has_receiver;
            ensure!(!has_mirror, "'{}' {}, or stop it", self.name(), Need::Mirroring);
            let is_connected = custody.is_connected;
            custody.apply(Event::ClaimsGivenUp { is_connected })?;
        }
        self.wipe_if_abandoned()
    }

    /// A new disk has been filled from an image. Call it before any front end can connect.
    pub fn note_image(&self, mut guest: Option<ImageGuest>) -> Result<()> {
        let mut custody = self.custody.lock();
        // Earlier releases did not mark the images of swap disks as private.
        if custody.privacy == Privacy::Private
            && (guest.is_some() || self.settings.is_saved_on_exit)
        {
            guest.get_or_insert_default().is_private = true;
        }
        if let Some(guest) = &mut guest {
            // An image that the disk never replaces keeps the guest's data, whoever boots here.
            guest.is_reserved &= self.settings.is_saved_on_exit;
        }
        custody.apply(Event::Loaded(guest))
    }

    /// Learns which guest depended on the last disk at `socket`, and marks its own guests there. Call
    /// it on a new disk, once that has its contents.
    pub fn recall_guest(&self, socket: &Path) -> Result<()> {
        let mut custody = self.custody.lock();
        if let Ok(Some(mark)) = Mark::read(socket) {
            custody.apply(Event::Recalled(mark))?;
        }
        custody.marked_at = Some(socket.into());
        Ok(())
    }

    /// Carries on with the marks of an earlier process, which may have been killed before its last.
    pub fn mark_guests_at(&self, socket: &Path) {
        let mut custody = self.custody.lock();
        custody.marked_at = Some(socket.into());
        if custody.ownership().mark().is_some() {
            custody.write_mark();
        }
    }

    /// The process of a guest that has not left, if that is known.
    pub fn running_process(&self) -> Option<Process> {
        let custody = self.custody.lock();
        custody.ownership().last_process().filter(|_| custody.circumstances().is_running)
    }

    /// The guest whom an image can serve, if its saving began at `began` and has just ended.
    pub fn guest_of_image(&self, began: Presence) -> Option<ImageGuest> {
        let custody = self.custody.lock();
        let ownership = custody.ownership();
        let fingerprint = custody.presence().at_rest_since(began);
        let fingerprint = fingerprint.filter(|fingerprint| fingerprint.shows_use());
        // The data may have been wiped since the image took it.
        let was_private = began.has_private_data;
        let is_private = was_private || ownership.has_private_data(custody.privacy);
        let is_reserved = fingerprint.is_some() && ownership.is_reserved();
        let guest = ImageGuest { fingerprint, is_private, is_reserved };
        (fingerprint.is_some() || is_private).then_some(guest)
    }
}
