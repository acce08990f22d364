//! Copying live pieces into new memory.
//!
//! A piece is copied while writes go on. It is then frozen against them, the parts that they touched
//! are copied again, and it is recorded and switched. Until the record is written the old memory
//! is the piece, and afterwards the new, so a kill at any point loses nothing.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::gate::Frozen;
use super::records::Placement;
use super::table::{Maintenance, Report, Volume};
use crate::transfer::{Extent, OpenDevice};

/// A thread spends most of its time on page faults and CPU copies, so a move takes half the cores.
const THREADS: RangeInclusive<usize> = 4..=8;
const ALL_PARTS: u64 = u64::MAX;

/// One piece that is to be moved.
pub(super) struct Move {
    pub index: usize,
    pub to: Placement,
    pub device: Arc<OpenDevice>,
    /// Allocated beforehand, on devices that prefer that.
    pub extent: Option<Extent>,
}

impl Volume {
    /// Does the moves on several threads until one fails, and returns the bytes moved.
    pub(super) fn carry_out(
        &self,
        maintenance: &Maintenance<'_>,
        moves: Vec<Move>,
        report: Report<'_>,
    ) -> Result<u64> {
        let total = moves.iter().map(|next| self.layout.piece_len(next.index) as u64).sum();
        let waiting = Mutex::new(moves.into_iter());
        let done = AtomicU64::new(0);
        let first_error = Mutex::new(None);
        let work = || {
            while first_error.lock().is_none() {
                let Some(next) = waiting.lock().next() else { break };
                let len = self.layout.piece_len(next.index) as u64;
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

    fn move_piece(&self, _: &Maintenance<'_>, planned: Move) -> Result<()> {
        let Move { index, to, device, extent } = planned;
        let new = match extent {
            Some(extent) => extent,
            None => self.allocate(&device, index)?,
        };
        new.warm();
        if self.ledger.is_kept() && device.traits.exports {
            self.seal(&device)?;
        }
        let frozen = self.copy_twice(index, &new).inspect_err(|_| new.scrub())?;
        let backing = self.commit(index, new, to)?;
        self.switch(index, frozen, Some(backing));
        Ok(())
    }

    /// Leaves the piece frozen, and `new` equal to it.
    fn copy_twice(&self, index: usize, new: &Extent) -> Result<Frozen<'_>> {
        let piece = &self.pieces[index];
        let old = piece.backing.snapshot().context("the piece has gone")?;
        // A part is small enough to stay in the CPU's cache between being read and written.
        let mut buffer = vec![0; self.layout.part_len()];
        let tracked = piece.gate.track(&self.grace);
        copy(old.live()?, new, ALL_PARTS, &mut buffer)?;
        let (frozen, written) = tracked.freeze(&self.grace);
        copy(old.live()?, new, written, &mut buffer)?;
        Ok(frozen)
    }
}

/// Copies the parts whose bits are set. Each is as long as `buffer`.
fn copy(from: &Extent, to: &Extent, parts: u64, buffer: &mut [u8]) -> Result<()> {
    let part_len = buffer.len();
    for (number, offset) in (0..from.len).step_by(part_len).enumerate() {
        if parts & (1 << number) != 0 {
            let part = &mut buffer[..(from.len - offset).min(part_len)];
            from.read(offset, part).with_context(|| from.device.spec.to_string())?;
            to.write(offset, part).with_context(|| to.device.spec.to_string())?;
        }
    }
    Ok(())
}
