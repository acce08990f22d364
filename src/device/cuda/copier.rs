//! A stream of commands for the copy engine.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent_flags::CU_EVENT_DISABLE_TIMING, CUresult};

use super::driver::{Stream, check, cu};
use crate::device::{Job, Op, Result};

const EVENTS: u32 = 16;
/// The driver runs a plain copy to the GPU of up to this length on the compute engine, where it
/// waits 2 ms for a neighbour's time slice. A 2D copy always gets the copy engine.
const INLINED: usize = 64 << 10;

fn as_two_rows(job: &Job) -> sys::CUDA_MEMCPY2D {
    let unified = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    let row = job.len / 2;
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: unified,
        srcHost: std::ptr::null(),
        srcDevice: job.host.address,
        srcArray: null_mut(),
        srcPitch: row,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: unified,
        dstHost: null_mut(),
        dstDevice: job.disk.address,
        dstArray: null_mut(),
        dstPitch: row,
        WidthInBytes: row,
        Height: 2,
    }
}

/// Events, used in turn, mark its progress. Its owner makes the context current before each call.
pub struct Copier {
    pub stream: Stream,
    events: Vec<sys::CUevent>,
    recorded: u32,
    reached: u32,
    /// Whether jobs have been started since the last event.
    open: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Copier {}

impl Copier {
    pub fn new() -> Result<Self> {
        let (stream, events) = (Stream::new()?, Vec::new());
        let mut copier = Self { stream, events, recorded: 0, reached: 0, open: false };
        for _ in 0..EVENTS {
            let mut event = null_mut();
            // SAFETY: the pointer is to a live handle.
            unsafe { cu!(cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING as u32)) }?;
            copier.events.push(event);
        }
        Ok(copier)
    }

    pub fn backlog(&self) -> u32 {
        self.recorded.wrapping_sub(self.reached)
    }

    pub fn has_room(&self) -> bool {
        self.backlog() < EVENTS
    }

    pub fn has_reached(&self, mark: u32) -> bool {
        self.reached.wrapping_sub(mark) as i32 >= 0
    }

    /// Starts a job, and returns the mark that the next `close` will set.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    pub unsafe fn start(&mut self, job: &Job) -> Result<u32> {
        let (disk, host, stream) = (job.disk.address, job.host.address, self.stream.0);
        // SAFETY: as the caller promises.
        unsafe {
            match job.op {
                Op::Read => cu!(cuMemcpyDtoDAsync_v2(host, disk, job.len, stream)),
                Op::Write if job.len <= INLINED => {
                    cu!(cuMemcpy2DAsync_v2(&as_two_rows(job), stream))
                }
                Op::Write => cu!(cuMemcpyDtoDAsync_v2(disk, host, job.len, stream)),
                Op::Zero => cu!(cuMemsetD32Async(disk, 0, job.len / 4, stream)),
            }
        }?;
        self.open = true;
        Ok(self.recorded.wrapping_add(1))
    }

    /// Sets a mark behind the jobs started so far.
    pub fn close(&mut self) -> Result<()> {
        if std::mem::take(&mut self.open) {
            let event = self.events[(self.recorded % EVENTS) as usize];
            // SAFETY: the event and the stream are alive.
            unsafe { cu!(cuEventRecord(event, self.stream.0)) }?;
            self.recorded = self.recorded.wrapping_add(1);
        }
        Ok(())
    }

    pub fn poll(&mut self) -> Result<()> {
        while self.backlog() > 0 {
            // SAFETY: the event is alive.
            match unsafe { sys::cuEventQuery(self.events[(self.reached % EVENTS) as usize]) } {
                CUresult::CUDA_ERROR_NOT_READY => break,
                result => check("cuEventQuery", result)?,
            }
            self.reached = self.reached.wrapping_add(1);
        }
        Ok(())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        for &event in &self.events {
            // SAFETY: the event is alive, and not used again.
            unsafe { sys::cuEventDestroy_v2(event) };
        }
    }
}
