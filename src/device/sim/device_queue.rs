//! A thread that plays a GPU's kernel and its copy engine.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::faults::nap;
use super::gpu::Gpu;
use super::pin::SimPin;
use crate::device::{
    DeviceQueue, Engine, Job, MIN_STAGING, Mover, Op, Place, Result, Staging, copy_by_cpu,
};
use crate::sys::mapping::Mapping;

/// As small as is allowed, so that tests often meet its end.
const STAGING: usize = MIN_STAGING;
/// Left to itself, the device queue gives shorter jobs to the kernel.
const LONG_RUN: usize = 32 << 10;

/// Jobs, each with the part of the GPU that does it, as the fault words call it.
type Batch = Vec<(Job, &'static str)>;

pub struct SimDeviceQueue {
    gpu: Arc<Gpu>,
    host: Mapping,
    batches: Sender<Batch>,
    outcomes: Receiver<Result<usize>>,
    pending: usize,
    only: Option<Mover>,
}

impl SimDeviceQueue {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (batches, inbox) = channel();
        let (outbox, outcomes) = channel();
        let engine = gpu.clone();
        crate::sys::spawn("sim-engine", move || {
            inbox.iter().try_for_each(|batch| outbox.send(run(&engine, batch)))
        })?;
        let host = Mapping::anonymous(STAGING)?;
        Ok(Self { gpu: gpu.clone(), host, batches, outcomes, pending: 0, only: None })
    }

    fn part_for(&self, job: &Job, engine: Engine) -> &'static str {
        match self.only {
            _ if job.op == Op::Zero => "zeroing",
            Some(Mover::Kernel) => "kernel",
            None if engine != Engine::Copy && job.len < LONG_RUN => "kernel",
            _ => "copy-engine",
        }
    }
}

fn run(gpu: &Gpu, mut batch: Batch) -> Result<usize> {
    let count = batch.len();
    let faults = gpu.suffer_faults(|part| batch.iter().any(|(_, used)| *used == part))?;
    if gpu.skips(count) {
        return Ok(count);
    }
    fastrand::Rng::with_seed(count as u64).shuffle(&mut batch);
    let is_sloppy =
        |part| faults.split_whitespace().any(|word| word.strip_prefix("sloppy=") == Some(part));
    let halted = gpu.halted.read();
    for (mut job, part) in batch.into_iter().filter(|_| !*halted) {
        // SAFETY: whoever submitted the job keeps its pin alive.
        let pin = unsafe { (job.host.handle as *const SimPin).as_ref() };
        let pin = pin.filter(|_| job.op != Op::Zero);
        if is_sloppy(part) || (pin.is_some() && is_sloppy("pinned")) {
            job.len -= 8;
        }
        // SAFETY: whoever submitted the job keeps its memory alive.
        unsafe {
            match pin {
                Some(pin) => pin.run(&job)?,
                None => copy_by_cpu(job.op, job.disk.address as _, job.host.address as _, job.len),
            }
        }
    }
    Ok(count)
}

impl DeviceQueue for SimDeviceQueue {
    fn staging(&self) -> Staging {
        let cpu = self.host.as_ptr() as usize;
        Staging { cpu, place: Place::flat(cpu as u64), len: STAGING }
    }

    fn restrict(&mut self, only: Option<Mover>) {
        assert_eq!(self.pending, 0, "a lane was restricted while jobs were running");
        self.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        while self.gpu.faults.has("stuck-call") {
            nap();
        }
        let room = if self.pending < 4 { 100 } else { 0 };
        let batch: Batch =
            jobs.iter().take(room).map(|job| (*job, self.part_for(job, engine))).collect();
        let taken = batch.len();
        if taken > 0 && self.batches.send(batch).is_ok() {
            self.pending += 1;
        }
        Ok(taken)
    }

    fn poll(&mut self) -> Result<usize> {
        self.outcomes.try_iter().inspect(|_| self.pending -= 1).sum()
    }

    fn settle(&mut self) {
        self.outcomes.iter().take(std::mem::take(&mut self.pending)).for_each(drop);
    }
}
