//! Compresses and decompresses pages with compute shaders.
//!
//! A compressor or a decompressor writes its pages into a table of [`Tasks`], and adds them to the
//! batches of a queue that copies use too. So they share a submission's cost and its completion
//! check with the copies, and their waits help to notice another program on the card.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ash::vk::Pipeline;

use super::batch::Dispatch;
use super::context::{Context, Physical};
use super::memory::{HostBuffer, JobTarget};
use super::queue::SharedQueue;
use crate::device::block::{MAX_BLOCK, PAGE};
use crate::device::{
    Codec, CompressJob, Compressed, Compressor, DecompressJob, Decompressor, Engine, Error,
    MAX_COMPRESS_JOBS, MAX_JOBS, Place, Result, Staging,
};

/// What `common.glsl` asks of a work-group. Vulkan promises only half of each.
const INVOCATIONS: u32 = 256;
const SHARED_MEMORY: u32 = 32 << 10;
/// The most pages that one batch compresses. Requests in it, and in the next, wait for them all.
const COMPRESS_LIMIT: usize = 512;
/// The most pages that one batch decompresses, for all queues together.
const DECOMPRESS_LIMIT: usize = 2048;
/// Staging room for a deep queue, since a batch takes as long for a few pages as for hundreds.
const STAGING_PAGES: usize = 256;

/// The *verdicts* that a shader leaves for each page, as in `common.glsl`.
const PENDING: u32 = 0;
const FILLED: u32 = 1;
const BLOCK: u32 = 2;
const RAW: u32 = 3;
const INTACT: u32 = 4;
const DAMAGED: u32 = 5;

pub struct VulkanCodec {
    context: Arc<Context>,
    compress: Pipeline,
    decompress: Pipeline,
    /// A queue that can compute.
    queue: Arc<SharedQueue>,
}

impl VulkanCodec {
    pub fn can_run_on(physical: &Physical) -> bool {
        let limits = &physical.limits;
        physical.buffer_addresses
            && limits.max_compute_work_group_invocations >= INVOCATIONS
            && limits.max_compute_work_group_size[0] >= INVOCATIONS
            && limits.max_compute_shared_memory_size >= SHARED_MEMORY
    }

    pub fn new(context: &Arc<Context>, queue: Arc<SharedQueue>) -> Result<Self> {
        if !Self::can_run_on(&context.physical) {
            return Err(Error::unsupported(format!(
                "compression needs buffer addresses, and work-groups of {INVOCATIONS} \
                 invocations with {SHARED_MEMORY} bytes of shared memory"
            )));
        }
        let compress = context.build_pipeline(include_bytes!("compress.spv"))?;
        let decompress = context.build_pipeline(include_bytes!("decompress.spv"))?;
        Ok(Self { context: context.clone(), compress, decompress, queue })
    }

    fn tasks(&self, pipeline: Pipeline, capacity: usize, host_pages: usize) -> Result<Tasks> {
        let table = HostBuffer::new(&self.context, capacity * size_of::<Entry>())?;
        let host = HostBuffer::new(&self.context, host_pages * PAGE)?;
        Ok(Tasks { pipeline, queue: self.queue.clone(), table, capacity, host, last_batch: None })
    }
}

impl Codec for VulkanCodec {
    fn has_neighbour(&self, _now_ns: u64) -> bool {
        if self.queue.gives_way() {
            // Probe here, since this queue may have no other user to find out when the GPU is free.
            // The queue keeps an error for its next user.
            let _ = self.queue.probe();
        }
        self.queue.gives_way()
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        let tasks = self.tasks(self.compress, MAX_COMPRESS_JOBS, MAX_COMPRESS_JOBS)?;
        let outcomes = Vec::with_capacity(MAX_COMPRESS_JOBS);
        Ok(Box::new(VulkanCompressor { tasks, waiting: 0..0, outcomes }))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        let tasks = self.tasks(self.decompress, MAX_JOBS, STAGING_PAGES)?;
        let groups = VecDeque::with_capacity(MAX_JOBS);
        Ok(Box::new(VulkanDecompressor { tasks, oldest: 0, unfinished: 0, groups }))
    }
}

/// One page's work, as in `common.glsl`: to turn `len` bytes at `from` into what belongs at `to`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Entry {
    from: u64,
    to: u64,
    len: u32,
    /// A salt, or the CRC-32 of a raw page.
    key: u32,
    verdict: u32,
    value: u64,
}

impl Entry {
    /// The batch has passed its completion check, so the shader is at fault, not the stored data.
    fn invalid(self) -> Error {
        let Self { verdict, value, .. } = self;
        Error::other(format!(
            "a shader left the verdict {verdict} and the value {value} for a page"
        ))
    }
}

/// A table in host memory, in which a shader finds its pages and leaves a verdict on each.
struct Tasks {
    pipeline: Pipeline,
    queue: Arc<SharedQueue>,
    table: HostBuffer,
    capacity: usize,
    /// The compressor's output, or the decompressor's staging buffer.
    host: HostBuffer,
    last_batch: Option<u64>,
}

impl Tasks {
    /// # Safety
    /// No unfinished batch has this entry, and both places are in live buffers.
    unsafe fn set(&mut self, index: usize, from: Place, to: Place, len: u32, key: u32) {
        // SAFETY: as the caller promises.
        unsafe {
            let (from, to) = (JobTarget::address_of(from), JobTarget::address_of(to));
            self.entry(index).write(Entry { from, to, len, key, verdict: PENDING, value: 0 });
        }
    }

    /// Adds the first of `indexes` to the next batch, and returns what [`SharedQueue::add`] does.
    ///
    /// # Safety
    /// The entries are set, and what they name lives until that batch finishes or is settled.
    unsafe fn dispatch(&mut self, indexes: Range<usize>, limit: usize) -> Option<(u64, usize)> {
        let address = |index| self.table.target.address + (index * size_of::<Entry>()) as u64;
        let entries = address(indexes.start)..address(indexes.end);
        let wanted = Dispatch { pipeline: self.pipeline, entries, pages: indexes.len() };
        // SAFETY: the table and the context outlive the batch. The caller vouches for the rest.
        let (batch, pages) = unsafe { self.queue.add(|it| it.add_dispatch(&wanted, limit)) }?;
        self.last_batch = Some(batch);
        Some((batch, pages))
    }

    /// Whether all that was dispatched has finished, as far as the queue has seen.
    fn have_finished(&self) -> bool {
        self.last_batch.is_none_or(|batch| self.queue.has_finished(batch))
    }

    /// Blocks until all that was dispatched has finished or will never run.
    fn settle(&self) {
        if let Some(batch) = self.last_batch.filter(|_| !self.have_finished()) {
            self.queue.settle(batch);
        }
    }

    fn read(&self, index: usize) -> Entry {
        // SAFETY: the entry is mapped, and any bytes are a valid one.
        unsafe { self.entry(index).read_volatile() }
    }

    fn entry(&self, index: usize) -> *mut Entry {
        assert!(index < self.capacity, "entry {index} of a table of {}", self.capacity);
        (self.table.staging.cpu as *mut Entry).wrapping_add(index)
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        // The buffers must not be freed while the GPU writes to them.
        self.settle();
    }
}

/// Feeds one thread's pages to `compress.comp`, a slice for each of the queue's batches.
struct VulkanCompressor {
    tasks: Tasks,
    /// The jobs that are in none of the queue's batches yet. The range ends with the last job.
    waiting: Range<usize>,
    outcomes: Vec<Compressed>,
}

impl VulkanCompressor {
    /// Adds slices for as long as the queue takes them, since the thread sleeps in between.
    fn advance(&mut self) -> Result<()> {
        loop {
            self.tasks.queue.advance()?;
            // SAFETY: `start` has set the entries, and its caller vouches for the pages.
            let added = unsafe { self.tasks.dispatch(self.waiting.clone(), COMPRESS_LIMIT) };
            let Some((_, pages)) = added else { return Ok(()) };
            self.waiting.start += pages;
        }
    }
}

impl Compressor for VulkanCompressor {
    fn output(&self) -> Staging {
        self.tasks.host.staging
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _engine: Engine) -> Result<()> {
        for (index, job) in jobs.iter().enumerate() {
            let to = self.output().place.at(index * PAGE);
            // SAFETY: the last batch has finished, and the caller vouches for the page.
            unsafe { self.tasks.set(index, job.page, to, PAGE as u32, job.salt) };
        }
        self.waiting = 0..jobs.len();
        self.outcomes.clear();
        self.advance()
    }

    fn poll(&mut self) -> Result<bool> {
        self.advance()?;
        if !self.waiting.is_empty() || !self.tasks.have_finished() {
            return Ok(false);
        }
        for index in self.outcomes.len()..self.waiting.end {
            let entry @ Entry { verdict, value, .. } = self.tasks.read(index);
            self.outcomes.push(match verdict {
                FILLED => Compressed::Filled(value),
                BLOCK if value <= MAX_BLOCK as u64 => Compressed::Block { len: value as usize },
                RAW => Compressed::Incompressible { check: value as u32 },
                _ => return Err(entry.invalid()),
            });
        }
        Ok(true)
    }

    fn outcome(&self, index: usize) -> Compressed {
        self.outcomes[index]
    }

    fn settle(&mut self) {
        self.tasks.settle();
    }
}

/// Feeds one queue's blocks to `decompress.comp`, through a table that it uses as a ring.
struct VulkanDecompressor {
    tasks: Tasks,
    /// The entry of the oldest unfinished job, and the number of unfinished jobs.
    oldest: usize,
    unfinished: usize,
    /// The unfinished jobs, oldest first: a batch's number, and how many of them are in it.
    groups: VecDeque<(u64, usize)>,
}

impl Decompressor for VulkanDecompressor {
    fn staging(&self) -> Staging {
        self.tasks.host.staging
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], _engine: Engine) -> Result<usize> {
        let mut taken = 0;
        while taken < jobs.len() {
            // Each round adds as many jobs as fit in the batch and before the end of the ring.
            let first = (self.oldest + self.unfinished) % MAX_JOBS;
            let count = (jobs.len() - taken).min(MAX_JOBS - self.unfinished).min(MAX_JOBS - first);
            for (index, job) in (first..first + count).zip(&jobs[taken..]) {
                // SAFETY: no unfinished job has the entry, and the caller vouches for the places.
                unsafe { self.tasks.set(index, job.block, job.host, job.len, job.key) };
            }
            // SAFETY: the entries were just set, and the caller keeps their places alive.
            let group = unsafe { self.tasks.dispatch(first..first + count, DECOMPRESS_LIMIT) };
            let Some((batch, added)) = group else { break };
            self.groups.push_back((batch, added));
            self.unfinished += added;
            taken += added;
        }
        self.tasks.queue.advance()?;
        Ok(taken)
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        if self.groups.is_empty() {
            return Ok(());
        }
        let queue = &self.tasks.queue;
        queue.advance()?;
        while let Some((_, jobs)) = self.groups.pop_front_if(|(it, _)| queue.has_finished(*it)) {
            for _ in 0..jobs {
                let entry = self.tasks.read(self.oldest);
                match entry.verdict {
                    INTACT | DAMAGED => intact.push(entry.verdict == INTACT),
                    _ => return Err(entry.invalid()),
                }
                self.oldest = (self.oldest + 1) % MAX_JOBS;
            }
            self.unfinished -= jobs;
        }
        Ok(())
    }

    fn settle(&mut self) {
        self.tasks.settle();
    }
}
