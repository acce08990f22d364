//! One queue's I/O on a paged store.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::entry::page_at;
use super::merging;
use super::reading::Reads;
use super::shared::Shared;
use super::writing::{WRITE_JOB, Writes};
use crate::device::block::PAGE;
use crate::device::{Engine, Op};
use crate::store::helpers::Helpers;
use crate::store::pieces::PieceIo;
use crate::store::request::{AsyncIo, Progress, Range};
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, Pinner, Reader, Step};

/// After this many steps of one request, a queue looks at its other duties.
const TURN: usize = 256;
const SECTOR: u64 = 512;
const SHARE_DEVICE_QUEUES_NS: u64 = 50_000_000;

pub struct PagedIo<'m> {
    shared: &'m Shared,
    io: PieceIo<'m>,
    reads: Reads<'m>,
    writes: Writes<'m>,
    pub helpers: Helpers<'m>,
    /// Our part in the slots' grace periods, which keep a slot from reuse while a read is using it.
    /// The pieces have grace periods of their own, for which `io` has the reader.
    slot_reader: Reader,
    /// The epoch to report once the reads that began before it have ended.
    pending_epoch: Option<u64>,
    share_device_queues_at: u64,
}

impl<'m> AsyncIo<'m> for PagedIo<'m> {
    #[inline(never)]
    fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        let end = range.offset.saturating_add(range.len);
        let is_sound = (range.offset | range.len) & (SECTOR - 1) == 0
            && end <= self.shared.size.load(Relaxed)
            && (op == Op::Zero || data.len() as u64 >= range.len);
        if !is_sound {
            return Progress::Failed;
        }
        for _ in 0..TURN {
            if range.len == 0 {
                break;
            }
            let step = match op {
                Op::Read => self.reads.start(&mut self.io, batch, *range, data, request),
                _ if !range.offset.is_multiple_of(PAGE as u64) || range.len < PAGE as u64 => {
                    self.write_part(op, *range, data, request)
                }
                _ => self.writes.start(&mut self.io, batch, op, *range, data, request),
            };
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        if range.len == 0 { Progress::Started } else { Progress::Blocked }
    }

    #[inline(never)]
    fn reap(&mut self, more: bool, mut ended: impl FnMut(u32, bool)) -> bool {
        self.reads.resume(&mut self.io);
        self.writes.resume(&mut self.io);
        let mut progress = self.io.reap(more, |tag, succeeded| {
            if tag & WRITE_JOB == 0 {
                self.reads.tasks.job_ended(tag, succeeded);
            } else {
                self.writes.tasks.job_ended(tag & !WRITE_JOB, succeeded);
            }
        });
        // Only now is the data of those jobs in place.
        progress |= self.reads.finish(&mut ended);
        progress |= self.writes.finish(&mut ended);
        progress |= self.helpers.reap(&mut ended);
        self.report_to_writers();
        if self.writes.has_waited() || self.helpers.is_busy() {
            self.share_device_queues();
        }
        progress
    }
}

impl<'m> PagedIo<'m> {
    pub fn new(shared: &'m Shared, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self {
            shared,
            io: PieceIo::new(shared.pieces(), engine, pinner),
            reads: Reads::new(shared),
            writes: Writes::new(shared),
            helpers: Helpers::default(),
            slot_reader: shared.grace.reader(),
            pending_epoch: None,
            share_device_queues_at: 0,
        }
    }

    /// Starts on the bytes of `range` that lie in its first page.
    #[cold]
    fn write_part(&mut self, op: Op, range: Range, data: &mut Data<'m>, request: u32) -> Step {
        let (shared, page) = (self.shared, page_at(range.offset));
        if !self.writes.prepare(page..page + 1) {
            return Step::Failed;
        }
        let len = range.len.min(PAGE as u64 - range.offset % PAGE as u64) as usize;
        let mut part = vec![0; len];
        if op == Op::Write {
            data.read_into(&mut part);
        }
        let write = move || merging::write_part(shared, range.offset, part);
        self.helpers.start(request, move |end| end.report(write()));
        Step::Queued(len)
    }

    /// Whether nothing is running, apart from what the helpers have.
    pub fn are_devices_idle(&self) -> bool {
        self.reads.is_idle() && self.writes.is_idle()
    }

    /// On a full card, the threads that a write is waiting for may need this device queue.
    #[cold]
    fn share_device_queues(&mut self) {
        let now = now_ns();
        if now >= self.share_device_queues_at {
            self.io.transfers.trim();
            self.share_device_queues_at = now + SHARE_DEVICE_QUEUES_NS;
        }
    }

    /// Takes part in a grace period of the slots. The compactor relies on each queue then also
    /// handing in its changes, and its spare slots if the disk is full.
    #[inline]
    fn report_to_writers(&mut self) {
        if self.pending_epoch.is_none() {
            self.pending_epoch = self.slot_reader.behind();
            if self.pending_epoch.is_none() {
                return;
            }
            self.reads.start_generation();
            self.writes.submit();
            if self.shared.is_full.load(SeqCst) {
                self.writes.give_back();
            }
        }
        if let Some(epoch) = self.pending_epoch.take_if(|_| !self.reads.has_old_reads()) {
            self.slot_reader.reach(epoch);
        }
    }

    /// Runs `pause`. Unless a read is running, nobody has to wait for this queue meanwhile.
    pub fn pause<T>(&mut self, pause: impl FnOnce(&mut PieceIo<'m>) -> T) -> T {
        self.writes.submit();
        self.writes.give_back();
        if !self.reads.is_idle() {
            return pause(&mut self.io);
        }
        self.pending_epoch = None;
        self.slot_reader.while_asleep(|| pause(&mut self.io))
    }
}

impl Drop for PagedIo<'_> {
    fn drop(&mut self) {
        self.io.transfers.finish(&self.io.reader);
        // Whoever comes next may wipe the disk, and must not see a write arrive afterwards.
        let with_compactor = self.writes.abandon();
        let wait = || {
            with_compactor.inspect(|write| _ = write.succeeded.wait());
            self.helpers.finish();
        };
        self.slot_reader.while_asleep(|| self.io.sleep(wait));
    }
}
