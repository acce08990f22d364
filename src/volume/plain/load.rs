//! Filling a new disk from a raw image.

use anyhow::{Context, Result};

use super::table::PlainVolume;
use crate::volume::image::{Image, is_zero};

const CHUNK: usize = 1 << 20;

impl PlainVolume {
    /// Fills a new disk. What the image does not cover stays blank.
    pub fn load(&self, mut image: Image) -> Result<()> {
        let size = self.size();
        image.check_fits(size)?;
        let mut buffer = vec![0; CHUNK];
        let mut done = 0;
        while let Some(offset) = image.next_data(done) {
            let Some((run, piece, _)) = self.tiers.locate(offset, CHUNK as u64) else {
                image.check_ends_at(size)?;
                break;
            };
            let part = &mut buffer[..run.len];
            let present = image.read(offset, part)?;
            part[present..].fill(0);
            if !is_zero(part) {
                self.grow(run.piece)?;
                let backing = piece.backing.snapshot().context("the piece has gone")?;
                backing.live()?.write(run.offset, part)?;
            }
            if present < run.len {
                break;
            }
            done = offset + run.len as u64;
        }
        image.check_unchanged()
    }
}
