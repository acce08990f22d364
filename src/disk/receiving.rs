//! A disk that a mirror is filling, for a guest that has yet to arrive.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::custody::State;
use super::destroying::Force;
use super::fingerprint::Fingerprint;
use super::instance::Disk;
use super::ownership::{Action, Event, Transfer};

/// There is one at a time. It does not occupy the disk, since the front end that the guest will
/// arrive in connects long before.
pub struct Receiving {
    disk: Arc<Disk>,
    transfer: Transfer,
    continues: bool,
    force: Force,
    /// The mirror counts on what it has written so far.
    has_begun: Cell<bool>,
}

impl Disk {
    /// Changes nothing yet.
    pub fn begin_receiving(
        self: &Arc<Self>,
        transfer: Transfer,
        force: Force,
    ) -> Result<Receiving> {
        let name = self.name();
        ensure!(!self.settings.ublk, "'{name}' is a disk of this host, and not a VM's");
        self.settle()?;
        let mut custody = self.custody.lock();
        ensure!(!custody.has_receiver, "'{name}' is receiving another mirror already");
        let continues = custody.ownership().transfer().is_some_and(|last| last.id == transfer.id);
        if !continues {
            self.check_replaceable(&custody, force)?;
        }
        custody.has_receiver = true;
        let has_begun = Cell::new(continues);
        Ok(Receiving { disk: self.clone(), transfer, continues, force, has_begun })
    }

    /// Whether the last mirror ended with this fingerprint, even if its guest has run on since.
    pub fn has_received(&self, fingerprint: Fingerprint) -> bool {
        self.custody.lock().ownership().received() == Some(fingerprint)
    }

    fn check_replaceable(&self, custody: &State, force: Force) -> Result<()> {
        let ownership = custody.ownership();
        ensure!(!ownership.is_wiping(), "'{}' is being wiped: try again", self.name());
        // A guest that has come paused has started no ring, so only its front end shows it.
        if ownership.has_all_of_awaited_guest() && self.occupancy.is_taken() {
            return Err(self.refusal_for_front_end(Action::Receive));
        }
        self.ask_gate(custody, Action::Receive, force)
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
        if self.has_begun.get() {
            let name = self.disk.name();
            ensure!(
                self.has_the_contents(&custody),
                "a guest has used '{name}' since the mirror began"
            );
        } else {
            // A guest may have come since the gate was asked. This mirror is no obstacle to itself.
            custody.has_receiver = false;
            let checked = self.disk.check_replaceable(&custody, self.force);
            custody.has_receiver = true;
            checked?;
        }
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
    pub fn finish(&self, is_reserved: bool) -> Result<()> {
        self.disk.custody.lock().apply(Event::ReceivingEnds { is_reserved })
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
