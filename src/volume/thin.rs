//! Thin disks: a piece gets memory at its first write, and gives it back once it is all zeros.
//!
//! A discard really zeroes its range, and the piece is then read back to see whether anything is
//! left. So there is no map of used blocks to keep right across crashes and racing requests.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::{Frozen, Target, Volume, piece_key};
use crate::transfer::Extent;

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    // Folding a block at a time lets the compiler use vector instructions.
    bytes.chunks(512).all(|block| block.iter().fold(0, |any, byte| any | byte) == 0)
}

fn holds_only_zeros(extent: &Extent) -> Result<bool> {
    let mut buffer = vec![0; 256 << 10];
    for offset in (0..extent.len).step_by(buffer.len()) {
        let part = &mut buffer[..(extent.len - offset).min(256 << 10)];
        extent.read(offset, part)?;
        if !is_zero(part) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Volume {
    /// Gives an empty piece memory on its column's device, or else where the disk spills.
    pub(super) fn grow(&self, index: usize) -> Result<()> {
        let targets = self.targets.lock();
        if self.pieces[index].backing.snapshot().is_some() {
            return Ok(());
        }
        let place = |target: Option<&Target>| {
            let target = target.context("the disk has been released")?;
            let slot = target
                .slot
                .as_ref()
                .with_context(|| format!("{} is not available", target.placement.device))?;
            self.commit(index, self.allocate(slot, index)?, target.placement.clone())
        };
        let (column, spill) =
            (self.layout.position(index).0, targets.get(self.layout.columns.len()));
        let backing = place(targets.get(column))
            .or_else(|error| if spill.is_some() { place(spill) } else { Err(error) })?;
        let _empty = self.pieces[index].backing.replace(Some(backing));
        Ok(())
    }

    pub(super) fn free(&self, index: usize, piece: Frozen<'_>) -> Result<()> {
        self.ledger.delete(&piece_key(index))?;
        self.switch(piece, None);
        Ok(())
    }

    /// Frees the pieces that discards have emptied. Does nothing while the disk is being moved.
    pub fn reclaim(&self) -> Result<()> {
        let Some(_alone) = self.maintenance.try_lock().filter(|_| self.thin) else { return Ok(()) };
        let mut freed = false;
        for (index, piece) in self.pieces.iter().enumerate() {
            let trimmed = piece.trimmed.load(Relaxed) && piece.trimmed.swap(false, Relaxed);
            let Some(backing) = trimmed.then(|| piece.backing.snapshot()).flatten() else {
                continue;
            };
            let Ok(extent) = backing.live() else { continue };
            // The first look holds no write back. The discard itself must have finished for it.
            self.grace.synchronize();
            if !holds_only_zeros(extent)? {
                continue;
            }
            let frozen = Frozen::new(piece);
            self.grace.synchronize();
            if holds_only_zeros(extent)? {
                self.free(index, frozen)?;
                freed = true;
            }
        }
        if freed { self.prune_seals() } else { Ok(()) }
    }
}
