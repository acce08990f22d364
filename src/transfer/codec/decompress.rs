//! One thread's decompressing on one device, from when a job is queued until its page is in place.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::block::PAGE;
use crate::device::{
    ALIGNMENT, Codec, DecompressJob, Decompressor, Engine, MAX_JOBS, Op, Place, Result,
};
use crate::sys::cache::{self, CpuCopy, Locality};
use crate::sys::now_ns;
use crate::transfer::health::Watched;
use crate::transfer::staging::StagingRing;
use crate::transfer::{Allocation, Data, OpenDevice, Step, back_off};

/// Where a page is stored in an allocation. `len` and `key` are those of `block::decompress`.
#[derive(Clone, Copy, Debug)]
pub struct StoredBlock {
    /// A multiple of 16.
    pub offset: usize,
    /// Exact. A page that is kept raw is a whole page long.
    pub len: usize,
    pub key: u32,
}

struct Pending {
    tag: u32,
    /// For a staged job, how many segments receive its page.
    receivers: Option<u32>,
}

pub struct DecompressQueue<'m> {
    pub device: Arc<OpenDevice>,
    decompressor: Watched<dyn Decompressor>,
    engine: Engine,
    staging: StagingRing<'m>,
    /// Every unfinished job, the oldest first.
    pending: VecDeque<Pending>,
    /// The newest pending jobs, which the decompressor has not taken yet.
    unsubmitted: Vec<DecompressJob>,
    /// During one `reap`: whether each ended job's block was intact, and the CPU's copies.
    intact: Vec<bool>,
    copies: Vec<CpuCopy>,
}

impl<'m> DecompressQueue<'m> {
    pub fn open(device: &Arc<OpenDevice>, codec: &dyn Codec, engine: Engine) -> Result<Self> {
        let idle = device.idle_decompressors.lock().pop();
        let decompressor = match idle {
            Some(decompressor) => decompressor,
            None => {
                let inner = device.call(|_| codec.open_decompressor())?;
                Watched::new(Some(inner), device.health.add_monitor(true), |it| it.settle())
            }
        };
        Ok(Self {
            device: device.clone(),
            staging: StagingRing::new(decompressor.inner.as_ref().map(|it| it.staging())),
            decompressor,
            engine,
            pending: VecDeque::new(),
            unsubmitted: Vec::new(),
            intact: Vec::new(),
            copies: Vec::new(),
        })
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// Queues a job that decompresses `block` into the next page of `data`. The page is staged,
    /// unless the device reaches it at `pinned`.
    ///
    /// # Safety
    /// The allocation and the pin stay alive until `reap` has reported the job.
    #[inline]
    pub unsafe fn push(
        &mut self,
        allocation: &Allocation,
        block: StoredBlock,
        pinned: Option<Place>,
        data: &mut Data<'m>,
        tag: u32,
    ) -> Step {
        let StoredBlock { offset, len, key } = block;
        // The device may read up to the next multiple of the alignment.
        let fits = || allocation.admits(offset, len.next_multiple_of(ALIGNMENT));
        if !(1..=PAGE).contains(&len) || !fits() || data.len() < PAGE {
            self.device.health.errors.fetch_add(1, Relaxed);
            return Step::Failed;
        } else if self.pending.len() >= MAX_JOBS || !self.staging.has_room() {
            return Step::Busy;
        }
        let (host, receivers) = if let Some(host) = pinned {
            data.consume(PAGE, |_, _| ());
            self.decompressor.monitor.pinned_bytes.add(PAGE as u64);
            (host, None)
        } else {
            // The ring holds only whole pages, so it never cuts one short.
            let Some(part) = self.staging.take(Op::Read, PAGE, data) else { return Step::Busy };
            self.decompressor.monitor.staged_bytes.add(PAGE as u64);
            (part.place, Some(part.receivers))
        };
        let block = allocation.place.at(offset);
        self.unsubmitted.push(DecompressJob { block, len: len as u32, key, host });
        self.pending.push_back(Pending { tag, receivers });
        Step::Queued(PAGE)
    }

    /// Submits the queued jobs. While `more` are coming, a small batch may wait for them.
    #[inline]
    pub fn flush(&mut self, more: bool) {
        let Self { device, decompressor, engine, unsubmitted: jobs, .. } = self;
        if jobs.is_empty() || (more && jobs.len() < device.capabilities.batch) {
            return;
        }
        decompressor.monitor.waiting.store(true, Relaxed);
        // SAFETY: those who queued the jobs keep their memory alive, and the staging is ours.
        let taken = decompressor.call(&device.health, |it| unsafe { it.submit(jobs, *engine) });
        jobs.drain(..taken.unwrap_or(0));
    }

    /// Reports each job that has ended, with its tag and whether it succeeded, and returns
    /// their number. Their pages are in place once this returns.
    #[inline]
    pub fn reap(&mut self, mut ended: impl FnMut(u32, bool)) -> usize {
        if self.pending.is_empty() {
            return 0;
        }
        self.intact.clear();
        let polled = self.decompressor.call(&self.device.health, |it| it.poll(&mut self.intact));
        if self.decompressor.broken {
            self.unsubmitted.clear();
            self.intact.clear();
            self.intact.resize(self.pending.len(), false);
        } else if polled.is_none() || self.intact.is_empty() {
            return 0;
        }
        let count = self.intact.len();
        for (job, &intact) in self.pending.drain(..count).zip(&self.intact) {
            let earlier_copies = self.copies.len();
            if let Some(receivers) = job.receivers {
                self.staging.give_back(PAGE, receivers, &mut self.copies);
            }
            if !intact {
                // The staging buffer still holds an earlier page, perhaps another disk's.
                self.copies.truncate(earlier_copies);
            }
            ended(job.tag, intact);
        }
        // SAFETY: each is from a part of the staging buffer that a job has filled for that segment
        // and no new job has taken.
        unsafe { cache::copy_all(&self.copies, Locality::Cold) };
        self.copies.clear();
        self.decompressor.monitor.jobs.add(count as u64);
        if self.pending.is_empty() {
            self.decompressor.monitor.waiting.store(false, Relaxed);
            self.staging.reset();
        }
        count
    }

    /// Waits for every job, and reports each as `reap` does.
    pub fn drain(&mut self, mut ended: impl FnMut(u32, bool)) {
        let mut last_progress = now_ns();
        while self.in_flight() > 0 {
            self.flush(false);
            if self.reap(&mut ended) > 0 {
                last_progress = now_ns();
            }
            back_off(now_ns() - last_progress);
        }
    }
}

impl Drop for DecompressQueue<'_> {
    fn drop(&mut self) {
        self.drain(|_, _| ());
        self.device.idle_decompressors.lock().extend(self.decompressor.take());
    }
}
