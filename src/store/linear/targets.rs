//! Where a thin disk's new pieces go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::records::{Placement, VolumeRecord};
use crate::device::Spec;
use crate::transfer::{OpenDevice, Pool};

/// How long writes fail at once, after their device did not open.
const RETRY_OPEN: Duration = Duration::from_secs(1);

/// Says where something on a device should go, or `None` to leave it.
pub type Rule<'a> = &'a dyn Fn(&Placement, &OpenDevice) -> Option<Placement>;

#[derive(Clone)]
pub struct Target {
    placement: Placement,
    /// Kept open, so that a write does not wait for a driver to start. Or when it failed to open.
    device: Result<Arc<OpenDevice>, Instant>,
}

impl Target {
    pub fn open(placement: &Placement, pool: &Pool) -> Self {
        // The disk lives there already, so a proof that is slow must not hold its guest up.
        let device = pool.open_stored(&placement.device).map_err(|_| Instant::now());
        Self { placement: placement.clone(), device }
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The device. One that did not open is tried again from time to time.
    pub fn device(&mut self, pool: &Pool) -> Result<Arc<OpenDevice>> {
        if self.device.as_ref().is_err_and(|failed| failed.elapsed() >= RETRY_OPEN) {
            *self = Self::open(&self.placement, pool);
        }
        match &self.device {
            Ok(device) => Ok(device.clone()),
            Err(_) => bail!("{} is not available", self.placement.device),
        }
    }

    /// Where `rule` sends this target.
    fn destination(&self, rule: Rule<'_>) -> Option<Placement> {
        rule(&self.placement, self.device.as_ref().ok()?)
    }
}

/// A disk that is not thin has none.
#[derive(Clone, Default)]
pub struct Targets {
    /// One for each column.
    pub columns: Vec<Target>,
    /// Takes the pieces for which a column's own device has no room.
    pub spill: Option<Target>,
}

impl Targets {
    pub fn open(record: &VolumeRecord, pool: &Pool) -> Self {
        let mut targets = record.targets.iter().map(|placement| Target::open(placement, pool));
        let columns = targets.by_ref().take(record.first_tier.columns.len()).collect();
        Self { columns, spill: targets.next() }
    }

    /// As [`VolumeRecord::targets`] lists them.
    pub fn placements(&self) -> Vec<Placement> {
        self.columns.iter().chain(&self.spill).map(|target| target.placement.clone()).collect()
    }

    /// Whether memory in this place has spilled. Parking does not change that.
    pub fn is_spilled(&self, placement: &Placement, reserve_folder: Option<&Spec>) -> bool {
        let is_there = |target: &Target| target.placement.own_device() == placement.own_device();
        let is_in_spill = self.spill.as_ref().is_some_and(is_there)
            || reserve_folder == Some(placement.own_device());
        is_in_spill && !self.columns.iter().any(is_there)
    }

    /// The targets for after a move by `rule`, on devices that `open` provides.
    pub fn redirected(
        &self,
        rule: Rule<'_>,
        mut open: impl FnMut(&Spec) -> Result<Arc<OpenDevice>>,
    ) -> Result<Self> {
        let mut new = self.clone();
        for target in &mut new.columns {
            if let Some(placement) = target.destination(rule) {
                *target = Target { device: Ok(open(&placement.device)?), placement };
            }
        }
        if let Some(spill) = &self.spill
            && let Some(placement) = spill.destination(rule)
            && new.spill_follows(&spill.placement, &placement)
        {
            new.spill = Some(Target { device: Ok(open(&placement.device)?), placement });
        }
        Ok(new)
    }

    /// Moving spilled data says nothing about where to spill next time. The spill goes along only
    /// to let a GPU be released, and never for good to a device whose overflow it is there to take.
    fn spill_follows(&self, from: &Placement, to: &Placement) -> bool {
        let parks = to.parked_from.is_some();
        let unparks = from.parked_from.as_ref() == Some(&to.device);
        let joins_a_column = self.columns.iter().any(|column| column.placement.device == to.device);
        parks || unparks || (from.device.is_gpu() && !joins_a_column)
    }
}
