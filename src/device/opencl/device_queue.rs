//! One queue's in-order OpenCL command queue, and the completion check that ends each batch.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;
use opencl3::memory::Buffer;
use opencl3::types::CL_NON_BLOCKING;

use super::context::{Context, MemoryAccess, failed, finished, new_queue, upload};
use super::gather::{Gatherer, table_size};
use super::memory::HostBuffer;
use crate::device::completion_check::SAMPLE_LEN;
use crate::device::{CopyUnit, DeviceQueue, Engine, Job, Op, Pin, Result, Staging};

const STAGING: usize = 1 << 20;
/// The most batches in flight. They are few, so that jobs gather while the queue is busy.
const BATCHES: usize = 3;
/// From this many jobs on, the kernel's three commands are faster than a command for each job.
const WORTH_A_KERNEL: usize = 4;
/// The host buffer holds the staging buffer, a table for each batch, and then a sample for each.
const SAMPLES_AT: usize = STAGING + BATCHES * table_size(STAGING);

#[derive(Default)]
struct Batch {
    commands: Vec<Event>,
    jobs: usize,
    /// The completion check's offset in the pattern, and the host address where its sample arrives.
    sample: Option<(usize, usize)>,
}

pub struct OpenClDeviceQueue {
    queue: CommandQueue,
    gatherer: Option<Gatherer>,
    /// A buffer on the device through which samples pass. A driver may serve a plain read with the
    /// CPU, which would show nothing of the GPU. A copy between buffers needs the GPU.
    relay: Option<Buffer<u8>>,
    host: HostBuffer,
    context: Arc<Context>,
    batches: VecDeque<Batch>,
    only: Option<CopyUnit>,
    submitted: usize,
    staged: Vec<Job>,
}

impl OpenClDeviceQueue {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let len = SAMPLES_AT + BATCHES * SAMPLE_LEN;
        // SAFETY: no host memory is passed.
        let host = unsafe { HostBuffer::new(context, null_mut(), len, || ()) }?;
        // SAFETY: the gatherer is dropped before `host`.
        let gatherer = |program| unsafe { Gatherer::new(context, program, &host) };
        let relay = |_| upload(&context.raw, &context.queue, &[0; SAMPLE_LEN]);
        Ok(Self {
            relay: context.check.as_ref().map(relay).transpose()?,
            only: None,
            queue: new_queue(&context.raw)?,
            gatherer: context.program.as_ref().ok().map(gatherer).transpose()?,
            host,
            context: context.clone(),
            batches: VecDeque::new(),
            submitted: 0,
            staged: Vec::new(),
        })
    }

    /// Queues `jobs` up to the first staged job that does not adjoin the staged job before it.
    unsafe fn enqueue(&mut self, jobs: &[Job], engine: Engine, batch: &mut Batch) -> Result<()> {
        let start = self.host.place().address;
        let is_staged =
            |job: &Job| job.op != Op::Zero && job.host.address.wrapping_sub(start) < STAGING as u64;
        self.staged.clear();
        let events = &mut batch.commands;
        for job in jobs {
            if !is_staged(job) {
                // SAFETY: the caller vouches for the job.
                events.push(unsafe { self.context.enqueue(&self.queue, job) }?);
            } else if self.staged.last().is_none_or(|last| last.host.at(last.len) == job.host) {
                self.staged.push(*job);
            } else {
                break;
            }
            batch.jobs += 1;
        }
        // The kernel cannot reach pinned memory. If copy commands do not work, neither do pins, and
        // the test of pins turns them off.
        let use_kernel = match self.only {
            Some(only) => only == CopyUnit::Kernel,
            None => engine != Engine::Copy && self.staged.len() >= WORTH_A_KERNEL,
        };
        match &mut self.gatherer {
            Some(gatherer) if use_kernel => {
                let table = STAGING + self.submitted % BATCHES * table_size(STAGING);
                // SAFETY: the jobs are adjacent, and the table's last batch has finished.
                unsafe { gatherer.enqueue(&self.queue, &self.staged, table, events) }?;
            }
            _ => {
                for job in &self.staged {
                    // SAFETY: the caller vouches for the job.
                    events.push(unsafe { self.context.enqueue(&self.queue, job) }?);
                }
            }
        }
        Ok(())
    }

    /// Queues a completion check behind the batch, if the device needs one.
    fn enqueue_check(&mut self, batch: &mut Batch) -> Result<()> {
        let (Some(relay), Some(check)) = (&mut self.relay, &self.context.check) else {
            return Ok(());
        };
        let offset = check.next_offset();
        let address = self.host.address + SAMPLES_AT + self.submitted % BATCHES * SAMPLE_LEN;
        // SAFETY: the ranges lie in their buffers, and the last batch at `address` has finished.
        unsafe {
            let copy =
                self.queue.enqueue_copy_buffer(&check.memory, relay, offset, 0, SAMPLE_LEN, &[]);
            batch.commands.push(copy.map_err(failed("clEnqueueCopyBuffer"))?);
            let sample = std::slice::from_raw_parts_mut(address as *mut u8, SAMPLE_LEN);
            let read = self.queue.enqueue_read_buffer(relay, CL_NON_BLOCKING, 0, sample, &[]);
            batch.commands.push(read.map_err(failed("clEnqueueReadBuffer"))?);
        }
        batch.sample = Some((offset, address));
        Ok(())
    }
}

impl DeviceQueue for OpenClDeviceQueue {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host.address, place: self.host.place(), len: STAGING }
    }

    fn restrict(&mut self, only: Option<CopyUnit>) {
        self.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        if self.batches.len() == BATCHES {
            return Ok(0);
        }
        let mut batch = Batch::default();
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.context.access {
                MemoryAccess::Map => batch.jobs = self.context.run_mapped(&self.queue, jobs)?,
                _ => self.enqueue(jobs, engine, &mut batch)?,
            }
        }
        self.enqueue_check(&mut batch)?;
        self.queue.flush().map_err(failed("clFlush"))?;
        let taken = batch.jobs;
        self.batches.push_back(batch);
        self.submitted += 1;
        Ok(taken)
    }

    fn poll(&mut self) -> Result<usize> {
        let mut done = 0;
        while let Some(batch) = self.batches.front() {
            // The last command finishes last, but any one may have failed.
            for event in batch.commands.iter().rev() {
                if !finished(event)? {
                    return Ok(done);
                }
            }
            if let (Some((offset, address)), Some(check)) = (batch.sample, &self.context.check) {
                // SAFETY: the batch's commands have finished, and the host buffer is alive.
                let sample = unsafe { (address as *const [u8; SAMPLE_LEN]).read_volatile() };
                check.verify(offset, sample)?;
            }
            done += batch.jobs;
            self.batches.pop_front();
        }
        Ok(done)
    }

    fn settle(&mut self) {
        let _ = self.queue.finish();
    }
}

impl Drop for OpenClDeviceQueue {
    fn drop(&mut self) {
        if let Some(gatherer) = &mut self.gatherer {
            let _ = gatherer.wipe(&self.queue);
        }
    }
}
