//! A device queue's staging buffer, used as a ring.
//!
//! A guest's pages are in no cache, so the CPU's copies are gathered and done a batch at a time.
//! Each copy can then prefetch the next one's source while it runs.

use std::collections::VecDeque;

use super::data::Data;
use super::guest::Segment;
use crate::device::{ALIGNMENT, Op, Place, Staging};
use crate::sys::cache::{self, CpuCopy, Locality};

/// Short enough that the CPU's copy overlaps the device's.
const MAX_PART: usize = 128 << 10;
/// Bounds the memory that tiny segments can take.
const MAX_SEGMENTS: usize = 4096;

/// The room that one job has taken.
pub struct Part {
    pub place: Place,
    pub len: usize,
    /// For a read, how many segments receive its data.
    pub receivers: u32,
}

pub struct StagingRing<'m> {
    buffer: Staging,
    /// The bytes ever taken, and ever given back, since the ring was last empty.
    taken: usize,
    given_back: usize,
    /// The copies that must fill the parts of writes before those are submitted.
    unfilled: Vec<CpuCopy>,
    /// Where the data of reads goes, the oldest first.
    receivers: VecDeque<Segment<'m>>,
}

impl<'m> StagingRing<'m> {
    /// With no buffer, nothing may be taken.
    pub fn new(buffer: Option<Staging>) -> Self {
        let buffer = buffer.unwrap_or(Staging { cpu: 0, place: Place::default(), len: 0 });
        Self { buffer, taken: 0, given_back: 0, unfilled: Vec::new(), receivers: VecDeque::new() }
    }

    /// Makes room for this many jobs of one segment each.
    pub fn preallocate(&mut self, jobs: usize) {
        self.unfilled.reserve(jobs);
        self.receivers.reserve(jobs);
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.receivers.len() + self.unfilled.len() < MAX_SEGMENTS
    }

    /// Takes room for up to `len` bytes of `data`, and uses those up. `None` if there is no room.
    #[inline]
    pub fn take(&mut self, op: Op, len: usize, data: &mut Data<'m>) -> Option<Part> {
        let offset = self.taken % self.buffer.len;
        let len = len.min(MAX_PART).min(self.buffer.len - offset);
        if len > self.buffer.len - (self.taken - self.given_back) {
            return None;
        }
        debug_assert!(len.is_multiple_of(ALIGNMENT) && len <= data.len());
        self.taken += len;
        let mut receivers = 0;
        data.consume(len, |segment, within| {
            if op == Op::Read {
                self.receivers.push_back(segment);
                receivers += 1;
            } else {
                let to = (self.buffer.cpu + offset + within) as *mut u8;
                self.unfilled.push(CpuCopy { from: segment.as_ptr(), to, len: segment.len() });
            }
        });
        Some(Part { place: self.buffer.place.at(offset), len, receivers })
    }

    /// Copies in the data of every write that has taken room.
    #[inline]
    pub fn fill(&mut self) {
        if !self.unfilled.is_empty() {
            // SAFETY: each copy is from a segment that lives for `'m` to room that its job has.
            unsafe { cache::copy_all(&self.unfilled, Locality::Cached) };
            self.unfilled.clear();
        }
    }

    /// Ends the oldest part, whose job has succeeded. Its data reaches its receivers by the copies
    /// added to `copies`, which must be done before more room is taken.
    #[inline(always)]
    pub fn give_back(&mut self, len: usize, receivers: u32, copies: &mut Vec<CpuCopy>) {
        let mut from = (self.buffer.cpu + self.given_back % self.buffer.len) as *const u8;
        for segment in self.receivers.drain(..receivers as usize) {
            copies.push(CpuCopy { from, to: segment.as_ptr(), len: segment.len() });
            from = from.wrapping_add(segment.len());
        }
        self.given_back += len;
    }

    /// No job is left. Starting over keeps a light load within a few cached pages.
    #[inline]
    pub fn reset(&mut self) {
        self.taken = 0;
        self.given_back = 0;
        self.unfilled.clear();
        self.receivers.clear();
    }
}
