//! What the device queues and the memory of one simulated context share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::RwLock;

use super::faults::{Faults, nap};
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

    /// Hangs, fails or dawdles before a batch, as the faults ask. `uses` says whether the batch needs
    /// a part of the GPU. It returns the fault words as they were last read.
    pub fn suffer_faults(&self, uses: impl Fn(&str) -> bool) -> Result<String> {
        let hangs =
            |word: &str| word.starts_with("hang") || word.strip_prefix("stuck=").is_some_and(&uses);
        let mut faults = self.faults.read();
        if faults.contains("hang-once") {
            self.faults.remove("hang-once");
            loop {
                nap();
            }
        }
        while faults.split_whitespace().any(hangs) {
            nap();
            faults = self.faults.read();
        }
        for word in faults.split_whitespace() {
            if word == "lost-once" {
                self.faults.remove(word);
            }
            match word {
                "error" => return Err(Error::new(ErrorKind::Other, "SIM_ERROR_COPY")),
                "lost" | "lost-once" => return Err(Error::new(ErrorKind::Lost, "SIM_ERROR_LOST")),
                "ecc" => return Err(Error::new(ErrorKind::Ecc, "SIM_ERROR_ECC")),
                "full-once" => {
                    self.faults.remove(word);
                    self.crash();
                    return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_FULL"));
                }
                "slow" => nap(),
                _ if word.strip_prefix("crashing=").is_some_and(&uses) => self.crash(),
                _ => {}
            }
        }
        self.check_context()?;
        Ok(faults)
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
