//! Threads that play a GPU's kernel, its copy engine and its codec, with the CPU's code.

use std::sync::Arc;

use super::gpu::{Gpu, SimPin, full};
use crate::device::block::{self, PAGE};
use crate::device::job_thread::JobThread;
use crate::device::{
    Codec, CompressJob, Compressed, Compressor, CopyUnit, DecompressJob, Decompressor, DeviceQueue,
    Engine, Error, Job, MIN_STAGING, Op, Place, Result, Staging, copy_by_cpu,
};

/// Unless it is restricted, a device queue gives shorter jobs to the kernel.
const LONG_RUN: usize = 32 << 10;
// These limits are small, like the staging buffers, so that tests often reach them.
const PENDING_BATCHES: usize = 4;
const JOBS_IN_A_BATCH: usize = 100;
const PAGES_TO_COMPRESS: usize = 256;

/// A job, with the name that `FaultFile` uses for the part of the GPU that does it.
type RoutedJob = (Job, &'static str);

pub struct SimDeviceQueue {
    gpu: Arc<Gpu>,
    thread: JobThread<RoutedJob, usize>,
    only: Option<CopyUnit>,
}

impl SimDeviceQueue {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let engine = gpu.clone();
        let thread = JobThread::spawn("sim-engine", MIN_STAGING, move |batch| run(&engine, batch))?;
        Ok(Self { gpu: gpu.clone(), thread, only: None })
    }
}

fn run(gpu: &Gpu, mut batch: Vec<RoutedJob>) -> Result<usize> {
    let count = batch.len();
    let faults = gpu.inject_faults(|part| batch.iter().any(|(_, used)| *used == part))?;
    if gpu.skips(count) {
        return Ok(count);
    }
    fastrand::Rng::with_seed(count as u64).shuffle(&mut batch);
    let is_sloppy =
        |part| faults.split_whitespace().any(|word| word.strip_prefix("sloppy=") == Some(part));
    let halted = gpu.halted.read();
    for (mut job, part) in batch.into_iter().filter(|_| !*halted) {
        let is_pinned = job.op != Op::Zero && job.host.handle != 0;
        if is_sloppy(part) || (is_pinned && is_sloppy("pinned")) {
            job.len -= 8;
        }
        // SAFETY: whoever submitted the job keeps its memory and its pin alive.
        unsafe { run_job(&job) }?;
    }
    Ok(count)
}

/// # Safety
/// The job's memory is alive, and so is its pin if it has one.
unsafe fn run_job(job: &Job) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        match (job.host.handle as *const SimPin).as_ref() {
            Some(pin) if job.op != Op::Zero => pin.run(job)?,
            _ => copy_by_cpu(job.op, job.disk.address as _, job.host.address as _, job.len),
        }
    }
    Ok(())
}

impl DeviceQueue for SimDeviceQueue {
    fn staging(&self) -> Staging {
        self.thread.staging
    }

    fn restrict(&mut self, only: Option<CopyUnit>) {
        assert_eq!(self.thread.pending, 0, "a queue was restricted while jobs were running");
        self.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        self.gpu.faults.wait_while("stuck-call");
        if jobs.is_empty() || self.thread.pending == PENDING_BATCHES {
            return Ok(0);
        }
        let route = |&job: &Job| match self.only {
            _ if job.op == Op::Zero => (job, "zeroing"),
            Some(CopyUnit::Kernel) => (job, "kernel"),
            None if engine != Engine::Copy && job.len < LONG_RUN => (job, "kernel"),
            _ => (job, "copy-engine"),
        };
        self.thread.send(jobs.iter().take(JOBS_IN_A_BATCH).map(route).collect())
    }

    fn poll(&mut self) -> Result<usize> {
        self.thread.finished().sum()
    }

    fn settle(&mut self) {
        self.thread.wait();
    }
}

impl Codec for Arc<Gpu> {
    fn has_neighbour(&self, _: u64) -> bool {
        self.faults.has("neighbour")
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        let thread = spawn_codec(self, "compressor", PAGES_TO_COMPRESS * PAGE, compress)?;
        Ok(Box::new(SimCompressor { thread, outcomes: Vec::new() }))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        Ok(Box::new(spawn_codec(self, "decompressor", MIN_STAGING, decompress)?))
    }
}

/// `part` is the thread's name in `FaultFile`. `work` does one job, and spoils it if passed `true`.
fn spawn_codec<J: Send + 'static, R: Send + 'static>(
    gpu: &Arc<Gpu>,
    part: &'static str,
    staging_len: usize,
    work: unsafe fn(&J, bool) -> Result<R>,
) -> Result<JobThread<J, Vec<R>>> {
    if gpu.faults.has(&format!("no-{part}")) {
        return Err(full());
    }
    let gpu = gpu.clone();
    JobThread::spawn("sim-codec", staging_len, move |batch| {
        gpu.inject_faults(|used| used == part)?;
        let halted = gpu.halted.read();
        if *halted || gpu.skips(batch.len()) {
            return Err(Error::lost("SIM_ERROR_SKIPPED"));
        }
        let sloppy = gpu.faults.has(&format!("sloppy={part}"));
        // SAFETY: whoever submitted the job keeps its memory alive.
        batch.iter().map(|job| unsafe { work(job, sloppy) }).collect()
    })
}

/// A job, and the address for its block.
type Compressing = (CompressJob, usize);

/// # Safety
/// The job's page and its place in the output are alive.
unsafe fn compress(&(job, output): &Compressing, sloppy: bool) -> Result<Compressed> {
    // SAFETY: as the caller promises. The page is read once, since it may be changing.
    let (page, block) =
        unsafe { ((job.page.address as *const [u8; PAGE]).read(), &mut *(output as *mut _)) };
    let compressed = block::compress(&page, job.salt, block);
    if let Compressed::Block { len } = compressed {
        block[len - 1] ^= u8::from(sloppy);
    }
    Ok(compressed)
}

/// # Safety
/// The job's block, page and pin are alive.
unsafe fn decompress(job: &DecompressJob, sloppy: bool) -> Result<bool> {
    // SAFETY: as the caller promises.
    let stored = unsafe { std::slice::from_raw_parts(job.block.address as _, job.len as usize) };
    let mut page = [0; PAGE];
    if !block::decompress(stored, job.key, &mut page) {
        return Ok(false);
    }
    page[PAGE - 1] ^= u8::from(sloppy);
    let disk = Place::flat(page.as_mut_ptr() as u64);
    // SAFETY: as the caller promises.
    unsafe { run_job(&Job { op: Op::Read, disk, host: job.host, len: PAGE }) }?;
    Ok(true)
}

struct SimCompressor {
    thread: JobThread<Compressing, Vec<Compressed>>,
    outcomes: Vec<Compressed>,
}

impl Compressor for SimCompressor {
    fn output(&self) -> Staging {
        self.thread.staging
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _: Engine) -> Result<()> {
        assert!(self.thread.pending == 0 && jobs.len() <= PAGES_TO_COMPRESS);
        self.outcomes.clear();
        let outputs = (self.output().cpu..).step_by(PAGE);
        self.thread.send(jobs.iter().copied().zip(outputs).collect()).map(drop)
    }

    fn poll(&mut self) -> Result<bool> {
        if let Some(outcomes) = self.thread.finished().next() {
            self.outcomes = outcomes?;
        }
        Ok(self.thread.pending == 0)
    }

    fn outcome(&self, index: usize) -> Compressed {
        self.outcomes[index]
    }

    fn settle(&mut self) {
        self.thread.wait();
    }
}

impl Decompressor for JobThread<DecompressJob, Vec<bool>> {
    fn staging(&self) -> Staging {
        self.staging
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], _: Engine) -> Result<usize> {
        if jobs.is_empty() || self.pending == PENDING_BATCHES {
            return Ok(0);
        }
        self.send(jobs.iter().take(JOBS_IN_A_BATCH).copied().collect())
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        self.finished().try_for_each(|verdicts| verdicts.map(|verdicts| intact.extend(verdicts)))
    }

    fn settle(&mut self) {
        self.wait();
    }
}
