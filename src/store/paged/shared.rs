//! What the queues, the compressors and the compactor of one paged store share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use vm_memory::VolatileSlice;

use super::backlog::Backlog;
use super::entry::{Entry, PageNumber, Slot, page_at};
use super::excess::Excess;
use super::space::Space;
use super::table::PageTable;
use crate::device::block::PAGE;
use crate::device::{Engine, Op};
use crate::store::pieces::{Heap, PieceIo, Pieces};
use crate::store::request::{BlockingIo, Range};
use crate::store::source::Source;
use crate::sys::mapping::Mapping;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Data, Grace};

/// One for each queue, and some for saves and mirrors. Only those in use take memory.
const BUFFER_SETS: usize = 96;
const PAGES_A_SET: usize = 64;

/// What lies below an overlay.
pub struct Base {
    pub source: Arc<dyn Source>,
    /// The grace of the base's cache. The overlay's pieces use it too, since a queue reads its pins
    /// under both.
    pub grace: Arc<Grace>,
}

#[derive(Default)]
pub struct PagedOptions {
    /// How the devices move data while no guest asks them to.
    pub engine: Engine,
    pub compresses: bool,
    /// How long a page lies unread before zstd gets it, if it ever does.
    pub recompress_after: Option<Duration>,
    /// Without one, absent pages are zeros.
    pub base: Option<Base>,
}

/// A write that has found no free slots, for the compactor to do: whole pages, or a part of one.
pub struct SlowWrite {
    pub offset: u64,
    pub bytes: Vec<u8>,
    pub succeeded: OnceLock<bool>,
}

/// What the compactor is asked for.
#[derive(Default)]
pub struct Inbox {
    pub writes: VecDeque<Arc<SlowWrite>>,
    pub stop: bool,
}

/// While this lives, neither a compressor nor a compaction is at work.
pub type Paused<'a> = RwLockWriteGuard<'a, ()>;

/// The order of the locks: the pieces' maintenance, `background`, the space's `growing`, and then
/// the others, which are brief. Whoever has `background` may only try for the maintenance.
pub struct Shared {
    pub size: AtomicU64,
    pub engine: Engine,
    pub recompress_after: Option<Duration>,
    pub source: Option<Arc<dyn Source>>,
    pub table: PageTable,
    pub space: Space,
    pub backlog: Backlog,
    /// Tells when nobody is using what an old entry pointed to. The pieces have a grace of their
    /// own, so a reader of this one may wait for a piece that is being moved.
    pub grace: Arc<Grace>,
    /// Slots that queues have taken, and neither given back nor submitted as written.
    pub lent: AtomicUsize,
    /// The compactor needs every slot: queues give back what they have, and take no more. It is set
    /// during a [`SlowWrite`], and after a takeover until buffered pages have their slots again.
    pub is_full: AtomicBool,
    pub inbox: Mutex<Inbox>,
    pub wake_compactor: Condvar,
    pub wake_recompressor: Condvar,
    pub excess: Mutex<Excess>,
    /// Held through each write of part of a page.
    pub merging: Mutex<()>,
    background: RwLock<()>,
    /// How many threads are waiting in [`Self::pause_background`].
    pausing: AtomicUsize,
    /// Host memory that blocks are read into, for the CPU to decompress. It belongs to the store,
    /// since a job's buffers must outlive the queue that has started it.
    fetch_buffers: Mapping,
    free_buffer_sets: Mutex<Vec<usize>>,
}

impl Shared {
    pub fn new(size: u64, options: PagedOptions, table: PageTable, mut heap: Heap) -> Result<Self> {
        if let Some(base) = &options.base {
            heap.pieces.grace = base.grace.clone();
        }
        Ok(Self {
            size: AtomicU64::new(size),
            engine: options.engine,
            recompress_after: options.recompress_after.filter(|_| options.compresses),
            excess: Mutex::new(Excess::NONE),
            wake_recompressor: Condvar::new(),
            source: options.base.map(|base| base.source),
            table,
            space: Space::new(heap),
            backlog: Backlog::new(options.compresses),
            grace: Grace::new(),
            lent: AtomicUsize::new(0),
            is_full: AtomicBool::new(false),
            inbox: Mutex::default(),
            wake_compactor: Condvar::new(),
            merging: Mutex::new(()),
            background: RwLock::new(()),
            pausing: AtomicUsize::new(0),
            fetch_buffers: Mapping::anonymous(BUFFER_SETS * PAGES_A_SET * PAGE)?,
            free_buffer_sets: Mutex::new((0..BUFFER_SETS).rev().collect()),
        })
    }

    pub fn pieces(&self) -> &Pieces {
        &self.space.heap.pieces
    }

    /// Counts a request towards the heat of the piece that has the byte at `offset`. False if none
    /// has it.
    pub fn note_use(&self, offset: u64, now_ns: u64) -> bool {
        let slot = self.table.get(page_at(offset)).slot();
        slot.inspect(|slot| self.pieces().note_use(slot.address.piece(), now_ns)).is_some()
    }

    /// Whether the first page of `range` is absent, and for how many bytes its pages are alike in
    /// that.
    #[inline]
    pub fn first_run(&self, Range { offset, len }: Range) -> (bool, u64) {
        let is_absent = |at: u64| self.table.get(page_at(at)) == Entry::Absent;
        let (first, mut end) = (is_absent(offset), (offset + 1).next_multiple_of(PAGE as u64));
        while end < offset + len && is_absent(end) == first {
            end += PAGE as u64;
        }
        (first, (end - offset).min(len))
    }

    /// To be held during each stretch of compressing or compacting.
    pub fn work_in_background(&self) -> RwLockReadGuard<'_, ()> {
        self.background.read()
    }

    pub fn pause_background(&self) -> Paused<'_> {
        self.pausing.fetch_add(1, SeqCst);
        let paused = self.background.write();
        self.pausing.fetch_sub(1, SeqCst);
        paused
    }

    /// Whether a long stretch of background work is keeping something more urgent waiting.
    pub fn is_awaited(&self) -> bool {
        let inbox = self.inbox.lock();
        inbox.stop || !inbox.writes.is_empty() || self.pausing.load(SeqCst) > 0
    }

    /// For the recompressor. False if it is to stop.
    pub fn sleep(&self, time: Duration) -> bool {
        let mut inbox = self.inbox.lock();
        self.wake_recompressor.wait_while_for(&mut inbox, |inbox| !inbox.stop, time);
        !inbox.stop
    }

    /// Frees the retired slots whose grace period has ended, and starts one for the others.
    pub fn free_expired_slots(&self) {
        self.backlog.take_expired(&self.grace).iter().for_each(|slots| self.space.free(slots));
    }

    /// Frees every retired slot. The caller must be no reader.
    pub fn free_retired_slots(&self) {
        let retired = self.backlog.take_all_retired();
        self.grace.synchronize();
        self.space.free(&retired);
    }

    pub fn ask_compactor(&self, offset: u64, bytes: Vec<u8>) -> Arc<SlowWrite> {
        let write = Arc::new(SlowWrite { offset, bytes, succeeded: OnceLock::new() });
        let mut inbox = self.inbox.lock();
        if inbox.stop {
            let _ = write.succeeded.set(false);
        } else {
            inbox.writes.push_back(write.clone());
            self.wake_compactor.notify_one();
        }
        write
    }

    /// Copies the first bytes of each slot from or to its buffer, and says which were copied. It
    /// blocks. The caller sees that the slots are not reused meanwhile.
    pub fn copy_blocks<'a>(
        &'a self,
        op: Op,
        blocks: impl IntoIterator<Item = (Slot, usize, &'a mut [u8; PAGE])>,
    ) -> Vec<bool> {
        // Nothing ends a long wait, so neither `submit` nor `finish` fails.
        let mut io = BlockingIo::new(PieceIo::new(self.pieces(), self.engine, None), &|_| Ok(()));
        let mut data = Data::default();
        for (slot, len, buffer) in blocks {
            data.set_to(buffer.as_mut_slice().into());
            let _ = io.submit(op, slot.range(len), &mut data);
        }
        let _ = io.finish();
        let copied = std::mem::take(&mut io.succeeded);
        drop(io);
        if copied.contains(&false) {
            self.space.notice_losses();
        }
        copied
    }

    /// The bytes that `entry` stands for, unless they are lost. It blocks if they are in a slot or
    /// in the source. The caller sees that the slot or buffer is not reused meanwhile.
    pub fn read_page(&self, page: PageNumber, entry: Entry) -> Option<[u8; PAGE]> {
        let mut bytes = [0; PAGE];
        let mut fill = |word: u64| bytes.as_chunks_mut().0.fill(word.to_le_bytes());
        match entry {
            Entry::Zeros => {}
            Entry::Repeated(value) => fill(u64::from(value) << 32 | u64::from(value)),
            Entry::Patterned => fill(self.table.pattern(page)),
            Entry::Buffered(index) => _ = self.table.buffer(index)?.copy_to(&mut bytes),
            Entry::Absent => {
                let read = self.source.as_ref()?.read(u64::from(page) * PAGE as u64, &mut bytes);
                read.inspect_err(|why| warn_throttled!("cannot read a disk's source: {why:#}"))
                    .ok()?;
            }
            Entry::Uncompressed(slot) => loop {
                let origins = self.pieces().origins(entry.unchecked_piece().into_iter());
                let was_read = self.copy_blocks(Op::Read, [(slot, PAGE, &mut bytes)]) == [true];
                if was_read && self.pieces().verify(&origins, self.engine).is_ok() {
                    break;
                }
                // A move loses nothing, but only a read of the new memory can be verified.
                if !self.pieces().have_moved(&self.pieces().grace.reader(), &origins) {
                    return None;
                }
            },
            Entry::Compressed { slot, .. } | Entry::Incompressible { slot, .. } => {
                let (mut stored, len) = ([0; PAGE], entry.stored_len());
                let was_read = self.copy_blocks(Op::Read, [(slot, len, &mut stored)]) == [true];
                (was_read && entry.decompress(page, &mut stored, &mut bytes)).then_some(())?;
            }
        }
        Some(bytes)
    }

    pub fn take_buffer_set(&self) -> Option<BufferSet<'_>> {
        let number = self.free_buffer_sets.lock().pop()?;
        let pages = number * PAGES_A_SET..(number + 1) * PAGES_A_SET;
        let buffer = |page| self.fetch_buffers.bytes().subslice(page * PAGE, PAGE).ok();
        Some(BufferSet { owner: self, number, free: pages.filter_map(buffer).collect() })
    }
}

/// One queue's share of the fetch buffers.
pub struct BufferSet<'m> {
    owner: &'m Shared,
    number: usize,
    pub free: Vec<VolatileSlice<'m>>,
}

impl Drop for BufferSet<'_> {
    fn drop(&mut self) {
        self.owner.free_buffer_sets.lock().push(self.number);
    }
}
