//! Writing a live disk to a raw image.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::mark;
use crate::quote::shown;
use crate::sys::new_file::NewFile;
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
    /// Writes the disk as it is at this moment. Reads go on. A write waits until its piece has
    /// been saved, and that piece is taken next.
    pub fn save(&self, path: &Path, report: Report<'_>) -> Result<()> {
        let save = || {
            let image = NewFile::create(path)?;
            image.file.set_len(self.size())?;
            self.save_pieces(&image.file, report)?;
            mark::set(&image.file, self.size());
            report(self.size(), self.size());
            anyhow::Ok(image.commit()?)
        };
        save().with_context(|| format!("cannot save to {}", shown(path)))
    }

    fn save_pieces(&self, file: &File, report: Report<'_>) -> Result<()> {
        let _maintenance = self.maintain();
        let frozen =
            WriteGate::freeze_all(self.pieces.iter().map(|piece| &piece.gate), &self.grace);
        // Taking a piece out of this map thaws it.
        let mut unsaved: BTreeMap<_, _> = frozen.into_iter().enumerate().collect();
        // An empty piece is a hole in the image, so it is saved already.
        unsaved.retain(|&index, _| self.pieces[index].backing.snapshot().is_some());
        let left: u64 = unsaved.keys().map(|&index| self.layout.piece_len(index) as u64).sum();
        let mut done = self.size() - left;
        let mut buffer = vec![0; CHUNK];
        while let Some(&first) = unsaved.keys().next() {
            self.report_progress(report, done, self.size())?;
            let wanted = self.wanted.load(Relaxed);
            let index = if unsaved.contains_key(&wanted) { wanted } else { first };
            self.save_piece(index, file, &mut buffer)?;
            unsaved.remove(&index);
            done += self.layout.piece_len(index) as u64;
        }
        Ok(())
    }

    fn save_piece(&self, index: usize, file: &File, buffer: &mut [u8]) -> Result<()> {
        let Some(backing) = self.pieces[index].backing.snapshot() else { return Ok(()) };
        let memory = backing.live()?;
        let mut offset = 0;
        while offset < memory.len() {
            let (on_disk, contiguous) =
                self.layout.disk_offset(index, offset).context("the layout is broken")?;
            let part = &mut buffer[..(memory.len() - offset).min(CHUNK).min(contiguous as usize)];
            memory.read(offset, part)?;
            write_sparsely(file, part, on_disk)?;
            offset += part.len();
        }
        memory.check_token()
    }
}
