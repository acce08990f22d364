//! One queue's decompressing on one device, from when a job is queued until its page is in place.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::watched::Watched;
use crate::device::block::PAGE;
use crate::device::{
    ALIGNMENT, Codec, DecompressJob, Decompressor, Engine, MAX_JOBS, Op, Place, Result,
};
use crate::sys::cache::{self, Destination, Move};
use crate::sys::now_ns;
use crate::transfer::back_off::back_off;
use crate::transfer::data::Data;
use crate::transfer::extent::Extent;
use crate::transfer::open_device::OpenDevice;
use crate::transfer::transfer_queue::{StagingRing, Step};

/// Where a page is stored in an extent. `len` and `key` are those of `block::decompress`.
#[derive(Clone, Copy, Debug)]
pub struct StoredBlock {
    /// A multiple of 16.
    pub offset: usize,
    /// Exact. A page that is kept raw is a whole page long.
    pub len: usize,
    pub key: u32,
}

impl StoredBlock {
    /// Whether all that a device may read for it is part of `extent`.
    #[inline]
    pub(in crate::transfer) fn lies_in(&self, extent: &Extent) -> bool {
        (1..=PAGE).contains(&self.len)
            && extent.admits(self.offset, self.len.next_multiple_of(ALIGNMENT))
    }
}

struct Pending {
    request: u32,
    /// For a staged job, how many segments receive its page.
    receivers: Option<u32>,
}

pub struct DecompressQueue<'m> {
    pub device: Arc<OpenDevice>,
    /// `None` only while it is dropped.
    decompressor: Option<Watched<dyn Decompressor>>,
    engine: Engine,
    staging: StagingRing<'m>,
    /// Every unfinished job, the oldest first.
    pending: VecDeque<Pending>,
    /// The newest of those, which the decompressor has not taken yet.
    unsubmitted: Vec<DecompressJob>,
    /// The verdicts on the jobs that have ended, and the CPU's copies, during one `reap`.
    intact: Vec<bool>,
    moves: Vec<Move>,
}

impl<'m> DecompressQueue<'m> {
    pub fn open(device: &Arc<OpenDevice>, codec: &dyn Codec, engine: Engine) -> Result<Self> {
        let idle = device.codec.idle_decompressors.lock().pop();
        let decompressor = match idle {
            Some(decompressor) => decompressor,
            None => {
                let decompressor = device.call(|_| codec.open_decompressor())?;
                Watched::new(decompressor, device.monitors.add_for_device_queue())
            }
        };
        Ok(Self {
            device: device.clone(),
            staging: StagingRing::new(Some(decompressor.get().staging())),
            decompressor: Some(decompressor),
            engine,
            pending: VecDeque::new(),
            unsubmitted: Vec::new(),
            intact: Vec::new(),
            moves: Vec::new(),
        })
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.pending.len() < MAX_JOBS && self.staging.has_room()
    }

    /// Queues a job that restores `block`, of the extent at `extent`, into the next page of `data`.
    /// That goes through the staging buffer, unless the device reaches it at `pinned`.
    ///
    /// # Safety
    /// The block lies in the extent. That and the pin stay alive until `reap` has reported the job.
    #[inline]
    pub unsafe fn push(
        &mut self,
        (extent, block): (Place, StoredBlock),
        pinned: Option<Place>,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let Some(Watched { monitor, .. }) = &self.decompressor else { return Step::Failed };
        if !self.has_room() {
            return Step::Busy;
        }
        let mut receivers = None;
        let host = if let Some(host) = pinned {
            data.consume(PAGE, |_, _| ());
            monitor.pinned_bytes.add(PAGE as u64);
            host
        } else {
            // The ring holds only whole pages, so it never cuts one short.
            let Some(part) = self.staging.take(Op::Read, PAGE, data) else { return Step::Busy };
            monitor.staged_bytes.add(PAGE as u64);
            receivers = Some(part.receivers);
            part.place
        };
        let StoredBlock { offset, len, key } = block;
        self.unsubmitted.push(DecompressJob {
            block: extent.at(offset),
            len: len as u32,
            key,
            host,
        });
        self.pending.push_back(Pending { request, receivers });
        Step::Queued(PAGE)
    }

    /// Hands queued jobs to the device. While `more` are coming, a small batch may wait for them.
    #[inline]
    pub fn flush(&mut self, more: bool) {
        let least = if more { self.device.traits.batch.max(1) } else { 1 };
        let Some(decompressor) =
            self.decompressor.as_mut().filter(|_| self.unsubmitted.len() >= least)
        else {
            return;
        };
        decompressor.monitor.waiting.store(true, Relaxed);
        // SAFETY: those who queued the jobs keep their memory alive, and the staging is ours.
        let submit = |it: &mut (dyn Decompressor + 'static)| unsafe {
            it.submit(&self.unsubmitted, self.engine)
        };
        let taken = decompressor.call(&self.device.health, submit);
        self.unsubmitted.drain(..taken.unwrap_or(0));
    }

    /// Reports each job that has ended, with its request and whether it succeeded, and returns
    /// their number. Their pages are in place once this returns.
    #[inline]
    pub fn reap(&mut self, mut ended: impl FnMut(u32, bool)) -> usize {
        let Some(decompressor) = self.decompressor.as_mut().filter(|_| !self.pending.is_empty())
        else {
            return 0;
        };
        self.intact.clear();
        let polled = decompressor.call(&self.device.health, |it| it.poll(&mut self.intact));
        let broken = decompressor.is_broken();
        if broken {
            self.unsubmitted.clear();
            self.intact.clear();
            self.intact.resize(self.pending.len(), false);
        } else if polled.is_none() || self.intact.is_empty() {
            return 0;
        }
        let count = self.intact.len();
        for (job, &intact) in self.pending.drain(..count).zip(&self.intact) {
            let earlier_moves = self.moves.len();
            if let Some(receivers) = job.receivers {
                self.staging.give_back(PAGE, receivers, &mut self.moves);
            }
            if !intact {
                // The staging buffer still holds an earlier page, perhaps another disk's.
                self.moves.truncate(earlier_moves);
            }
            ended(job.request, intact);
        }
        // SAFETY: each is from a part of the staging buffer that a job has filled for that segment
        // and no new job has taken.
        unsafe { cache::copy_all(&self.moves, Destination::Cold) };
        self.moves.clear();
        decompressor.monitor.jobs.add(count as u64);
        if self.pending.is_empty() {
            decompressor.monitor.waiting.store(false, Relaxed);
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
        if let Some(decompressor) = self.decompressor.take().filter(|it| !it.is_broken()) {
            self.device.codec.idle_decompressors.lock().push(decompressor);
        }
    }
}
