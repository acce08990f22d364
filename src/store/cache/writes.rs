//! Whether a copy of a page is still what the file holds.
//!
//! A read from the file notes the *time* before it begins, and a write the time at its end. Either
//! may enter its bytes in the cache only if no write to the page has been running since. Pages
//! share a fixed number of counters, so a write to another page now and then costs a fill.

use std::ops::Range;

use crate::store::paged::entry::PageNumber;

/// Far more than the pages that can be waiting to be entered.
const COUNTERS: u32 = 1 << 15;

#[derive(Clone, Copy, Default)]
struct Counter {
    running: u32,
    /// Two writes have run at once, and only the file knows which came last.
    have_overlapped: bool,
    ended_at: u64,
}

/// Empty until the first write.
#[derive(Default)]
pub struct WriteCounters {
    counters: Vec<Counter>,
    pub now: u64,
}

fn indexes(pages: Range<PageNumber>) -> impl Iterator<Item = usize> {
    pages.take(COUNTERS as usize).map(|page| (page % COUNTERS) as usize)
}

impl WriteCounters {
    pub fn begin(&mut self, pages: Range<PageNumber>) {
        self.counters.resize(COUNTERS as usize, Counter::default());
        for index in indexes(pages) {
            let counter = &mut self.counters[index];
            counter.have_overlapped |= counter.running > 0;
            counter.running += 1;
        }
    }

    /// Returns the time of the written bytes.
    pub fn end(&mut self, pages: Range<PageNumber>) -> u64 {
        let time = self.now + 1;
        self.now += 2;
        for index in indexes(pages) {
            let counter = &mut self.counters[index];
            counter.ended_at = if counter.have_overlapped { self.now } else { time };
            counter.running -= 1;
            counter.have_overlapped &= counter.running > 0;
        }
        time
    }

    /// Whether bytes that the file held at `time` are there still.
    pub fn is_current(&self, page: PageNumber, time: u64) -> bool {
        let counter = self.counters.get((page % COUNTERS) as usize);
        counter.is_none_or(|it| it.running == 0 && it.ended_at <= time)
    }
}

#[test]
fn only_bytes_that_no_write_has_crossed_are_current() {
    let mut writes = WriteCounters::default();
    let before = writes.now;
    writes.begin(0..2);
    let during = writes.now;
    assert!(!writes.is_current(0, before) && writes.is_current(2, before));
    writes.begin(1..3);
    let (first, second) = (writes.end(0..2), writes.end(1..3));
    assert!(writes.is_current(0, first) && writes.is_current(2, second));
    assert!(!writes.is_current(1, first) && !writes.is_current(1, second));
    assert!(!writes.is_current(0, during) && writes.is_current(1, writes.now));
}
