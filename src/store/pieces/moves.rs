//! Planning which pieces move where, and moving them on several threads. `copying` moves each one.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use parking_lot::Mutex;

use super::config::check_room;
use super::copying::{Goal, Move, move_piece};
use super::descriptors::check_descriptors;
use super::records::{Placement, STORE};
use super::table::{LivePiece, MoveLock, Pieces, Report};
use super::targets::{GrowthTarget, Targets};
use crate::device::{Spec, catalog};
use crate::text::size::Size;
use crate::transfer::{Allocation, OpenDevice, Pool};

/// A thread spends most of its time on page faults and CPU copies, so a move takes half the cores.
const THREADS: RangeInclusive<usize> = 4..=8;

/// Says where something on a device should go, or `None` to leave it. It may name
/// [`Spec::PARKING_PLACE`].
pub type Rule<'a> = &'a dyn Fn(&Placement, &OpenDevice) -> Option<Placement>;

/// A move that has been found to fit. Its destinations stay open while this lives.
pub struct Relocation {
    /// How much there is to move.
    pub bytes: u64,
    _devices: Vec<Arc<OpenDevice>>,
}

/// Fails unless the devices have room for applying `rule` to the pieces of `all` stores.
pub fn check_relocation<'a>(
    all: impl Iterator<Item = &'a Pieces>,
    rule: Rule<'_>,
) -> Result<Relocation> {
    let (mut needs, mut arrivals, mut devices) = (Vec::new(), Vec::new(), Vec::new());
    let (mut bytes, mut pool) = (0, None);
    for pieces in all {
        let mut planner = Planner::new(pieces);
        let moves = planner.plan(rule)?;
        devices.extend(planner.devices.into_values());
        needs.extend(room_for(pieces, &moves));
        arrivals.extend(moves.iter().filter_map(|next| arrival(pieces, next)));
        bytes += moves.iter().map(|next| pieces.piece_len(next.index)).sum::<u64>();
        pool = Some(&pieces.pool);
    }
    if let Some(pool) = pool {
        check_room(pool, &needs)?;
        check_vram_limit(pool, arrivals)?;
        pool.check_parking_room(bytes - needs.iter().map(|(_, len)| len).sum::<u64>())?;
    }
    Ok(Relocation { bytes, _devices: devices })
}

/// Moves these pieces, and returns their bytes. A placement is as a [`Rule`] gives it. Nobody
/// has asked for this, so parking fails rather than leave the host short.
pub fn move_chosen(
    pieces: &Pieces,
    chosen: &[(&LivePiece, Placement)],
    report: Report,
) -> Result<u64> {
    let Some(lock) = pieces.lock_moves_soon()? else { return Ok(0) };
    let (mut planner, mut moves) = (Planner::new(pieces), Vec::new());
    for (LivePiece { index, placement, .. }, to) in chosen {
        // The piece may have been freed, lost or moved since it was chosen.
        let location = pieces.location(*index);
        if location.is_some_and(|it| it.placement == *placement && it.live().is_ok()) {
            let goal = planner.goal(to.clone(), false)?;
            moves.push(Move { index: *index, goal, allocation: None });
        }
    }
    carry_out(pieces, &lock, moves, report)
}

/// Changes the targets, as a [`Rule`] would, and moves nothing. It also changes those whose
/// device did not open. True if any target has changed.
pub fn retarget(pieces: &Pieces, rule: &dyn Fn(&Placement) -> Option<Placement>) -> Result<bool> {
    let Some(_lock) = pieces.lock_moves_soon()? else { return Ok(false) };
    let old = pieces.targets.lock().clone();
    let new = Planner::new(pieces).redirect(&old, &|target| rule(&target.placement))?;
    if new.placements() == old.placements() {
        return Ok(false);
    }
    set_targets(pieces, new).map(|()| true)
}

/// Applies `rule` to every piece that is not lost, and returns the bytes moved. If that fails,
/// the pieces that were moved stay so, and new pieces go where they did before.
pub fn relocate(pieces: &Pieces, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
    // A command for all disks may get here after this one was removed.
    let Ok(lock) = pieces.lock_moves() else { return Ok(0) };
    let mut planner = Planner::new(pieces);
    let old_targets = pieces.targets.lock().clone();
    let for_target = |target: &GrowthTarget| rule(&target.placement, target.device.as_ref().ok()?);
    let new_targets = planner.redirect(&old_targets, &for_target)?;
    let mut move_all = |report: Report<'_>| carry_out(pieces, &lock, planner.plan(rule)?, report);
    let moved = move_all(report)?;
    if !pieces.is_thin {
        return Ok(moved);
    }
    // Only at this point have the destinations shown that they work.
    set_targets(pieces, new_targets)?;
    // The store may have gained pieces at its old targets meanwhile.
    match move_all(&|done, total| report(moved + done, moved + total)) {
        Ok(more) => Ok(moved + more),
        Err(error) => set_targets(pieces, old_targets).and(Err(error)),
    }
}

fn set_targets(pieces: &Pieces, mut new: Targets) -> Result<()> {
    let mut targets = pieces.targets.lock();
    pieces.record_store.put(STORE, &pieces.describe(&new), None)?;
    // Closing a device is slow. As an argument, `new` is dropped after the lock.
    std::mem::swap(&mut *targets, &mut new);
    Ok(())
}

fn room_for(pieces: &Pieces, moves: &[Move]) -> Vec<(Arc<OpenDevice>, u64)> {
    let need = |next: &Move| Some((next.device()?.clone(), pieces.piece_len(next.index)));
    moves.iter().filter_map(need).collect()
}

/// The card that a move brings data to from elsewhere, and the bytes.
fn arrival(pieces: &Pieces, next: &Move) -> Option<(String, u64)> {
    let card = catalog::card_of(&next.device().filter(|it| it.spec.is_gpu())?.spec);
    let from = catalog::card_of(&pieces.location(next.index)?.placement.device);
    (card != from).then(|| (card, pieces.piece_len(next.index)))
}

/// Checks that there is room for the moves, and allocates where that is best done at once.
fn provide_for(pieces: &Pieces, moves: &mut [Move]) -> Result<()> {
    check_room(&pieces.pool, &room_for(pieces, moves))?;
    let lacks_descriptor = |index| pieces.location(index).is_none_or(|it| it.descriptor.is_none());
    let outlives_process = |next: &Move| match next.device() {
        Some(device) => pieces.outlives_process(device),
        None => pieces.record_store.is_persistent(),
    };
    let gaining = moves.iter().filter(|it| outlives_process(it) && lacks_descriptor(it.index));
    check_descriptors(gaining.count())?;
    let in_bulk = moves.iter_mut().filter(|it| it.device().is_some_and(|it| it.capabilities.bulk));
    for here in in_bulk.into_group_map_by(|next| next.device().map(Arc::as_ptr)).into_values() {
        let Some(device) = here[0].device().cloned() else { continue };
        let lens = here.iter().map(|next| pieces.piece_len(next.index) as usize).collect_vec();
        let allocations =
            Allocation::allocate(&device, &lens).with_context(|| device.spec.clone())?;
        for (next, allocation) in here.into_iter().zip(allocations) {
            next.allocation = Some(allocation);
        }
    }
    Ok(())
}

/// Does the moves on several threads until one fails, and returns the bytes moved.
fn carry_out(
    pieces: &Pieces,
    lock: &MoveLock,
    mut moves: Vec<Move>,
    report: Report,
) -> Result<u64> {
    provide_for(pieces, &mut moves)?;
    let total = moves.iter().map(|next| pieces.piece_len(next.index)).sum();
    log::debug!("moving {} pieces, which have {}", moves.len(), Size(total));
    let waiting = Mutex::new(moves.into_iter());
    let done = AtomicU64::new(0);
    let first_error = OnceLock::new();
    let work = || {
        while first_error.get().is_none() {
            let Some(next) = waiting.lock().next() else { break };
            let len = pieces.piece_len(next.index);
            let reported = pieces.report_progress(report, done.load(Relaxed), total);
            match reported.and_then(|()| move_piece(pieces, lock, next)) {
                Ok(()) => _ = done.fetch_add(len, Relaxed),
                Err(error) => _ = first_error.set(error),
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 1..(cores / 2).clamp(*THREADS.start(), *THREADS.end()) {
            // If a thread cannot be started, the others do its share.
            let _ = std::thread::Builder::new().name("move".into()).spawn_scoped(scope, work);
        }
        work();
    });
    first_error.into_inner().map_or(Ok(()), Err)?;
    report(total, total);
    Ok(total)
}

/// Works out a store's moves. The devices that they lead to stay open while this lives.
struct Planner<'a> {
    pieces: &'a Pieces,
    devices: HashMap<Spec, Arc<OpenDevice>>,
}

impl<'a> Planner<'a> {
    fn new(pieces: &'a Pieces) -> Self {
        Self { pieces, devices: HashMap::new() }
    }

    /// The targets for after a move by `rule`.
    fn redirect(
        &mut self,
        old: &Targets,
        rule: &dyn Fn(&GrowthTarget) -> Option<Placement>,
    ) -> Result<Targets> {
        let pool = &self.pieces.pool;
        let apply = |target: &GrowthTarget| {
            let mut to = rule(target)?;
            if to.device == Spec::PARKING_PLACE {
                to.device = pool.budget.park_to.lock().clone().unwrap_or(Spec::RAM);
            }
            Some(to)
        };
        let mut new = old.clone();
        for target in &mut new.columns {
            if let Some(placement) = apply(target) {
                *target = GrowthTarget { device: Ok(self.open(&placement.device)?), placement };
            }
        }
        let Some((spill, to)) = old.spill.as_ref().and_then(|it| Some((it, apply(it)?))) else {
            return Ok(new);
        };
        // Moving spilled data says nothing about where to spill next time. The spill goes along
        // only to let a GPU be released, and never for good to a device whose excess it is there to
        // take.
        let parks = to.parked_from.is_some();
        let unparks = spill.placement.parked_from.as_ref() == Some(&to.device);
        let joins_a_column = new.columns.iter().any(|column| column.placement.device == to.device);
        if parks || unparks || (spill.placement.device.is_gpu() && !joins_a_column) {
            new.spill = Some(GrowthTarget { device: Ok(self.open(&to.device)?), placement: to });
        }
        Ok(new)
    }

    /// Opens a device, if it can hold these pieces.
    fn open(&mut self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        let device =
            self.devices.get(spec).cloned().map_or_else(|| self.pieces.pool.open(spec), Ok)?;
        let largest = Size(device.info.max_allocation);
        let piece =
            Size(self.pieces.sections.iter().map(|it| it.record.piece_size).max().unwrap_or(0));
        ensure!(
            piece <= largest,
            "{spec} allocates at most {largest} at once, and the disk's pieces have {piece}"
        );
        self.devices.insert(spec.clone(), device.clone());
        Ok(device)
    }

    fn goal(&mut self, to: Placement, or_any_ram: bool) -> Result<Goal> {
        if to.device == Spec::PARKING_PLACE {
            return Ok(Goal::ParkingPlace { or_any_ram });
        }
        let device = self.open(&to.device)?;
        Ok(Goal::Device(to, device))
    }

    fn plan(&mut self, rule: Rule<'_>) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for (index, location) in self.pieces.locations() {
            let Ok(memory) = location.live() else { continue };
            if let Some(to) = rule(&location.placement, memory.device()) {
                moves.push(Move { index, goal: self.goal(to, true)?, allocation: None });
            }
        }
        Ok(moves)
    }
}

/// A move to a card is refused, rather than undone at once by the limit.
fn check_vram_limit(pool: &Pool, arrivals: Vec<(String, u64)>) -> Result<()> {
    let Some(limit) = *pool.budget.vram_limit.lock() else { return Ok(()) };
    for (card, len) in arrivals.into_iter().into_grouping_map().sum() {
        let (wanted, limit) = (Size(pool.held_on(&card) + len), Size(limit));
        ensure!(wanted <= limit, "{card} would hold {wanted}, and --vram-limit is {limit}");
    }
    Ok(())
}
