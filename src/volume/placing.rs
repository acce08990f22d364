//! Giving a piece new memory. The memory is recorded before the table points to it, so a kill at
//! any instant leaves one whole copy of the piece on record.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::backing::{Backing, Contents};
use super::records::{Placement, StoredPiece};
use super::table::Volume;
use crate::transfer::{Extent, OpenDevice};

impl Volume {
    /// Blank memory for piece `index`.
    pub(super) fn allocate(&self, device: &Arc<OpenDevice>, index: usize) -> Result<Extent> {
        let mut extents = Extent::allocate(device, &[self.layout.piece_len(index)])
            .with_context(|| device.spec.to_string())?;
        extents.pop().context("the device returned no memory")
    }

    /// Writes down that `extent` holds piece `index`. From here on a crash leaves the piece there,
    /// so it must have the piece's contents, and go into the table before any further write.
    pub(super) fn commit(
        &self,
        index: usize,
        mut extent: Extent,
        placement: Placement,
    ) -> Result<Backing> {
        let mut record = || {
            let export = if self.ledger.is_kept() { extent.export()? } else { None };
            if export.is_some() {
                self.seal(&extent.device)?;
            }
            self.ledger.put_piece(index, &StoredPiece { placement: placement.clone(), export })
        };
        record().inspect_err(|_| extent.scrub())?;
        Ok(Backing { placement, contents: Contents::Held(extent) })
    }
}
