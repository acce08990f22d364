//! Moves many staged jobs with one bulk copy each way and one kernel between them.
//!
//! A scratch buffer on the device mirrors the device queue's host buffer, offset for offset.

use std::ptr::{null, null_mut};

use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;

use super::context::{Context, copy_buffer, failed};
use super::memory::HostBuffer;
use crate::device::{Job, MAX_JOBS, Op, Place, Result};

/// How many slabs the kernel takes as arguments. A batch that touches more takes more launches.
const SLABS: usize = 16;
/// The most that one work-group copies: a *run*.
const RUN: usize = 16 << 10;

/// The bytes of table that one batch from `staging` bytes can need.
pub const fn table_size(staging: usize) -> usize {
    (MAX_JOBS + staging / RUN) * size_of::<[u32; 4]>()
}

pub struct Gatherer {
    kernel: Kernel,
    scratch: Buffer<u8>,
    host: usize,
    len: usize,
    svm: bool,
    group_size: usize,
    /// Each run's slab and table entry.
    runs: Vec<(u64, [u32; 4])>,
}

impl Gatherer {
    /// # Safety
    /// `host` outlives the result.
    pub unsafe fn new(context: &Context, program: &Program, host: &HostBuffer) -> Result<Self> {
        let (host, len) = (host.address, host.len);
        let kernel = Kernel::create(program, "gather").map_err(failed("clCreateKernel"))?;
        let most = kernel.get_work_group_size(context.device.id()).unwrap_or(1);
        // SAFETY: no host pointer is passed.
        let scratch = unsafe { Buffer::create(&context.raw, CL_MEM_READ_WRITE, len, null_mut()) };
        let scratch = scratch.map_err(failed("clCreateBuffer"))?;
        let (svm, group_size) = (context.svm, most.clamp(1, 256));
        let mut gatherer = Self { kernel, scratch, host, len, svm, group_size, runs: Vec::new() };
        // The first use is what takes the memory.
        gatherer.wipe(&context.queue)?;
        Ok(gatherer)
    }

    pub fn wipe(&mut self, queue: &CommandQueue) -> Result<()> {
        // SAFETY: the range is the whole scratch buffer.
        let fill = unsafe { queue.enqueue_fill_buffer(&mut self.scratch, &[0], 0, self.len, &[]) };
        fill.and_then(|event| event.wait()).map_err(failed("clEnqueueFillBuffer"))
    }

    /// Queues `jobs`, with their table at offset `table` of the host buffer.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`. The jobs' host ranges ascend within the host buffer, and no
    /// other job's lies between them. The table's space is unused until these jobs are finished.
    pub unsafe fn enqueue(
        &mut self,
        queue: &CommandQueue,
        jobs: &[Job],
        table: usize,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (jobs.first(), jobs.last()) else { return Ok(()) };
        let start = first.host.address as usize - self.host;
        let len = (last.host.address - first.host.address) as usize + last.len;
        let launches = self.plan(jobs);
        let scratch = Place { handle: self.scratch.get() as u64, address: 0 };
        let host = Place::flat(self.host as u64);
        let mirror = |op, at, len| Job { op, disk: scratch.at(at), host: host.at(at), len };
        // SAFETY: all ranges are in the host buffer, and the caller reserves them for this batch.
        unsafe {
            for (index, (_, entry)) in self.runs.iter().enumerate() {
                ((self.host + table) as *mut [u32; 4]).add(index).write(*entry);
            }
            events.push(copy_buffer(queue, &mirror(Op::Write, table, self.runs.len() * 16))?);
            if jobs.iter().any(|job| job.op == Op::Write) {
                events.push(copy_buffer(queue, &mirror(Op::Write, start, len))?);
            }
            let mut next = table / 16;
            for (slabs, runs) in launches {
                events.push(self.launch(queue, &slabs, next as u32, runs)?);
                next += runs;
            }
            if jobs.iter().any(|job| job.op == Op::Read) {
                events.push(copy_buffer(queue, &mirror(Op::Read, start, len))?);
            }
        }
        Ok(())
    }

    /// Fills `runs`, and returns each launch's slabs and number of runs.
    fn plan(&mut self, jobs: &[Job]) -> Vec<(Vec<u64>, usize)> {
        self.runs.clear();
        for job in jobs {
            for offset in (0..job.len).step_by(RUN) {
                let units = ((job.len - offset).min(RUN) / 16) as u32;
                let staged = (job.host.address as usize - self.host + offset) / 16;
                let disk = job.disk.at(offset).address / 16;
                let head = units << 16 | u32::from(job.op == Op::Write) << 8;
                let entry = [head, staged as u32, disk as u32, (disk >> 32) as u32];
                self.runs.push((job.disk.handle, entry));
            }
        }
        self.runs.sort_unstable_by_key(|(slab, _)| *slab);
        let mut launches = Vec::new();
        for (index, runs) in self.runs.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
            if index % SLABS == 0 {
                launches.push((Vec::new(), 0));
            }
            let (slabs, count) = &mut launches[index / SLABS];
            slabs.push(runs[0].0);
            *count += runs.len();
            runs.iter_mut().for_each(|(_, entry)| entry[0] |= (index % SLABS) as u32);
        }
        launches
    }

    unsafe fn launch(
        &self,
        queue: &CommandQueue,
        slabs: &[u64],
        table: u32,
        runs: usize,
    ) -> Result<Event> {
        let (global, local) = ([self.group_size, runs], [self.group_size, 1]);
        // SAFETY: the arguments match the kernel's, and the caller vouches for the table.
        let launch = || unsafe {
            self.kernel.set_arg(0, &self.scratch.get())?;
            self.kernel.set_arg(1, &table)?;
            for (index, &slab) in (2..).zip(slabs.iter().cycle().take(SLABS)) {
                if self.svm {
                    self.kernel.set_arg_svm_pointer(index, slab as *const _)?;
                } else {
                    self.kernel.set_arg(index, &(slab as usize))?;
                }
            }
            let kernel = self.kernel.get();
            queue.enqueue_nd_range_kernel(kernel, 2, null(), global.as_ptr(), local.as_ptr(), &[])
        };
        launch().map_err(failed("launching the kernel"))
    }
}
