//! Writing a live disk to a raw image.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::gate::WriteGate;
use super::table::{PlainVolume, Report};
use crate::image::{check_new, write_sparsely};

const CHUNK: usize = 1 << 20;

impl PlainVolume {
    /// Writes the disk as it is at this moment, and returns its size. Reads go on. A write waits
    /// until its piece has been saved, and that piece is taken next.
    pub fn save_to(&self, file: &File, report: Report<'_>) -> Result<u64> {
        check_new(file)?;
        let _maintenance = self.maintain()?;
        file.set_len(self.size())?;
        let frozen =
            WriteGate::freeze_all(self.tiers.pieces().map(|(_, piece)| &piece.gate), &self.grace);
        // Taking a piece out of this map thaws it.
        let mut unsaved: BTreeMap<_, _> = frozen.into_iter().enumerate().collect();
        // An empty piece is a hole in the image, so it is saved already.
        unsaved.retain(|&index, _| self.tiers.piece(index).backing.snapshot().is_some());
        let left: u64 = unsaved.keys().map(|&index| self.tiers.piece_len(index) as u64).sum();
        let mut done = self.size() - left;
        let mut buffer = vec![0; CHUNK];
        while let Some(&first) = unsaved.keys().next() {
            self.report_progress(report, done, self.size())?;
            let wanted = self.wanted.load(Relaxed);
            let index = if unsaved.contains_key(&wanted) { wanted } else { first };
            self.save_piece(index, file, &mut buffer)?;
            unsaved.remove(&index);
            done += self.tiers.piece_len(index) as u64;
        }
        report(done, done);
        Ok(done)
    }

    fn save_piece(&self, index: usize, file: &File, buffer: &mut [u8]) -> Result<()> {
        let Some(backing) = self.tiers.piece(index).backing.snapshot() else { return Ok(()) };
        let memory = backing.live()?;
        let mut offset = 0;
        while offset < memory.len() {
            let (on_disk, contiguous) =
                self.tiers.disk_offset(index, offset).context("the layout is broken")?;
            let part = &mut buffer[..(memory.len() - offset).min(CHUNK).min(contiguous as usize)];
            memory.read(offset, part)?;
            write_sparsely(file, part, on_disk)?;
            offset += part.len();
        }
        memory.check_token()
    }
}
