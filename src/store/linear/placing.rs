//! Giving a piece new memory. The memory is recorded before the table points to it, so a kill at
//! any instant leaves one whole copy of the piece on record.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::backing::{Backing, Contents, Memory};
use super::descriptors::KeptDescriptor;
use super::records::{Format, Placement, StoredPiece};
use super::table::PlainVolume;
use crate::transfer::{Extent, OpenDevice};

impl PlainVolume {
    /// Whether the parent holds a descriptor for each piece on `device`.
    pub(super) fn outlives_process(&self, device: &OpenDevice) -> bool {
        self.record_store.is_persistent() && device.traits.exports
    }

    /// An extent of zeros for piece `index`.
    pub(super) fn allocate(&self, device: &Arc<OpenDevice>, index: usize) -> Result<Extent> {
        let mut extents = Extent::allocate(device, &[self.tiers.piece_len(index)])
            .with_context(|| device.spec.to_string())?;
        extents.pop().context("the device returned no memory")
    }

    /// Gives a new extent what will prove that it has kept its contents. The piece's tail is left
    /// as it is, since the piece's present memory may be using it.
    pub(super) fn prepare(&self, index: usize, extent: Extent) -> Result<Memory> {
        let mut memory = Memory::from(extent);
        memory.extent.journal_position = self.journal_position(index);
        if !memory.device().spec.is_gpu() {
            return Ok(memory);
        }
        if self.format() == Format::One {
            self.seal(memory.device())?;
            return Ok(memory);
        }
        memory.tail = self.tails.reserve(index, memory.len(), &self.record_store)?.into();
        memory.token = memory.write_token()?.into();
        Ok(memory)
    }

    /// Writes down that `memory` holds piece `index`. From here on a crash leaves the piece there,
    /// so it must have the piece's contents, and go into the table before any further write.
    pub(super) fn commit(
        &self,
        index: usize,
        mut memory: Memory,
        placement: Placement,
    ) -> Result<Backing> {
        let mut record = || {
            let export =
                if self.record_store.is_persistent() { memory.extent.export()? } else { None };
            let stored = StoredPiece {
                placement: placement.clone(),
                export,
                evidence: memory.evidence(),
                vram_losses: memory.device().vram_losses,
            };
            self.record_store.put_piece(index, &stored)?;
            anyhow::Ok(stored.export)
        };
        let export = record().inspect_err(|_| memory.extent.scrub())?;
        let descriptor = export.is_some().then(KeptDescriptor::new);
        if memory.lacks_token() {
            *memory.spare_export.get_mut() = export;
        }
        Ok(Backing { placement, contents: Contents::Held(memory), _descriptor: descriptor })
    }

    /// Makes an extent of zeros the memory of a piece that is empty or lost.
    pub(super) fn commit_blank(
        &self,
        index: usize,
        extent: Extent,
        placement: Placement,
    ) -> Result<Backing> {
        // A kill may have left the tail of the piece's last memory behind.
        self.tails.discard(index);
        self.commit(index, self.prepare(index, extent)?, placement)
    }
}
