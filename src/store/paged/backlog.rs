//! What queues leave for the compressors: pages to compress, and slots to free.
//!
//! A slot is *retired* once no entry points to it, and free after the next grace period.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::entry::{Entry, PageNumber, Slot};
use super::table::PageTable;
use crate::transfer::Grace;

/// This much work is worth a launch on the GPU at once.
const WORTH_A_BATCH: usize = 2048;
/// Less is left to gather for this long.
const GATHERING: Duration = Duration::from_millis(20);
/// How often a compressor that has nothing else to do looks whether a grace period has ended.
const GRACE_POLL: Duration = Duration::from_micros(500);

/// One thread's changes to the table, which it submits from time to time.
#[derive(Default)]
pub struct Changes {
    pub uncompressed: Vec<PageNumber>,
    pub retired: Vec<Slot>,
    /// By how many the pages that are not zeros have grown.
    stored: i64,
    /// For LZ4 and for zstd: by how many the blocks have grown, and the bytes of their slots.
    blocks: [[i64; 2]; 2],
}

impl Changes {
    /// Does [`PageTable::replace`], and notes the change if there is one.
    #[inline]
    pub fn replace(&mut self, table: &PageTable, page: PageNumber, old: Entry, new: Entry) -> bool {
        let is_replaced = table.replace(page, old, new);
        if is_replaced {
            self.note(page, old, new);
        }
        is_replaced
    }

    /// Like [`Self::replace`], for a page that is `word` all over.
    pub fn set_filled(
        &mut self,
        table: &PageTable,
        page: PageNumber,
        old: Entry,
        word: u64,
    ) -> bool {
        let is_replaced = table.replace_with_filled(page, old, word);
        if is_replaced {
            self.note(page, old, Entry::filled(word));
        }
        is_replaced
    }

    #[inline]
    pub fn note(&mut self, page: PageNumber, old: Entry, new: Entry) {
        if let Some(slot) = old.slot().filter(|&slot| new.slot() != Some(slot)) {
            self.retired.push(slot);
        }
        if matches!(new, Entry::Uncompressed(_)) {
            self.uncompressed.push(page);
        }
        self.count(old, new);
    }

    /// The part of [`Self::note`] that keeps the figures for `status`.
    #[inline]
    pub fn count(&mut self, old: Entry, new: Entry) {
        for (entry, sign) in [(old, -1), (new, 1)] {
            if let Entry::Compressed { slot, is_zstd, .. } = entry {
                let [blocks, bytes] = &mut self.blocks[usize::from(is_zstd)];
                *blocks += sign;
                *bytes += sign * slot.class.len() as i64;
            }
        }
        let count = |entry| i64::from(!matches!(entry, Entry::Zeros | Entry::Absent));
        self.stored += count(new) - count(old);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.uncompressed.len() + self.retired.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0 && self.stored == 0 && self.blocks == [[0; 2]; 2]
    }
}

#[derive(Default)]
struct Lists {
    waiting: VecDeque<PageNumber>,
    /// Pages for whose blocks there was no room. They are tried again when there may be some.
    stuck: Vec<PageNumber>,
    retired: Vec<Slot>,
    /// Retired slots, each group with the epoch that all readers must reach before it is free.
    in_grace: VecDeque<(u64, Vec<Slot>)>,
    /// When the oldest of `waiting` and `retired` was submitted.
    since: Option<Instant>,
    /// The sum of all [`Changes::blocks`].
    blocks: [[i64; 2]; 2],
    stopped: bool,
}

impl Lists {
    fn work(&self) -> usize {
        self.waiting.len() + self.retired.len()
    }
}

#[derive(Default)]
pub struct Backlog {
    /// If not, pages stay as they were written, and only slots come here.
    pub compresses: bool,
    lists: Mutex<Lists>,
    wake: Condvar,
    /// Somebody is waiting, so nothing is left to gather.
    hurried: AtomicBool,
    /// The pages that are waiting or being compressed.
    waiting: AtomicUsize,
    /// The pages that are not zeros.
    stored: AtomicI64,
    /// Counts all that was submitted.
    activity: AtomicU64,
}

impl Backlog {
    pub fn new(compresses: bool) -> Self {
        Self { compresses, ..Self::default() }
    }

    pub fn submit(&self, changes: &mut Changes) {
        // Discarding pages that have no slots changes only the count, and is activity too.
        self.activity.fetch_add(changes.len() as u64 + changes.stored.unsigned_abs(), Relaxed);
        self.submit_compacted(changes);
    }

    /// For the compactor's own changes, which are no sign that the disk is busy.
    pub fn submit_compacted(&self, changes: &mut Changes) {
        self.stored.fetch_add(std::mem::take(&mut changes.stored), Relaxed);
        if !self.compresses {
            changes.uncompressed.clear();
        }
        self.waiting.fetch_add(changes.uncompressed.len(), SeqCst);
        let mut lists = self.lists.lock();
        let before = lists.work();
        lists.waiting.extend(changes.uncompressed.drain(..));
        lists.retired.append(&mut changes.retired);
        let blocks = std::mem::take(&mut changes.blocks);
        for (sum, change) in lists.blocks.as_flattened_mut().iter_mut().zip(blocks.as_flattened()) {
            *sum += change;
        }
        self.announce(&mut lists, before);
    }

    /// Waking a thread costs a queue microseconds, so it is done only if a compressor has to act.
    fn announce(&self, lists: &mut Lists, work_before: usize) {
        if work_before == 0 && lists.work() > 0 {
            lists.since = Some(Instant::now());
            self.wake.notify_one();
        } else if work_before / WORTH_A_BATCH < lists.work() / WORTH_A_BATCH {
            self.wake.notify_one();
        }
    }

    /// Makes the compressors start on whatever there is.
    pub fn hurry(&self) {
        if !self.hurried.load(Relaxed) {
            let _lists = self.lists.lock();
            self.hurried.store(true, Relaxed);
            self.wake.notify_one();
        }
    }

    /// Waits up to `timeout` for work, and takes up to `most` pages of it. It may return with none
    /// when only slots are to be freed. `None` once the compressors are to stop.
    pub fn next_batch(&self, most: usize, timeout: Duration) -> Option<Vec<PageNumber>> {
        let mut lists = self.lists.lock();
        let give_up = Instant::now() + timeout;
        while !lists.stopped {
            let is_urgent = lists.work() >= WORTH_A_BATCH || self.hurried.load(Relaxed);
            let due = lists.since.filter(|_| lists.work() > 0).map(|since| since + GATHERING);
            if due.is_some_and(|due| is_urgent || due <= Instant::now()) {
                let count = lists.waiting.len().min(most);
                let batch = lists.waiting.drain(..count).collect();
                if lists.waiting.is_empty() {
                    self.hurried.store(false, Relaxed);
                    lists.since = Some(Instant::now());
                } else {
                    self.wake.notify_one();
                }
                return Some(batch);
            }
            let expired = (!lists.in_grace.is_empty()).then(|| Instant::now() + GRACE_POLL);
            let until = due.into_iter().chain(expired).fold(give_up, Instant::min);
            if self.wake.wait_until(&mut lists, until).timed_out() && Some(until) != due {
                return Some(Vec::new());
            }
        }
        None
    }

    /// Ends a batch of `count` pages, of which some are to be tried `again` and some are `stuck`.
    pub fn end_batch(&self, count: usize, again: Vec<PageNumber>, stuck: Vec<PageNumber>) {
        let mut lists = self.lists.lock();
        let before = lists.work();
        self.waiting.fetch_sub(count - again.len(), SeqCst);
        lists.waiting.extend(again);
        lists.stuck.extend(stuck);
        self.announce(&mut lists, before);
    }

    pub fn has_stuck_pages(&self) -> bool {
        !self.lists.lock().stuck.is_empty()
    }

    /// Gives the stuck pages to the compressors again. False if there are none.
    pub fn retry_stuck(&self) -> bool {
        let mut lists = self.lists.lock();
        let before = lists.work();
        let stuck = std::mem::take(&mut lists.stuck);
        self.waiting.fetch_add(stuck.len(), SeqCst);
        lists.waiting.extend(&stuck);
        self.announce(&mut lists, before);
        !stuck.is_empty()
    }

    /// Starts a grace period for the retired slots, and returns those whose period has ended.
    pub fn take_expired(&self, grace: &Grace) -> Vec<Vec<Slot>> {
        let mut lists = self.lists.lock();
        if !lists.retired.is_empty() {
            let retired = std::mem::take(&mut lists.retired);
            lists.in_grace.push_back((grace.begin(), retired));
        }
        let mut next = || lists.in_grace.pop_front_if(|(epoch, _)| grace.has_ended(*epoch));
        std::iter::from_fn(|| Some(next()?.1)).collect()
    }

    /// All slots that are not free yet. The caller must wait for a grace period itself.
    pub fn take_all_retired(&self) -> Vec<Slot> {
        let mut lists = self.lists.lock();
        let mut all = std::mem::take(&mut lists.retired);
        all.extend(lists.in_grace.drain(..).flat_map(|(_, slots)| slots));
        all
    }

    /// Forgets the slots and the stored pages of a disk that is being wiped. The pages that wait
    /// can stay, since a compressor looks each one up.
    pub fn clear(&self) {
        self.take_all_retired();
        self.stored.store(0, Relaxed);
        self.lists.lock().blocks = Default::default();
    }

    pub fn stop(&self) {
        self.lists.lock().stopped = true;
        self.wake.notify_all();
    }

    #[inline]
    pub fn waiting_pages(&self) -> usize {
        self.waiting.load(SeqCst)
    }

    pub fn stored_pages(&self) -> u64 {
        // One queue's discard may be submitted before another's write of the same page.
        self.stored.load(Relaxed).max(0) as u64
    }

    /// How many blocks there are and the bytes of their slots, for LZ4 and for zstd.
    pub fn blocks(&self) -> [[u64; 2]; 2] {
        self.lists.lock().blocks.map(|counts| counts.map(|count| count.max(0) as u64))
    }

    pub fn activity(&self) -> u64 {
        self.activity.load(Relaxed)
    }
}
