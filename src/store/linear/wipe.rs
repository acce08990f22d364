//! Blanking a disk, and giving its memory back.

use std::collections::HashMap;

use anyhow::Result;

use super::backing::Backing;
use super::records::{Evidence, StoredPiece};
use super::table::{Maintenance, PlainVolume};
use super::targets::Targets;
use crate::text::size::Size;

impl PlainVolume {
    /// Makes sure that nothing which the disk held can ever be read again. No queue may be running.
    ///
    /// It then reads as zeros. A lost part gets new memory if its device has any to give, and
    /// otherwise goes on giving I/O errors, which is no reason for the wipe to fail.
    pub fn wipe(&self) -> Result<()> {
        self.wipe_pieces(&self.maintain()?)
    }

    pub(super) fn wipe_pieces(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        for (index, backing) in self.backings() {
            if !self.is_reserved(index) {
                self.free(index, self.freeze(maintenance, index))?;
            } else if backing.live().and_then(|memory| memory.zero()).is_err() {
                self.give_up(maintenance, index, &backing)?;
            } else if !backing.has_tail() {
                // A move to a GPU that never finished may have left a copy there.
                self.tails.discard(index);
            }
        }
        self.blank_reservations();
        self.replace_lost_pieces(maintenance);
        self.prune_seals(maintenance)
    }

    /// Lets go of memory that cannot be blanked, so that no later process serves it.
    fn give_up(&self, maintenance: &Maintenance<'_>, index: usize, old: &Backing) -> Result<()> {
        let placement = old.placement.clone();
        let stored =
            StoredPiece { placement, export: None, evidence: Evidence::None, vram_losses: None };
        self.record_store.put_piece(index, &stored)?;
        self.tails.discard(index);
        // A device that has failed stays in the table. That keeps it open, and so known as failed.
        if old.memory().is_none_or(|memory| memory.device().failure().is_none()) {
            let lost = Backing::lost(stored.placement);
            self.switch(index, self.freeze(maintenance, index), Some(lost));
        }
        Ok(())
    }

    fn replace_lost_pieces(&self, maintenance: &Maintenance<'_>) {
        // Each device's first refusal, and the bytes that stay lost on it.
        let mut refusals = HashMap::new();
        for (index, lost) in self.backings().filter(|(_, backing)| backing.live().is_err()) {
            let device = &lost.placement.device;
            let len = self.tiers.piece_len(index) as u64;
            if let Some((_, bytes)) = refusals.get_mut(device) {
                *bytes += len;
                continue;
            }
            let replace = || {
                let extent = self.allocate(&self.pool.open_stored(device)?, index)?;
                self.commit_blank(index, extent, lost.placement.clone())
            };
            match replace() {
                Ok(blank) => self.switch(index, self.freeze(maintenance, index), Some(blank)),
                Err(why) => {
                    refusals.insert(device.clone(), (why, len));
                }
            }
        }
        for (why, bytes) in refusals.into_values() {
            log::warn!(
                "{} of a wiped disk has no memory, and gives I/O errors until a `wipe` finds some \
                 (after a `restart`, if the device has failed): {why:#}",
                Size(bytes)
            );
        }
    }

    /// Wipes and frees all memory. No queue may be running, now or later. Dropping a volume does
    /// not wipe it, since the next process may need it.
    pub fn release(&self) {
        let maintenance = self.maintain_for_the_last_time();
        *self.targets.lock() = Targets::default();
        self.reservations.lock().clear();
        self.scrub_stale_copies();
        for (index, _) in self.backings() {
            self.switch(index, self.freeze(&maintenance, index), None);
        }
    }
}
