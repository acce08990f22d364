//! Which pages have lain unread. This is a hint, and a new process starts it afresh.
//!
//! A sweep flags each page that it passes as *idle*, and a read or a write clears the flag. A page
//! that the next sweep finds still idle is cold.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const IDLE: u64 = 1;
/// zstd has failed to shrink the page's present contents.
const TRIED: u64 = 2;
const PAGES_A_WORD: usize = 32;

/// Two bits for each page of one window of the table.
pub struct Ages(Box<[AtomicU64]>);

/// One page's bits.
#[derive(Clone, Copy)]
pub struct Age<'a> {
    word: &'a AtomicU64,
    shift: usize,
}

impl Ages {
    pub fn new(pages: usize) -> Self {
        Self((0..pages / PAGES_A_WORD).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline]
    pub fn of(&self, index: usize) -> Age<'_> {
        Age { word: &self.0[index / PAGES_A_WORD], shift: index % PAGES_A_WORD * 2 }
    }
}

impl Age<'_> {
    #[inline]
    fn has(self, bits: u64) -> bool {
        self.word.load(Relaxed) & bits << self.shift != 0
    }

    /// Looks first, since all queues read these cache lines.
    #[inline]
    fn clear(self, bits: u64) {
        if self.has(bits) {
            self.word.fetch_and(!(bits << self.shift), Relaxed);
        }
    }

    #[inline]
    pub fn note_read(self) {
        self.clear(IDLE);
    }

    #[inline]
    pub fn note_write(self) {
        self.clear(IDLE | TRIED);
    }

    /// Flags the page as idle, and says whether it was already.
    pub fn set_idle(self) -> bool {
        self.word.fetch_or(IDLE << self.shift, Relaxed) & IDLE << self.shift != 0
    }

    pub fn set_tried(self) {
        self.word.fetch_or(TRIED << self.shift, Relaxed);
    }

    pub fn was_tried(self) -> bool {
        self.has(TRIED)
    }
}
