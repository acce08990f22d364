//! One queue's writes and discards.
//!
//! A write has all its slots before any byte moves, and changes its entries only when every byte
//! has arrived. So a write that fails leaves the old data.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::backlog::Changes;
use super::entry::{Entry, PageNumber, Slot, page_at};
use super::shared::{Shared, SlowWrite};
use super::space::MAX_WRITE_PAGES;
use super::table::LEAF_PAGES;
use super::tasks::{Task, Tasks};
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::pieces::{Area, PieceIo};
use crate::store::request::{AsyncIo, Progress, Range};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Step};

/// Set in the number under which a write's jobs run, to tell them from a read's.
pub const WRITE_JOB: u32 = 1 << 31;
/// So many changes are gathered for each hold of a shared lock.
const GATHERED: usize = 512;
/// Slots are taken ahead for the same reason: one for this many pages that may await compression,
/// so that a small disk's queues do not hold much of its memory, and at least `LEAST_AHEAD`.
const WAITING_PER_AHEAD: usize = 64;
const LEAST_AHEAD: usize = 128;
/// With no free slot, a write waits for the compressors only if they have this many pages to do.
const WORTH_WAITING_FOR: usize = 256;
/// And only for this long, since other queues may take whatever the compressors free.
const WAIT_FOR_ROOM_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct Write<'m> {
    first_page: PageNumber,
    /// One for each page.
    slots: Vec<Slot>,
    /// How many of them are started, or part of `run`.
    next: usize,
    /// What is still to be started of some slots that lie side by side.
    run: Range,
    data: Data<'m>,
}

impl Write<'_> {
    /// Once `run` is used up, makes it the next slots that lie side by side. False if none is left.
    #[inline]
    fn find_run(&mut self) -> bool {
        if self.run.len == 0 {
            let Some(first) = self.slots.get(self.next) else { return false };
            self.run.offset = first.address.0;
            while let Some(slot) = self.slots.get(self.next)
                && slot.address.0 == self.run.offset + self.run.len
            {
                self.run.len += PAGE as u64;
                self.next += 1;
            }
        }
        true
    }
}

#[derive(PartialEq)]
enum Slots {
    Ready,
    NotYet,
    NoRoom,
}

pub struct Writes<'m> {
    shared: &'m Shared,
    pub tasks: Tasks<Write<'m>>,
    /// Free slots that this queue has taken ahead.
    unused_slots: Vec<Slot>,
    changes: Changes,
    no_room_since: Option<u64>,
    /// The newest write could not have its slots yet.
    lacks_slots: bool,
    /// The write that the compactor is doing for this queue, with its request.
    with_compactor: Option<(Arc<SlowWrite>, u32)>,
}

impl<'m> Writes<'m> {
    pub fn new(shared: &'m Shared) -> Self {
        let (tasks, unused_slots, changes) = Default::default();
        let (no_room_since, lacks_slots, with_compactor) = Default::default();
        Self { shared, tasks, unused_slots, changes, no_room_since, lacks_slots, with_compactor }
    }

    /// Starts on the first whole pages of a write or a discard. Any bytes are the front of `data`.
    #[inline]
    pub fn start(
        &mut self,
        io: &mut PieceIo<'m>,
        batch: &mut Batch,
        op: Op,
        range: Range,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let (first, whole_pages) = (page_at(range.offset), range.len as usize / PAGE);
        if op == Op::Zero {
            return self.discard(first, whole_pages);
        }
        if self.tasks.stalled.is_some() || self.with_compactor.is_some() {
            return Step::Busy;
        }
        let count = whole_pages.min(MAX_WRITE_PAGES);
        if !self.prepare(first..first + count as u32) {
            return Step::Failed;
        }

        if self.unused_slots.len() < count {
            let slots = self.take_slots(count);
            self.lacks_slots = slots == Slots::NotYet;
            match slots {
                Slots::Ready => {}
                Slots::NotYet => return Step::Busy,
                Slots::NoRoom => return self.pass_on(range.offset, count * PAGE, data, request),
            }
        }
        let number = self.tasks.begin(request);
        let write = &mut self.tasks[number].work;
        write.first_page = first;
        write.slots.extend(self.unused_slots.drain(self.unused_slots.len() - count..));
        write.next = 0;
        write.run = Range::default();
        data.move_front(count * PAGE, &mut write.data);
        self.advance(io, batch, number);
        Step::Queued(count * PAGE)
    }

    #[inline]
    pub fn prepare(&self, pages: std::ops::Range<PageNumber>) -> bool {
        let prepared = self.shared.table.prepare(&pages);
        prepared.inspect_err(|error| warn_throttled!("a write fails: {error:#}")).is_ok()
    }

    fn take_slots(&mut self, count: usize) -> Slots {
        let shared = self.shared;
        self.submit();
        if shared.is_full.load(SeqCst) {
            return Slots::NotYet;
        }
        if shared.space.has_overflow_pieces() {
            return Slots::NoRoom;
        }
        let waiting = shared.backlog.waiting_pages();
        if waiting >= shared.space.most_waiting_pages() {
            shared.backlog.hurry();
            return Slots::NotYet;
        }
        if !self.take_from(Area::Primary, count) {
            shared.backlog.hurry();
            let since = *self.no_room_since.get_or_insert_with(now_ns);
            if waiting >= WORTH_WAITING_FOR && now_ns() - since < WAIT_FOR_ROOM_NS {
                return Slots::NotYet;
            }
            if !shared.space.may_spill() || !self.take_from(Area::Spill, count) {
                self.no_room_since = None;
                return Slots::NoRoom;
            }
        }
        self.no_room_since = None;
        Slots::Ready
    }

    fn take_from(&mut self, area: Area, count: usize) -> bool {
        let Shared { space, backlog, lent, .. } = self.shared;
        let before = self.unused_slots.len();
        let ahead = (space.most_waiting_pages() / WAITING_PER_AHEAD).max(LEAST_AHEAD);
        // The spill is slow, so no later write should go there just because this one had to.
        let wanted = if area == Area::Primary { count + ahead } else { count };
        let waiting = backlog.waiting_pages();
        let enough = space.take_whole_pages(area, &mut self.unused_slots, count..=wanted, waiting);
        lent.fetch_add(self.unused_slots.len() - before, SeqCst);
        enough
    }

    /// Has the compactor do a write that finds no room.
    #[cold]
    fn pass_on(&mut self, offset: u64, len: usize, data: &mut Data<'m>, request: u32) -> Step {
        let mut bytes = vec![0; len];
        data.read_into(&mut bytes);
        self.with_compactor = Some((self.shared.ask_compactor(offset, bytes), request));
        Step::Queued(len)
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.running() == 0 && self.with_compactor.is_none()
    }

    /// Gives the device what is left of a write.
    #[inline]
    fn advance(&mut self, io: &mut PieceIo<'m>, batch: &mut Batch, number: u32) {
        let Task { work: write, jobs, failed, .. } = &mut self.tasks[number];
        let mut progress = Progress::Started;
        while !*failed && progress == Progress::Started && write.find_run() {
            let Write { run, data, .. } = write;
            progress = io.start(batch, Op::Write, run, data, number | WRITE_JOB, jobs);
        }
        self.tasks.note_progress(number, progress);
    }

    #[inline]
    pub fn resume(&mut self, io: &mut PieceIo<'m>) {
        if let Some(number) = self.tasks.stalled.take() {
            self.advance(io, &mut Batch::default(), number);
        }
    }

    /// Enters the writes that have arrived in the table, and reports them. False if there are none.
    #[inline]
    pub fn finish(&mut self, ended: &mut impl FnMut(u32, bool)) -> bool {
        let table = &self.shared.table;
        let mut any = false;
        while let Some(&number) = self.tasks.arrived.front() {
            let Task { request, failed, .. } = self.tasks[number];
            let write = &mut self.tasks[number].work;
            let pages = write.first_page..write.first_page + write.slots.len() as u32;
            if !failed && !table.admits(&pages) {
                break;
            }
            if !failed {
                for (page, slot) in pages.zip(write.slots.drain(..)) {
                    let new = Entry::Uncompressed(slot);
                    self.changes.note(page, table.swap(page, new), new);
                }
            } else {
                self.unused_slots.append(&mut write.slots);
                self.shared.space.notice_losses();
                self.give_back();
            }
            ended(request, !failed);
            self.tasks.arrived.pop_front();
            self.tasks.end(number);
            any = true;
        }
        if let Some((write, request)) = &self.with_compactor
            && let Some(&succeeded) = write.succeeded.get()
        {
            ended(*request, succeeded);
            self.with_compactor = None;
            any = true;
        }
        if self.changes.len() >= GATHERED {
            self.submit();
        }
        any
    }

    /// Makes up to `count` pages zeros, as far as they share the leaf of the `first`.
    fn discard(&mut self, first: PageNumber, count: usize) -> Step {
        let table = &self.shared.table;
        let pages = first..(first + count as u32).min((first + 1).next_multiple_of(LEAF_PAGES));
        let len = pages.len() * PAGE;
        if table.has_leaf(first) || table.blank != Entry::Zeros {
            if !self.prepare(pages.clone()) {
                return Step::Failed;
            }
            if !table.admits(&pages) {
                return Step::Busy;
            }
            for page in pages.filter(|&page| table.get(page) != Entry::Zeros) {
                self.changes.note(page, table.swap(page, Entry::Zeros), Entry::Zeros);
            }
        }
        Step::Done(len)
    }

    /// Whether it has had to wait for the compressors or the compactor since the last call.
    #[inline]
    pub fn has_waited(&mut self) -> bool {
        std::mem::take(&mut self.lacks_slots) || self.with_compactor.is_some()
    }

    /// Tells the compressors what this queue has changed.
    pub fn submit(&mut self) {
        if !self.changes.is_empty() {
            let written = self.changes.uncompressed.len();
            self.shared.backlog.submit(&mut self.changes);
            self.shared.lent.fetch_sub(written, SeqCst);
        }
    }

    /// Frees the slots that were taken ahead.
    pub fn give_back(&mut self) {
        if !self.unused_slots.is_empty() {
            self.shared.space.free(&self.unused_slots);
            self.shared.lent.fetch_sub(self.unused_slots.len(), SeqCst);
            self.unused_slots.clear();
        }
    }

    /// Drops the writes that have not been reported. No job may be running. A write that the
    /// compactor has cannot be taken back, so it is returned.
    pub fn abandon(&mut self) -> Option<Arc<SlowWrite>> {
        for task in &mut self.tasks.all {
            self.unused_slots.append(&mut task.work.slots);
        }
        self.submit();
        self.give_back();
        self.with_compactor.take().map(|(write, _)| write)
    }
}
