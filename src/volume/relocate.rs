//! Moving a live disk between devices: deciding what goes where, and whether it fits.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::mover::Move;
use super::room::{Need, check_room};
use super::table::{Report, Volume};
use super::targets::{Rule, Target};
use crate::device::Spec;
use crate::size::Size;
use crate::transfer::{Extent, OpenDevice};

/// The devices that a move leads to, which stay open while this lives.
type Destinations = HashMap<Spec, Arc<OpenDevice>>;

impl Volume {
    /// Fails unless the devices have room for applying `rule` to all `volumes`. They stay open
    /// while the result lives.
    pub fn check_relocation<'a>(
        volumes: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Vec<Arc<OpenDevice>>> {
        let mut destinations = Destinations::new();
        let mut needs = Vec::new();
        for volume in volumes {
            needs.extend(volume.needs(&volume.plan(rule, &mut destinations)?));
        }
        check_room(&needs)?;
        Ok(destinations.into_values().collect())
    }

    /// Applies `rule` to every piece that is not lost, and returns the bytes moved.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        let maintenance = self.maintain();
        let _open = Self::check_relocation([self], rule)?;
        let mut destinations = Destinations::new();
        self.retarget(rule, &mut destinations)?;
        // A thin disk may have grown until its targets changed.
        let mut moves = self.plan(rule, &mut destinations)?;
        check_room(&self.needs(&moves))?;
        for device in destinations.values().filter(|device| device.traits.bulk) {
            self.allocate_at_once(device, &mut moves)?;
        }
        let outcome = self.carry_out(&maintenance, moves, report);
        self.prune_seals()?;
        outcome
    }

    /// Opens a device, if it can hold this disk's pieces.
    fn destination(&self, spec: &Spec, destinations: &mut Destinations) -> Result<Arc<OpenDevice>> {
        let device = match destinations.get(spec) {
            Some(device) => device.clone(),
            None => self.pool.open(spec)?,
        };
        let largest = Size(device.info.max_allocation);
        let piece = Size(self.layout.piece_size);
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
            let Ok(extent) = backing.live() else { continue };
            if let Some(to) = rule(&backing.placement, &extent.device) {
                let device = self.destination(&to.device, destinations)?;
                moves.push(Move { index, to, device, extent: None });
            }
        }
        Ok(moves)
    }

    fn needs(&self, moves: &[Move]) -> Vec<Need> {
        let need = |next: &Move| (next.device.clone(), self.layout.piece_len(next.index) as u64);
        moves.iter().map(need).collect()
    }

    /// Allocates for all the moves to `device` in one call.
    fn allocate_at_once(&self, device: &Arc<OpenDevice>, moves: &mut [Move]) -> Result<()> {
        let here: Vec<_> =
            moves.iter_mut().filter(|next| Arc::ptr_eq(&next.device, device)).collect();
        let lens: Vec<_> = here.iter().map(|next| self.layout.piece_len(next.index)).collect();
        let extents = Extent::allocate(device, &lens).with_context(|| device.spec.to_string())?;
        for (next, extent) in here.into_iter().zip(extents) {
            next.extent = Some(extent);
        }
        Ok(())
    }

    /// Sends a thin disk's future pieces the same way.
    fn retarget(&self, rule: Rule<'_>, destinations: &mut Destinations) -> Result<()> {
        let old = self.targets.lock().clone();
        let mut new = old.clone();
        for target in new.columns.iter_mut().chain(&mut new.spill) {
            if let Some(placement) = target.destination(rule) {
                let device = self.destination(&placement.device, destinations)?;
                *target = Target { placement, device: Some(device) };
            }
        }
        self.record(&new)?;
        // `old` keeps its devices open until the lock is free again, since closing one is slow.
        *self.targets.lock() = new;
        Ok(())
    }
}
