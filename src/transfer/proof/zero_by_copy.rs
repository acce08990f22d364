//! A device queue for a device whose fill command cannot be trusted.

use std::collections::VecDeque;

use crate::device::{DeviceQueue, Engine, Job, MAX_JOBS, Mover, Op, Place, Result, Staging};

/// This much at the end of the staging buffer is kept full of zeros.
const ZEROS: usize = 64 << 10;

/// Turns each job that zeroes into writes from a run of zeros.
pub struct ZeroByCopy {
    inner: Box<dyn DeviceQueue>,
    staging: Staging,
    zeros: Place,
    engine: Engine,
    /// The parts of our jobs that the inner device queue has not taken yet.
    waiting: Vec<Job>,
    /// How many parts the inner device queue has taken and not finished.
    running: usize,
    /// For each unfinished job, oldest first, how many of its parts are unfinished.
    parts_left: VecDeque<usize>,
}

impl ZeroByCopy {
    pub fn new(inner: Box<dyn DeviceQueue>) -> Self {
        let whole = inner.staging();
        let staging = Staging { len: whole.len - ZEROS, ..whole };
        // SAFETY: the range is the end of the staging buffer, which no job is using.
        unsafe { ((whole.cpu + staging.len) as *mut u8).write_bytes(0, ZEROS) };
        Self {
            inner,
            staging,
            zeros: whole.place.at(staging.len),
            engine: Engine::Copy,
            waiting: Vec::new(),
            running: 0,
            parts_left: VecDeque::new(),
        }
    }

    fn split(&mut self, job: &Job) {
        if job.op != Op::Zero || job.len == 0 {
            self.waiting.push(*job);
            return;
        }
        for offset in (0..job.len).step_by(ZEROS) {
            let len = ZEROS.min(job.len - offset);
            let disk = job.disk.at(offset);
            self.waiting.push(Job { op: Op::Write, disk, host: self.zeros, len });
        }
    }

    fn feed_inner(&mut self) -> Result<()> {
        let parts = &self.waiting[..self.waiting.len().min(MAX_JOBS - self.running)];
        if !parts.is_empty() {
            // SAFETY: each part lies within a job that `submit`'s caller keeps alive until all
            // its parts are finished, or within the inner device queue's own staging buffer.
            let taken = unsafe { self.inner.submit(parts, self.engine) }?;
            self.waiting.drain(..taken);
            self.running += taken;
        }
        Ok(())
    }
}

impl DeviceQueue for ZeroByCopy {
    fn staging(&self) -> Staging {
        self.staging
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.inner.restrict(only);
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        self.engine = engine;
        for job in jobs {
            let before = self.waiting.len();
            self.split(job);
            self.parts_left.push_back(self.waiting.len() - before);
        }
        self.feed_inner()?;
        Ok(jobs.len())
    }

    fn poll(&mut self) -> Result<usize> {
        let finished_parts = self.inner.poll()?;
        self.running -= finished_parts;
        self.feed_inner()?;
        let mut finished_jobs = 0;
        for _ in 0..finished_parts {
            self.parts_left[0] -= 1;
            if self.parts_left[0] == 0 {
                self.parts_left.pop_front();
                finished_jobs += 1;
            }
        }
        Ok(finished_jobs)
    }

    fn rest(&mut self) {
        self.inner.rest();
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        self.inner.keep_ready(engine)
    }

    fn settle(&mut self) {
        self.inner.settle();
    }
}
