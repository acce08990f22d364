//! One Vulkan queue, shared by lanes.
//!
//! A submission costs the GPU as much as copying a few hundred pages. So while the queue is busy,
//! the jobs of all its lanes gather in one batch, and whichever lane finds room submits it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use ash::vk;
use parking_lot::Mutex;

use super::batch::{Batch, Recorder};
use super::context::Context;
use super::discover::failed;
use crate::device::{Engine, Error, Job, Result};

/// The second batch hides the time that a submission takes to reach the GPU.
const IN_FLIGHT: usize = 2;

pub struct Queue {
    context: Arc<Context>,
    /// The next batch and its number.
    gathering: Mutex<(Batch, u64)>,
    submitter: Mutex<Submitter>,
    /// The number of batches that have finished. Written under `submitter`.
    finished: AtomicU64,
}

struct Submitter {
    raw: vk::Queue,
    recorders: Vec<Recorder>,
    /// Swapped with the gathered one, so that lanes need not wait for the driver.
    spare: Batch,
    submitted: u64,
    /// A batch that failed held other lanes' jobs too, so all must hear of it.
    failure: Option<Error>,
}

impl Submitter {
    fn recorder(&self, batch: u64) -> &Recorder {
        &self.recorders[batch as usize % IN_FLIGHT]
    }
}

impl Queue {
    /// # Safety
    /// The device has this queue, and nothing else uses it.
    pub unsafe fn new(context: &Arc<Context>, index: u32) -> Result<Self> {
        let submitter = Submitter {
            // SAFETY: as the caller promises.
            raw: unsafe { context.device.get_device_queue(context.family, index) },
            recorders: (0..IN_FLIGHT).map(|_| Recorder::new(context)).collect::<Result<_>>()?,
            spare: Batch::default(),
            submitted: 0,
            failure: None,
        };
        Ok(Self {
            context: context.clone(),
            gathering: Mutex::default(),
            submitter: Mutex::new(submitter),
            finished: AtomicU64::new(0),
        })
    }

    /// Adds a prefix of `jobs` to the next batch, and returns that batch's number and the prefix's
    /// length. `None` if there is no room, or another lane is adding. A `busy` lane is one
    /// that has unfinished jobs.
    ///
    /// # Safety
    /// The jobs' ranges stay alive until that batch has finished or is settled.
    pub unsafe fn add(&self, jobs: &[Job], engine: Engine, busy: bool) -> Option<(u64, usize)> {
        let shader = self.context.pipeline.is_some() && engine != Engine::Copy;
        let (batch, number) = &mut *self.gathering.try_lock()?;
        // SAFETY: as the caller promises.
        let taken = jobs.iter().take_while(|job| unsafe { batch.add(job, shader, busy) }).count();
        (taken > 0).then_some((*number, taken))
    }

    pub fn has_finished(&self, batch: u64) -> bool {
        batch < self.finished.load(Acquire)
    }

    /// Notes finished batches and submits the next, unless another lane is doing so.
    pub fn advance(&self) -> Result<()> {
        self.submitter.try_lock().map_or(Ok(()), |mut submitter| self.drive(&mut submitter))
    }

    /// Blocks until the batches up to `last` have finished or will never run.
    pub fn settle(&self, last: u64) {
        let mut submitter = self.submitter.lock();
        loop {
            (self.finished.load(Acquire)..submitter.submitted)
                .for_each(|batch| submitter.recorder(batch).wait());
            if self.drive(&mut submitter).is_err() || self.has_finished(last) {
                return;
            }
        }
    }

    fn drive(&self, submitter: &mut Submitter) -> Result<()> {
        if submitter.failure.is_none() {
            submitter.failure = self.try_drive(submitter).err();
        }
        submitter.failure.clone().map_or(Ok(()), Err)
    }

    fn try_drive(&self, submitter: &mut Submitter) -> Result<()> {
        let mut finished = self.finished.load(Acquire);
        while finished < submitter.submitted && submitter.recorder(finished).has_finished()? {
            finished += 1;
            self.finished.store(finished, Release);
        }
        if submitter.submitted - finished == IN_FLIGHT as u64 {
            return Ok(());
        }
        match self.gathering.try_lock().as_deref_mut() {
            Some((batch, number)) if !batch.is_empty() => {
                std::mem::swap(batch, &mut submitter.spare);
                *number += 1;
            }
            _ => return Ok(()),
        }
        let recorder = submitter.recorder(submitter.submitted);
        // SAFETY: the recorder's last batch has finished, the queue is locked, and those who added
        // the jobs vouch for them.
        unsafe {
            let (commands, fence) = recorder.record(&submitter.spare)?;
            let submission = vk::SubmitInfo::default().command_buffers(commands);
            self.context.device.queue_submit(submitter.raw, &[submission], fence)
        }
        .map_err(failed("vkQueueSubmit"))?;
        submitter.spare.clear();
        submitter.submitted += 1;
        Ok(())
    }
}
