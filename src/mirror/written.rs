//! The blocks that the destination may lack, in a memory file that outlives the process.
//!
//! A block is either *marked* in a bitmap, or in the *log* of what was taken from the bitmap and
//! has not been confirmed. It enters the log before its mark is cleared, so a kill at any
//! instruction leaves it in at least one of them. It is read from the disk only after that, and a
//! queue marks it only after its write has ended. So a write that the read has missed leaves a mark
//! behind.
//!
//! A summary with one bit for each 64 marks finds them without a walk through the whole bitmap.
//!
//! Any thread may mark. Everything else is for the one thread that sends.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU64};

use rustix::fs::{FallocateFlags, MemfdFlags};

use crate::store::Range;
use crate::sys::mapping::Mapping;

/// What one mark stands for.
pub const BLOCK: u64 = 4096;
/// What one word of the bitmap stands for.
pub const GROUP: u64 = 64 * BLOCK;
/// How many groups may be on their way at once.
pub const LOG_ENTRIES: u64 = 1 << 15;

// The file, in words of 64 bits. It has room for the largest disk, since a disk can grow, and takes
// memory only where it is used. A change needs a new `LAYOUT`.
pub const LAYOUT: u32 = 1;
const MOST_GROUPS: u64 = (4 << 40) / GROUP;
const TRANSFER: u64 = 0;
/// How many groups have ever been taken, and how many of those confirmed.
const TAKEN: u64 = 1;
const CONFIRMED: u64 = 2;
const FINISHED_RUN: u64 = 3;
/// A ring of each taken group's number and marks.
const LOG: u64 = 512;
const SUMMARY: u64 = LOG + 2 * LOG_ENTRIES;
const BITMAP: u64 = SUMMARY + MOST_GROUPS / 64;
const FILE_LEN: u64 = 8 * (BITMAP + MOST_GROUPS);

/// The marks of 64 neighbouring blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub number: u64,
    marks: u64,
}

impl Group {
    pub fn bytes(self) -> u64 {
        u64::from(self.marks.count_ones()) * BLOCK
    }

    /// The marked stretches, in order, on a disk of this `size`.
    pub fn ranges(self, size: u64) -> impl Iterator<Item = Range> {
        let mut marks = self.marks;
        std::iter::from_fn(move || {
            if marks == 0 {
                return None;
            }
            let first = u64::from(marks.trailing_zeros());
            let count = u64::from((marks >> first).trailing_ones());
            marks &= !bits(first, first + count - 1);
            let offset = self.number * GROUP + first * BLOCK;
            Some(Range { offset, len: (count * BLOCK).min(size.saturating_sub(offset)) })
        })
    }
}

/// A word with the bits from `first` to `last`.
fn bits(first: u64, last: u64) -> u64 {
    (u64::MAX << first) & (u64::MAX >> (63 - last))
}

pub struct Written {
    file: OwnedFd,
    mapping: Mapping,
    /// The bytes that are marked. A mark is counted a moment after it is set, so this can dip below
    /// zero, and it is exact only while no queue runs.
    marked: AtomicI64,
}

impl Written {
    pub fn create() -> io::Result<Self> {
        let file = rustix::fs::memfd_create("vram-written", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, FILE_LEN)?;
        Self::map(file)
    }

    fn map(file: OwnedFd) -> io::Result<Self> {
        // Its length would count against the limit on locked memory, however little is in use.
        let mapping = Mapping::foreign(&file, 0, FILE_LEN as usize)?;
        Ok(Self { file, mapping, marked: AtomicI64::new(0) })
    }

    /// Takes over the file of a process that has ended, for a disk of this `size`.
    pub fn recover(file: OwnedFd, size: u64) -> io::Result<Self> {
        let written = Self::map(file)?;
        if written.transfer().is_none() {
            return Ok(written);
        }
        // A kill may have come between a change to the bitmap and that to its summary.
        for number in 0..size.div_ceil(GROUP) {
            let group = Group { number, marks: written.word(BITMAP + number).load(SeqCst) };
            if group.marks != 0 {
                written.marked.fetch_add(group.bytes() as i64, Relaxed);
                written.summarise(number);
            }
        }
        Ok(written)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    fn word(&self, index: u64) -> &AtomicU64 {
        &self.mapping.words()[index as usize]
    }

    /// The transfer whose destination lacks nothing but what is noted here.
    pub fn transfer(&self) -> Option<u64> {
        Some(self.word(TRANSFER).load(SeqCst)).filter(|&number| number != 0)
    }

    pub fn set_transfer(&self, transfer: Option<u64>) {
        self.word(TRANSFER).store(transfer.unwrap_or(0), SeqCst);
    }

    /// The number by which a client knows the last mirror whose destination confirmed everything.
    pub fn finished_run(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.word(FINISHED_RUN).load(SeqCst))
    }

    pub fn set_finished_run(&self, run: NonZeroU64) {
        self.word(FINISHED_RUN).store(run.get(), SeqCst);
    }

    /// Forgets the transfer and its blocks, and gives the memory back.
    pub fn clear(&self) {
        self.set_transfer(None);
        self.word(CONFIRMED).store(self.word(TAKEN).load(SeqCst), SeqCst);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Marks that stay would only be sent once more than they had to be.
        if rustix::fs::fallocate(&self.file, punch, 8 * LOG, FILE_LEN - 8 * LOG).is_ok() {
            self.marked.store(0, Relaxed);
        }
    }

    #[inline]
    pub fn marked_bytes(&self) -> u64 {
        self.marked.load(Relaxed).max(0) as u64
    }

    /// Marks every block that `range` touches, and returns the bytes of those that were not marked.
    #[inline]
    pub fn mark(&self, range: Range) -> u64 {
        if range.len == 0 {
            return 0;
        }
        let first = range.offset / BLOCK;
        let last = (range.offset + range.len - 1) / BLOCK;
        let mark_in = |number: u64| {
            let start = number * 64;
            let marks = bits(first.saturating_sub(start), (last - start).min(63));
            self.mark_group(Group { number, marks })
        };
        (first / 64..=last / 64).map(mark_in).sum()
    }

    /// Marks a whole disk of this `size`, whatever a kill, or a queue that raced with `clear`, has
    /// left in the bitmap without a summary or a count.
    pub fn mark_all(&self, size: u64) {
        self.mark(Range { offset: 0, len: size });
        for number in 0..size.div_ceil(GROUP) {
            self.summarise(number);
        }
        self.marked.store(size.next_multiple_of(BLOCK) as i64, Relaxed);
    }

    #[inline]
    fn mark_group(&self, group: Group) -> u64 {
        // Marks that are there already are set again, since that is what orders the guest's write
        // before the read of whoever clears them.
        let old = self.word(BITMAP + group.number).fetch_or(group.marks, SeqCst);
        if old == 0 {
            self.summarise(group.number);
        }
        let new = Group { marks: group.marks & !old, ..group }.bytes();
        if new > 0 {
            self.marked.fetch_add(new as i64, Relaxed);
        }
        new
    }

    fn summarise(&self, number: u64) {
        self.word(SUMMARY + number / 64).fetch_or(1 << (number % 64), SeqCst);
    }

    /// The first of `groups` that the summary has.
    fn find(&self, groups: std::ops::Range<u64>) -> Option<u64> {
        let mut from = groups.start;
        while from < groups.end {
            let ahead = self.word(SUMMARY + from / 64).load(SeqCst) >> (from % 64);
            if ahead != 0 {
                return Some(from + u64::from(ahead.trailing_zeros()))
                    .filter(|&it| it < groups.end);
            }
            from = (from + 1).next_multiple_of(64);
        }
        None
    }

    /// How many more groups may be taken before some are confirmed.
    pub fn room(&self) -> u64 {
        LOG_ENTRIES - (self.word(TAKEN).load(SeqCst) - self.word(CONFIRMED).load(SeqCst))
    }

    /// Moves the first of `groups` that has marks into the log, which must have room.
    pub fn take(&self, mut groups: std::ops::Range<u64>) -> Option<Group> {
        loop {
            let number = self.find(groups.clone())?;
            groups.start = number + 1;
            self.word(SUMMARY + number / 64).fetch_and(!(1 << (number % 64)), SeqCst);
            let group = Group { number, marks: self.word(BITMAP + number).load(SeqCst) };
            if group.marks == 0 {
                continue;
            }
            let taken = self.word(TAKEN).load(SeqCst);
            let entry = LOG + 2 * (taken % LOG_ENTRIES);
            self.word(entry).store(number, SeqCst);
            self.word(entry + 1).store(group.marks, SeqCst);
            self.word(TAKEN).store(taken + 1, SeqCst);
            let old = self.word(BITMAP + number).fetch_and(!group.marks, SeqCst);
            if old != group.marks {
                // A queue has added marks meanwhile, and has left the summary alone.
                self.summarise(number);
            }
            self.marked.fetch_sub(group.bytes() as i64, Relaxed);
            return Some(group);
        }
    }

    /// The destination has the oldest `count` groups of the log.
    pub fn confirm(&self, count: u64) {
        self.word(CONFIRMED).fetch_add(count, SeqCst);
    }

    /// Marks again all that is in the log, once its stream has ended.
    pub fn put_back_unconfirmed(&self) {
        let taken = self.word(TAKEN).load(SeqCst);
        for position in self.word(CONFIRMED).load(SeqCst)..taken {
            let entry = LOG + 2 * (position % LOG_ENTRIES);
            let number = self.word(entry).load(SeqCst);
            self.mark_group(Group { number, marks: self.word(entry + 1).load(SeqCst) });
        }
        self.word(CONFIRMED).store(taken, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::atomic::AtomicBool;

    use super::*;

    const SIZE: u64 = 200 * GROUP + 512;
    const GROUPS: std::ops::Range<u64> = 0..SIZE.div_ceil(GROUP);

    fn blocks_of(range: Range) -> std::ops::Range<u64> {
        range.offset / BLOCK..(range.offset + range.len).div_ceil(BLOCK)
    }

    fn take_blocks(written: &Written, from: u64) -> Option<Vec<u64>> {
        let ranges = written.take(from..GROUPS.end)?.ranges(SIZE);
        Some(ranges.inspect(|it| assert!(it.offset + it.len <= SIZE)).flat_map(blocks_of).collect())
    }

    #[test]
    fn a_new_process_finds_exactly_what_was_marked_and_not_confirmed() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let written = Written::create().unwrap();
            written.set_transfer(Some(1));
            let mut marked = BTreeSet::new();
            let mut on_the_way = std::collections::VecDeque::new();
            for _ in 0..100 {
                let offset = rng.u64(..SIZE / 512) * 512;
                let range = Range { offset, len: (512 << rng.u32(..12)).min(SIZE - offset) };
                let new = blocks_of(range).filter(|&block| marked.insert(block)).count();
                assert_eq!(written.mark(range), new as u64 * BLOCK);
                if let Some(blocks) = take_blocks(&written, rng.u64(GROUPS)) {
                    assert!(blocks.iter().all(|block| marked.remove(block)));
                    on_the_way.push_back(blocks);
                }
                if rng.bool() && on_the_way.pop_front().is_some() {
                    written.confirm(1);
                }
            }
            marked.extend(on_the_way.into_iter().flatten());
            // As if the process had been killed just after clearing the summary.
            written.word(SUMMARY).store(0, SeqCst);
            let next = Written::recover(written.file, SIZE).unwrap();
            next.put_back_unconfirmed();
            assert_eq!(next.marked_bytes(), marked.len() as u64 * BLOCK);
            let found = std::iter::from_fn(|| take_blocks(&next, 0)).flatten();
            assert!(found.eq(marked), "seed {seed}");
        }
    }

    #[test]
    fn marks_from_before_a_transfer_do_not_upset_its_count() {
        let written = Written::create().unwrap();
        written.mark(Range { offset: 0, len: 3 * GROUP });
        let next = Written::recover(written.file, SIZE).unwrap();
        next.mark_all(SIZE);
        let blocks = std::iter::from_fn(|| take_blocks(&next, 0)).flatten();
        assert!(blocks.eq(0..SIZE.div_ceil(BLOCK)));
        assert_eq!(next.marked.load(Relaxed), 0);
    }

    #[test]
    fn a_copy_that_races_with_writers_ends_up_equal() {
        let written = Written::create().unwrap();
        let disk: Vec<_> = (0..128).map(|_| AtomicU64::new(0)).collect();
        let mut copy = vec![0; disk.len()];
        let mut copy_marked = || {
            while let Some(blocks) = take_blocks(&written, 0) {
                for block in blocks {
                    copy[block as usize] = disk[block as usize].load(Relaxed);
                }
                written.confirm(1);
            }
        };
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut rng = fastrand::Rng::with_seed(1);
                for value in 1..200_000 {
                    let block = rng.u64(..128);
                    disk[block as usize].store(value, Relaxed);
                    written.mark(Range { offset: block * BLOCK, len: BLOCK });
                }
                is_done.store(true, SeqCst);
            });
            while !is_done.load(SeqCst) {
                copy_marked();
            }
        });
        copy_marked();
        assert!(disk.iter().map(|value| value.load(Relaxed)).eq(copy));
        assert_eq!(written.marked.load(Relaxed), 0);
    }
}
