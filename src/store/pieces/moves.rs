//! Moving live pieces between devices.
//!
//! A piece is copied while writes go on. It is then frozen against them, the parts that they
//! touched are copied again, and it is recorded and switched. Until the record is written the old
//! memory is the piece, and afterwards the new, so a kill at any point loses nothing.
//!
//! Meanwhile two allocations hold the data, and the piece's record names only one. So both are also
//! recorded as copies, and after a kill the next process scrubs the one that is left over.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use parking_lot::Mutex;

use super::backing::{Backing, Memory, check_descriptors};
use super::config::check_room;
use super::gate::Frozen;
use super::records::{COPIES, CopyRecord, Placement, STORE, put_export};
use super::table::{Maintenance, Pieces, Report};
use super::targets::{Target, Targets};
use crate::device::Spec;
use crate::store::request::is_zero;
use crate::text::size::Size;
use crate::transfer::{Allocation, OpenDevice};

/// A thread spends most of its time on page faults and CPU copies, so a move takes half the cores.
const THREADS: RangeInclusive<usize> = 4..=8;
/// Each copy to or from a file waits for the storage, so it pays to make them long.
const FILE_CHUNK: usize = 2 << 20;

/// Says where something on a device should go, or `None` to leave it.
pub type Rule<'a> = &'a dyn Fn(&Placement, &OpenDevice) -> Option<Placement>;

/// The devices that a move leads to, which stay open while this lives.
type Devices = HashMap<Spec, Arc<OpenDevice>>;

/// One piece that is to be moved.
pub struct Move {
    pub index: usize,
    pub to: Placement,
    pub device: Arc<OpenDevice>,
    /// Allocated beforehand, on devices that prefer that.
    pub allocation: Option<Allocation>,
}

/// A move that has been found to fit. Its destinations stay open while this lives.
pub struct Relocation {
    /// How much there is to move.
    pub bytes: u64,
    _devices: Devices,
}

impl Pieces {
    /// Fails unless the devices have room for applying `rule` to the pieces of `all` stores.
    pub fn check_relocation<'a>(
        all: impl Iterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Relocation> {
        let mut devices = Devices::new();
        let mut needs = Vec::new();
        for pieces in all {
            needs.extend(pieces.needs(&pieces.plan(rule, &mut devices)?));
        }
        check_room(&needs)?;
        Ok(Relocation { bytes: needs.iter().map(|(_, bytes)| bytes).sum(), _devices: devices })
    }

    /// Applies `rule` to every piece that is not lost, and returns the bytes moved. If that fails,
    /// the pieces that were moved stay so, and new pieces go where they did before.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        // A command for all disks may get here after this one was removed.
        let Ok(maintenance) = self.maintain() else { return Ok(0) };
        let mut devices = Devices::new();
        let old_targets = self.targets.lock().clone();
        let new_targets = self.redirect(&old_targets, rule, &mut devices)?;
        let mut move_all = |report: Report<'_>| {
            self.carry_out(&maintenance, self.plan(rule, &mut devices)?, report)
        };
        let moved = move_all(report)?;
        if !self.is_thin {
            return Ok(moved);
        }
        // Only at this point have the destinations shown that they work.
        self.set_targets(new_targets)?;
        // The store may have gained pieces at its old targets meanwhile.
        match move_all(&|done, total| report(moved + done, moved + total)) {
            Ok(more) => Ok(moved + more),
            Err(error) => self.set_targets(old_targets).and(Err(error)),
        }
    }

    /// The targets for after a move by `rule`.
    fn redirect(&self, old: &Targets, rule: Rule<'_>, devices: &mut Devices) -> Result<Targets> {
        let apply = |target: &Target| rule(&target.placement, target.device.as_ref().ok()?);
        let mut new = old.clone();
        for target in &mut new.columns {
            if let Some(placement) = apply(target) {
                *target = Target { device: Ok(self.open(&placement.device, devices)?), placement };
            }
        }
        let Some((spill, to)) = old.spill.as_ref().and_then(|it| Some((it, apply(it)?))) else {
            return Ok(new);
        };
        // Moving spilled data says nothing about where to spill next time. The spill goes along only
        // to let a GPU be released, and never for good to a device whose excess it is there to take.
        let parks = to.parked_from.is_some();
        let unparks = spill.placement.parked_from.as_ref() == Some(&to.device);
        let joins_a_column = new.columns.iter().any(|column| column.placement.device == to.device);
        if parks || unparks || (spill.placement.device.is_gpu() && !joins_a_column) {
            new.spill = Some(Target { device: Ok(self.open(&to.device, devices)?), placement: to });
        }
        Ok(new)
    }

    fn set_targets(&self, mut new: Targets) -> Result<()> {
        let mut targets = self.targets.lock();
        self.record_store.put(STORE, &self.describe(&new), None)?;
        // Closing a device is slow. As an argument, `new` is dropped after the lock.
        std::mem::swap(&mut *targets, &mut new);
        Ok(())
    }

    /// Opens a device, if it can hold these pieces.
    fn open(&self, spec: &Spec, devices: &mut Devices) -> Result<Arc<OpenDevice>> {
        let device = devices.get(spec).cloned().map_or_else(|| self.pool.open(spec), Ok)?;
        let largest = Size(device.info.max_allocation);
        let piece = Size(self.sections.iter().map(|it| it.record.piece_size).max().unwrap_or(0));
        ensure!(
            piece <= largest,
            "{spec} allocates at most {largest} at once, and the disk's pieces have {piece}"
        );
        devices.insert(spec.clone(), device.clone());
        Ok(device)
    }

    fn plan(&self, rule: Rule<'_>, devices: &mut Devices) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for (index, backing) in self.backings() {
            if let Some(to) =
                backing.live().ok().and_then(|it| rule(&backing.placement, it.device()))
            {
                moves.push(Move {
                    index,
                    device: self.open(&to.device, devices)?,
                    to,
                    allocation: None,
                });
            }
        }
        Ok(moves)
    }

    fn needs(&self, moves: &[Move]) -> Vec<(Arc<OpenDevice>, u64)> {
        moves.iter().map(|next| (next.device.clone(), self.piece_len(next.index))).collect()
    }

    /// Checks that there is room for the moves, and allocates where that is best done at once.
    fn provide_for(&self, moves: &mut [Move]) -> Result<()> {
        check_room(&self.needs(moves))?;
        let lacks_descriptor = |index| self.backing(index).is_none_or(|it| it.descriptor.is_none());
        let gaining = moves
            .iter()
            .filter(|it| self.outlives_process(&it.device) && lacks_descriptor(it.index));
        check_descriptors(gaining.count())?;
        let in_bulk = moves.iter_mut().filter(|next| next.device.capabilities.bulk);
        for here in in_bulk.into_group_map_by(|next| Arc::as_ptr(&next.device)).into_values() {
            let device = here[0].device.clone();
            let lens = here.iter().map(|next| self.piece_len(next.index) as usize).collect_vec();
            let allocations =
                Allocation::allocate(&device, &lens).with_context(|| device.spec.clone())?;
            for (next, allocation) in here.into_iter().zip(allocations) {
                next.allocation = Some(allocation);
            }
        }
        Ok(())
    }

    /// Does the moves on several threads until one fails, and returns the bytes moved.
    pub fn carry_out(
        &self,
        maintenance: &Maintenance<'_>,
        mut moves: Vec<Move>,
        report: Report<'_>,
    ) -> Result<u64> {
        self.provide_for(&mut moves)?;
        let total = moves.iter().map(|next| self.piece_len(next.index)).sum();
        log::debug!("moving {} pieces, which have {}", moves.len(), Size(total));
        let waiting = Mutex::new(moves.into_iter());
        let done = AtomicU64::new(0);
        let first_error = OnceLock::new();
        let work = || {
            while first_error.get().is_none() {
                let Some(next) = waiting.lock().next() else { break };
                let len = self.piece_len(next.index);
                let reported = self.report_progress(report, done.load(Relaxed), total);
                match reported.and_then(|()| self.move_piece(maintenance, next)) {
                    Ok(()) => _ = done.fetch_add(len, Relaxed),
                    Err(error) => _ = first_error.set(error),
                }
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 1..(cores / 2).clamp(*THREADS.start(), *THREADS.end()) {
                // If a thread cannot be started, the others do its share.
                let _ = std::thread::Builder::new().name("mover".into()).spawn_scoped(scope, work);
            }
            work();
        });
        first_error.into_inner().map_or(Ok(()), Err)?;
        report(total, total);
        Ok(total)
    }

    pub fn move_piece(&self, _: &Maintenance<'_>, planned: Move) -> Result<()> {
        let Move { index, to, device, allocation } = planned;
        let allocation = allocation.map_or_else(|| self.allocate(&device, index), Ok)?;
        allocation.memory.warm();
        let mut new = self.prepare(index, allocation).with_context(|| device.spec.clone())?;
        let move_it = || {
            let old = self.backing(index).context("the piece has gone")?;
            self.persist_copies(index, &old, &mut new, &to)?;
            let frozen =
                self.copy_twice(index, &old, &new).inspect_err(|_| new.allocation.scrub())?;
            // The table's own reference must be the last, so that `switch` frees the old memory.
            drop(old);
            let backing = self.commit(index, new, &to)?;
            if crate::sys::test_switch::on("die-before-scrub") {
                crate::sys::process::exit_now(1);
            }
            self.switch(index, frozen, Some(backing));
            anyhow::Ok(())
        };
        move_it().and(self.record_store.delete(&format!("{COPIES}/{index}")))
    }

    /// Records those of a moving piece's two memories that are on GPUs.
    fn persist_copies(
        &self,
        index: usize,
        old: &Backing,
        new: &mut Memory,
        to: &Placement,
    ) -> Result<()> {
        if self.record_store.is_persistent() && !new.device().capabilities.scrubbed {
            new.allocation.export()?;
        }
        for (side, memory, placement) in [("old", old.live()?, &old.placement), ("new", new, to)] {
            if let Some((&marker, export)) =
                memory.marker.get().zip(memory.allocation.kept_export.as_ref())
            {
                let record = CopyRecord { placement: placement.clone(), marker };
                let key = format!("{COPIES}/{index}/{side}");
                put_export(&self.record_store, &key, record, Some(export))?;
            }
        }
        Ok(())
    }

    /// Leaves the piece frozen, and `new` equal to it.
    fn copy_twice(&self, index: usize, old: &Backing, new: &Memory) -> Result<Frozen<'_>> {
        let old = old.live()?;
        // A part is small enough to stay in the CPU's cache between being read and written.
        let part_len = self.sections.of(index).part_len();
        let mut buffer = vec![0; if is_file(old) || is_file(new) { FILE_CHUNK } else { part_len }];
        let tracked = self.piece(index).gate.track(&self.grace);
        copy(old, new, None, &mut buffer)?;
        let (frozen, written) = tracked.freeze(&self.grace);
        copy(old, new, Some(written), &mut buffer[..part_len])?;
        // Neither side may have been blanked by a reset on the way.
        for memory in [old, new] {
            memory.check_marker().with_context(|| memory.device().spec.clone())?;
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
    // Two memories that both have a displaced page have the same one. Copying it onto itself could
    // undo a write that comes in between.
    let len = from.len_on_device().max(to.len_on_device());
    let part_len = buffer.len();
    for (number, offset) in (0..len).step_by(part_len).enumerate() {
        if again.is_none_or(|parts| parts & (1 << number) != 0) {
            let part = &mut buffer[..(len - offset).min(part_len)];
            from.read(offset, part).with_context(|| from.device().spec.clone())?;
            // A new file reads as zeros, and the unused part of a preallocated spill is all zeros.
            if again.is_some() || !is_file(to) || !is_zero(part) {
                to.write(offset, part).with_context(|| to.device().spec.clone())?;
            }
        }
    }
    Ok(())
}
