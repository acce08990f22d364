//! One thread's queue for compressing pages on a GPU, and for storing the compressed blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;
use vm_memory::VolatileSlice;

use crate::device::block::{MAX_BLOCK, PAGE};
use crate::device::{
    ALIGNMENT, Codec, CompressJob, Compressed, Compressor, Engine, Error, Job, MAX_COMPRESS_JOBS,
    Op, Result, Staging,
};
use crate::sys::now_ns;
use crate::transfer::health::{State, Watched};
use crate::transfer::queue::TransferQueue;
use crate::transfer::timing::{nap, timeout};
use crate::transfer::{Allocation, Data, OpenDevice};

pub struct CompressQueue {
    compressor: Watched<dyn Compressor>,
    output: Staging,
    pub device: Arc<OpenDevice>,
    engine: Engine,
    /// What became of each page of the last batch, if the batch succeeded.
    pub outcomes: Vec<Compressed>,
}

impl CompressQueue {
    pub(super) fn new(device: &Arc<OpenDevice>, codec: &dyn Codec, engine: Engine) -> Result<Self> {
        let inner = device.call(|_| codec.open_compressor())?;
        let (output, monitor) = (inner.output(), device.health.add_monitor(false));
        let compressor = Watched::new(Some(inner), monitor, |it| it.settle());
        Ok(Self { compressor, output, device: device.clone(), engine, outcomes: Vec::new() })
    }

    /// False while another program is using the GPU, and once the device has failed.
    pub fn is_usable(&self) -> bool {
        self.device.usable_codec(self.engine).is_some()
    }

    /// The most pages in a batch.
    pub fn capacity(&self) -> usize {
        (self.output.len / PAGE).min(MAX_COMPRESS_JOBS)
    }

    /// Compresses a batch and waits for it. Each page is given by an allocation of this queue's
    /// device, an offset and a salt. An error means that the device has failed.
    pub fn compress(&mut self, pages: &[(&Allocation, usize, u32)]) -> Result<()> {
        assert!(pages.len() <= self.capacity());
        let Self { compressor, device, outcomes, .. } = self;
        outcomes.clear();
        let jobs = Vec::from_iter(pages.iter().map(|&(allocation, offset, salt)| {
            assert!(Arc::ptr_eq(&allocation.device, device) && allocation.admits(offset, PAGE));
            CompressJob { page: allocation.place.at(offset), salt }
        }));
        let health = &device.health;
        if pages.is_empty() {
            return Ok(());
        } else if health.state() != State::Good {
            return Err(health.last_error());
        }
        let began = now_ns();
        compressor.monitor.waiting.store(true, Relaxed);
        // SAFETY: the pages are borrowed until the batch is finished or the compressor is broken.
        let started = compressor.call(health, |it| unsafe { it.start(&jobs, self.engine) });
        let mut finished = false;
        while !finished && !compressor.broken {
            nap(now_ns() - began);
            finished = compressor.call(health, |it| it.poll()) == Some(true);
        }
        compressor.monitor.waiting.store(false, Relaxed);
        let inner = compressor.inner.as_ref().filter(|_| started.is_some() && finished);
        let inner = inner.ok_or_else(|| health.last_error())?;
        compressor.monitor.jobs.add(pages.len() as u64);
        outcomes.extend((0..pages.len()).map(|index| inner.outcome(index)));
        // Lengths come from the GPU, and bound what the CPU reads and what `store` overwrites.
        let is_impossible = |outcome: &&Compressed| match outcome {
            Compressed::Block { len } => !(1..=MAX_BLOCK).contains(len),
            Compressed::Filled(_) | Compressed::Incompressible { .. } => false,
        };
        let Some(outcome) = outcomes.iter().find(is_impossible) else { return Ok(()) };
        let error = Error::other(format!("its codec reports {outcome:?}"));
        health.fail(&error);
        outcomes.clear();
        Err(error)
    }

    /// The block of page `index` as a job stores it. It is empty if the page made no block.
    pub(super) fn padded_block(&self, index: usize) -> &[u8] {
        let Compressed::Block { len } = self.outcomes[index] else { return &[] };
        let start = (self.output.cpu + index * PAGE) as *const u8;
        // SAFETY: the block lies in its own page of the output, which only `compress` writes to.
        unsafe { std::slice::from_raw_parts(start, len.next_multiple_of(ALIGNMENT)) }
    }

    /// Writes blocks of the last batch and waits for them. Each is given by its index, an
    /// allocation on any device and an offset, and is padded with zeros to a multiple of 16 bytes.
    pub fn store(&mut self, blocks: &[(usize, &Allocation, usize)]) -> Result<()> {
        for device in blocks.iter().map(|it| &it.1.device).unique_by(|it| Arc::as_ptr(it)) {
            let mut queue = TransferQueue::blocking(device, self.engine, timeout())?;
            queue.sleeps = true;
            let mut data = Data::default();
            let here = blocks.iter().filter(|it| Arc::ptr_eq(&it.1.device, device));
            for &(index, to, offset) in here {
                let block = self.padded_block(index);
                let len = block.len();
                assert!(len > 0 && to.admits(offset, len));
                if !Arc::ptr_eq(device, &self.device) {
                    // SAFETY: the block outlives the queue, and a write only reads its data.
                    data.set_to(unsafe { VolatileSlice::new(block.as_ptr().cast_mut(), len) });
                    // SAFETY: the queue is dropped while the allocation is borrowed.
                    unsafe { to.queue_copy(&mut queue, Op::Write, offset, &mut data) }?;
                    continue;
                }
                while !queue.has_room() {
                    queue.await_jobs()?;
                }
                // The compressor's own device reads the output directly. That counts as staged,
                // since it touches no guest's memory.
                queue.driver.monitor.staged_bytes.add(len as u64);
                let host = self.output.place.at(index * PAGE);
                // SAFETY: the queue is dropped while the allocation and `self` are borrowed.
                unsafe { queue.push(Job { host, ..to.job(Op::Write, offset, len) }, 0, None) };
            }
            queue.drain()?;
        }
        Ok(())
    }
}

impl Drop for CompressQueue {
    fn drop(&mut self) {
        self.compressor.monitor.waiting.store(true, Relaxed);
        self.compressor.close(&self.device.health);
    }
}
