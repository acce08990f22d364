//! Thin disks: a piece gets memory at its first write, and gives it back once it is all zeros.
//!
//! A discard really zeroes its range, and the piece is then read back to see whether anything is
//! left. So there is no map of used blocks to keep right across crashes and racing requests.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::backing::{Backing, Memory};
use super::descriptors::check_descriptors;
use super::gate::Frozen;
use super::records::Role;
use super::table::{Maintenance, PlainVolume};
use super::targets::{Target, Targets};
use crate::device::Spec;
use crate::image::is_zero;
use crate::store::range::Range;
use crate::text::size::Size;

const RELEASED: &str = "the disk has been released";
/// How much of a piece is read back at a time.
const CHUNK: usize = 256 << 10;

fn holds_only_zeros(memory: &Memory) -> Result<bool> {
    let mut buffer = vec![0; CHUNK];
    for offset in (0..memory.len()).step_by(CHUNK) {
        let part = &mut buffer[..(memory.len() - offset).min(CHUNK)];
        memory.read(offset, part)?;
        if !is_zero(part) {
            return Ok(false);
        }
    }
    // Memory that a reset has blanked is lost, and must not pass for discarded.
    memory.check_token()?;
    Ok(true)
}

impl PlainVolume {
    /// Gives an empty piece memory wherever its tier has room.
    pub(super) fn grow(&self, index: usize) -> Result<()> {
        let mut targets = self.targets.lock();
        let piece = self.tiers.piece(index);
        if piece.backing.snapshot().is_some() {
            // Another queue was first.
            return Ok(());
        }
        let backing = match self.tiers.role_of(index) {
            Role::Columns => self.place_in_column(&mut targets, index),
            Role::Spill | Role::ReservedSpill => {
                self.place_at(targets.spill.as_mut().context(RELEASED)?, index)
            }
            Role::Overflow => {
                self.place_at(&mut Target::open(&Spec::RAM.into(), &self.pool), index)
            }
        };
        piece.fill(backing?);
        Ok(())
    }

    /// Tries the column's device, the spill and the piece's reservation, in that order.
    fn place_in_column(&self, targets: &mut Targets, index: usize) -> Result<Backing> {
        let reserve_folder = self.reserve_folder();
        let mut outcome =
            self.check_limit(targets, reserve_folder.as_ref(), index).and_then(|()| {
                let column = targets.columns.get_mut(self.tiers.column_of(index));
                self.place_at(column.context(RELEASED)?, index)
            });
        if outcome.is_err()
            && let Some(spill) = &mut targets.spill
            && reserve_folder.as_ref() != Some(&spill.placement().device)
            // A heap spills into tiers of their own.
            && self.tiers.chain().all(|tier| tier.role == Role::Columns)
        {
            outcome = self.place_at(spill, index);
        }
        if outcome.is_err() && reserve_folder.is_some() {
            outcome = self.place_in_reservation(index);
        }
        outcome
    }

    /// Fails unless the memory limit leaves room for piece `index`.
    fn check_limit(
        &self,
        targets: &Targets,
        reserve_folder: Option<&Spec>,
        index: usize,
    ) -> Result<()> {
        let Some(limit) = self.memory_limit() else { return Ok(()) };
        let counted =
            self.backings().filter(|(_, it)| !targets.is_spilled(&it.placement, reserve_folder));
        let pieces = counted.map(|(index, _)| index).chain([index]);
        let wanted: u64 = pieces.map(|index| self.tiers.piece_len(index) as u64).sum();
        ensure!(
            wanted <= limit,
            "the disk has reached its memory limit of {}: raise that, or give it a --spill",
            Size(limit)
        );
        Ok(())
    }

    fn place_at(&self, target: &mut Target, index: usize) -> Result<Backing> {
        let device = target.device(&self.pool)?;
        if self.outlives_process(&device) {
            check_descriptors(1)?;
        }
        self.commit_blank(index, self.allocate(&device, index)?, target.placement().clone())
    }

    pub fn blank_len(&self, range: Range) -> u64 {
        let mut blank = 0;
        while blank < range.len
            && let Some((run, piece, _)) =
                self.tiers.locate(range.offset + blank, range.len - blank)
            && piece.backing.snapshot().is_none()
        {
            blank += run.len as u64;
        }
        blank
    }

    /// Makes a piece empty whose contents are not needed, and gives its memory back.
    pub(super) fn free(&self, index: usize, frozen: Frozen<'_>) -> Result<()> {
        // Once the record has gone, a kill would free the memory as it is.
        if let Some(backing) = self.tiers.piece(index).backing.snapshot()
            && let Ok(memory) = backing.live()
            && !memory.device().traits.scrubbed
        {
            let _ = memory.zero();
        }
        self.record_store.delete_piece(index)?;
        self.switch(index, frozen, None);
        Ok(())
    }

    /// Frees the pieces that discards have emptied. Does nothing while the disk is being moved.
    pub fn reclaim(&self) -> Result<()> {
        if !self.is_thin() {
            return Ok(());
        }
        self.try_maintain().map_or(Ok(()), |maintenance| self.free_blank_pieces(&maintenance))
    }

    /// Like [`Self::reclaim`] on a thin disk, but it waits for its turn.
    pub fn reclaim_now(&self) -> Result<()> {
        self.free_blank_pieces(&self.maintain()?)
    }

    fn free_blank_pieces(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        let mut freed = false;
        for (index, piece) in self.tiers.pieces() {
            // Looking before swapping leaves the cache line alone, which queues are reading.
            if piece.trimmed.load(Relaxed) && piece.trimmed.swap(false, Relaxed) {
                freed |= self.free_if_blank(maintenance, index)?;
            }
        }
        if freed { self.prune_seals(maintenance) } else { Ok(()) }
    }

    fn free_if_blank(&self, maintenance: &Maintenance<'_>, index: usize) -> Result<bool> {
        let Some(backing) = self.tiers.piece(index).backing.snapshot() else { return Ok(false) };
        let Ok(memory) = backing.live() else { return Ok(false) };
        // Most discards leave something in the piece, so a first look holds no write back. The
        // discard itself must have finished for that look to mean anything.
        self.grace.synchronize();
        if !holds_only_zeros(memory)? {
            return Ok(false);
        }
        // A write may have landed behind the first look, so only the second decides.
        let frozen = self.freeze(maintenance, index);
        if !holds_only_zeros(memory)? {
            return Ok(false);
        }
        self.free(index, frozen)?;
        Ok(true)
    }
}
