//! Moving a live disk between devices: deciding what goes where, and whether it fits.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::descriptors::check_descriptors;
use super::mover::Move;
use super::room::{Need, check_room};
use super::table::{Maintenance, PlainVolume, Report};
use super::targets::{Rule, Targets};
use crate::device::Spec;
use crate::text::size::Size;
use crate::transfer::{Extent, OpenDevice};

/// The devices that a move leads to, which stay open while this lives.
type Destinations = HashMap<Spec, Arc<OpenDevice>>;

/// A move that has been found to fit. Its destinations stay open while this lives.
pub struct Relocation {
    /// How much there is to move.
    pub bytes: u64,
    _destinations: Destinations,
}

impl PlainVolume {
    /// Fails unless the devices have room for applying `rule` to all `volumes`.
    pub fn check_relocation<'a>(
        volumes: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Relocation> {
        let mut destinations = Destinations::new();
        let mut needs = Vec::new();
        for volume in volumes {
            needs.extend(volume.needs(&volume.plan(rule, &mut destinations)?));
        }
        check_room(&needs)?;
        Ok(Relocation {
            bytes: needs.iter().map(|(_, bytes)| bytes).sum(),
            _destinations: destinations,
        })
    }

    /// Applies `rule` to every piece that is not lost, and returns the bytes moved. If that fails,
    /// the pieces that were moved stay so, and a thin disk grows where it did before.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        // A command for all disks may get here after this one was removed.
        let Ok(maintenance) = self.maintain() else { return Ok(0) };
        let outcome = self.move_pieces_and_targets(&maintenance, rule, report);
        self.prune_seals(&maintenance)?;
        outcome
    }

    fn move_pieces_and_targets(
        &self,
        maintenance: &Maintenance<'_>,
        rule: Rule<'_>,
        report: Report<'_>,
    ) -> Result<u64> {
        let mut destinations = Destinations::new();
        let old_targets = self.targets.lock().clone();
        let new_targets =
            old_targets.redirected(rule, |spec| self.destination(spec, &mut destinations))?;
        let moves = self.plan(rule, &mut destinations)?;
        let moved = self.carry_out(maintenance, self.provide_for(moves, &destinations)?, report)?;
        if !self.is_thin() {
            return Ok(moved);
        }
        // Only now have the destinations shown that they work.
        self.set_targets(new_targets)?;
        let mut move_latecomers = || {
            // These are the pieces that the disk has gained at its old targets meanwhile.
            let moves = self.plan(rule, &mut destinations)?;
            let go_on = |done, total| report(moved + done, moved + total);
            self.carry_out(maintenance, self.provide_for(moves, &destinations)?, &go_on)
        };
        match move_latecomers() {
            Ok(more) => Ok(moved + more),
            Err(error) => self.set_targets(old_targets).and(Err(error)),
        }
    }

    fn set_targets(&self, new: Targets) -> Result<()> {
        let mut targets = self.targets.lock();
        let old = std::mem::replace(&mut *targets, new);
        if let Err(error) = self.record(&targets, self.format()) {
            *targets = old;
            return Err(error);
        }
        // Closing a device is slow, so `old` is dropped after the lock.
        drop(targets);
        Ok(())
    }

    /// Checks that there is room for the moves, and allocates where that is best done at once.
    fn provide_for(&self, mut moves: Vec<Move>, destinations: &Destinations) -> Result<Vec<Move>> {
        check_room(&self.needs(&moves))?;
        check_descriptors(moves.iter().filter(|next| next.adds_descriptor).count() as u64)?;
        for device in destinations.values().filter(|device| device.traits.bulk) {
            self.allocate_at_once(device, &mut moves)?;
        }
        Ok(moves)
    }

    /// Opens a device, if it can hold this disk's pieces.
    fn destination(&self, spec: &Spec, destinations: &mut Destinations) -> Result<Arc<OpenDevice>> {
        let device = match destinations.get(spec) {
            Some(device) => device.clone(),
            None => self.pool.open(spec)?,
        };
        let largest = Size(device.info.max_allocation);
        let piece = Size(self.tiers.chain().map(|tier| tier.layout.piece_size).max().unwrap_or(0));
        ensure!(
            piece <= largest,
            "{spec} allocates at most {largest} at once, and the disk's pieces have {piece}"
        );
        destinations.insert(spec.clone(), device.clone());
        Ok(device)
    }

    fn plan(&self, rule: Rule<'_>, destinations: &mut Destinations) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for (index, backing) in self.backings() {
            let Ok(memory) = backing.live() else { continue };
            if let Some(to) = rule(&backing.placement, memory.device()) {
                let device = self.destination(&to.device, destinations)?;
                let adds_descriptor =
                    self.outlives_process(&device) && !self.outlives_process(memory.device());
                moves.push(Move { index, to, device, adds_descriptor, extent: None });
            }
        }
        Ok(moves)
    }

    fn needs(&self, moves: &[Move]) -> Vec<Need> {
        let need = |next: &Move| (next.device.clone(), self.tiers.piece_len(next.index) as u64);
        moves.iter().map(need).collect()
    }

    /// Allocates for all the moves to `device` in one call.
    fn allocate_at_once(&self, device: &Arc<OpenDevice>, moves: &mut [Move]) -> Result<()> {
        let here: Vec<_> =
            moves.iter_mut().filter(|next| Arc::ptr_eq(&next.device, device)).collect();
        let lens: Vec<_> = here.iter().map(|next| self.tiers.piece_len(next.index)).collect();
        let extents = Extent::allocate(device, &lens).with_context(|| device.spec.to_string())?;
        for (next, extent) in here.into_iter().zip(extents) {
            next.extent = Some(extent);
        }
        Ok(())
    }
}
