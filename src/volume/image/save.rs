//! Writing a live disk to a raw image.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::new_image::{NewImage, cannot_save};
use crate::volume::gate::WriteGate;
use crate::volume::table::{Report, Volume};
use crate::volume::thin::is_zero;

const CHUNK: usize = 1 << 20;
/// The smallest hole that is left in an image.
const BLOCK: usize = 4096;

/// Writes `bytes` at `offset`, except for the blocks that are all zeros.
fn write_sparsely(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    let blank: Vec<bool> = bytes.chunks(BLOCK).map(is_zero).collect();
    let mut start = 0;
    for alike in blank.chunk_by(|one, next| one == next) {
        let end = bytes.len().min(start + alike.len() * BLOCK);
        if !alike[0] {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

impl Volume {
    /// Replaces the file at `path` with an image of the disk, or leaves it as it is.
    pub fn save(&self, path: &Path, report: Report<'_>) -> Result<()> {
        let image = NewImage::create(path)?;
        self.save_to(image.file(), report).with_context(|| cannot_save(path))?;
        image.commit()
    }

    /// Writes the disk as it is at this moment, and returns its size. Reads go on. A write waits
    /// until its piece has been saved, and that piece is taken next.
    pub fn save_to(&self, file: &File, report: Report<'_>) -> Result<u64> {
        // What is all zeros is left out, and the rest is written in any order.
        let metadata = file.metadata()?;
        let appends = rustix::fs::fcntl_getfl(file)?.contains(OFlags::APPEND);
        ensure!(
            metadata.is_file() && metadata.len() == 0 && !appends,
            "it is not a new ordinary file"
        );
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
