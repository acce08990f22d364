//! Filling a new disk from a raw image.

use anyhow::{Context, Result};

use super::table::PlainVolume;
use crate::image::{Image, is_zero};
use crate::store::loading::for_each_part;

impl PlainVolume {
    /// Fills a new disk. What the image does not cover stays blank.
    pub fn load(&self, image: Image) -> Result<()> {
        for_each_part(image, self.size(), |mut offset, mut bytes| {
            while !bytes.is_empty() {
                let located = self.tiers.locate(offset, bytes.len() as u64);
                let (run, piece, _) = located.context("the image exceeds the disk")?;
                let (in_piece, rest) = bytes.split_at_mut(run.len);
                if !is_zero(in_piece) {
                    self.grow(run.piece)?;
                    let backing = piece.backing.snapshot().context("the piece has gone")?;
                    backing.live()?.write(run.offset, in_piece)?;
                }
                offset += run.len as u64;
                bytes = rest;
            }
            Ok(())
        })
    }
}
