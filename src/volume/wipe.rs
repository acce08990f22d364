//! Blanking a disk, and giving its memory back.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::backing::{Backing, Contents};
use super::records::StoredPiece;
use super::table::Volume;
use super::targets::Targets;
use crate::transfer::Extent;

impl Volume {
    /// Makes the whole disk read as zeros, lost parts included. No queue may be running.
    pub fn wipe(&self) -> Result<()> {
        let maintenance = self.maintain();
        // No later process may try the memory behind the pieces that this one could not reach.
        for (index, backing) in self.backings().filter(|(_, backing)| backing.is_out_of_reach()) {
            let placement = backing.placement.clone();
            self.ledger
                .put_piece(index, &StoredPiece { placement: placement.clone(), export: None })?;
            let lost = Backing { placement, contents: Contents::Lost };
            self.switch(index, self.freeze(&maintenance, index), Some(lost));
        }
        for (index, backing) in self.backings() {
            if self.is_thin() {
                self.free(index, self.freeze(&maintenance, index))?;
            } else if let Ok(extent) = backing.live() {
                Extent::zero(&extent.device, [extent])?;
            } else {
                let extent = self.allocate(&self.pool.open(&backing.placement.device)?, index)?;
                let fresh = self.commit(index, extent, backing.placement.clone())?;
                self.switch(index, self.freeze(&maintenance, index), Some(fresh));
            }
        }
        Ok(())
    }

    /// Wipes and frees all memory. No queue may be running, now or later. Dropping a volume does
    /// not wipe it, since the next process may need it.
    pub fn release(&self) {
        self.interrupted.store(true, Relaxed);
        let maintenance = self.maintain();
        *self.targets.lock() = Targets::default();
        for index in 0..self.pieces.len() {
            self.switch(index, self.freeze(&maintenance, index), None);
        }
    }
}
