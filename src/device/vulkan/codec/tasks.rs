//! A table in host memory, in which a shader finds its pages and leaves a verdict on each.

use std::ops::Range;
use std::sync::Arc;

use super::shaders::Shaders;
use crate::device::block::{Compressed, MAX_BLOCK};
use crate::device::vulkan::batch::Dispatch;
use crate::device::vulkan::buffer::{HostBuffer, Target};
use crate::device::vulkan::pipeline::Pipeline;
use crate::device::vulkan::queue::Queue;
use crate::device::{Error, ErrorKind, Place, Result};

/// The verdicts, as in `common.glsl`.
const PENDING: u32 = 0;
const FILLED: u32 = 1;
const BLOCK: u32 = 2;
const RAW: u32 = 3;
const INTACT: u32 = 4;
const DAMAGED: u32 = 5;

/// One page's work: to turn `len` bytes at `from` into what belongs at `to`.
pub struct Task {
    pub from: Place,
    pub to: Place,
    pub len: u32,
    /// A salt, or the CRC-32 of a raw page.
    pub key: u32,
}

/// As in `common.glsl`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Entry {
    from: u64,
    to: u64,
    len: u32,
    key: u32,
    verdict: u32,
    value: u64,
}

/// Its owner settles it before dropping it or anything that its tasks name.
pub struct Tasks {
    /// Keeps `pipeline` alive.
    _shaders: Arc<Shaders>,
    pipeline: Pipeline,
    queue: Arc<Queue>,
    table: HostBuffer,
    capacity: usize,
    last_batch: Option<u64>,
}

impl Tasks {
    /// `pipeline` is one of `shaders`, and `queue` can compute.
    pub fn new(
        shaders: &Arc<Shaders>,
        pipeline: Pipeline,
        queue: &Arc<Queue>,
        capacity: usize,
    ) -> Result<Self> {
        Ok(Self {
            _shaders: shaders.clone(),
            pipeline,
            queue: queue.clone(),
            table: HostBuffer::new(&shaders.context, capacity * size_of::<Entry>())?,
            capacity,
            last_batch: None,
        })
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// # Safety
    /// No unfinished batch has this entry, and the task's places are in live buffers.
    pub unsafe fn set(&mut self, index: usize, task: Task) {
        // SAFETY: as the caller promises.
        unsafe {
            self.entry(index).write(Entry {
                from: Target::address_of(task.from),
                to: Target::address_of(task.to),
                len: task.len,
                key: task.key,
                verdict: PENDING,
                value: 0,
            });
        }
    }

    /// Adds the first of `indexes` to the queue's next batch, as [`Queue::add_dispatch`] does.
    ///
    /// # Safety
    /// The entries are set, and what they name stays alive until that batch has finished or
    /// [`Tasks::settle`] has returned.
    pub unsafe fn dispatch(&mut self, indexes: Range<usize>, limit: usize) -> Option<(u64, usize)> {
        let address = |index| self.table.target().address + (index * size_of::<Entry>()) as u64;
        let entries = address(indexes.start)..address(indexes.end);
        let wanted = Dispatch { pipeline: self.pipeline, entries, pages: indexes.len() };
        // SAFETY: the table and the pipeline outlive the batch, and the caller vouches for the rest.
        let (batch, pages) = unsafe { self.queue.add_dispatch(&wanted, limit) }?;
        self.last_batch = Some(batch);
        Some((batch, pages))
    }

    /// Whether all that was dispatched has finished, as far as the queue has seen.
    pub fn have_finished(&self) -> bool {
        self.last_batch.is_none_or(|batch| self.queue.has_finished(batch))
    }

    /// What the compressor's shader has made of a page whose batch has finished.
    pub fn compressed(&self, index: usize) -> Result<Compressed> {
        let Entry { verdict, value, .. } = self.read(index);
        match verdict {
            FILLED => Ok(Compressed::Filled(value)),
            BLOCK if value <= MAX_BLOCK as u64 => Ok(Compressed::Block { len: value as usize }),
            RAW => Ok(Compressed::Raw { check: value as u32 }),
            _ => Err(senseless(verdict, value)),
        }
    }

    /// What the decompressor's shader has found of a block whose batch has finished.
    pub fn was_intact(&self, index: usize) -> Result<bool> {
        let Entry { verdict, value, .. } = self.read(index);
        match verdict {
            INTACT => Ok(true),
            DAMAGED => Ok(false),
            _ => Err(senseless(verdict, value)),
        }
    }

    /// Blocks until all that was dispatched has finished or will never run.
    pub fn settle(&self) {
        if let Some(batch) = self.last_batch
            && !self.have_finished()
        {
            self.queue.settle(batch);
        }
    }

    fn read(&self, index: usize) -> Entry {
        // SAFETY: the entry is mapped, and any bytes are a valid one.
        unsafe { self.entry(index).read_volatile() }
    }

    fn entry(&self, index: usize) -> *mut Entry {
        assert!(index < self.capacity, "entry {index} of a table of {}", self.capacity);
        (self.table.cpu() as *mut Entry).wrapping_add(index)
    }
}

/// The batch has left its receipt, so the shader is at fault, and not the stored data.
fn senseless(verdict: u32, value: u64) -> Error {
    let what = format!("a shader left the verdict {verdict} and the value {value} for a page");
    Error::new(ErrorKind::Other, what)
}
