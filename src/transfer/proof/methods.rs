//! The copy methods, the results of their proofs, and keeping a device queue to those that passed.

use std::collections::VecDeque;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::CopyMethod::{CopyEngine, Kernel, Pinned, Staged, Zeroing};
use crate::device::{CopyUnit, Device, DeviceQueue, Engine, Job, MAX_JOBS, Op, Result, Staging};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyMethod {
    CopyEngine,
    Kernel,
    /// Through a device queue's staging buffer, by whichever working unit the queue chooses.
    /// Nothing can replace it, since guests make requests that are not aligned.
    Staged,
    Zeroing,
    /// Straight to and from guest memory.
    Pinned,
    /// By the CPU, through VRAM that is mapped.
    Mapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyMethodState {
    Proved,
    /// It moved wrong bytes, gave an error or hung.
    Failed,
    /// The driver declines it, which is no fault.
    Unavailable,
    /// The proof was too slow, or could not run.
    Unproved,
}

impl fmt::Display for CopyMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for CopyMethodState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The result of one copy method's proof.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MethodVerdict {
    #[serde(rename = "way")]
    pub method: CopyMethod,
    pub state: CopyMethodState,
    pub why: Option<String>,
}

impl MethodVerdict {
    pub(super) fn new(method: CopyMethod, state: CopyMethodState, why: impl ToString) -> Self {
        Self { method, state, why: Some(why.to_string()) }
    }
}

/// The verdicts on the copy methods of one device.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CopyMethods {
    pub verdicts: Vec<MethodVerdict>,
}

impl CopyMethods {
    pub fn verdict(&self, method: CopyMethod) -> Option<&MethodVerdict> {
        self.verdicts.iter().find(|verdict| verdict.method == method)
    }

    /// The methods that `driver` has and that lack a verdict, in the order of their proofs.
    pub(super) fn undecided(&self, driver: &dyn Device) -> Vec<CopyMethod> {
        let mut methods = vec![CopyEngine];
        methods.extend(driver.capabilities().has_kernel.then_some(Kernel));
        methods.extend([Staged, Zeroing]);
        methods.extend(driver.capabilities().pin_from.map(|_| Pinned));
        methods.extend(driver.capabilities().maps.then_some(CopyMethod::Mapped));
        methods.retain(|&method| self.verdict(method).is_none());
        methods
    }

    /// Whether `method` may carry data. Without a proof, stored data is still served, by the
    /// simplest method that has not failed.
    pub fn allows(&self, method: CopyMethod) -> bool {
        match (self.verdict(method).map(|verdict| verdict.state), method) {
            (Some(CopyMethodState::Proved), _) => true,
            (Some(CopyMethodState::Unproved), Staged | CopyEngine) => true,
            (Some(CopyMethodState::Unproved), Kernel) => !self.allows(CopyEngine),
            _ => false,
        }
    }

    /// The unit that device queues must keep to, if the device has two and the other is ruled out.
    pub fn only_unit(&self) -> Option<CopyUnit> {
        self.verdict(Kernel)?;
        match (self.allows(Kernel), self.allows(CopyEngine)) {
            (true, true) => None,
            (true, false) => Some(CopyUnit::Kernel),
            (false, _) => Some(CopyUnit::CopyEngine),
        }
    }

    /// Why the device can carry no data, if that is already certain.
    pub(super) fn why_useless(&self, driver: &dyn Device) -> Option<String> {
        let failed = |it| self.verdict(it).is_some_and(|it| it.state == CopyMethodState::Failed);
        let has_kernel = driver.capabilities().has_kernel && !failed(Kernel);
        let has_unit = has_kernel || !failed(CopyEngine);
        let reason = |it: &MethodVerdict| Some(format!("{}: {}", it.method, it.why.as_ref()?));
        (failed(Staged) || !has_unit).then(|| self.verdicts.iter().filter_map(reason).join("; "))
    }

    /// Keeps a new device queue to the methods that are allowed.
    pub fn confine(&self, mut queue: Box<dyn DeviceQueue>) -> Box<dyn DeviceQueue> {
        if self.verdict(Kernel).is_some() {
            queue.restrict(self.only_unit());
        }
        if self.allows(Zeroing) { queue } else { Box::new(ZeroByCopy::new(queue)) }
    }
}

/// For a device whose fill command cannot be trusted: a queue that turns each job that zeroes into
/// several *parts*, which copy from a run of zeros. The inner queue is restricted beforehand.
struct ZeroByCopy {
    inner: Box<dyn DeviceQueue>,
    /// The inner queue's buffer, less the zeros at its end.
    staging: Staging,
    engine: Engine,
    /// The parts that the inner queue has not taken yet.
    waiting: Vec<Job>,
    /// For each unfinished part, the oldest first, whether it is the last of its job.
    ends_job: VecDeque<bool>,
}

impl ZeroByCopy {
    const ZEROS: usize = 64 << 10;

    fn new(inner: Box<dyn DeviceQueue>) -> Self {
        let mut staging = inner.staging();
        staging.len -= Self::ZEROS;
        // SAFETY: the range is the end of the staging buffer, which no job is using.
        unsafe { ((staging.cpu + staging.len) as *mut u8).write_bytes(0, Self::ZEROS) };
        Self { inner, staging, engine: Engine::Copy, waiting: vec![], ends_job: VecDeque::new() }
    }

    fn feed_inner(&mut self) -> Result<()> {
        let running = self.ends_job.len() - self.waiting.len();
        let parts = &self.waiting[..self.waiting.len().min(MAX_JOBS - running)];
        if !parts.is_empty() {
            // SAFETY: each part lies within a job that `submit`'s caller keeps alive until all
            // its parts are finished, or within the inner queue's own staging buffer.
            let taken = unsafe { self.inner.submit(parts, self.engine) }?;
            self.waiting.drain(..taken);
        }
        Ok(())
    }
}

impl DeviceQueue for ZeroByCopy {
    fn staging(&self) -> Staging {
        self.staging
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        self.engine = engine;
        let host = self.staging.place.at(self.staging.len);
        for job in jobs {
            if job.op != Op::Zero || job.len == 0 {
                self.waiting.push(*job);
                self.ends_job.push_back(true);
                continue;
            }
            for offset in (0..job.len).step_by(Self::ZEROS) {
                let len = Self::ZEROS.min(job.len - offset);
                self.waiting.push(Job { op: Op::Write, disk: job.disk.at(offset), host, len });
                self.ends_job.push_back(offset + len == job.len);
            }
        }
        self.feed_inner()?;
        Ok(jobs.len())
    }

    fn poll(&mut self) -> Result<usize> {
        let parts = self.inner.poll()?;
        let jobs = self.ends_job.drain(..parts).filter(|&ends_job| ends_job).count();
        self.feed_inner()?;
        Ok(jobs)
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
