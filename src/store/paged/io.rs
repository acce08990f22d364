//! One queue's way into a compressed disk. It keeps the contract of the plain disk's.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::entry::PageNumber;
use super::reading::Reads;
use super::store::Store;
use super::writing::{WRITE_JOB, Writes};
use crate::device::block::PAGE;
use crate::device::{Engine, Op};
use crate::store::linear::HeapIo;
use crate::store::range::{Progress, Range};
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, Pinner, Reader};

/// After this many steps of one request, a queue looks at its other duties.
const TURN: usize = 256;
const SHARE_DEVICE_QUEUES_NS: u64 = 50_000_000;

pub struct CompressedIo<'m> {
    store: &'m Store,
    heap: HeapIo<'m>,
    reads: Reads<'m>,
    writes: Writes<'m>,
    /// Of the store's grace. It keeps the slots that running reads have found from being reused.
    reader: Reader,
    /// The epoch to report once the reads that began before it have ended.
    pending_epoch: Option<u64>,
    share_device_queues_at: u64,
}

impl<'m> CompressedIo<'m> {
    pub(super) fn new(store: &'m Store, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self {
            store,
            heap: HeapIo::new(&store.space.heap, engine, pinner),
            reads: Reads::new(store),
            writes: Writes::new(store),
            reader: store.grace.reader(),
            pending_epoch: None,
            share_device_queues_at: 0,
        }
    }

    #[inline(never)]
    pub fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        let end = range.offset.saturating_add(range.len);
        let is_sound = (range.offset | range.len).is_multiple_of(PAGE as u64)
            && end <= self.store.size.load(Relaxed)
            && (op == Op::Zero || data.len() as u64 >= range.len);
        if !is_sound {
            return Progress::Failed;
        }
        for _ in 0..TURN {
            if range.len == 0 {
                break;
            }
            let pages =
                (range.offset / PAGE as u64) as PageNumber..(end / PAGE as u64) as PageNumber;
            let step = match op {
                Op::Read => self.reads.start(&mut self.heap, batch, pages, data, request),
                Op::Write => self.writes.start(&mut self.heap, batch, pages, data, request),
                Op::Zero => self.writes.discard(pages),
            };
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        if range.len == 0 { Progress::Started } else { Progress::Blocked }
    }

    #[inline(never)]
    pub fn reap(&mut self, more: bool, mut ended: impl FnMut(u32, bool)) -> bool {
        self.reads.resume(&mut self.heap);
        self.writes.resume(&mut self.heap);
        let mut progress = self.heap.reap(more, |job, succeeded| {
            if job & WRITE_JOB == 0 {
                self.reads.job_ended(job, succeeded);
            } else {
                self.writes.job_ended(job, succeeded);
            }
        });
        // Only now is the data of those jobs in place.
        progress |= self.reads.finish(&mut ended);
        progress |= self.writes.finish(&mut ended);
        self.report_to_writers();
        if self.writes.has_waited() {
            self.share_device_queues();
        }
        progress
    }

    /// On a full card, those whom a write is waiting for may need this queue's device queue.
    #[cold]
    fn share_device_queues(&mut self) {
        let now = now_ns();
        if now >= self.share_device_queues_at {
            self.heap.trim();
            self.share_device_queues_at = now + SHARE_DEVICE_QUEUES_NS;
        }
    }

    /// A grace period also collects what the queues hold, which the keeper relies on.
    #[inline]
    fn report_to_writers(&mut self) {
        if self.pending_epoch.is_none() {
            self.pending_epoch = self.reader.behind();
            if self.pending_epoch.is_none() {
                return;
            }
            self.reads.start_generation();
            self.writes.hand_in();
            if self.store.is_tight.load(SeqCst) {
                self.writes.give_back();
            }
        }
        if let Some(epoch) = self.pending_epoch.take_if(|_| !self.reads.has_old_reads()) {
            self.reader.reach(epoch);
        }
    }

    /// Runs `pause`. Unless a read is running, nobody has to wait for this queue meanwhile.
    fn pause<T>(&mut self, pause: impl FnOnce(&mut HeapIo<'m>) -> T) -> T {
        self.writes.hand_in();
        self.writes.give_back();
        if !self.reads.is_idle() {
            return pause(&mut self.heap);
        }
        self.pending_epoch = None;
        self.reader.while_asleep(|| pause(&mut self.heap))
    }

    pub fn watch(&mut self, done: impl FnMut() -> bool) {
        self.pause(|heap| heap.watch(done));
    }

    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.pause(|heap| heap.sleep(sleep))
    }

    pub fn trim(&mut self) -> bool {
        self.writes.hand_in();
        self.writes.give_back();
        self.heap.trim()
    }
}

impl Drop for CompressedIo<'_> {
    fn drop(&mut self) {
        self.heap.finish();
        // Whoever comes next may wipe the disk, and must not see a write arrive afterwards.
        if let Some(write) = self.writes.abandon() {
            self.reader.while_asleep(|| self.heap.sleep(|| write.succeeded.wait()));
        }
    }
}
