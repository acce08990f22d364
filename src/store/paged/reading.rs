//! One queue's reads.
//!
//! Under load the GPU decompresses straight into the guest's memory. That takes tens of microseconds, so
//! for a guest that waits for a few pages, the blocks are fetched and the CPU decompresses them.

use vm_memory::VolatileSlice;

use super::entry::{Entry, PageNumber};
use super::fetch_buffers::BufferSet;
use super::slot::Slot;
use super::store::Store;
use super::tasks::Tasks;
use crate::device::Op;
use crate::device::block::{self, PAGE};
use crate::store::linear::HeapIo;
use crate::store::range::{Progress, Range};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Step};

/// Up to this many pages, the CPU is done before the GPU would be.
const FEW_PAGES: usize = 8;

/// A block that the CPU is to decompress once it has arrived in `buffer`.
#[derive(Clone, Copy)]
struct Fetch<'m> {
    buffer: VolatileSlice<'m>,
    len: usize,
    key: u32,
}

/// The read of one page.
#[derive(Default)]
struct Read<'m> {
    request: u32,
    page: PageNumber,
    /// Which of the two counts of running reads it is in.
    generation: usize,
    /// What is still to be started, and where that goes.
    range: Range,
    target: Data<'m>,
    jobs: u32,
    failed: bool,
    fetch: Option<Fetch<'m>>,
    /// With `fetch`, the guest's buffer.
    destination: Data<'m>,
}

pub struct Reads<'m> {
    store: &'m Store,
    tasks: Tasks<Read<'m>>,
    /// A read of which the device could not take all. No other starts before it has.
    stalled: Option<u32>,
    /// Reads whose jobs have all ended.
    arrived: Vec<u32>,
    buffers: Option<BufferSet<'m>>,
    generation: usize,
    running: [usize; 2],
}

fn write_filled(data: &mut Data<'_>, word: u64) {
    data.write([word.to_le_bytes(); PAGE / 8].as_flattened());
}

impl<'m> Reads<'m> {
    pub fn new(store: &'m Store) -> Self {
        Self {
            store,
            tasks: Tasks::default(),
            stalled: None,
            arrived: Vec::new(),
            buffers: None,
            generation: 0,
            running: [0; 2],
        }
    }

    /// Starts on the first of `pages`, whose bytes go to the front of `data`.
    #[inline]
    pub fn start(
        &mut self,
        heap: &mut HeapIo<'m>,
        batch: &mut Batch,
        pages: std::ops::Range<PageNumber>,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        if self.stalled.is_some() {
            return Step::Busy;
        }
        let page = pages.start;
        let table = &self.store.table;
        let (slot, len, key) = match table.get(page) {
            Entry::Compressed { slot, len } => (slot, len.into(), page),
            Entry::Raw { slot, check } => (slot, PAGE, check ^ page),
            Entry::Landed(slot) => {
                let number = self.begin(page, request);
                let read = &mut self.tasks[number];
                read.range = slot.range(PAGE);
                data.move_front(PAGE, &mut read.target);
                self.advance(heap, batch, number);
                return Step::Queued(PAGE);
            }
            Entry::Zeros => {
                data.write_zeros(PAGE);
                return Step::Done(PAGE);
            }
            Entry::Repeated(value) => {
                write_filled(data, u64::from(value) << 32 | u64::from(value));
                return Step::Done(PAGE);
            }
            Entry::Patterned => {
                write_filled(data, table.pattern(page));
                return Step::Done(PAGE);
            }
            Entry::Held(index) => {
                let Some(spare) = table.spare_page(index) else { return Step::Failed };
                let mut bytes = [0; PAGE];
                spare.copy_to(&mut bytes);
                data.write(&bytes);
                return Step::Done(PAGE);
            }
        };
        let number = self.begin(page, request);
        let under_load = !batch.is_sparse() || self.tasks.running() + pages.len() > FEW_PAGES + 1;
        let by_gpu = if under_load {
            heap.decompress(batch, slot.address, (len, key), data, number)
        } else {
            None
        };
        let step = match by_gpu {
            Some(step) => {
                self.tasks[number].jobs = 1;
                step
            }
            None => self.fetch(heap, batch, number, (slot, len, key), data),
        };
        if !matches!(step, Step::Queued(_)) {
            self.end(number);
        }
        step
    }

    #[inline]
    fn begin(&mut self, page: PageNumber, request: u32) -> u32 {
        let number = self.tasks.begin();
        let read = &mut self.tasks[number];
        read.request = request;
        read.page = page;
        read.generation = self.generation;
        read.range = Range::default();
        read.jobs = 0;
        read.failed = false;
        self.running[self.generation] += 1;
        number
    }

    #[inline]
    fn end(&mut self, number: u32) {
        self.running[self.tasks[number].generation] -= 1;
        self.tasks.end(number);
    }

    fn fetch(
        &mut self,
        heap: &mut HeapIo<'m>,
        batch: &mut Batch,
        number: u32,
        (slot, len, key): (Slot, usize, u32),
        data: &mut Data<'m>,
    ) -> Step {
        if self.buffers.is_none() {
            self.buffers = self.store.fetch_buffers.take_set();
        }
        let Some(buffer) = self.buffers.as_mut().and_then(|set| set.free.pop()) else {
            return Step::Busy;
        };
        let read = &mut self.tasks[number];
        read.fetch = Some(Fetch { buffer, len, key });
        read.range = slot.range(len);
        read.target.set_to(buffer);
        data.move_front(PAGE, &mut read.destination);
        self.advance(heap, batch, number);
        Step::Queued(PAGE)
    }

    /// Gives the device what is left of a read.
    #[inline]
    fn advance(&mut self, heap: &mut HeapIo<'m>, batch: &mut Batch, number: u32) {
        let read = &mut self.tasks[number];
        match heap.start(batch, Op::Read, &mut read.range, &mut read.target, number, &mut read.jobs)
        {
            Progress::Started => {}
            Progress::Blocked => {
                self.stalled = Some(number);
                return;
            }
            Progress::Failed => {
                read.failed = true;
                read.range.len = 0;
            }
        }
        if read.jobs == 0 {
            self.arrived.push(number);
        }
    }

    #[inline]
    pub fn resume(&mut self, heap: &mut HeapIo<'m>) {
        if let Some(number) = self.stalled.take() {
            self.advance(heap, &mut Batch::default(), number);
        }
    }

    #[inline]
    pub fn job_ended(&mut self, number: u32, succeeded: bool) {
        let read = &mut self.tasks[number];
        read.jobs -= 1;
        read.failed |= !succeeded;
        if read.jobs == 0 && read.range.len == 0 {
            self.arrived.push(number);
        }
    }

    /// Reports the reads whose data has arrived. False if there are none.
    #[inline]
    pub fn finish(&mut self, ended: &mut impl FnMut(u32, bool)) -> bool {
        let any = !self.arrived.is_empty();
        while let Some(number) = self.arrived.pop() {
            let read = &mut self.tasks[number];
            if let Some(fetch) = read.fetch.take() {
                read.failed = read.failed || !decompress(fetch, read.page, &mut read.destination);
                if let Some(set) = &mut self.buffers {
                    set.free.push(fetch.buffer);
                }
            }
            ended(read.request, !read.failed);
            self.end(number);
        }
        any
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.running() == 0
    }

    /// Makes all running reads old ones. There must be none yet.
    #[inline]
    pub fn start_generation(&mut self) {
        self.generation ^= 1;
    }

    #[inline]
    pub fn has_old_reads(&self) -> bool {
        self.running[self.generation ^ 1] > 0
    }
}

fn decompress(fetch: Fetch<'_>, page: PageNumber, destination: &mut Data<'_>) -> bool {
    let mut stored = [0; PAGE];
    let stored = &mut stored[..fetch.len];
    fetch.buffer.copy_to(stored);
    let mut bytes = [0; PAGE];
    if !block::decompress(stored, fetch.key, &mut bytes) {
        let offset = u64::from(page) * PAGE as u64;
        warn_throttled!("a read fails, since the block at byte {offset} of its disk is damaged");
        return false;
    }
    destination.write(&bytes);
    true
}
