//! A thread that plays a copy engine.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::Shared;
use super::pin::SimPin;
use crate::device::{Engine, Error, ErrorKind, Job, Lane, Op, Place, Result, Staging, copy_by_cpu};
use crate::sys::mapping::Mapping;

/// Small, so that tests often meet its end.
const STAGING: usize = 256 << 10;

pub fn nap() {
    std::thread::sleep(Duration::from_millis(5));
}

pub struct SimLane {
    shared: Arc<Shared>,
    host: Mapping,
    batches: Sender<Vec<Job>>,
    outcomes: Receiver<Result<usize>>,
    pending: usize,
}

impl SimLane {
    pub fn new(shared: &Arc<Shared>) -> Result<Self> {
        let ((batches, inbox), (outbox, outcomes)) = (channel(), channel());
        let engine = shared.clone();
        crate::sys::spawn("sim-engine", move || {
            inbox.iter().try_for_each(|jobs| outbox.send(run(&engine, jobs)))
        })?;
        Ok(Self {
            shared: shared.clone(),
            host: Mapping::anonymous(STAGING)?,
            batches,
            outcomes,
            pending: 0,
        })
    }
}

fn run(shared: &Shared, mut jobs: Vec<Job>) -> Result<usize> {
    let mut faults = shared.faults.read();
    while faults.contains("hang") {
        nap();
        faults = shared.faults.read();
    }
    for word in faults.split_whitespace() {
        if word == "lost-once" {
            shared.faults.remove(word);
        }
        match word {
            "error" => return Err(Error::new(ErrorKind::Other, "SIM_ERROR_COPY")),
            "lost" | "lost-once" => return Err(Error::new(ErrorKind::Lost, "SIM_ERROR_LOST")),
            "ecc" => return Err(Error::new(ErrorKind::Ecc, "SIM_ERROR_ECC")),
            "slow" => nap(),
            _ => {}
        }
    }
    if shared.skips(jobs.len()) {
        return Ok(jobs.len());
    }
    fastrand::Rng::with_seed(jobs.len() as u64).shuffle(&mut jobs);
    let halted = shared.halted.read();
    for job in jobs.iter().filter(|_| !*halted) {
        // SAFETY: whoever submitted the job keeps its memory and its pin alive.
        unsafe {
            match (job.host.handle as *const SimPin).as_ref().filter(|_| job.op != Op::Zero) {
                Some(pin) => pin.run(job)?,
                None => copy_by_cpu(job.op, job.disk.address as _, job.host.address as _, job.len),
            }
        }
    }
    Ok(jobs.len())
}

impl Lane for SimLane {
    fn staging(&self) -> Staging {
        let cpu = self.host.as_ptr() as usize;
        Staging { cpu, place: Place::flat(cpu as u64), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        while self.shared.faults.has("stuck-call") {
            nap();
        }
        let jobs = &jobs[..jobs.len().min(if self.pending < 4 { 100 } else { 0 })];
        if !jobs.is_empty() && self.batches.send(jobs.to_vec()).is_ok() {
            self.pending += 1;
        }
        Ok(jobs.len())
    }

    fn poll(&mut self) -> Result<usize> {
        self.outcomes.try_iter().inspect(|_| self.pending -= 1).sum()
    }

    fn settle(&mut self) {
        self.outcomes.iter().take(std::mem::take(&mut self.pending)).for_each(drop);
    }
}
