//! A disk that a mirror is filling, for a guest that has yet to arrive.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::custody::{GuestState, State};
use super::fingerprint::Fingerprint;
use super::instance::Disk;
use super::ownership::{Event, Transfer};

/// There is one at a time. It does not occupy the disk, since the front end that the guest will
/// arrive in connects long before.
pub struct Receiving {
    disk: Arc<Disk>,
    transfer: Transfer,
    continues: bool,
    /// The mirror counts on what it has written so far.
    has_begun: Cell<bool>,
}

impl Disk {
    /// Changes nothing yet. A guest that arrives before its data waits for `patience`.
    pub fn begin_receiving(self: &Arc<Self>, id: u64, patience: Duration) -> Result<Receiving> {
        let name = self.name();
        ensure!(!self.settings.ublk, "'{name}' is a disk of this host, and not a VM's");
        self.settle()?;
        let mut custody = self.custody.lock();
        ensure!(!custody.has_receiver, "'{name}' is receiving another mirror already");
        self.check_unused(&custody)?;
        let continues = custody.ownership().transfer().is_some_and(|last| last.id == id);
        // A guest that has come paused has started no ring, so only its front end shows it.
        let may_be_paused =
            custody.ownership().has_all_of_awaited_guest() && self.occupancy.is_taken();
        ensure!(
            continues || !may_be_paused,
            "'{name}' is in use by a guest that was migrated or restored here, and has not run yet"
        );
        custody.has_receiver = true;
        Ok(Receiving {
            disk: self.clone(),
            transfer: Transfer { id, patience },
            continues,
            has_begun: Cell::new(continues),
        })
    }

    /// Whether the last mirror ended with this fingerprint, even if its guest has run on since.
    pub fn has_received(&self, fingerprint: Fingerprint) -> bool {
        self.custody.lock().ownership().received() == Some(fingerprint)
    }

    fn check_unused(&self, custody: &State) -> Result<()> {
        let name = self.name();
        let guest = custody.presence(self.occupancy.is_taken()).guest;
        ensure!(matches!(guest, GuestState::Left(_)), "'{name}' is in use by a guest");
        ensure!(!custody.ownership().is_wiping(), "'{name}' is being wiped: try again");
        self.check_not_owed(custody)?;
        ensure!(
            !custody.ownership().is_kept_for_absent_guest(),
            "'{name}' is kept for a guest that was saved or handed over. If that data is not \
             needed, `wipe` the disk first"
        );
        Ok(())
    }
}

impl Receiving {
    /// Whether the contents are still as an earlier connection of this transfer left them.
    pub fn continues(&self) -> bool {
        self.continues
    }

    /// Must succeed before the first change to the contents, and before any change after a seal. It
    /// puts on record that they are incomplete, and nobody's.
    pub fn open(&self) -> Result<()> {
        let mut custody = self.disk.custody.lock();
        self.disk.check_unused(&custody)?;
        ensure!(
            !self.has_begun.get() || self.has_the_contents(&custody),
            "a guest has used '{}' since the mirror began",
            self.disk.name()
        );
        custody.apply(Event::Receives(self.transfer))?;
        self.has_begun.set(true);
        Ok(())
    }

    /// Every change has been made. The contents now serve the guest with this fingerprint.
    pub fn seal(&self, fingerprint: Option<Fingerprint>) -> Result<()> {
        let mut custody = self.disk.custody.lock();
        if self.has_the_contents(&custody) {
            return custody.apply(Event::Sealed(fingerprint));
        }
        // The source seals when its guest stops, and again when that has left. By then it runs here.
        let is_repeated = self.has_begun.get() && custody.ownership().received() == fingerprint;
        ensure!(is_repeated, "a guest has used '{}' since the mirror began", self.disk.name());
        Ok(())
    }

    /// The last seal stands. It must be on record before the source hears that it may let go.
    pub fn finish(&self) -> Result<()> {
        self.disk.custody.lock().apply(Event::ReceivingEnds)
    }

    fn has_the_contents(&self, custody: &State) -> bool {
        custody.ownership().transfer().is_some_and(|last| last.id == self.transfer.id)
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.disk.custody.lock().has_receiver = false;
    }
}
