//! Whole sectors after a kill. Queues write to host memory through a [`Journal`], in which a
//! position is a piece's number times the size of the largest piece, plus an offset in it.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};

use super::descriptors::KeptDescriptor;
use super::layout::LARGEST_PIECE;
use super::table::PlainVolume;
use crate::sys::journal::{Journal, Unfinished};

impl PlainVolume {
    /// The position of a piece's first byte.
    pub(super) fn journal_position(&self, index: usize) -> u64 {
        index as u64 * LARGEST_PIECE
    }

    /// Gives the disk a journal, if it has none and a later process could use one.
    pub(super) fn start_journal(&self) -> Result<()> {
        if self.record_store.is_persistent() && self.journal.get().is_none() {
            let (journal, file) = Journal::create().context("cannot make a journal")?;
            self.record_store.put_journal(&file)?;
            self.journal.get_or_init(|| (journal, KeptDescriptor::new()));
        }
        Ok(())
    }

    /// Takes over the last process's journal, and finishes the writes that it was in the midst of.
    pub(super) fn recover_journal(&self, file: OwnedFd) -> Result<()> {
        let journal = Journal::recover(file, |write| {
            if let Err(error) = self.finish_write(write) {
                log::warn!("a write that a crash cut short cannot be finished: {error:#}");
            }
        });
        let journal = journal.context("cannot read the journal")?;
        self.journal.get_or_init(|| (journal, KeptDescriptor::new()));
        Ok(())
    }

    fn finish_write(&self, mut write: Unfinished) -> Result<()> {
        let index = (write.position / LARGEST_PIECE) as usize;
        let offset = (write.position % LARGEST_PIECE) as usize;
        ensure!(index < self.tiers.piece_count(), "it is past the disk's end");
        let backing = self.tiers.piece(index).backing.snapshot();
        let backing = backing.context("its piece is empty")?;
        let memory = backing.live()?;
        ensure!(offset + write.bytes.len() <= memory.len(), "it exceeds its piece");
        memory.write(offset, &mut write.bytes)
    }
}
