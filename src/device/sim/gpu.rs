//! What the lanes and the memory of one simulated context share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::RwLock;

use super::faults::Faults;
use crate::device::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Gpu {
    pub faults: Faults,
    /// Held for reading while a job runs.
    pub halted: RwLock<bool>,
    steps: AtomicU64,
    pub allocated: AtomicU64,
    imports: AtomicU64,
    jobs: AtomicU64,
    crashed: AtomicBool,
}

impl Gpu {
    pub fn new(faults: Faults) -> Self {
        Self { faults, ..Self::default() }
    }

    /// As after a fault in a CUDA kernel, all later work in this context fails.
    pub fn crash(&self) {
        self.crashed.store(true, Relaxed);
    }

    pub fn check_context(&self) -> Result<()> {
        if self.crashed.load(Relaxed) {
            return Err(Error::new(ErrorKind::Lost, "SIM_ERROR_CRASHED"));
        }
        Ok(())
    }

    /// Counts an allocation of any kind, and fails the one that `fail-step` names.
    pub fn step(&self) -> Result<()> {
        if self.faults.number("fail-step=") == Some(self.steps.fetch_add(1, Relaxed)) {
            return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_INJECTED"));
        }
        Ok(())
    }

    /// A Radeon's reset wipes the allocations that are in VRAM, and spares those in host memory.
    pub fn was_wiped_by_a_reset(&self, len: usize) -> bool {
        let number = self.imports.fetch_add(1, Relaxed) + 1;
        self.faults.number("reset-wipes-from=").is_some_and(|least| len as u64 >= least)
            || self.faults.number("reset-wipes-every=").is_some_and(|n| number.is_multiple_of(n))
    }

    /// Counts `jobs`, and says whether the GPU skips them.
    pub fn skips(&self, jobs: usize) -> bool {
        let before = self.jobs.fetch_add(jobs as u64, Relaxed);
        self.faults.has("executes-nothing")
            || self.faults.number("executes-nothing-after=").is_some_and(|most| before >= most)
    }
}
