//! Where a thin disk's new pieces go.

use std::sync::Arc;

use super::records::Placement;
use crate::transfer::{OpenDevice, Pool};

/// Says where something on a device should go, or `None` to leave it.
pub type Rule<'a> = &'a dyn Fn(&Placement, &OpenDevice) -> Option<Placement>;

#[derive(Clone)]
pub struct Target {
    pub placement: Placement,
    /// Kept open, so that a write does not wait for a driver to start. `None` if it did not open.
    pub device: Option<Arc<OpenDevice>>,
}

impl Target {
    /// Where `rule` sends this target.
    pub fn destination(&self, rule: Rule<'_>) -> Option<Placement> {
        rule(&self.placement, self.device.as_ref()?)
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
    /// `placements` lists those of the `columns`, and then perhaps that of the spill.
    pub fn open(placements: &[Placement], columns: usize, pool: &Pool) -> Self {
        let mut targets = placements.iter().map(|placement| Target {
            device: pool.open(&placement.device).ok(),
            placement: placement.clone(),
        });
        Self { columns: targets.by_ref().take(columns).collect(), spill: targets.next() }
    }

    /// In the order that [`Self::open`] takes.
    pub fn placements(&self) -> Vec<Placement> {
        self.columns.iter().chain(&self.spill).map(|target| target.placement.clone()).collect()
    }
}
