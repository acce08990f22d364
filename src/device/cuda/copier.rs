//! A stream of commands for the copy engine, which goes on working beside another program's
//! kernels.

use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::result::event;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID;
use cudarc::driver::sys::{self, CUresult};

use super::driver::{Handle, Stream, check, cu, failed, has_symbol};
use crate::device::{ErrorKind, Job, Op, Result, Staging};

/// From this many copies on, one call for all is cheaper than a call for each.
pub const WORTH_A_BATCH: usize = 4;

/// Drivers have it from version 570 on.
static HAS_BATCH_CALL: LazyLock<bool> = LazyLock::new(|| {
    has_symbol("cuMemcpyBatchAsync") && !crate::sys::test_switch::on("no-batch-call")
});

pub const EVENTS: u32 = 16;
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

/// A stream of commands for the copy engine, and the events that show its progress in turn. Its
/// owner makes the context current before each call.
pub struct Copier {
    pub stream: Stream,
    events: Vec<Handle<sys::CUevent>>,
    recorded: u32,
    reached: u32,
    /// Whether jobs have been started since the last event.
    open: bool,
    gathered: Gathered,
}

/// Short copies that are not with the driver yet.
#[derive(Default)]
struct Gathered {
    jobs: Vec<Job>,
    /// The arguments of a batch, which are kept for their memory.
    destinations: Vec<sys::CUdeviceptr>,
    sources: Vec<sys::CUdeviceptr>,
    lens: Vec<usize>,
}

impl Copier {
    pub fn new() -> Result<Self> {
        let (stream, events, gathered) = (Stream::new()?, Vec::new(), Gathered::default());
        let mut copier = Self { stream, events, recorded: 0, reached: 0, open: false, gathered };
        for _ in 0..EVENTS {
            let event = event::create(CU_EVENT_DISABLE_TIMING).map_err(failed("cuEventCreate"))?;
            copier.events.push(Handle(event));
        }
        Ok(copier)
    }

    pub fn backlog(&self) -> u32 {
        self.recorded.wrapping_sub(self.reached)
    }

    pub fn has_reached(&self, ticket: u32) -> bool {
        self.reached.wrapping_sub(ticket) as i32 >= 0
    }

    /// Takes a job, which starts by the next `close`, and returns its ticket for `has_reached`: the
    /// number of the next event.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    pub unsafe fn start(&mut self, job: &Job, staging: Staging) -> Result<u32> {
        // The driver refuses a copy that spans two pins, even if they lie side by side.
        let start = staging.place.address;
        let may_merge = (start + 1..start + staging.len as u64).contains(&job.host.address);
        self.open = true;
        if job.op == Op::Zero || job.len > INLINED {
            // SAFETY: the caller's promise is the same.
            unsafe { self.start_alone(job) }?;
        } else {
            match self.gathered.jobs.last_mut() {
                Some(last) if may_merge && last.is_continued_by(job) => last.len += job.len,
                _ => self.gathered.jobs.push(*job),
            }
        }
        Ok(self.recorded.wrapping_add(1))
    }

    /// Gives the gathered copies to the driver.
    fn start_gathered(&mut self) -> Result<()> {
        if self.gathered.jobs.len() >= WORTH_A_BATCH && *HAS_BATCH_CALL {
            // The driver gives a batch's writes to the compute engine too, unless it finds the
            // stream at work on the copy engine. So one write goes ahead, in the way that is sure.
            if let Some(index) = self.gathered.jobs.iter().position(|job| job.op == Op::Write) {
                let first = self.gathered.jobs.swap_remove(index);
                // SAFETY: the caller of `start` has vouched for it.
                unsafe { self.start_alone(&first) }?;
            }
            match self.start_batch() {
                Err(error) if error.kind == ErrorKind::Unsupported => {}
                outcome => return outcome,
            }
        }
        // SAFETY: the caller of `start` has vouched for each.
        self.gathered.jobs.iter().try_for_each(|job| unsafe { self.start_alone(job) })
    }

    fn start_batch(&mut self) -> Result<()> {
        let Gathered { jobs, destinations, sources, lens } = &mut self.gathered;
        destinations.splice(.., jobs.iter().map(|job| job.ends().1.address));
        sources.splice(.., jobs.iter().map(|job| job.ends().0.address));
        lens.splice(.., jobs.iter().map(|job| job.len));
        let anywhere = sys::CUmemLocation { type_: CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
        let attributes = &mut sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: anywhere,
            dstLocHint: anywhere,
            flags: 0,
        };
        let (to, from) = (destinations.as_mut_ptr(), sources.as_mut_ptr());
        let (count, lens, stream) = (lens.len(), lens.as_mut_ptr(), self.stream.0);
        // SAFETY: the lists are equally long, and the caller of `start` has vouched for each copy.
        unsafe {
            cu!(cuMemcpyBatchAsync(to, from, lens, count, attributes, &mut 0, 1, &mut 0, stream))
        }
    }

    /// # Safety
    /// As for `DeviceQueue::submit`.
    unsafe fn start_alone(&self, job: &Job) -> Result<()> {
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
        }
    }

    /// Records an event behind the jobs started so far.
    pub fn close(&mut self) -> Result<()> {
        if std::mem::take(&mut self.open) {
            let started = self.start_gathered();
            self.gathered.jobs.clear();
            started?;
            let Handle(event) = self.events[(self.recorded % EVENTS) as usize];
            // SAFETY: the event and the stream are alive.
            unsafe { cu!(cuEventRecord(event, self.stream.0)) }?;
            self.recorded = self.recorded.wrapping_add(1);
        }
        Ok(())
    }

    pub fn poll(&mut self) -> Result<()> {
        while self.backlog() > 0 {
            let Handle(event) = self.events[(self.reached % EVENTS) as usize];
            // SAFETY: the event is alive.
            match unsafe { sys::cuEventQuery(event) } {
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
        for &Handle(event) in &self.events {
            // SAFETY: the event is alive, and not used again.
            unsafe { sys::cuEventDestroy_v2(event) };
        }
    }
}
