//! Tracking the blocks that the destination may lack, in a memory file that outlives the process.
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

use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use anyhow::{Context, Result};

use super::throttle::Throttle;
use crate::disk::{Disk, WriteObserver};
use crate::records::{RecordStore, Records};
use crate::store::Range;
use crate::sys::mapping::Mapping;
use crate::sys::{memory_file, now_ns};

/// What one mark stands for.
pub const BLOCK: u64 = 4096;
/// What one word of the bitmap stands for.
pub const GROUP: u64 = 64 * BLOCK;
/// How many groups may be in flight at once.
const LOG_ENTRIES: u64 = 1 << 15;
/// The record that holds the memory file. Its value is the file's `LAYOUT`.
const RECORD: &str = "written";

// The file, in words of 64 bits. It has room for the largest disk, since a disk can grow, and takes
// memory only where it is used. A change needs a new `LAYOUT`.
const LAYOUT: u32 = 1;
const MAX_GROUPS: u64 = (4 << 40) / GROUP;
const MIRROR_ID: u64 = 0;
/// How many groups have ever been taken, and how many of those confirmed.
const TAKEN: u64 = 1;
const CONFIRMED: u64 = 2;
const FINISHED_COMMAND: u64 = 3;
/// A ring of each taken group's number and marks.
const LOG: u64 = 512;
const SUMMARY: u64 = LOG + 2 * LOG_ENTRIES;
const BITMAP: u64 = SUMMARY + MAX_GROUPS / 64;
const FILE_LEN: u64 = 8 * (BITMAP + MAX_GROUPS);

/// Marks what a guest's queues write, and throttles them. A disk gets one at its first mirror.
pub struct Tracker {
    pub dirty: DirtyMap,
    pub throttle: Throttle,
    is_on: AtomicBool,
}

impl Tracker {
    pub fn create(disk: &Disk, record_store: &RecordStore) -> Result<Arc<Self>> {
        let dirty = DirtyMap::create().context("cannot make the map of written blocks")?;
        record_store.put(RECORD, &LAYOUT, Some(dirty.file.as_fd()))?;
        Self::attach(disk, dirty)
    }

    /// Takes over from an earlier process. This must come before any queue runs.
    pub fn resume(disk: &Disk, records: &mut Records) -> Result<Option<Arc<Self>>> {
        // Without the marks, the next mirror copies the whole disk.
        let Some((LAYOUT, Some(file))) = records.take(RECORD)? else { return Ok(None) };
        let dirty = DirtyMap::open(file, disk.store.size());
        Self::attach(disk, dirty.context("cannot read the map of written blocks")?).map(Some)
    }

    fn attach(disk: &Disk, dirty: DirtyMap) -> Result<Arc<Self>> {
        let is_on = AtomicBool::new(dirty.mirror_id().is_some());
        let tracker = Arc::new(Self { dirty, throttle: Throttle::default(), is_on });
        disk.observe_writes(tracker.clone()).map(|()| tracker)
    }

    /// Begins a mirror to a destination that has nothing of a disk of this `size`.
    pub fn start(&self, mirror_id: u64, size: u64) {
        self.dirty.set_mirror_id(None);
        // A write that does not see this has ended before it, so the first copy has that write.
        self.is_on.store(true, SeqCst);
        self.dirty.mark_all(size);
        self.dirty.set_mirror_id(Some(mirror_id));
    }

    /// Forgets the mirror and gives the memory back, so that the guest's writes cost nothing again.
    pub fn stop(&self) {
        let dirty = &self.dirty;
        dirty.set_mirror_id(None);
        self.is_on.store(false, SeqCst);
        dirty.word(CONFIRMED).store(dirty.word(TAKEN).load(SeqCst), SeqCst);
        // Marks that stay would only be sent once more than they had to be.
        if memory_file::punch_hole(&dirty.file, 8 * LOG, FILE_LEN - 8 * LOG).is_ok() {
            dirty.marked.store(0, Relaxed);
        }
    }
}

impl WriteObserver for Tracker {
    fn written(&self, range: Range) {
        let added = if self.is_on.load(Relaxed) { self.dirty.mark(range) } else { 0 };
        if added > 0 {
            self.throttle.charge(added, self.dirty.marked_bytes(), now_ns());
        }
    }

    fn delay(&self, now: u64) -> u64 {
        self.throttle.delay(self.dirty.marked_bytes(), now)
    }
}

/// The marks of 64 neighbouring blocks.
#[derive(Clone, Copy)]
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

pub struct DirtyMap {
    file: OwnedFd,
    mapping: Mapping,
    /// The bytes that are marked. A mark is counted a moment after it is set, so this can dip below
    /// zero, and it is exact only while no queue runs.
    marked: AtomicI64,
}

impl DirtyMap {
    fn create() -> Result<Self> {
        Self::open(memory_file::create("vram-written", FILE_LEN)?.into(), 0)
    }

    /// Maps a file that is new, or that an ended process has left for a disk of this `size`.
    fn open(file: OwnedFd, size: u64) -> Result<Self> {
        // All of the file would count against the limit on locked memory, however little is used.
        let mapping = Mapping::foreign(&file, 0, FILE_LEN as usize)?;
        let dirty = Self { file, mapping, marked: AtomicI64::new(0) };
        if dirty.mirror_id().is_some() {
            // A kill may have come between a change to the bitmap and the change to its summary.
            for number in 0..size.div_ceil(GROUP) {
                let group = Group { number, marks: dirty.word(BITMAP + number).load(SeqCst) };
                if group.marks != 0 {
                    dirty.marked.fetch_add(group.bytes() as i64, Relaxed);
                    dirty.summarise(number);
                }
            }
        }
        Ok(dirty)
    }

    #[inline]
    fn word(&self, index: u64) -> &AtomicU64 {
        &self.mapping.words()[index as usize]
    }

    /// The id of the mirror whose destination has every block that is neither marked nor logged.
    pub fn mirror_id(&self) -> Option<u64> {
        Some(self.word(MIRROR_ID).load(SeqCst)).filter(|&number| number != 0)
    }

    pub fn set_mirror_id(&self, id: Option<u64>) {
        self.word(MIRROR_ID).store(id.unwrap_or(0), SeqCst);
    }

    /// The id of the last `mirror` command whose destination confirmed everything.
    pub fn finished_command(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.word(FINISHED_COMMAND).load(SeqCst))
    }

    pub fn set_finished_command(&self, id: NonZeroU64) {
        self.word(FINISHED_COMMAND).store(id.get(), SeqCst);
    }

    #[inline]
    pub fn marked_bytes(&self) -> u64 {
        self.marked.load(Relaxed).max(0) as u64
    }

    /// Marks every block that `range` touches, and returns the bytes of those that were not marked.
    #[inline]
    fn mark(&self, range: Range) -> u64 {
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

    /// Marks a whole disk of this `size`, whatever a kill, or a queue that raced with `stop`, has
    /// left in the bitmap without a summary or a count.
    fn mark_all(&self, size: u64) {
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
                let found = from + u64::from(ahead.trailing_zeros());
                return groups.contains(&found).then_some(found);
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
    pub fn mark_unconfirmed(&self) {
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
    use std::collections::{BTreeSet, VecDeque};

    use super::*;

    const SIZE: u64 = 200 * GROUP + 512;
    const GROUPS: std::ops::Range<u64> = 0..SIZE.div_ceil(GROUP);

    fn blocks_of(range: Range) -> std::ops::Range<u64> {
        range.offset / BLOCK..(range.offset + range.len).div_ceil(BLOCK)
    }

    fn take_blocks(dirty: &DirtyMap, from: u64) -> Option<Vec<u64>> {
        let ranges = dirty.take(from..GROUPS.end)?.ranges(SIZE);
        Some(ranges.inspect(|it| assert!(it.offset + it.len <= SIZE)).flat_map(blocks_of).collect())
    }

    #[test]
    fn a_new_process_finds_exactly_what_was_marked_and_not_confirmed() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let dirty = DirtyMap::create().unwrap();
            dirty.set_mirror_id(Some(1));
            let mut marked = BTreeSet::new();
            let mut in_flight = VecDeque::new();
            for _ in 0..100 {
                let offset = rng.u64(..SIZE / 512) * 512;
                let range = Range { offset, len: (512 << rng.u32(..12)).min(SIZE - offset) };
                let new = blocks_of(range).filter(|&block| marked.insert(block)).count();
                assert_eq!(dirty.mark(range), new as u64 * BLOCK);
                if let Some(blocks) = take_blocks(&dirty, rng.u64(GROUPS)) {
                    assert!(blocks.iter().all(|block| marked.remove(block)));
                    in_flight.push_back(blocks);
                }
                if rng.bool() && in_flight.pop_front().is_some() {
                    dirty.confirm(1);
                }
            }
            marked.extend(in_flight.into_iter().flatten());
            // As if the process had been killed just after clearing the summary.
            dirty.word(SUMMARY).store(0, SeqCst);
            let next = DirtyMap::open(dirty.file, SIZE).unwrap();
            next.mark_unconfirmed();
            assert_eq!(next.marked_bytes(), marked.len() as u64 * BLOCK);
            let found = std::iter::from_fn(|| take_blocks(&next, 0)).flatten();
            assert!(found.eq(marked), "seed {seed}");
        }
    }

    #[test]
    fn marks_from_before_a_mirror_do_not_upset_its_count() {
        let dirty = DirtyMap::create().unwrap();
        dirty.mark(Range { offset: 0, len: 3 * GROUP });
        let next = DirtyMap::open(dirty.file, SIZE).unwrap();
        next.mark_all(SIZE);
        let blocks = std::iter::from_fn(|| take_blocks(&next, 0)).flatten();
        assert!(blocks.eq(0..SIZE.div_ceil(BLOCK)));
        assert_eq!(next.marked.load(Relaxed), 0);
    }

    #[test]
    fn a_copy_that_races_with_writers_ends_up_equal() {
        let dirty = DirtyMap::create().unwrap();
        let disk: Vec<_> = (0..128).map(|_| AtomicU64::new(0)).collect();
        let mut copy = vec![0; disk.len()];
        let mut copy_marked = || {
            while let Some(blocks) = take_blocks(&dirty, 0) {
                for block in blocks {
                    copy[block as usize] = disk[block as usize].load(Relaxed);
                }
                dirty.confirm(1);
            }
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let mut rng = fastrand::Rng::with_seed(1);
                for value in 1..200_000 {
                    let block = rng.u64(..128);
                    disk[block as usize].store(value, Relaxed);
                    dirty.mark(Range { offset: block * BLOCK, len: BLOCK });
                }
            });
            while !writer.is_finished() {
                copy_marked();
            }
        });
        copy_marked();
        assert!(disk.iter().map(|value| value.load(Relaxed)).eq(copy));
        assert_eq!(dirty.marked.load(Relaxed), 0);
    }
}
