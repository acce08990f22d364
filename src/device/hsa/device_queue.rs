//! One queue's asynchronous copies, each with a signal. ROCr owns the DMA queues.

use std::ffi::c_void;
use std::ptr::null;
use std::sync::Arc;

use super::api::{Signal, hsa};
use super::gpu::{Gpu, HsaMemory, Locked};
use crate::device::completion_check::{CompletionCheck, SAMPLE_LEN};
use crate::device::{DeviceQueue, Engine, Error, Job, Memory, Op, Pin, Result, Staging};
use crate::sys::mapping::Mapping;

const STAGING: usize = 512 << 10;
/// For 64 device queues, this stays within the kernel driver's 4096 signal events.
const JOB_SIGNALS: usize = 48;

pub struct HsaDeviceQueue {
    gpu: Gpu,
    check: Arc<CompletionCheck<HsaMemory>>,
    // Unlocked before it is unmapped.
    locked: Locked,
    /// The staging buffer, then a page for the completion check's sample.
    host: Mapping,
    /// A ring of signals for the jobs, then one for the completion check.
    signals: Vec<Signal>,
    jobs: Progress,
}

/// Counts of jobs. Each is submitted, then signalled, then checked.
#[derive(Default)]
struct Progress {
    submitted: usize,
    signalled: usize,
    checked: usize,
    /// The running check's offset in the pattern, and the value of `signalled` when it began.
    running_check: Option<(usize, usize)>,
}

impl HsaDeviceQueue {
    pub fn new(gpu: Gpu, check: &Arc<CompletionCheck<HsaMemory>>) -> Result<Self> {
        let host = Mapping::anonymous(STAGING + 4096)?;
        // SAFETY: the lock is dropped before the mapping.
        let locked = unsafe { Locked::new(&gpu, host.as_ptr(), host.len()) }?;
        let (check, jobs) = (check.clone(), Progress::default());
        let mut queue = Self { gpu, check, locked, host, signals: Vec::new(), jobs };
        for _ in 0..=JOB_SIGNALS {
            let mut signal = Signal::default();
            // SAFETY: the pointer is to a live handle.
            unsafe { hsa!(gpu.api, hsa_signal_create(0, 0, null(), &mut signal)) }?;
            queue.signals.push(signal);
        }
        Ok(queue)
    }

    fn job_signal(&self, number: usize) -> Signal {
        self.signals[number % JOB_SIGNALS]
    }

    /// A signal is positive while its copy runs, zero once it is done, and negative if it failed.
    fn has_ended(&self, signal: Signal) -> Result<bool> {
        // SAFETY: the signal is alive.
        match unsafe { (self.gpu.api.hsa_signal_load_scacquire)(signal) } {
            0 => Ok(true),
            1.. => Ok(false),
            value => Err(Error::other(format!("a copy's signal is {value}"))),
        }
    }

    /// # Safety
    /// As for `DeviceQueue::submit`, and the last copy that used `signal` has ended.
    unsafe fn start(&self, job: &Job, signal: Signal) -> Result<()> {
        let Gpu { api, agent: gpu, cpu, .. } = self.gpu;
        let (sender, receiver) = if job.op == Op::Read { (gpu, cpu) } else { (cpu, gpu) };
        let (from, to) = job.ends();
        let (from, to, len) = (from.address as *const c_void, to.address as *mut c_void, job.len);
        // SAFETY: as the caller promises.
        unsafe {
            if job.op == Op::Zero {
                // ROCr has no asynchronous fill, so this blocks and the signal stays at zero.
                return hsa!(api, hsa_amd_memory_fill(to, 0, len / 4));
            }
            (api.hsa_signal_store_screlease)(signal, 1);
            hsa!(api, hsa_amd_memory_async_copy(to, receiver, from, sender, len, 0, null(), signal))
        }
    }

    /// Starts a completion check of the jobs that have been signalled. Copies run in any order, so
    /// the check cannot be queued along with them.
    fn start_check(&mut self) -> Result<()> {
        let offset = self.check.next_offset();
        let (disk, host) = (self.check.memory.place().at(offset), self.locked.place().at(STAGING));
        let job = Job { op: Op::Read, disk, host, len: SAMPLE_LEN };
        // SAFETY: the device queue keeps both ends alive, and no other check is running.
        unsafe { self.start(&job, self.signals[JOB_SIGNALS]) }?;
        self.jobs.running_check = Some((offset, self.jobs.signalled));
        Ok(())
    }
}

impl DeviceQueue for HsaDeviceQueue {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.locked.place(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        let room = JOB_SIGNALS - (self.jobs.submitted - self.jobs.signalled);
        for job in jobs.iter().take(room) {
            // SAFETY: the caller vouches for the job, and the signal's last job has ended.
            unsafe { self.start(job, self.job_signal(self.jobs.submitted)) }?;
            self.jobs.submitted += 1;
        }
        Ok(jobs.len().min(room))
    }

    fn poll(&mut self) -> Result<usize> {
        self.gpu.check_events()?;
        while self.jobs.signalled < self.jobs.submitted
            && self.has_ended(self.job_signal(self.jobs.signalled))?
        {
            self.jobs.signalled += 1;
        }
        let before = self.jobs.checked;
        if let Some((offset, covered)) = self.jobs.running_check
            && self.has_ended(self.signals[JOB_SIGNALS])?
        {
            self.jobs.running_check = None;
            let sample = self.host.as_ptr().wrapping_add(STAGING).cast::<[u8; SAMPLE_LEN]>();
            // SAFETY: the sample lies in our mapping, and the copy to it has ended.
            self.check.verify(offset, unsafe { sample.read_volatile() })?;
            self.jobs.checked = covered;
        }
        if self.jobs.running_check.is_none() && self.jobs.checked < self.jobs.signalled {
            self.start_check()?;
        }
        Ok(self.jobs.checked - before)
    }

    fn settle(&mut self) {
        let Progress { signalled, submitted, running_check, .. } = self.jobs;
        let jobs = (signalled..submitted).map(|number| self.job_signal(number));
        for signal in jobs.chain(running_check.map(|_| self.signals[JOB_SIGNALS])) {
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
