//! A thread that does one queue's reads and writes, so that slow storage holds up nothing else.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::storage::{Storage, failed};
use crate::device::{DeviceQueue, Engine, Error, ErrorKind, Job, Op, Place, Result, Staging};
use crate::sys::mapping::Mapping;

/// This also bounds the page cache that a device queue uses, since each batch drops its pages.
const STAGING: usize = 2 << 20;
/// One batch runs while the next waits. Further jobs gather, to share one wait for the storage.
const BATCHES: usize = 2;

/// Jobs, each with a hold on its file.
type Batch = Vec<(Arc<Storage>, Job)>;

pub struct FileDeviceQueue {
    staging: Staging,
    batches: Sender<Batch>,
    outcomes: Receiver<Result<usize>>,
    pending: usize,
}

impl FileDeviceQueue {
    pub fn new(halted: &Arc<AtomicBool>) -> Result<Self> {
        let buffer = Mapping::anonymous(STAGING)?;
        let cpu = buffer.as_ptr() as usize;
        let (batches, inbox) = channel::<Batch>();
        let (outbox, outcomes) = channel();
        let halted = halted.clone();
        crate::sys::spawn("file-io", move || {
            // The thread owns the buffer, which so outlasts both the device queue and any job that is stuck.
            let _buffer = buffer;
            let mut scratch = Vec::new();
            for batch in inbox {
                let outcome = if halted.load(Relaxed) {
                    Err(Error::new(ErrorKind::Lost, "the storage was given up"))
                } else {
                    run(batch, &mut scratch)
                };
                let _ = outbox.send(outcome);
            }
        })?;
        let staging = Staging { cpu, place: Place::flat(cpu as u64), len: STAGING };
        Ok(Self { staging, batches, outcomes, pending: 0 })
    }
}

fn run(mut batch: Batch, scratch: &mut Vec<u8>) -> Result<usize> {
    for (storage, job) in batch.iter().filter(|(_, job)| job.op == Op::Read) {
        storage.prefetch(job.disk.address, job.len);
    }
    batch.sort_by_key(|(_, job)| job.disk.handle);
    for jobs in batch.chunk_by(|(_, a), (_, b)| a.disk.handle == b.disk.handle) {
        let storage = &jobs[0].0;
        let jobs = jobs.iter().map(|(_, job)| job);
        write_all(storage, jobs.clone().filter(|job| job.op != Op::Read), scratch)
            .map_err(failed("a write failed"))?;
        for job in jobs.filter(|job| job.op == Op::Read) {
            // SAFETY: the job's part of the staging buffer is its own until it is finished.
            let buffer = unsafe { std::slice::from_raw_parts_mut(host_address(job), job.len) };
            storage.read(job.disk.address, buffer).map_err(failed("a read failed"))?;
        }
        storage.drop_cache();
    }
    Ok(batch.len())
}

fn host_address(job: &Job) -> *mut u8 {
    job.host.address as *mut u8
}

fn write_all<'a>(
    storage: &Storage,
    jobs: impl Iterator<Item = &'a Job>,
    scratch: &mut Vec<u8>,
) -> io::Result<()> {
    let mut jobs = jobs.filter(|job| job.len > 0).peekable();
    if jobs.peek().is_none() {
        return Ok(());
    }
    let writer = storage.begin_writing();
    for job in jobs {
        if job.op == Op::Zero {
            writer.zero(job.disk.address, job.len)?;
        } else {
            // SAFETY: the job's part of the staging buffer is its own until it is finished.
            let bytes = unsafe { std::slice::from_raw_parts(host_address(job), job.len) };
            writer.write(job.disk.address, bytes, scratch)?;
        }
    }
    writer.finish()
}

impl DeviceQueue for FileDeviceQueue {
    fn staging(&self) -> Staging {
        self.staging
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        if self.pending == BATCHES {
            return Ok(0);
        }
        // SAFETY: the caller promises that each job lies in live memory of this device.
        let batch = jobs.iter().map(|job| (unsafe { Storage::at(job.disk) }, *job)).collect();
        if self.batches.send(batch).is_err() {
            return Err(Error::new(ErrorKind::Other, "the thread for the files has ended"));
        }
        self.pending += 1;
        Ok(jobs.len())
    }

    fn poll(&mut self) -> Result<usize> {
        let mut finished = 0;
        for outcome in self.outcomes.try_iter() {
            self.pending -= 1;
            finished += outcome?;
        }
        Ok(finished)
    }

    /// The remaining jobs hold all that they touch, so there is nothing to wait for.
    fn settle(&mut self) {}
}
