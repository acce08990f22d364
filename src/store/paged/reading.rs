//! One queue's reads.
//!
//! Under load the GPU decompresses straight into the guest's memory. That takes tens of
//! microseconds, so for a guest that waits for a few pages, the blocks are fetched and the CPU
//! decompresses them. The CPU also takes every zstd block, part of a page, and whatever a device's
//! codec does not take.

use vm_memory::VolatileSlice;

use super::entry::{Entry, PageNumber, Slot, page_at};
use super::shared::{BufferSet, Shared};
use super::tasks::{Task, Tasks};
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::pieces::PieceIo;
use crate::store::request::{AsyncIo, Range};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Step, StoredBlock};

/// Up to this many pages, the CPU is done before the GPU would be.
const FEW_PAGES: usize = 8;

/// A block that the CPU is to decompress once it has arrived in `buffer`.
#[derive(Clone, Copy)]
struct Fetch<'m> {
    buffer: VolatileSlice<'m>,
    entry: Entry,
    /// Where on the disk the read starts.
    offset: u64,
}

/// The read of one block, or of uncompressed pages that lie side by side.
#[derive(Default)]
pub struct Read<'m> {
    /// Which of the two counts of running reads it is in.
    generation: usize,
    /// What is still to be started, and where that goes.
    range: Range,
    target: Data<'m>,
    fetch: Option<Fetch<'m>>,
    /// With `fetch`, the guest's buffer.
    destination: Data<'m>,
}

pub struct Reads<'m> {
    shared: &'m Shared,
    pub tasks: Tasks<Read<'m>>,
    buffers: Option<BufferSet<'m>>,
    generation: usize,
    running: [usize; 2],
}

impl<'m> Reads<'m> {
    pub fn new(shared: &'m Shared) -> Self {
        let (tasks, buffers, generation, running) = Default::default();
        Self { shared, tasks, buffers, generation, running }
    }

    /// Starts on the first pages of `range`, whose bytes go to the front of `data`.
    #[inline]
    pub fn start(
        &mut self,
        io: &mut PieceIo<'m>,
        batch: &mut Batch,
        range: Range,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        if self.tasks.stalled.is_some() {
            return Step::Busy;
        }
        let page = page_at(range.offset);
        let within = range.offset as usize % PAGE;
        let mut len = range.len.min((PAGE - within) as u64) as usize;
        let entry = self.shared.table.get(page);
        let Some(slot) = entry.slot() else {
            if entry == Entry::Zeros {
                data.write_zeros(len);
            } else {
                let Some(bytes) = self.shared.read_page(page, entry) else { return Step::Failed };
                data.write(&bytes[within..within + len]);
            }
            return Step::Done(len);
        };
        let number = self.begin(request);
        if let Entry::Uncompressed(_) = entry {
            let address = slot.address.0 + within as u64;
            len += self.adjacent_pages(page, slot, (range.len as usize - len) / PAGE) * PAGE;
            let read = &mut self.tasks[number].work;
            read.range = Range { offset: address, len: len as u64 };
            data.move_front(len, &mut read.target);
            self.advance(io, batch, number);
            return Step::Queued(len);
        }
        self.shared.table.age(page).inspect(|age| age.note_read());
        // The pages that the guest is waiting for: the other reads, and the rest of this request.
        let pages = self.tasks.running() - 1 + range.len as usize / PAGE;
        let suits_gpu =
            (!batch.is_sparse() || pages > FEW_PAGES) && len == PAGE && !entry.is_zstd();
        let (offset, key) = (slot.address.offset(), entry.key(page));
        let block = StoredBlock { offset, len: entry.stored_len(), key };
        let step = if suits_gpu
            && let Some(allocation) = io.pieces.allocation(&io.reader, slot.address)
            && let Some(step) =
                io.transfers.decompress(batch, (&io.reader, allocation), block, data, number)
        {
            self.tasks[number].jobs = 1;
            step
        } else if let Some(buffer) = self.take_buffer() {
            let read = &mut self.tasks[number].work;
            read.fetch = Some(Fetch { buffer, entry, offset: range.offset });
            read.range = slot.range(entry.stored_len());
            read.target.set_to(buffer);
            data.move_front(len, &mut read.destination);
            self.advance(io, batch, number);
            Step::Queued(len)
        } else {
            Step::Busy
        };
        if !matches!(step, Step::Queued(_)) {
            self.end(number);
        }
        step
    }

    /// How many of the `most` pages after `page` are uncompressed, in the slots after its `slot`.
    #[inline]
    fn adjacent_pages(&self, page: PageNumber, slot: Slot, most: usize) -> usize {
        let is_adjacent = |&distance: &usize| {
            let address = slot.address.0 + (distance * PAGE) as u64;
            let entry = self.shared.table.get(page + distance as PageNumber);
            matches!(entry, Entry::Uncompressed(next) if next.address.0 == address)
        };
        (1..=most).take_while(is_adjacent).count()
    }

    #[inline]
    fn begin(&mut self, request: u32) -> u32 {
        let number = self.tasks.begin(request);
        self.tasks[number].work.generation = self.generation;
        self.running[self.generation] += 1;
        number
    }

    #[inline]
    fn end(&mut self, number: u32) {
        self.running[self.tasks[number].work.generation] -= 1;
        self.tasks.end(number);
    }

    fn take_buffer(&mut self) -> Option<VolatileSlice<'m>> {
        if self.buffers.is_none() {
            self.buffers = self.shared.take_buffer_set();
        }
        self.buffers.as_mut()?.free.pop()
    }

    /// Gives the device what is left of a read.
    #[inline]
    fn advance(&mut self, io: &mut PieceIo<'m>, batch: &mut Batch, number: u32) {
        let Task { work: read, jobs, .. } = &mut self.tasks[number];
        let progress = io.start(batch, Op::Read, &mut read.range, &mut read.target, number, jobs);
        self.tasks.note_progress(number, progress);
    }

    #[inline]
    pub fn resume(&mut self, io: &mut PieceIo<'m>) {
        if let Some(number) = self.tasks.stalled.take() {
            self.advance(io, &mut Batch::default(), number);
        }
    }

    /// Reports the reads whose data has arrived. False if there are none.
    #[inline]
    pub fn finish(&mut self, ended: &mut impl FnMut(u32, bool)) -> bool {
        let any = !self.tasks.arrived.is_empty();
        while let Some(number) = self.tasks.arrived.pop_back() {
            let Task { work: read, request, failed, .. } = &mut self.tasks[number];
            if let Some(fetch) = read.fetch.take() {
                *failed = *failed || !decompress(fetch, &mut read.destination);
                if let Some(set) = &mut self.buffers {
                    set.free.push(fetch.buffer);
                }
            }
            ended(*request, !*failed);
            self.end(number);
        }
        any
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.running() == 0
    }

    /// Moves the running reads to the old generation, which must be empty.
    #[inline]
    pub fn start_generation(&mut self) {
        self.generation ^= 1;
    }

    #[inline]
    pub fn has_old_reads(&self) -> bool {
        self.running[self.generation ^ 1] > 0
    }
}

fn decompress(Fetch { buffer, entry, offset }: Fetch<'_>, destination: &mut Data<'_>) -> bool {
    let mut stored = [0; PAGE];
    buffer.copy_to(&mut stored[..entry.stored_len()]);
    let mut bytes = [0; PAGE];
    if !entry.decompress(page_at(offset), &mut stored, &mut bytes) {
        warn_throttled!("a read fails, since the block at byte {offset} of its disk is damaged");
        return false;
    }
    destination.write(&bytes[offset as usize % PAGE..]);
    true
}
