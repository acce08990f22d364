//! Sparing a disk's contents for a guest that will be back in another process.

use anyhow::Result;

use super::control::HandOverAction;
use super::server::Server;
use crate::disk::{Claims, HandOver};

impl Server {
    /// Returns who has a claim on the contents afterwards.
    pub(super) fn hand_over(&self, disk: Option<String>, action: HandOverAction) -> Result<Claims> {
        // A disk that is being removed must get no new records, since its name may be given out again.
        let _alone = self.lock_membership()?;
        let served = self.one(disk)?;
        let disk = &served.disk;
        match action {
            HandOverAction::Announce => {
                disk.announce(HandOver::Once)?;
                log::info!("{}: its guest is about to be handed over", disk.name());
            }
            HandOverAction::Always => disk.announce(HandOver::Always)?,
            HandOverAction::Cancel => {
                disk.give_up_claims()?;
                served.mirroring.tidy_up();
                log::info!("{}: its contents are no longer kept for an absent guest", disk.name());
            }
            HandOverAction::Show => {}
        }
        Ok(disk.claims())
    }
}
