//! Which pages leave a full cache. The method is S3-FIFO's, so that one long scan flushes nothing.
//!
//! A new page is *on probation*. If it is used again before its turn to leave, it is *protected*,
//! and protected pages leave only while they are nine tenths of the cache. A page that comes back
//! soon after it has left is protected at once, which lets a new working set replace an old one.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use vm_memory::VolatileMemory;

use crate::store::paged::entry::PageNumber;
use crate::sys::mapping::Mapping;

/// Set in the state of a page that is in a list. The other bits then count its uses, up to two.
/// Otherwise they are the generation in which it has left, or 0.
const LISTED: u8 = 0x80;
const USED_ONCE: u8 = LISTED | 1;
const USED_AGAIN: u8 = LISTED | 2;
/// In so many generations, as many pages leave as the cache holds.
const RECENT_GENERATIONS: u8 = 8;
const GENERATIONS: u8 = 127;

/// A byte for each page of the file. Only those near pages that were cached take memory.
pub struct PageStates(Mapping);

impl PageStates {
    pub fn new(pages: usize) -> io::Result<Self> {
        Mapping::anonymous(pages).map(Self)
    }

    #[inline]
    fn with<T: Default>(&self, page: PageNumber, work: impl FnOnce(&AtomicU8) -> T) -> T {
        self.0.bytes().get_atomic_ref(page as usize).map(work).unwrap_or_default()
    }

    fn get(&self, page: PageNumber) -> u8 {
        self.with(page, |state| state.load(Relaxed))
    }

    fn set(&self, page: PageNumber, new: u8) {
        self.with(page, |state| state.store(new, Relaxed));
    }

    /// A hot page's byte is only read, so all queues can share its cache line.
    #[inline]
    pub fn note_hit(&self, page: PageNumber) {
        let count = |old| (LISTED..USED_AGAIN).contains(&old).then(|| old + 1);
        self.with(page, |state| state.fetch_update(Relaxed, Relaxed, count).is_ok());
    }
}

/// A page stays listed when a write or a lost piece takes it out of the cache.
pub struct Eviction<'a> {
    states: &'a PageStates,
    on_probation: VecDeque<PageNumber>,
    protected: VecDeque<PageNumber>,
    /// From 1 to [`GENERATIONS`], and round again.
    generation: u8,
    left_in_generation: usize,
}

impl<'a> Eviction<'a> {
    pub fn new(states: &'a PageStates) -> Self {
        let (on_probation, protected) = Default::default();
        Self { states, on_probation, protected, generation: 1, left_in_generation: 0 }
    }

    pub fn listed(&self) -> usize {
        self.on_probation.len() + self.protected.len()
    }

    /// Lists a page that has entered the cache, either for a request or along with one.
    pub fn admit(&mut self, page: PageNumber, was_requested: bool) {
        let state = self.states.get(page);
        if state & LISTED != 0 {
            return;
        }
        let age = (self.generation + GENERATIONS - state) % GENERATIONS;
        let has_come_back = was_requested && state != 0 && age < RECENT_GENERATIONS;
        let list = if has_come_back { &mut self.protected } else { &mut self.on_probation };
        list.push_back(page);
        self.states.set(page, if was_requested { USED_ONCE } else { LISTED });
    }

    /// Takes the page that is to leave next off the lists.
    pub fn next_victim(&mut self) -> Option<PageNumber> {
        loop {
            let is_on_probation = self.on_probation.len() * 10 > self.listed();
            let list = if is_on_probation { &mut self.on_probation } else { &mut self.protected };
            let page = list.pop_front()?;
            if self.states.get(page) == USED_AGAIN {
                self.states.set(page, USED_ONCE);
                self.protected.push_back(page);
                continue;
            }
            self.states.set(page, if is_on_probation { self.generation } else { 0 });
            self.left_in_generation += 1;
            if self.left_in_generation * usize::from(RECENT_GENERATIONS) > self.listed() {
                self.generation = self.generation % GENERATIONS + 1;
                self.left_in_generation = 0;
            }
            return Some(page);
        }
    }
}

#[test]
fn a_scan_spares_the_hot_pages_and_a_new_working_set_replaces_them() {
    let states = PageStates::new(1 << 20).unwrap();
    let mut eviction = Eviction::new(&states);
    let mut hits_of = |pages: std::ops::Range<PageNumber>| {
        let is_hit = |&page: &PageNumber| {
            let is_cached = states.get(page) & LISTED != 0;
            if is_cached {
                states.note_hit(page)
            } else {
                eviction.admit(page, true)
            }
            if eviction.listed() > 1000 {
                eviction.next_victim();
            }
            is_cached
        };
        pages.filter(is_hit).count()
    };
    assert_eq!([hits_of(0..800), hits_of(0..800)], [0, 800]);
    assert_eq!([hits_of(10_000..100_000), hits_of(0..800)], [0, 800]);
    assert_eq!((0..5).map(|_| hits_of(200_000..200_700)).last(), Some(700));
}
