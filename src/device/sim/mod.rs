//! A simulated GPU for tests: asynchronous, out of order, with pins that really go stale, and
//! with faults on demand.
//!
//! `sim:N` reads its fault from the file `sim:N` in the folder that `VRAM_TEST_FAULTS` names.
//! [`Faults`] lists the words.

mod lane;
mod pin;
mod saboteur;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

pub use self::saboteur::sabotage;
use super::ram::{Ram, RamMemory};
use super::{
    Api, Class, CpuAccess, Device, Engine, Error, ErrorKind, Export, HostRange, Info, Lane, Memory,
    Pin, Place, Result, Traits,
};
use crate::size::GIB;

pub fn list() -> Vec<Info> {
    let info = |index| Info {
        api: Api::Sim,
        index,
        name: "simulated GPU".into(),
        pci: None,
        class: Class::Host,
        total: 4 * GIB,
        max_allocation: GIB,
    };
    (0..4).map(info).collect()
}

/// | Word | Effect |
/// |---|---|
/// | `error`, `lost`, `ecc` | Jobs fail with that error |
/// | `lost-once` | Likewise, and the word removes itself |
/// | `hang` | Jobs wait, and run late if the fault is lifted |
/// | `hang-for-good` | Destroying the context hangs too |
/// | `stuck-call` | Submitting never returns |
/// | `stuck-close` | Closing the device waits |
/// | `slow` | Each batch takes 5 ms |
/// | `absent` | The device does not open |
/// | `amnesia` | Imported memory is blank |
/// | `executes-nothing` | Jobs are reported as finished, and do nothing |
/// | `executes-nothing-after=N` | Likewise, once this process has run N jobs on the device |
/// | `reset-wipes-from=N` | Importing blanks, for good, each allocation of N bytes or more |
/// | `reset-wipes-every=N` | Importing blanks, for good, every Nth allocation |
/// | `no-pin`, `no-lane`, `no-export` | Those are refused |
/// | `capacity=N` | It has N bytes |
/// | `fail-step=N` | The Nth allocation of any kind fails |
#[derive(Default)]
struct Faults(Option<PathBuf>);

impl Faults {
    fn of(info: &Info) -> Self {
        let folder = std::env::var_os("VRAM_TEST_FAULTS").map(PathBuf::from);
        Self(folder.map(|folder| folder.join(info.spec().to_string())))
    }

    /// Takes one word out of the file, and leaves the others.
    fn remove(&self, word: &str) {
        if let Some(path) = &self.0 {
            let _ = std::fs::write(path, self.read().replace(word, ""));
        }
    }

    /// Whether this call was the one to clear them.
    fn clear(&self) -> bool {
        self.0.as_ref().is_some_and(|path| std::fs::remove_file(path).is_ok())
    }

    fn read(&self) -> String {
        self.0.as_ref().and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default()
    }

    fn has(&self, word: &str) -> bool {
        self.read().split_whitespace().any(|found| found == word)
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.read().split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok())
    }
}

#[derive(Default)]
struct Shared {
    faults: Faults,
    /// Held for reading while a job runs.
    halted: RwLock<bool>,
    steps: AtomicU64,
    allocated: AtomicU64,
    imports: AtomicU64,
    jobs: AtomicU64,
}

impl Shared {
    fn step(&self) -> Result<()> {
        if self.faults.number("fail-step=") == Some(self.steps.fetch_add(1, Relaxed)) {
            return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_INJECTED"));
        }
        Ok(())
    }

    /// A Radeon's reset wipes the allocations that are in VRAM, and spares those in host memory.
    fn was_wiped_by_a_reset(&self, len: usize) -> bool {
        let number = self.imports.fetch_add(1, Relaxed) + 1;
        self.faults.number("reset-wipes-from=").is_some_and(|least| len as u64 >= least)
            || self.faults.number("reset-wipes-every=").is_some_and(|n| number.is_multiple_of(n))
    }

    /// Counts `jobs`, and says whether the GPU skips them.
    fn skips(&self, jobs: usize) -> bool {
        let before = self.jobs.fetch_add(jobs as u64, Relaxed);
        self.faults.has("executes-nothing")
            || self.faults.number("executes-nothing-after=").is_some_and(|most| before >= most)
    }
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    let faults = Faults::of(info);
    if faults.has("absent") {
        return Err(Error::new(ErrorKind::Lost, "SIM_ERROR_ABSENT"));
    }
    let shared = Shared { faults, ..Shared::default() };
    shared.step()?;
    Ok(Box::new(Sim(Arc::new(shared))))
}

struct Sim(Arc<Shared>);

impl Drop for Sim {
    fn drop(&mut self) {
        while self.0.faults.has("stuck-close") {
            lane::nap();
        }
    }
}

struct SimMemory {
    inner: Box<dyn Memory>,
    shared: Arc<Shared>,
    len: u64,
}

impl Memory for SimMemory {
    fn place(&self) -> Place {
        self.inner.place()
    }

    fn export(&mut self) -> Result<Export> {
        self.shared.step()?;
        self.inner.export()
    }
}

impl Drop for SimMemory {
    fn drop(&mut self) {
        self.shared.allocated.fetch_sub(self.len, Relaxed);
    }
}

impl Sim {
    fn counted(&self, inner: Box<dyn Memory>, len: usize) -> Box<dyn Memory> {
        self.0.allocated.fetch_add(len as u64, Relaxed);
        Box::new(SimMemory { inner, shared: self.0.clone(), len: len as u64 })
    }
}

impl Device for Sim {
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::Never,
            pin_from: Some(0),
            max_pins: 256,
            batch: 48,
            exports: !self.0.faults.has("no-export"),
            scrubbed: false,
            bulk: false,
        }
    }

    fn describe(&self, _: Engine) -> String {
        "a simulated copy engine".into()
    }

    fn free_memory(&self) -> Option<u64> {
        let capacity = self.0.faults.number("capacity=").unwrap_or(4 * GIB);
        Some(capacity.saturating_sub(self.0.allocated.load(Relaxed)))
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        let one = |&len: &usize| {
            self.0.step()?;
            if self.free_memory() < Some(len as u64) {
                return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_FULL"));
            }
            let memory = RamMemory::new(len)?;
            // SAFETY: the memory was just made. Like real VRAM, it starts with someone's leavings.
            unsafe { (memory.place().address as *mut u8).write_bytes(0xa5, len) };
            Ok(self.counted(Box::new(memory), len))
        };
        lens.iter().map(one).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        let blank = self.0.faults.has("amnesia");
        let memory = if blank { Box::new(RamMemory::new(len)?) } else { Ram.import(export, len)? };
        if self.0.was_wiped_by_a_reset(len) {
            // SAFETY: the memory was just mapped, with this length.
            unsafe { (memory.place().address as *mut u8).write_bytes(0, len) };
        }
        Ok(self.counted(memory, len))
    }

    unsafe fn pin(&self, range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        if self.0.faults.has("no-pin") {
            return Err(Error::unsupported("SIM_ERROR_NO_PIN"));
        }
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { pin::SimPin::new(range.address, range.len) }?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        self.0.step()?;
        if self.0.faults.has("no-lane") {
            return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_FULL"));
        }
        Ok(Box::new(lane::SimLane::new(&self.0)?))
    }

    unsafe fn halt(&self) -> bool {
        while self.0.faults.has("hang-for-good") {
            lane::nap();
        }
        *self.0.halted.write() = true;
        true
    }
}
