//! One queue's in-order OpenCL command queue.

use std::collections::VecDeque;
use std::sync::Arc;

use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;

use super::context::{Access, Context, failed, finished, new_queue};
use super::gather::{Gatherer, table_size};
use super::memory::HostBuffer;
use crate::device::{Engine, Job, Lane, Op, Pin, Result, Staging};

const STAGING: usize = 1 << 20;
/// Few, so that jobs gather into large batches while the queue is busy.
const BATCHES: usize = 3;
/// The kernel's three commands beat a command for each job from this many on.
const WORTH_A_KERNEL: usize = 4;

pub struct OpenClLane {
    queue: CommandQueue,
    gatherer: Option<Gatherer>,
    /// The staging buffer, then a table for each batch.
    host: HostBuffer,
    context: Arc<Context>,
    /// Each batch's commands and number of jobs.
    batches: VecDeque<(Vec<Event>, usize)>,
    submitted: usize,
    staged: Vec<Job>,
}

impl OpenClLane {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let len = STAGING + BATCHES * table_size(STAGING);
        // SAFETY: no host memory is passed.
        let host = unsafe { HostBuffer::new(context, None, len) }?;
        let address = host.place().address as usize;
        // SAFETY: the gatherer is dropped before `host`.
        let gatherer = |program| unsafe { Gatherer::new(context, program, address, len) };
        Ok(Self {
            queue: new_queue(&context.raw)?,
            gatherer: context.program.as_ref().ok().map(gatherer).transpose()?,
            host,
            context: context.clone(),
            batches: VecDeque::new(),
            submitted: 0,
            staged: Vec::new(),
        })
    }

    /// Queues a prefix of `jobs`: one whose staged jobs follow each other without a wrap.
    unsafe fn enqueue(
        &mut self,
        jobs: &[Job],
        kernel: bool,
        events: &mut Vec<Event>,
    ) -> Result<usize> {
        let start = self.host.place().address;
        let is_staged =
            |job: &Job| job.op != Op::Zero && job.host.address.wrapping_sub(start) < STAGING as u64;
        self.staged.clear();
        let mut taken = 0;
        for job in jobs {
            if !is_staged(job) {
                // SAFETY: the caller vouches for the job.
                events.push(unsafe { self.context.enqueue(&self.queue, job) }?);
            } else if self.staged.last().is_none_or(|last| last.host.at(last.len) == job.host) {
                self.staged.push(*job);
            } else {
                break;
            }
            taken += 1;
        }
        match &mut self.gatherer {
            Some(gatherer) if kernel && self.staged.len() >= WORTH_A_KERNEL => {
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
        self.queue.flush().map_err(failed("clFlush"))?;
        Ok(taken)
    }
}

impl Lane for OpenClLane {
    fn staging(&self) -> Staging {
        let place = self.host.place();
        Staging { cpu: place.address as usize, place, len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        if self.batches.len() == BATCHES {
            return Ok(0);
        }
        let mut events = Vec::new();
        // SAFETY: the caller's promise is the same.
        let taken = unsafe {
            match self.context.access {
                Access::Map => self.context.run_mapped(&self.queue, jobs),
                _ => self.enqueue(jobs, engine != Engine::Copy, &mut events),
            }
        }?;
        self.batches.push_back((events, taken));
        self.submitted += 1;
        Ok(taken)
    }

    fn poll(&mut self) -> Result<usize> {
        let mut done = 0;
        while let Some((events, jobs)) = self.batches.front() {
            // The last command finishes last, but any one may have failed.
            for event in events.iter().rev() {
                if !finished(event)? {
                    return Ok(done);
                }
            }
            done += jobs;
            self.batches.pop_front();
        }
        Ok(done)
    }

    fn settle(&mut self) {
        let _ = self.queue.finish();
    }
}

impl Drop for OpenClLane {
    fn drop(&mut self) {
        if let Some(gatherer) = &mut self.gatherer {
            let _ = gatherer.wipe(&self.queue);
        }
    }
}
