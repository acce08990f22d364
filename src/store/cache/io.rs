//! One queue's I/O on a disk that has a cache.
//!
//! A read looks in the overlay of a `--base` disk, then in the cache, and then has a helper thread
//! read the file. A write goes to the overlay, or else through a helper to the backing file.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::file::{CachedFile, pages_of};
use crate::device::{Engine, Op};
use crate::store::helpers::Helpers;
use crate::store::paged::PagedIo;
use crate::store::paged::shared::Shared;
use crate::store::paged::tasks::{Task, Tasks};
use crate::store::pieces::PieceIo;
use crate::store::request::{AsyncIo, Progress, Range};
use crate::sys::sync::EventFd;
use crate::transfer::{Batch, Data, Pinner, Step};

/// The most that one helper reads or writes at once, which bounds its buffer.
const LONGEST_RUN: u64 = 1 << 20;

/// The read of consecutive pages that were in the cache. If it fails, it is done again as a miss.
#[derive(Default)]
struct Hit<'m> {
    range: Range,
    data: Data<'m>,
    /// What is still to be started of `range` and `data`.
    range_left: Range,
    data_left: Data<'m>,
}

pub struct CachedIo<'m> {
    file: &'m CachedFile,
    file_size: u64,
    overlay: Option<(&'m Shared, PagedIo<'m>)>,
    cache: PagedIo<'m>,
    helpers: Helpers<'m>,
    hits: Tasks<Hit<'m>>,
    /// The guest sends no flushes, so each write has to be durable when it ends.
    pub writes_are_durable: bool,
}

impl<'m> AsyncIo<'m> for CachedIo<'m> {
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
        while range.len > 0 {
            let mut run = Range { offset: range.offset, len: range.len.min(LONGEST_RUN) };
            if let Some((shared, overlay)) = &mut self.overlay {
                let is_absent;
                (is_absent, run.len) =
                    if op == Op::Read { shared.first_run(run) } else { (false, range.len) };
                if !is_absent {
                    let progress = overlay.start(batch, op, &mut run, data, request, jobs);
                    range.advance(Step::Done((run.offset - range.offset) as usize), jobs);
                    if progress != Progress::Started {
                        return progress;
                    }
                    continue;
                }
            }
            let step = match op {
                Op::Read => self.read(batch, run, data, request),
                Op::Write => self.write(run, data, request),
                Op::Zero => self.zero(*range, request),
            };
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        Progress::Started
    }

    #[inline(never)]
    fn reap(&mut self, more: bool, mut ended: impl FnMut(u32, bool)) -> bool {
        if let Some(number) = self.hits.stalled.take() {
            self.advance(&mut Batch::default(), number);
        }
        let mut progress =
            self.cache.reap(more, |job, succeeded| self.hits.job_ended(job, succeeded));
        let mut pages_hit = 0;
        while let Some(number) = self.hits.arrived.pop_back() {
            let Task { request, failed, work: Hit { range, .. }, .. } = self.hits[number];
            if failed {
                let data = std::mem::take(&mut self.hits[number].work.data);
                self.read_file(range, data, request);
            } else {
                pages_hit += pages_of(range).len() as u64;
                ended(request, true);
            }
            self.hits.end(number);
        }
        if pages_hit > 0 {
            self.file.hits.fetch_add(pages_hit, Relaxed);
            progress = true;
        }
        progress |= self.helpers.reap(&mut ended);
        if let Some((_, overlay)) = &mut self.overlay {
            progress |= overlay.reap(more, ended);
        }
        progress
    }
}

impl<'m> CachedIo<'m> {
    pub fn new(
        file: &'m CachedFile,
        overlay: Option<&'m Shared>,
        engine: Engine,
        pinner: Option<&'m Pinner>,
    ) -> Self {
        Self {
            file,
            file_size: file.source().size(),
            overlay: overlay.map(|shared| (shared, PagedIo::new(shared, engine, pinner))),
            cache: PagedIo::new(&file.cache().shared, engine, pinner),
            helpers: Helpers::default(),
            hits: Tasks::default(),
            writes_are_durable: false,
        }
    }

    /// Starts on the first bytes of `range`, which no overlay has.
    fn read(
        &mut self,
        batch: &mut Batch,
        mut range: Range,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        if range.offset >= self.file_size {
            data.write_zeros(range.len as usize);
            return Step::Done(range.len as usize);
        }
        range.len = range.len.min(self.file_size - range.offset);
        let cache = self.file.cache();
        let is_miss;
        (is_miss, range.len) = cache.shared.first_run(range);
        let len = range.len as usize;
        if is_miss {
            self.read_file(range, data.take_front(len), request);
            return Step::Queued(len);
        }
        if self.hits.stalled.is_some() {
            return Step::Busy;
        }
        pages_of(range).for_each(|page| cache.states.note_hit(page));
        let number = self.hits.begin(request);
        let hit = &mut self.hits[number].work;
        (hit.range, hit.range_left) = (range, range);
        data.move_front(len, &mut hit.data);
        hit.data_left.set_to_copy_of(&hit.data);
        self.advance(batch, number);
        Step::Queued(len)
    }

    /// Gives the device what is left of a hit.
    fn advance(&mut self, batch: &mut Batch, number: u32) {
        let Task { work: Hit { range_left, data_left, .. }, jobs, .. } = &mut self.hits[number];
        let progress = self.cache.start(batch, Op::Read, range_left, data_left, number, jobs);
        self.hits.note_progress(number, progress);
    }

    fn read_file(&mut self, range: Range, data: Data<'m>, request: u32) {
        let file = self.file;
        file.misses.fetch_add(pages_of(range).len() as u64, Relaxed);
        self.helpers.start(request, move |end| file.read(range, data, end));
    }

    fn write(&mut self, range: Range, data: &mut Data<'m>, request: u32) -> Step {
        let (file, is_durable) = (self.file, self.writes_are_durable);
        let data = data.take_front(range.len as usize);
        self.helpers.start(request, move |end| file.write(range, data, is_durable, end));
        Step::Queued(range.len as usize)
    }

    fn zero(&mut self, range: Range, request: u32) -> Step {
        let (file, is_durable) = (self.file, self.writes_are_durable);
        self.helpers.start(request, move |end| end.report(file.zero(range, is_durable)));
        Step::Queued(range.len as usize)
    }

    /// Returns the number of jobs that it has started for `request`.
    pub fn flush(&mut self, request: u32) -> u32 {
        if self.overlay.is_some() {
            return 0;
        }
        let file = self.file;
        self.helpers.start(request, move |end| end.report(file.flush()));
        1
    }

    /// Whether nothing is running, apart from what helpers have.
    pub fn are_devices_idle(&self) -> bool {
        self.hits.running() == 0 && self.overlay.iter().all(|(_, it)| it.are_devices_idle())
    }

    pub fn wake_by(&self, event: &Arc<EventFd>) {
        self.helpers.wake_by(event);
        self.overlay.iter().for_each(|(_, overlay)| overlay.helpers.wake_by(event));
    }

    /// Runs `pause` for the cache, while the overlay sleeps.
    pub fn pause<T>(&mut self, pause: impl FnOnce(&mut PieceIo<'m>) -> T) -> T {
        let Some((_, overlay)) = &mut self.overlay else { return self.cache.pause(pause) };
        overlay.pause(|io| io.sleep(|| self.cache.pause(pause)))
    }

    pub fn trim(&mut self) -> bool {
        let trim = |io: &mut PagedIo<'m>| io.pause(|io| io.transfers.trim());
        trim(&mut self.cache) | self.overlay.as_mut().is_some_and(|(_, overlay)| trim(overlay))
    }
}

impl Drop for CachedIo<'_> {
    /// Storage may take long, and no grace period must wait for it.
    fn drop(&mut self) {
        let mut helpers = std::mem::take(&mut self.helpers);
        self.pause(|io| io.sleep(|| helpers.finish()));
        // The overlay waits for its own helpers, which may need a grace period of the cache's.
        if let Some(overlay) = self.overlay.take() {
            self.cache.pause(|io| io.sleep(|| drop(overlay)));
        }
    }
}
