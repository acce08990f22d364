//! One queue's asynchronous copies, each with a signal. ROCr owns the DMA queues.

use std::ffi::c_void;
use std::ptr::null;
use std::sync::Arc;

use super::agents::Gpu;
use super::api::{Signal, hsa};
use super::memory::{Locked, ResidentWitness};
use super::resets;
use crate::device::witness::ANSWER_LEN;
use crate::device::{DeviceQueue, Engine, Error, ErrorKind, Job, Op, Pin, Result, Staging};
use crate::sys::mapping::Mapping;

const STAGING: usize = 512 << 10;
/// The staging buffer, then a page for the witness's answer.
const HOST_LEN: usize = STAGING + 4096;
/// For 64 device queues, this stays within the kernel driver's 4096 signal events.
const JOB_SIGNALS: usize = 48;

/// A copy from the witness that is under way.
#[derive(Clone, Copy)]
struct Question {
    offset: usize,
    /// The jobs before this number had ended when it was asked.
    covers: usize,
}

pub struct HsaDeviceQueue {
    gpu: Gpu,
    witness: Arc<ResidentWitness>,
    // Unlocked before it is unmapped.
    locked: Locked,
    host: Mapping,
    /// A ring of signals for the jobs, then one for the question.
    signals: Vec<Signal>,
    // Counts of jobs. Each is submitted, then signalled, then vouched for by the witness.
    submitted: usize,
    signalled: usize,
    vouched: usize,
    question: Option<Question>,
}

impl HsaDeviceQueue {
    pub fn new(gpu: &Gpu, witness: &Arc<ResidentWitness>) -> Result<Self> {
        let host = Mapping::anonymous(HOST_LEN)?;
        // SAFETY: the lock is dropped before the mapping.
        let locked = unsafe { Locked::new(gpu, host.as_ptr(), HOST_LEN) }?;
        let mut device_queue = Self {
            gpu: gpu.clone(),
            witness: witness.clone(),
            locked,
            host,
            signals: Vec::new(),
            submitted: 0,
            signalled: 0,
            vouched: 0,
            question: None,
        };
        for _ in 0..=JOB_SIGNALS {
            let mut signal = Signal::default();
            // SAFETY: the pointer is to a live handle.
            unsafe { hsa!(gpu.api, hsa_signal_create(0, 0, null(), &mut signal)) }?;
            device_queue.signals.push(signal);
        }
        Ok(device_queue)
    }

    fn job_signal(&self, number: usize) -> Signal {
        self.signals[number % JOB_SIGNALS]
    }

    fn question_signal(&self) -> Signal {
        self.signals[JOB_SIGNALS]
    }

    /// A signal is positive while its copy runs, zero once it is done, and negative if it failed.
    fn has_ended(&self, signal: Signal) -> Result<bool> {
        // SAFETY: the signal is alive.
        match unsafe { (self.gpu.api.hsa_signal_load_scacquire)(signal) } {
            0 => Ok(true),
            1.. => Ok(false),
            value => Err(Error::new(ErrorKind::Other, format!("a copy's signal is {value}"))),
        }
    }

    /// # Safety
    /// As for `DeviceQueue::submit`, and the last copy that used `signal` has ended.
    unsafe fn start(&self, job: &Job, signal: Signal) -> Result<()> {
        let api = self.gpu.api;
        let disk = (job.disk.address as *mut c_void, self.gpu.agent);
        let host = (job.host.address as *mut c_void, self.gpu.cpu);
        let ((to, to_agent), (from, from_agent)) =
            if job.op == Op::Read { (host, disk) } else { (disk, host) };
        let len = job.len;
        // SAFETY: as the caller promises.
        unsafe {
            if job.op == Op::Zero {
                // ROCr has no asynchronous fill, so this blocks and the signal stays at zero.
                return hsa!(api, hsa_amd_memory_fill(to, 0, len / 4));
            }
            (api.hsa_signal_store_screlease)(signal, 1);
            hsa!(
                api,
                hsa_amd_memory_async_copy(to, to_agent, from, from_agent, len, 0, null(), signal)
            )
        }
    }

    fn answer(&self) -> *mut [u8; ANSWER_LEN] {
        self.host.as_ptr().wrapping_add(STAGING).cast()
    }

    /// Asks the witness about the jobs that have been signalled. Copies run in any order, so the
    /// question cannot be queued along with them.
    fn ask(&mut self) -> Result<()> {
        let offset = self.witness.expected.next_question();
        let job = Job {
            op: Op::Read,
            disk: self.witness.place().at(offset),
            host: self.locked.place().at(STAGING),
            len: ANSWER_LEN,
        };
        // SAFETY: the device queue keeps both ends alive, and no other question is under way.
        unsafe { self.start(&job, self.question_signal()) }?;
        self.question = Some(Question { offset, covers: self.signalled });
        Ok(())
    }
}

impl DeviceQueue for HsaDeviceQueue {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.locked.place(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        let room = JOB_SIGNALS - (self.submitted - self.signalled);
        for job in jobs.iter().take(room) {
            // SAFETY: the caller vouches for the job, and the signal's last job has ended.
            unsafe { self.start(job, self.job_signal(self.submitted)) }?;
            self.submitted += 1;
        }
        Ok(jobs.len().min(room))
    }

    fn poll(&mut self) -> Result<usize> {
        resets::check(self.gpu.agent)?;
        while self.signalled < self.submitted && self.has_ended(self.job_signal(self.signalled))? {
            self.signalled += 1;
        }
        let before = self.vouched;
        if let Some(question) = self.question
            && self.has_ended(self.question_signal())?
        {
            self.question = None;
            // SAFETY: the answer lies in our mapping, and the copy to it has ended.
            let answer = unsafe { self.answer().read_volatile() };
            self.witness.expected.check(question.offset, answer)?;
            self.vouched = question.covers;
        }
        if self.question.is_none() && self.vouched < self.signalled {
            self.ask()?;
        }
        Ok(self.vouched - before)
    }

    fn settle(&mut self) {
        let jobs = (self.signalled..self.submitted).map(|number| self.job_signal(number));
        for signal in jobs.chain(self.question.map(|_| self.question_signal())) {
            while matches!(self.has_ended(signal), Ok(false)) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
}

impl Drop for HsaDeviceQueue {
    fn drop(&mut self) {
        for &signal in &self.signals {
            // SAFETY: no copy uses the signal any more.
            unsafe { (self.gpu.api.hsa_signal_destroy)(signal) };
        }
    }
}
