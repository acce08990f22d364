//! One queue's in-order OpenCL command queue.

use std::collections::VecDeque;
use std::sync::Arc;

use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;

use super::context::{Access, Context, finished, new_queue};
use super::error::failed;
use super::gather::{Gatherer, table_size};
use super::memory::{HostBuffer, UnmappedBuffer};
use super::receipt::{Receipt, Relay};
use crate::device::witness::ANSWER_LEN;
use crate::device::{DeviceQueue, Engine, Job, Mover, Op, Pin, Result, Staging};

const STAGING: usize = 1 << 20;
/// Few, so that jobs gather into large batches while the queue is busy.
const BATCHES: usize = 3;
/// The kernel's three commands beat a command for each job from this many on.
const WORTH_A_KERNEL: usize = 4;

/// The host buffer holds the staging buffer, a table for each batch, and then their answers from
/// the witness.
const ANSWERS_AT: usize = STAGING + BATCHES * table_size(STAGING);

struct Batch {
    commands: Vec<Event>,
    jobs: usize,
    receipt: Option<Receipt>,
}

pub struct OpenClDeviceQueue {
    queue: CommandQueue,
    gatherer: Option<Gatherer>,
    /// There if the device has a witness.
    relay: Option<Relay>,
    host: HostBuffer,
    context: Arc<Context>,
    batches: VecDeque<Batch>,
    only: Option<Mover>,
    submitted: usize,
    staged: Vec<Job>,
}

impl OpenClDeviceQueue {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let len = ANSWERS_AT + BATCHES * ANSWER_LEN;
        // SAFETY: no host memory is passed.
        let host = unsafe { UnmappedBuffer::new(context, None, len) }?.map()?;
        let address = host.place().address as usize;
        // SAFETY: the gatherer is dropped before `host`.
        let gatherer = |program| unsafe { Gatherer::new(context, program, address, len) };
        let relay = |_| Relay::new(&context.raw, &context.queue);
        Ok(Self {
            relay: context.witness.as_ref().map(relay).transpose()?,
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

    /// Queues a prefix of `jobs`: one whose staged jobs follow each other without a wrap.
    unsafe fn enqueue(
        &mut self,
        jobs: &[Job],
        engine: Engine,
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
        // The kernel cannot reach pinned memory. If copy commands do not work, neither do pins, and
        // their proof turns them off.
        let use_kernel = match self.only {
            Some(only) => only == Mover::Kernel,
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
        Ok(taken)
    }

    /// Ends the batch that is being queued with a question to the witness, if there is one.
    fn ask_witness(&mut self, commands: &mut Vec<Event>) -> Result<Option<Receipt>> {
        let (Some(relay), Some(witness)) = (&mut self.relay, &self.context.witness) else {
            return Ok(None);
        };
        let answer = self.host.place().at(ANSWERS_AT + self.submitted % BATCHES * ANSWER_LEN);
        // SAFETY: the last batch that used this place for its answer has finished.
        unsafe { relay.ask(&self.queue, witness, answer.address as usize, commands) }.map(Some)
    }
}

impl DeviceQueue for OpenClDeviceQueue {
    fn staging(&self) -> Staging {
        let place = self.host.place();
        Staging { cpu: place.address as usize, place, len: STAGING }
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.only = only;
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        if self.batches.len() == BATCHES {
            return Ok(0);
        }
        let mut commands = Vec::new();
        // SAFETY: the caller's promise is the same.
        let taken = unsafe {
            match self.context.access {
                Access::Map => self.context.run_mapped(&self.queue, jobs),
                _ => self.enqueue(jobs, engine, &mut commands),
            }
        }?;
        let receipt = self.ask_witness(&mut commands)?;
        self.queue.flush().map_err(failed("clFlush"))?;
        self.batches.push_back(Batch { commands, jobs: taken, receipt });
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
            if let (Some(receipt), Some(witness)) = (&batch.receipt, &self.context.witness) {
                // SAFETY: the batch's commands have finished, and the device queue holds the host buffer.
                unsafe { receipt.check(witness) }?;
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
