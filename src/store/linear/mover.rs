//! Copying live pieces into new memory.
//!
//! A piece is copied while writes go on. It is then frozen against them, the parts that they
//! touched are copied again, and it is recorded and switched. Until the record is written the old
//! memory is the piece, and afterwards the new, so a kill at any point loses nothing.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::backing::Memory;
use super::gate::Frozen;
use super::records::Placement;
use super::table::{Maintenance, PlainVolume, Report};
use crate::device::Spec;
use crate::image::is_zero;
use crate::transfer::{Extent, OpenDevice};

/// A thread spends most of its time on page faults and CPU copies, so a move takes half the cores.
const THREADS: RangeInclusive<usize> = 4..=8;
/// Each copy to or from a file waits for the storage, so it pays to make them long.
const FILE_CHUNK: usize = 2 << 20;

/// One piece that is to be moved.
pub(super) struct Move {
    pub index: usize,
    pub to: Placement,
    pub device: Arc<OpenDevice>,
    /// The parent holds no descriptor for the piece now, and will hold one afterwards.
    pub adds_descriptor: bool,
    /// Allocated beforehand, on devices that prefer that.
    pub extent: Option<Extent>,
}

impl PlainVolume {
    /// Does the moves on several threads until one fails, and returns the bytes moved.
    pub(super) fn carry_out(
        &self,
        maintenance: &Maintenance<'_>,
        moves: Vec<Move>,
        report: Report<'_>,
    ) -> Result<u64> {
        let total = moves.iter().map(|next| self.tiers.piece_len(next.index) as u64).sum();
        let waiting = Mutex::new(moves.into_iter());
        let done = AtomicU64::new(0);
        let first_error = Mutex::new(None);
        let work = || {
            while first_error.lock().is_none() {
                let Some(next) = waiting.lock().next() else { break };
                let len = self.tiers.piece_len(next.index) as u64;
                let outcome = self
                    .report_progress(report, done.load(Relaxed), total)
                    .and_then(|()| self.move_piece(maintenance, next));
                if let Err(error) = outcome {
                    first_error.lock().get_or_insert(error);
                    break;
                }
                done.fetch_add(len, Relaxed);
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / 2).clamp(*THREADS.start(), *THREADS.end());
        std::thread::scope(|scope| {
            for _ in 1..threads {
                // If a thread cannot be started, the others do its share.
                let _ = std::thread::Builder::new().name("mover".into()).spawn_scoped(scope, work);
            }
            work();
        });
        if let Some(error) = first_error.into_inner() {
            return Err(error);
        }
        report(total, total);
        Ok(total)
    }

    pub(super) fn move_piece(&self, _: &Maintenance<'_>, planned: Move) -> Result<()> {
        let Move { index, to, device, extent, .. } = planned;
        let extent = match extent {
            Some(extent) => extent,
            None => self.allocate(&device, index)?,
        };
        extent.warm();
        let mut new = self.prepare(index, extent).with_context(|| device.spec.clone())?;
        let moved = self.record_copies(index, &mut new, &to).and_then(|()| {
            let frozen = self.copy_twice(index, &new).inspect_err(|_| new.extent.scrub())?;
            let backing = self.commit(index, new, to)?;
            if crate::sys::test_switch::on("die-before-scrub") {
                crate::sys::process::exit_now(1);
            }
            self.switch(index, frozen, Some(backing));
            Ok(())
        });
        moved.and(self.forget_copies(index))
    }

    /// Leaves the piece frozen, and `new` equal to it.
    fn copy_twice(&self, index: usize, new: &Memory) -> Result<Frozen<'_>> {
        let piece = self.tiers.piece(index);
        let backing = piece.backing.snapshot().context("the piece has gone")?;
        let old = backing.live()?;
        // A part is small enough to stay in the CPU's cache between being read and written.
        let part_len = self.tiers.layout_of(index).part_len();
        let mut buffer = vec![0; if is_file(old) || is_file(new) { FILE_CHUNK } else { part_len }];
        let tracked = piece.gate.track(&self.grace);
        copy(old, new, None, &mut buffer)?;
        let (frozen, written) = tracked.freeze(&self.grace);
        copy(old, new, Some(written), &mut buffer[..part_len])?;
        // Neither side may have been blanked by a reset on the way.
        for memory in [old, new] {
            memory.check_token().with_context(|| memory.device().spec.clone())?;
        }
        Ok(frozen)
    }
}

fn is_file(memory: &Memory) -> bool {
    matches!(memory.device().spec, Spec::File(_))
}

/// Copies all parts into blank memory, or else `again` those whose bits are set. Each part is as
/// long as `buffer`.
fn copy(from: &Memory, to: &Memory, again: Option<u64>, buffer: &mut [u8]) -> Result<()> {
    // Two memories that both have a tail have the same one. Copying it onto itself could undo a
    // write that lands in between.
    let len = from.len_on_device().max(to.len_on_device());
    let part_len = buffer.len();
    for (number, offset) in (0..len).step_by(part_len).enumerate() {
        if again.is_none_or(|parts| parts & (1 << number) != 0) {
            let part = &mut buffer[..(len - offset).min(part_len)];
            from.read(offset, part).with_context(|| from.device().spec.clone())?;
            // A new file reads as zeros, and the unused part of a reserved spill is all zeros.
            if again.is_none() && is_file(to) && is_zero(part) {
                continue;
            }
            to.write(offset, part).with_context(|| to.device().spec.clone())?;
        }
    }
    Ok(())
}
