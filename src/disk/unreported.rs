//! The writes of one queue that a mirror has yet to hear of.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::instance::Disk;
use crate::store::Range;

/// Each range comes with its request's number. They are noted whether or not the disk has an
/// observer, since one may come while they are in flight.
#[derive(Default)]
pub struct Unreported(VecDeque<(u32, Range)>);

impl Unreported {
    #[inline]
    pub fn note(&mut self, number: u32, ranges: &[Range]) {
        for &range in ranges {
            self.0.push_back((number, range));
        }
    }

    /// Reports the ranges of the requests before the one with the number `first_unfinished`.
    #[inline]
    pub fn report(&mut self, disk: &Disk, first_unfinished: u32) {
        let has_ended = |&mut (number, _): &mut (u32, Range)| {
            number.wrapping_sub(first_unfinished).cast_signed() < 0
        };
        if !self.0.front_mut().is_some_and(has_ended) {
            return;
        }
        // Either we see an observer that has just come, or its first copy sees our data.
        fence(SeqCst);
        let observer = disk.write_observer();
        while let Some((_, range)) = self.0.pop_front_if(has_ended) {
            if let Some(observer) = observer {
                observer.written(range);
            }
        }
    }
}
