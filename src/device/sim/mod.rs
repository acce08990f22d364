//! A simulated GPU for tests: asynchronous, out of order, with pins that go stale, and faults.
//!
//! `sim:N` reads its fault from the file `sim:N` in the folder that `VRAM_TEST_FAULTS` names.
//! [`FaultFile`] lists the words.

mod gpu;
mod queues;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use self::gpu::{FaultFile, Gpu, full, nap};
use super::drm::VramUsage;
use super::ram::{Ram, RamMemory};
use super::{
    Api, Capabilities, Class, Codec, CopyUnit, Device, DeviceQueue, Engine, Error, ExportedMemory,
    HostRange, Info, Job, Memory, Op, Pin, Place, Result, Spec, Staging,
};
use crate::sys::test_switch;
use crate::text::size::GIB;

const COUNT: usize = 4;
/// Each GPU's memory, unless its faults give a capacity.
const CAPACITY: u64 = 4 * GIB;

/// With this switch the simulated GPUs are discrete cards, which `auto` tries first.
pub fn plays_cards() -> bool {
    test_switch::on("sim-cards")
}

pub fn list() -> Vec<Info> {
    let info = |index| Info {
        api: Api::Sim,
        index,
        name: "simulated GPU".into(),
        pci: plays_cards().then(|| format!("0000:51:0{index}.0")),
        class: if plays_cards() { Class::Discrete } else { Class::Host },
        total: CAPACITY,
        max_allocation: GIB,
    };
    (0..COUNT).map(info).collect()
}

pub fn open(info: &Info) -> Result<Box<dyn Device>> {
    Ok(Box::new(Sim(Arc::new(Gpu::open(info)?))))
}

pub fn wait_for_leftover_jobs(device: &Spec, deadline: Instant) -> bool {
    while FaultFile::of(device).has("leftover-jobs") {
        if Instant::now() >= deadline {
            return false;
        }
        nap();
    }
    true
}

/// What this process has allocated on each of the GPUs, through any of their contexts.
static ALLOCATED: [AtomicU64; COUNT] = [const { AtomicU64::new(0) }; COUNT];

/// The card's memory, and whether a compute program is on it. `None` unless its faults say what
/// other programs use.
pub fn read_gauge(device: &Spec) -> Option<(VramUsage, bool)> {
    let Spec::Index(Api::Sim, index) = device else { return None };
    let faults = FaultFile::of(device);
    let used = faults.number("others=")? + ALLOCATED.get(*index)?.load(Relaxed);
    let total = faults.number("capacity=").unwrap_or(CAPACITY);
    Some((VramUsage { total, free: total.saturating_sub(used) }, faults.has("compute-program")))
}

struct Sim(Arc<Gpu>);

impl Drop for Sim {
    fn drop(&mut self) {
        self.0.faults.wait_while("stuck-close");
    }
}

struct SimMemory {
    inner: Box<dyn Memory>,
    gpu: Arc<Gpu>,
    len: u64,
}

impl Memory for SimMemory {
    fn place(&self) -> Place {
        self.inner.place()
    }

    fn cpu(&self) -> Option<usize> {
        let is_sloppy = self.gpu.faults.has("sloppy=mapping");
        self.inner.cpu().map(|address| address + if is_sloppy { 16 } else { 0 })
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        self.gpu.step()?;
        self.inner.export()
    }
}

impl Drop for SimMemory {
    fn drop(&mut self) {
        self.gpu.allocated.fetch_sub(self.len, Relaxed);
        ALLOCATED[self.gpu.index].fetch_sub(self.len, Relaxed);
    }
}

impl Sim {
    fn counted(&self, inner: Box<dyn Memory>, len: usize) -> Box<dyn Memory> {
        self.0.allocated.fetch_add(len as u64, Relaxed);
        ALLOCATED[self.0.index].fetch_add(len as u64, Relaxed);
        Box::new(SimMemory { inner, gpu: self.0.clone(), len: len as u64 })
    }
}

impl Device for Sim {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            pin_from: Some(0),
            max_pins: 256,
            batch: 48,
            exports: !self.0.faults.has("no-export"),
            maps: self.0.faults.has("mappable"),
            has_kernel: true,
            has_codec: !self.0.faults.has("no-codec"),
            ..Default::default()
        }
    }

    fn describe(&self, _: Engine) -> String {
        "a simulated copy engine".into()
    }

    fn driver(&self) -> Option<String> {
        Some(concat!("sim ", env!("CARGO_PKG_VERSION")).into())
    }

    fn resident_memory(&self) -> Option<u64> {
        let bytes = if self.0.faults.has("evicted") { 0 } else { self.0.allocated.load(Relaxed) };
        (!plays_cards()).then_some(bytes)
    }

    fn free_memory(&self) -> Option<u64> {
        let capacity = self.0.faults.number("capacity=").unwrap_or(CAPACITY);
        let others = self.0.faults.number("others=").unwrap_or(0);
        Some(capacity.saturating_sub(others + self.0.allocated.load(Relaxed)))
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        let one = |&len: &usize| {
            self.0.step()?;
            if self.free_memory() < Some(len as u64) {
                return Err(full());
            }
            let memory = RamMemory::new(len)?;
            // SAFETY: the memory was just made. Like real VRAM, it starts with stale data.
            unsafe { (memory.place().address as *mut u8).write_bytes(0xa5, len) };
            Ok(self.counted(Box::new(memory), len))
        };
        lens.iter().map(one).collect()
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        let blank = self.0.faults.has("amnesia");
        let memory =
            if blank { Box::new(RamMemory::new(len)?) } else { Ram.import(exported, len)? };
        if self.0.was_wiped_by_a_reset() {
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
        let mut pin = unsafe { gpu::SimPin::new(range.address, range.len) }?;
        if self.0.faults.has("refaults") {
            pin.keep_faulting_in()?;
        }
        Ok(Box::new(pin))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        self.0.step()?;
        if self.0.faults.has("no-queue") {
            return Err(full());
        }
        Ok(Box::new(queues::SimDeviceQueue::new(&self.0)?))
    }

    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        Ok(Box::new(self.0.clone()))
    }

    unsafe fn halt(&self) -> bool {
        self.0.faults.wait_while("hang-for-good");
        *self.0.halted.write() = true;
        true
    }
}

/// Adds faults to a real device. With the `sabotage` switch, its fault file may hold `poison`,
/// which sends one kernel to an address that is not mapped, or `stall`, which hides completions.
pub fn sabotage(queue: Box<dyn DeviceQueue>, info: &Info) -> Box<dyn DeviceQueue> {
    if test_switch::on("sabotage") {
        Box::new(Saboteur { queue, faults: FaultFile::of(&info.spec()) })
    } else {
        queue
    }
}

struct Saboteur {
    queue: Box<dyn DeviceQueue>,
    faults: FaultFile,
}

impl DeviceQueue for Saboteur {
    fn staging(&self) -> Staging {
        self.queue.staging()
    }

    fn restrict(&mut self, only: Option<CopyUnit>) {
        self.queue.restrict(only);
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let short_copy = jobs[0].len <= 4096 && jobs[0].op != Op::Zero;
        if short_copy && self.faults.has("poison") && self.faults.clear() {
            let poisoned = Job { disk: Place::flat(4096), ..jobs[0] };
            // SAFETY: nothing is mapped at this address, so the GPU faults and touches nothing.
            return unsafe { self.queue.submit(&[poisoned], Engine::Kernel) };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.queue.submit(jobs, engine) }
    }

    fn poll(&mut self) -> Result<usize> {
        if self.faults.has("stall") { Ok(0) } else { self.queue.poll() }
    }

    fn merges_writes(&self) -> bool {
        self.queue.merges_writes()
    }

    fn rest(&mut self) {
        self.queue.rest();
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        self.queue.keep_ready(engine)
    }

    fn settle(&mut self) {
        self.queue.settle();
    }
}
