//! Destroying a disk's contents: asking the gate, and wiping.

use anyhow::{Context, Result, bail};

use super::custody::State;
use super::instance::{CLEAN_UP, Disk};
use super::occupancy::Occupied;
use super::ownership::{Action, Event, Need, Objection};

/// The error of an action that would destroy data which somebody needs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DataNeeded(pub String);

/// Whether the operator has said to go ahead, whoever needs the data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Force {
    No,
    Yes,
}

impl From<bool> for Force {
    fn from(is_forced: bool) -> Self {
        if is_forced { Self::Yes } else { Self::No }
    }
}

impl Disk {
    /// For a front end that has not started a guest, and so is unknown to the gate.
    pub(super) fn refusal_for_front_end(&self, action: Action) -> anyhow::Error {
        DataNeeded(format!("'{}' {}", self.name(), Objection { action, need: Need::Connected }))
            .into()
    }

    /// Fails if `action` would destroy data that somebody needs.
    pub fn may(&self, action: Action, force: Force) -> Result<()> {
        self.ask_gate(&self.custody.lock(), action, force)
    }

    pub(super) fn ask_gate(&self, custody: &State, action: Action, force: Force) -> Result<()> {
        let objection = match force {
            Force::No => custody.may(action).err(),
            Force::Yes => {
                let mut needs = custody.ownership().needs(custody.circumstances());
                needs
                    .find(|need| !need.yields_to_force(action))
                    .map(|need| Objection { action, need })
            }
        };
        match (objection, custody.ownership().last_name()) {
            (None, _) => Ok(()),
            (Some(objection), None) => bail!(DataNeeded(format!("'{}' {objection}", self.name()))),
            (Some(objection), Some(guest)) => {
                bail!(DataNeeded(format!(
                    "'{}' {objection}. Its last guest is {guest}",
                    self.name()
                )))
            }
        }
    }

    /// Asks the gate, and keeps front ends out while the result lives, so that its answer stands.
    pub fn vacate_for(&self, action: Action) -> Result<Occupied> {
        let occupied = self.keep_vacant();
        self.may(action, Force::No)?;
        occupied.ok_or_else(|| self.refusal_for_front_end(action))
    }

    /// Blanks the disk. If a kill interrupts this, the record says so, and nobody sees the
    /// contents before [`Self::finish_wipe`] has run.
    pub fn wipe(&self, occupied: &Occupied, force: Force) -> Result<()> {
        {
            let mut custody = self.custody.lock();
            self.ask_gate(&custody, Action::Wipe, force)?;
            custody.apply(Event::WipeBegins)?;
        }
        self.carry_out_wipe(occupied)
    }

    /// It must be on record that the wipe has begun.
    pub(super) fn carry_out_wipe(&self, _: &Occupied) -> Result<()> {
        self.store.wipe()?;
        self.custody.lock().apply(Event::WipeEnds)
    }

    /// Does the wipe of `--wipe-on-disconnect`, if the guest has left and nobody needs its data.
    /// True if it has wiped.
    pub(super) fn wipe_if_abandoned(&self) -> Result<bool> {
        let is_abandoned = {
            let custody = self.custody.lock();
            custody.ownership().is_abandoned(custody.privacy)
        };
        // If another front end is in already, the disk is wiped when its guest is admitted.
        match is_abandoned.then(|| self.occupancy.take(CLEAN_UP)).flatten() {
            Some(occupied) => self.wipe_abandoned(&occupied),
            None => Ok(false),
        }
    }

    /// Like [`Self::wipe_if_abandoned`], for a caller that occupies the disk.
    pub(super) fn wipe_abandoned(&self, occupied: &Occupied) -> Result<bool> {
        {
            let mut custody = self.custody.lock();
            let ownership = custody.ownership();
            if !ownership.is_abandoned(custody.privacy) && !ownership.is_wiping() {
                return Ok(false);
            }
            custody.apply(Event::WipeBegins)?;
        }
        self.carry_out_wipe(occupied)?;
        log::info!("{}: wiped, since its front end has left", self.name());
        Ok(true)
    }

    /// Completes a wipe that a kill or an error interrupted.
    pub fn finish_wipe(&self, occupied: &Occupied) -> Result<()> {
        if self.is_wiping() {
            self.carry_out_wipe(occupied).context("cannot finish an interrupted wipe")?;
        }
        Ok(())
    }
}
