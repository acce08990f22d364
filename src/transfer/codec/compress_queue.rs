//! One thread's means of having a GPU compress pages, and of storing the blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use vm_memory::VolatileSlice;

use super::watched::Watched;
use crate::device::block::{Compressed, MAX_BLOCK, PAGE};
use crate::device::{
    ALIGNMENT, Codec, CompressJob, Compressor, Engine, Error, ErrorKind, Job, MAX_COMPRESS_JOBS,
    Op, Result, Staging,
};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::back_off::nap;
use crate::transfer::data::{Data, Segment};
use crate::transfer::extent::Extent;
use crate::transfer::health::{Fault, State, patience};
use crate::transfer::open_device::OpenDevice;
use crate::transfer::transfer_queue::{Step, TransferQueue};

pub struct CompressQueue {
    /// `None` only while it is dropped.
    compressor: Option<Watched<dyn Compressor>>,
    output: Staging,
    device: Arc<OpenDevice>,
    engine: Engine,
    jobs: Vec<CompressJob>,
    /// Of the last batch, if that has succeeded.
    outcomes: Vec<Compressed>,
}

impl CompressQueue {
    /// `None` if the CPU has to compress, for now or for good. The first call on a device waits for the
    /// codec's proof. The queue holds up to 16 MiB of pinned host memory.
    pub fn open(device: &Arc<OpenDevice>, engine: Engine) -> Option<Self> {
        let opened = Self::with_codec(device, device.codec_once_proved(engine)?, engine);
        if let Err(error) = &opened {
            warn_throttled!("the CPU packs pages for now, since {} cannot: {error}", device.spec);
        }
        opened.ok()
    }

    pub(super) fn with_codec(
        device: &Arc<OpenDevice>,
        codec: &dyn Codec,
        engine: Engine,
    ) -> Result<Self> {
        let compressor = device.call(|_| codec.open_compressor())?;
        Ok(Self {
            output: compressor.output(),
            compressor: Some(Watched::new(compressor, device.monitors.add_for_call())),
            device: device.clone(),
            engine,
            jobs: Vec::new(),
            outcomes: Vec::new(),
        })
    }

    pub fn device(&self) -> &Arc<OpenDevice> {
        &self.device
    }

    /// False while another program is using the GPU, and once the device has failed.
    pub fn is_usable(&self) -> bool {
        self.device.usable_codec(self.engine).is_some()
    }

    /// The most pages in a batch.
    pub fn capacity(&self) -> usize {
        (self.output.len / PAGE).min(MAX_COMPRESS_JOBS)
    }

    /// Compresses the page at an offset of each extent, with a salt, and waits for that. All extents are
    /// this queue's device's. An error means that the device has failed.
    pub fn compress(&mut self, pages: &[(&Extent, usize, u32)]) -> Result<()> {
        assert!(pages.len() <= self.capacity());
        self.outcomes.clear();
        self.jobs.clear();
        self.jobs.extend(pages.iter().map(|&(extent, offset, salt)| {
            assert!(Arc::ptr_eq(&extent.device, &self.device) && extent.admits(offset, PAGE));
            CompressJob { page: extent.place.at(offset), salt }
        }));
        if pages.is_empty() {
            return Ok(());
        }
        let health = &self.device.health;
        let Some(compressor) = self.compressor.as_mut().filter(|_| health.state() == State::Good)
        else {
            return Err(health.last_error());
        };
        let began = now_ns();
        compressor.monitor.waiting.store(true, Relaxed);
        // SAFETY: the extents are borrowed until the batch is finished or the compressor is broken.
        let started = compressor.call(health, |it| unsafe { it.start(&self.jobs, self.engine) });
        let mut finished = false;
        while !finished && !compressor.is_broken() {
            nap(now_ns() - began);
            finished = compressor.call(health, |it| it.poll()) == Some(true);
        }
        compressor.monitor.waiting.store(false, Relaxed);
        if started.is_none() || !finished {
            return Err(health.last_error());
        }
        compressor.monitor.jobs.add(pages.len() as u64);
        self.outcomes.extend((0..pages.len()).map(|index| compressor.get().outcome(index)));
        self.check_outcomes()
    }

    /// Lengths come from the GPU, and bound what the CPU reads and what `store` overwrites.
    fn check_outcomes(&mut self) -> Result<()> {
        let is_impossible = |outcome: &&Compressed| match outcome {
            Compressed::Block { len } => !(1..=MAX_BLOCK).contains(len),
            Compressed::Filled(_) | Compressed::Raw { .. } => false,
        };
        let Some(outcome) = self.outcomes.iter().find(is_impossible) else { return Ok(()) };
        let error = Error::new(ErrorKind::Other, format!("its codec reports {outcome:?}"));
        self.device.health.fail(&error, Fault::Reported);
        self.outcomes.clear();
        Err(error)
    }

    /// What became of page `index` of the last batch.
    pub fn outcome(&self, index: usize) -> Compressed {
        self.outcomes[index]
    }

    /// The block of page `index` as a job stores it. It is empty if the page made none.
    pub(super) fn padded_block(&self, index: usize) -> &[u8] {
        let Compressed::Block { len } = self.outcome(index) else { return &[] };
        let start = (self.output.cpu + index * PAGE) as *const u8;
        // SAFETY: the block lies in its own page of the output, which only `compress` has written to.
        unsafe { std::slice::from_raw_parts(start, len.next_multiple_of(ALIGNMENT)) }
    }

    /// Writes blocks of the last batch, each given by its index, to an offset of an extent on any
    /// device, and waits for that. Each is padded with zeros to a multiple of 16 bytes.
    pub fn store(&mut self, blocks: &[(usize, &Extent, usize)]) -> Result<()> {
        let mut devices: Vec<&Arc<OpenDevice>> = Vec::new();
        for (_, extent, _) in blocks {
            if !devices.iter().any(|device| Arc::ptr_eq(device, &extent.device)) {
                devices.push(&extent.device);
            }
        }
        for device in devices {
            Extent::with_queue(device, patience(), |queue| {
                let mut data = Data::default();
                let mut here = blocks.iter().filter(|it| Arc::ptr_eq(&it.1.device, device));
                // SAFETY: `with_queue` drains the queue while the extents and `self` are borrowed.
                let all_queued =
                    here.all(|&block| unsafe { self.queue_store(queue, block, &mut data) });
                queue.drain_asleep(self.engine) && all_queued
            })?;
        }
        Ok(())
    }

    /// Stores one block or queues it. False if the device has failed. `data` is only scratch.
    ///
    /// # Safety
    /// The queue is the extent's device's, and is drained while the extent lives.
    unsafe fn queue_store<'m>(
        &'m self,
        queue: &mut TransferQueue<'m>,
        (index, extent, offset): (usize, &Extent, usize),
        data: &mut Data<'m>,
    ) -> bool {
        let block = self.padded_block(index);
        let len = block.len();
        assert!(len > 0 && extent.admits(offset, len));
        let is_in_reach = Arc::ptr_eq(&extent.device, &self.device);
        if !is_in_reach {
            data.clear();
            // SAFETY: the block lives for `'m`, and a write only reads its data.
            let bytes = unsafe { VolatileSlice::new(block.as_ptr().cast_mut(), len) };
            data.push(Segment { bytes, region: None });
            if queue.copy_by_cpu(Op::Write, extent, offset, len, data) {
                return true;
            }
        }
        let mut done = 0;
        while done < len {
            let disk = extent.place.at(offset + done);
            let step = if !queue.has_room() {
                Step::Busy
            } else if is_in_reach {
                let host = self.output.place.at(index * PAGE);
                // SAFETY: as the caller promises, and the output outlives the queue.
                unsafe { queue.already_staged(Job { op: Op::Write, disk, host, len }) }
            } else {
                // SAFETY: as the caller promises.
                unsafe { queue.staged(Op::Write, disk, len - done, data, 0) }
            };
            match step {
                Step::Queued(queued) => done += queued,
                _ if !queue.await_jobs(self.engine) => return false,
                _ => {}
            }
        }
        true
    }
}

impl Drop for CompressQueue {
    fn drop(&mut self) {
        if let Some(compressor) = self.compressor.take() {
            compressor.monitor.waiting.store(true, Relaxed);
            compressor.close(&self.device.health);
        }
    }
}
