//! Sparing a disk's contents for a guest that will be back in another process.

use anyhow::Result;

use super::server::Server;
use crate::api::{HandOverAction, HandedOver};
use crate::disk::Reservation;

impl Server {
    pub(super) fn hand_over(
        &self,
        disk: Option<String>,
        action: HandOverAction,
    ) -> Result<HandedOver> {
        // A disk that is being removed must get no new records, since its name may be given out again.
        let _alone = self.lock_membership()?;
        let served = self.one(disk)?;
        let disk = &served.disk;
        let mut was_wiped = false;
        match action {
            HandOverAction::Announce => {
                disk.announce(Reservation::Once)?;
                log::info!("{}: its guest is about to be handed over", disk.name());
            }
            HandOverAction::Always => disk.announce(Reservation::Always)?,
            HandOverAction::Cancel => {
                was_wiped = disk.give_up_claims()?;
                served.mirroring.tidy_up();
                log::info!("{}: its contents are no longer kept for an absent guest", disk.name());
            }
            HandOverAction::Show => {}
        }
        Ok(HandedOver { claims: disk.claims(), was_wiped })
    }
}
