//! One queue's writes and discards.
//!
//! A write has all its slots before any byte moves, and changes its entries only when every byte
//! has landed. So one that fails leaves the old data.

use std::collections::VecDeque;
use std::ops::Range as Span;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use super::backlog::Changes;
use super::entry::{Entry, PageNumber};
use super::sizing::MAX_WRITE_PAGES;
use super::slot::Slot;
use super::store::{Store, TightWrite};
use super::table::LEAF_PAGES;
use super::tasks::Tasks;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::linear::{Area, HeapIo};
use crate::store::range::{Progress, Range};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Step};

/// Set in the number under which a write's jobs run, to tell them from a read's.
pub const WRITE_JOB: u32 = 1 << 31;
/// So many changes are gathered for each hold of a shared lock.
const GATHERED: usize = 512;
/// Slots are taken ahead for the same reason: one for this many pages that may wait for a compressor,
/// so that the queues of a small disk do not hold much of its memory, and at least `LEAST_AHEAD`.
const WAITING_PER_AHEAD: usize = 64;
const LEAST_AHEAD: usize = 128;
/// With no room to land, a write waits for the compressors only if they have this many pages to do.
const WORTH_WAITING_FOR: usize = 256;
/// And only for this long, since other queues may take whatever the compressors free.
const PATIENCE_NS: u64 = 20_000_000;

#[derive(Default)]
struct Write<'m> {
    request: u32,
    first_page: PageNumber,
    /// One for each page.
    slots: Vec<Slot>,
    /// How many of them are started, or part of `run`.
    next: usize,
    /// What is still to be started of some slots that lie side by side.
    run: Range,
    data: Data<'m>,
    jobs: u32,
    failed: bool,
}

#[derive(PartialEq)]
enum Landing {
    Ready,
    NotYet,
    NoRoom,
}

pub struct Writes<'m> {
    store: &'m Store,
    tasks: Tasks<Write<'m>>,
    /// A write of which the device could not take all. No other starts before it has.
    stalled: Option<u32>,
    /// Writes whose jobs have all ended, the oldest first.
    landed: VecDeque<u32>,
    /// Free slots that this queue has taken ahead.
    in_hand: Vec<Slot>,
    changes: Changes,
    no_room_since: Option<u64>,
    /// The newest write could not have its slots yet.
    lacks_slots: bool,
    /// The write that the keeper is doing for this queue, with its request.
    with_keeper: Option<(Arc<TightWrite>, u32)>,
}

impl<'m> Writes<'m> {
    pub fn new(store: &'m Store) -> Self {
        Self {
            store,
            tasks: Tasks::default(),
            stalled: None,
            landed: VecDeque::new(),
            in_hand: Vec::new(),
            changes: Changes::default(),
            no_room_since: None,
            lacks_slots: false,
            with_keeper: None,
        }
    }

    /// Starts on the first of `pages`, whose bytes are the front of `data`.
    #[inline]
    pub fn start(
        &mut self,
        heap: &mut HeapIo<'m>,
        batch: &mut Batch,
        pages: Span<PageNumber>,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        if self.stalled.is_some() || self.with_keeper.is_some() {
            return Step::Busy;
        }
        let count = pages.len().min(MAX_WRITE_PAGES);
        if let Err(error) = self.store.table.prepare(&(pages.start..pages.start + count as u32)) {
            warn_throttled!("a write fails: {error:#}");
            return Step::Failed;
        }
        if self.in_hand.len() < count {
            let landing = self.take_slots(count);
            self.lacks_slots = landing == Landing::NotYet;
            match landing {
                Landing::Ready => {}
                Landing::NotYet => return Step::Busy,
                Landing::NoRoom => return self.pass_to_keeper(pages.start, count, data, request),
            }
        }
        let number = self.tasks.begin();
        let write = &mut self.tasks[number];
        write.request = request;
        write.first_page = pages.start;
        write.slots.extend(self.in_hand.drain(self.in_hand.len() - count..));
        write.next = 0;
        write.run = Range::default();
        write.failed = false;
        data.move_front(count * PAGE, &mut write.data);
        self.advance(heap, batch, number);
        Step::Queued(count * PAGE)
    }

    fn take_slots(&mut self, count: usize) -> Landing {
        let store = self.store;
        self.hand_in();
        if store.is_tight.load(SeqCst) {
            return Landing::NotYet;
        }
        if store.space.has_overflow_pieces() {
            return Landing::NoRoom;
        }
        let decompressed = store.backlog.decompressed_pages();
        if decompressed >= store.most_waiting_pages() {
            store.backlog.hurry();
            return Landing::NotYet;
        }
        if !self.take_from(Area::Home, count) {
            store.backlog.hurry();
            let since = *self.no_room_since.get_or_insert_with(now_ns);
            if decompressed >= WORTH_WAITING_FOR && now_ns() - since < PATIENCE_NS {
                return Landing::NotYet;
            }
            if !store.space.may_spill() || !self.take_from(Area::Spill, count) {
                self.no_room_since = None;
                return Landing::NoRoom;
            }
        }
        self.no_room_since = None;
        Landing::Ready
    }

    fn take_from(&mut self, area: Area, count: usize) -> bool {
        let before = self.in_hand.len();
        let ahead = (self.store.most_waiting_pages() / WAITING_PER_AHEAD).max(LEAST_AHEAD);
        // The spill is slow, so no later write should land there just because this one had to.
        let wanted = if area == Area::Home { count + ahead } else { count };
        let decompressed = self.store.backlog.decompressed_pages();
        let enough =
            self.store.space.take_landing(area, &mut self.in_hand, count..=wanted, decompressed);
        self.store.lent.fetch_add(self.in_hand.len() - before, SeqCst);
        enough
    }

    #[cold]
    fn pass_to_keeper(
        &mut self,
        first_page: PageNumber,
        count: usize,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let mut bytes = vec![0; count * PAGE];
        data.read_into(&mut bytes);
        let write = Arc::new(TightWrite { first_page, bytes, succeeded: OnceLock::new() });
        self.store.ask_keeper(write.clone());
        self.with_keeper = Some((write, request));
        Step::Queued(count * PAGE)
    }

    /// Gives the device what is left of a write.
    #[inline]
    fn advance(&mut self, heap: &mut HeapIo<'m>, batch: &mut Batch, number: u32) {
        let write = &mut self.tasks[number];
        while !write.failed && (write.run.len > 0 || write.next < write.slots.len()) {
            if write.run.len == 0 {
                write.run.offset = write.slots[write.next].address.0;
                while let Some(slot) = write.slots.get(write.next)
                    && slot.address.0 == write.run.offset + write.run.len
                {
                    write.run.len += PAGE as u64;
                    write.next += 1;
                }
            }
            let job = number | WRITE_JOB;
            match heap.start(
                batch,
                Op::Write,
                &mut write.run,
                &mut write.data,
                job,
                &mut write.jobs,
            ) {
                Progress::Started => {}
                Progress::Blocked => {
                    self.stalled = Some(number);
                    return;
                }
                Progress::Failed => write.failed = true,
            }
        }
        if write.jobs == 0 {
            self.landed.push_back(number);
        }
    }

    #[inline]
    pub fn resume(&mut self, heap: &mut HeapIo<'m>) {
        if let Some(number) = self.stalled.take() {
            self.advance(heap, &mut Batch::default(), number);
        }
    }

    #[inline]
    pub fn job_ended(&mut self, job: u32, succeeded: bool) {
        let number = job & !WRITE_JOB;
        let write = &mut self.tasks[number];
        write.jobs -= 1;
        write.failed |= !succeeded;
        if write.jobs == 0 && self.stalled != Some(number) {
            self.landed.push_back(number);
        }
    }

    /// Enters the writes that have landed in the table, and reports them. False if there are none.
    #[inline]
    pub fn finish(&mut self, ended: &mut impl FnMut(u32, bool)) -> bool {
        let table = &self.store.table;
        let mut any = false;
        while let Some(&number) = self.landed.front() {
            let write = &mut self.tasks[number];
            let pages = write.first_page..write.first_page + write.slots.len() as u32;
            if !write.failed && !table.admits(&pages) {
                break;
            }
            let request = write.request;
            let succeeded = !write.failed;
            if succeeded {
                for (page, slot) in pages.zip(write.slots.drain(..)) {
                    let new = Entry::Landed(slot);
                    self.changes.note(page, table.swap(page, new), new);
                }
            } else {
                self.in_hand.append(&mut write.slots);
                self.store.space.notice_losses();
                self.give_back();
            }
            ended(request, succeeded);
            self.landed.pop_front();
            self.tasks.end(number);
            any = true;
        }
        if let Some((write, request)) = &self.with_keeper
            && let Some(&succeeded) = write.succeeded.get()
        {
            ended(*request, succeeded);
            self.with_keeper = None;
            any = true;
        }
        if self.changes.len() >= GATHERED {
            self.hand_in();
        }
        any
    }

    /// Makes the first of `pages` zeros, as far as they share a leaf.
    pub fn discard(&mut self, pages: Span<PageNumber>) -> Step {
        let table = &self.store.table;
        let pages = pages.start..pages.end.min((pages.start + 1).next_multiple_of(LEAF_PAGES));
        let len = pages.len() * PAGE;
        if table.has_leaf(pages.start) {
            if !table.admits(&pages) {
                return Step::Busy;
            }
            for page in pages.filter(|&page| table.get(page) != Entry::Zeros) {
                self.changes.note(page, table.swap(page, Entry::Zeros), Entry::Zeros);
            }
        }
        Step::Done(len)
    }

    /// Whether it has had to wait for the compressors or the keeper since the last call.
    #[inline]
    pub fn has_waited(&mut self) -> bool {
        std::mem::take(&mut self.lacks_slots) || self.with_keeper.is_some()
    }

    /// Tells the compressors what this queue has changed.
    pub fn hand_in(&mut self) {
        if !self.changes.is_empty() {
            let landed = self.changes.landed();
            self.store.backlog.hand_in(&mut self.changes);
            self.store.lent.fetch_sub(landed, SeqCst);
        }
    }

    /// Frees the slots that were taken ahead.
    pub fn give_back(&mut self) {
        if !self.in_hand.is_empty() {
            self.store.space.free(&self.in_hand);
            self.store.lent.fetch_sub(self.in_hand.len(), SeqCst);
            self.in_hand.clear();
        }
    }

    /// Drops the writes that have not been reported. No job may be running. One that the keeper
    /// has cannot be taken back, so it is returned.
    pub fn abandon(&mut self) -> Option<Arc<TightWrite>> {
        for write in self.tasks.iter_mut() {
            self.in_hand.append(&mut write.slots);
        }
        self.hand_in();
        self.give_back();
        self.with_keeper.take().map(|(write, _)| write)
    }
}
