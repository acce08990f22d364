//! Moving a live disk's pieces between devices.
//!
//! A piece is copied while writes go on. It is then frozen against them, the parts that they touched
//! are copied again, and it is recorded and switched. Until the record is written the old memory
//! is the piece, and afterwards the new, so a kill at any point loses nothing.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::create::check_room;
use super::{Frozen, Piece, Placement, Report, Target, Volume};
use crate::device::Spec;
use crate::size::Size;
use crate::transfer::{Extent, OpenDevice};

/// A thread spends most of its time on page faults and CPU copies, so a move takes half the cores.
const THREADS: RangeInclusive<usize> = 4..=8;

/// Says where something on a device should go, or `None` to leave it.
pub type Rule<'a> = &'a dyn Fn(&Placement, &OpenDevice) -> Option<Placement>;

struct Move {
    index: usize,
    to: Placement,
    slot: Arc<OpenDevice>,
    /// Allocated beforehand, on devices that prefer that.
    extent: Option<Extent>,
}

impl Volume {
    /// Fails unless the devices have room for applying `rule` to all `volumes`. They stay open
    /// while the result lives.
    pub fn check_relocation<'a>(
        volumes: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Vec<Arc<OpenDevice>>> {
        let (mut opened, mut needs) = (HashMap::new(), Vec::new());
        for volume in volumes {
            needs.extend(volume.needs(&volume.plan(rule, &mut opened)?));
        }
        check_room(&needs).map(|()| opened.into_values().collect())
    }

    /// Applies `rule` to every piece that is not lost, and returns the bytes moved.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        let _alone = self.maintenance.lock();
        let _destinations = Self::check_relocation([self], rule)?;
        let mut opened = HashMap::new();
        self.retarget(rule, &mut opened)?;
        // A thin disk may have grown until its targets changed.
        let mut moves = self.plan(rule, &mut opened)?;
        check_room(&self.needs(&moves))?;
        for slot in opened.values().filter(|slot| slot.traits.bulk) {
            let mut here: Vec<_> =
                moves.iter_mut().filter(|it| Arc::ptr_eq(&it.slot, slot)).collect();
            let lens: Vec<_> = here.iter().map(|it| self.layout.piece_len(it.index)).collect();
            let extents = Extent::allocate(slot, &lens).with_context(|| slot.spec.to_string())?;
            here.iter_mut().zip(extents).for_each(|(it, extent)| it.extent = Some(extent));
        }
        let outcome = self.carry_out(moves, report);
        self.prune_seals()?;
        outcome
    }

    fn destination(
        &self,
        device: &Spec,
        opened: &mut HashMap<Spec, Arc<OpenDevice>>,
    ) -> Result<Arc<OpenDevice>> {
        let slot =
            opened.get(device).map_or_else(|| self.pool.open(device), |slot| Ok(slot.clone()))?;
        let (largest, piece) = (Size(slot.info.max_allocation), Size(self.layout.piece_size));
        ensure!(
            piece <= largest,
            "{device} allocates at most {largest} at once, and the disk's pieces have {piece}"
        );
        opened.insert(device.clone(), slot.clone());
        Ok(slot)
    }

    fn plan(
        &self,
        rule: Rule<'_>,
        opened: &mut HashMap<Spec, Arc<OpenDevice>>,
    ) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for (index, piece) in self.pieces.iter().enumerate() {
            let Some(backing) = piece.backing.snapshot() else { continue };
            if let Some(to) =
                backing.live().ok().and_then(|extent| rule(&backing.placement, &extent.device))
            {
                moves.push(Move {
                    index,
                    slot: self.destination(&to.device, opened)?,
                    to,
                    extent: None,
                });
            }
        }
        Ok(moves)
    }

    fn needs(&self, moves: &[Move]) -> Vec<(Arc<OpenDevice>, u64)> {
        moves.iter().map(|it| (it.slot.clone(), self.layout.piece_len(it.index) as u64)).collect()
    }

    /// Sends a thin disk's future pieces the same way.
    fn retarget(&self, rule: Rule<'_>, opened: &mut HashMap<Spec, Arc<OpenDevice>>) -> Result<()> {
        let wish = |target: &Target| rule(&target.placement, target.slot.as_ref()?);
        let wishes: Vec<_> = self.targets.lock().iter().map(wish).collect();
        for (index, placement) in
            wishes.into_iter().enumerate().filter_map(|(at, it)| Some((at, it?)))
        {
            let slot = Some(self.destination(&placement.device, opened)?);
            let mut targets = self.targets.lock();
            let _closed_after_unlocking =
                std::mem::replace(&mut targets[index], Target { placement, slot });
            self.record(&targets)?;
            drop(targets);
        }
        Ok(())
    }

    fn carry_out(&self, moves: Vec<Move>, report: Report<'_>) -> Result<u64> {
        let total = moves.iter().map(|it| self.layout.piece_len(it.index) as u64).sum();
        let (moves, done, failed) =
            (Mutex::new(moves.into_iter()), AtomicU64::new(0), AtomicBool::new(false));
        let next = || moves.lock().next().filter(|_| !failed.load(Relaxed));
        let work = || -> Result<()> {
            while let Some(it) = next() {
                let len = self.layout.piece_len(it.index) as u64;
                let step = self
                    .go_on(report, done.load(Relaxed), total)
                    .and_then(|()| self.move_piece(it));
                step.inspect_err(|_| failed.store(true, Relaxed))?;
                done.fetch_add(len, Relaxed);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let helper =
                |_| std::thread::Builder::new().name("mover".into()).spawn_scoped(scope, work).ok();
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let threads = (cores / 2).clamp(*THREADS.start(), *THREADS.end());
            let helpers: Vec<_> = (1..threads).filter_map(helper).collect();
            work()?;
            helpers
                .into_iter()
                .try_for_each(|helper| helper.join().ok().context("a thread failed")?)
        })?;
        report(total, total);
        Ok(total)
    }

    fn move_piece(&self, Move { index, to, slot, extent }: Move) -> Result<()> {
        let new = extent.map_or_else(|| self.allocate(&slot, index), Ok)?;
        new.warm();
        if self.ledger.is_kept() && slot.traits.exports {
            self.seal(&slot)?;
        }
        let piece = &self.pieces[index];
        piece.written.store(0, SeqCst);
        piece.tracked.store(true, SeqCst);
        let copied = self.copy_twice(piece, &new);
        piece.tracked.store(false, SeqCst);
        let frozen = copied.inspect_err(|_| new.scrub())?;
        self.switch(frozen, Some(self.commit(index, new, to)?));
        Ok(())
    }

    /// Leaves a tracked piece frozen, and `new` equal to it.
    fn copy_twice<'a>(&self, piece: &'a Piece, new: &Extent) -> Result<Frozen<'a>> {
        let old = piece.backing.snapshot().context("the piece has gone")?;
        // A part is small enough to stay in the CPU's cache between its two copies.
        let mut buffer = vec![0; self.layout.part_len()];
        // Writes that began untracked must be over before the first copy.
        self.grace.synchronize();
        copy(old.live()?, new, u64::MAX, &mut buffer)?;
        let frozen = Frozen::new(piece);
        self.grace.synchronize();
        copy(old.live()?, new, piece.written.load(SeqCst), &mut buffer)?;
        Ok(frozen)
    }
}

/// Copies the parts whose bits are set. Each is as long as `buffer`.
fn copy(from: &Extent, to: &Extent, parts: u64, buffer: &mut [u8]) -> Result<()> {
    let len = buffer.len();
    let offsets = (0..from.len).step_by(len).filter(|offset| parts & 1 << (offset / len) != 0);
    for offset in offsets {
        let part = &mut buffer[..(from.len - offset).min(len)];
        from.read(offset, part).with_context(|| from.device.spec.to_string())?;
        to.write(offset, part).with_context(|| to.device.spec.to_string())?;
    }
    Ok(())
}
