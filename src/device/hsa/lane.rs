//! One queue's asynchronous copies, each with a signal. ROCr owns the DMA queues.

use std::ffi::c_void;
use std::ptr::null;

use super::agents::Gpu;
use super::api::{Signal, hsa};
use super::memory::Locked;
use crate::device::{Engine, Error, ErrorKind, Job, Lane, Op, Pin, Result, Staging};
use crate::sys::mapping::Mapping;

const STAGING: usize = 512 << 10;
/// For 64 lanes, this stays within the kernel driver's 4096 signal events.
const SIGNALS: usize = 48;

pub struct HsaLane {
    gpu: Gpu,
    // Unlocked before it is unmapped.
    locked: Locked,
    host: Mapping,
    signals: Vec<Signal>,
    submitted: usize,
    finished: usize,
}

impl HsaLane {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let host = Mapping::anonymous(STAGING)?;
        // SAFETY: the lock is dropped before the mapping.
        let locked = unsafe { Locked::new(gpu, host.as_ptr(), STAGING) }?;
        let mut lane =
            Self { gpu: gpu.clone(), locked, host, signals: Vec::new(), submitted: 0, finished: 0 };
        for _ in 0..SIGNALS {
            let mut signal = Signal::default();
            // SAFETY: the pointer is to a live handle.
            unsafe { hsa!(gpu.api, hsa_signal_create(0, 0, null(), &mut signal)) }?;
            lane.signals.push(signal);
        }
        Ok(lane)
    }

    /// Positive while job `number` runs, zero once it is done, negative if it failed.
    fn state(&self, number: usize) -> i64 {
        // SAFETY: the signal is alive.
        unsafe { (self.gpu.api.hsa_signal_load_scacquire)(self.signals[number % SIGNALS]) }
    }
}

impl Lane for HsaLane {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.as_ptr() as usize, place: self.locked.place(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        let (api, room) = (self.gpu.api, SIGNALS - (self.submitted - self.finished));
        for job in jobs.iter().take(room) {
            let signal = self.signals[self.submitted % SIGNALS];
            let disk = (job.disk.address as *mut c_void, self.gpu.agent);
            let host = (job.host.address as *mut c_void, self.gpu.cpu);
            let (to, from) = if job.op == Op::Read { (host, disk) } else { (disk, host) };
            // SAFETY: the caller vouches for the job, and the signal's last job has finished.
            unsafe {
                if job.op == Op::Zero {
                    // ROCr has no asynchronous fill. The signal stays at zero.
                    hsa!(api, hsa_amd_memory_fill(disk.0, 0, job.len / 4))?;
                } else {
                    (api.hsa_signal_store_screlease)(signal, 1);
                    hsa!(
                        api,
                        hsa_amd_memory_async_copy(
                            to.0,
                            to.1,
                            from.0,
                            from.1,
                            job.len,
                            0,
                            null(),
                            signal
                        )
                    )?;
                }
            }
            self.submitted += 1;
        }
        Ok(jobs.len().min(room))
    }

    fn poll(&mut self) -> Result<usize> {
        let before = self.finished;
        while self.finished < self.submitted {
            match self.state(self.finished) {
                0 => self.finished += 1,
                1.. => break,
                value => {
                    return Err(Error::new(
                        ErrorKind::Other,
                        format!("a copy's signal is {value}"),
                    ));
                }
            }
        }
        Ok(self.finished - before)
    }

    fn settle(&mut self) {
        while (self.finished..self.submitted).any(|number| self.state(number) > 0) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

impl Drop for HsaLane {
    fn drop(&mut self) {
        for &signal in &self.signals {
            // SAFETY: no copy uses the signal any more.
            unsafe { (self.gpu.api.hsa_signal_destroy)(signal) };
        }
    }
}
