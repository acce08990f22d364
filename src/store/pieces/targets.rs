//! The places where a thin store's empty pieces can get memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::descriptors::PersistedDescriptor;
use super::records::Placement;
use crate::device::{ExportedMemory, Spec};
use crate::transfer::{OpenDevice, Pool};

/// How long writes fail at once, after their device did not open.
const RETRY_OPEN: Duration = Duration::from_secs(1);

/// Where empty pieces get their memory.
#[derive(Clone)]
pub(super) struct GrowthTarget {
    pub placement: Placement,
    /// Kept open, so that a write does not wait for a driver to start. Or when it failed to open.
    pub device: Result<Arc<OpenDevice>, Instant>,
}

impl GrowthTarget {
    pub fn open(placement: &Placement, pool: &Pool) -> Self {
        // The disk lives there already, so a slow test of the device must not hold its guest up.
        let device = pool.open_stored(&placement.device).map_err(|_| Instant::now());
        Self { placement: placement.clone(), device }
    }

    /// Tries again to open a device that has failed to.
    pub fn device(&mut self, pool: &Pool) -> Result<Arc<OpenDevice>> {
        if self.device.as_ref().is_err_and(|failed| failed.elapsed() >= RETRY_OPEN) {
            *self = Self::open(&self.placement, pool);
        }
        let device = self.device.clone().ok();
        device.with_context(|| format!("{} is not available", self.placement.device))
    }
}

/// Both are empty if all pieces got their memory at the start.
#[derive(Clone, Default)]
pub(super) struct Targets {
    /// One for each column.
    pub columns: Vec<GrowthTarget>,
    /// Takes the pieces for which a column's own device has no room.
    pub spill: Option<GrowthTarget>,
}

impl Targets {
    /// As `StoreRecord::targets` lists them.
    pub fn placements(&self) -> Vec<Placement> {
        self.columns.iter().chain(&self.spill).map(|target| target.placement.clone()).collect()
    }
}

/// A file of a piece's length whose blocks are allocated, so that no write to the piece can fail.
///
/// It lasts for the disk's life. A piece that gets no other memory takes this very file, so the
/// room is never given back to the file system, not even for a moment.
pub(super) struct Preallocation {
    pub folder: Spec,
    pub file: ExportedMemory,
    /// Keeps the folder's device open, since opening it takes room too.
    _device: Option<Arc<OpenDevice>>,
    _descriptor: PersistedDescriptor,
}

impl Preallocation {
    pub fn new(folder: Spec, file: ExportedMemory, device: Option<Arc<OpenDevice>>) -> Self {
        Self { folder, file, _device: device, _descriptor: PersistedDescriptor::new() }
    }
}
