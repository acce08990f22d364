//! The entries of all pages, in a sparse memory file that the parent holds.
//!
//! The file starts with *buffers* for whole pages. Then comes a *window* for each GiB of the disk:
//! 2 MiB of entries, and 2 MiB for the words of patterned pages. A *leaf* is 4 KiB of entries,
//! which stand for 2 MiB of the disk. Even reading a hole of such a file would fill it, so a bit
//! for each leaf says whether it exists.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use vm_memory::VolatileSlice;

use super::ages::{Age, Ages};
use super::entry::{Entry, PageNumber};
use crate::device::block::PAGE;
use crate::sys::cache::prefetch;
use crate::sys::mapping::Mapping;
use crate::sys::memory_file;
use crate::transfer::Grace;

pub const BUFFER_PAGES: u16 = 2048;
pub const LEAF_PAGES: u32 = 512;
/// How much of the disk a leaf stands for.
pub const LEAF_LEN: u64 = LEAF_PAGES as u64 * PAGE as u64;
const WINDOW_LEAVES: u32 = 512;
const WINDOW_PAGES: u32 = WINDOW_LEAVES * LEAF_PAGES;
/// Enough for the largest disk.
const WINDOWS: usize = 4096;
const BUFFERS_LEN: u64 = BUFFER_PAGES as u64 * PAGE as u64;
const ENTRIES_LEN: u64 = WINDOW_PAGES as u64 * 8;
const WINDOW_LEN: u64 = 2 * ENTRIES_LEN;

/// A leaf's position among all leaves.
pub type Leaf = u32;

/// A bit for each leaf of a window.
#[derive(Default)]
struct LeafBits([AtomicU64; WINDOW_LEAVES as usize / 64]);

impl LeafBits {
    #[inline]
    fn word_and_mask(&self, leaf: Leaf) -> (&AtomicU64, u64) {
        (&self.0[(leaf % WINDOW_LEAVES / 64) as usize], 1 << (leaf % 64))
    }

    #[inline]
    fn get(&self, leaf: Leaf) -> bool {
        let (word, mask) = self.word_and_mask(leaf);
        word.load(Acquire) & mask != 0
    }

    /// Looks first, since all queues read these cache lines.
    #[inline]
    fn set(&self, leaf: Leaf) {
        if !self.get(leaf) {
            let (word, mask) = self.word_and_mask(leaf);
            word.fetch_or(mask, SeqCst);
        }
    }

    fn clear(&self, leaf: Leaf) {
        let (word, mask) = self.word_and_mask(leaf);
        word.fetch_and(!mask, SeqCst);
    }
}

struct Window {
    mapping: Mapping,
    exists: LeafBits,
    /// No write may change the contents that these leaves stand for.
    frozen: LeafBits,
    /// Something was taken out of these.
    may_be_blank: LeafBits,
    ages: Ages,
}

impl Window {
    #[inline]
    fn entry(&self, page: PageNumber) -> &AtomicU64 {
        &self.mapping.words()[(page % WINDOW_PAGES) as usize]
    }

    fn pattern(&self, page: PageNumber) -> &AtomicU64 {
        &self.mapping.words()[(WINDOW_PAGES + page % WINDOW_PAGES) as usize]
    }
}

pub struct PageTable {
    pub file: File,
    /// What an empty word means: `Absent` over a file, and otherwise `Zeros`.
    pub blank: Entry,
    buffers: Mapping,
    windows: Box<[OnceLock<Box<Window>>]>,
    /// As if every leaf were frozen, even those that do not exist.
    all_frozen: AtomicBool,
    /// The last leaf at which a write had to wait. A save takes that leaf next.
    pub wanted: AtomicUsize,
    /// A pattern and its entry are two words, so only one thread at a time may change both.
    patterning: Mutex<()>,
}

/// The contents that a leaf stands for do not change until this is dropped.
pub struct FrozenLeaf<'a> {
    pub number: Leaf,
    window: &'a Window,
}

impl<'a> FrozenLeaf<'a> {
    fn new(number: Leaf, window: &'a Window) -> Self {
        window.frozen.set(number);
        Self { number, window }
    }
}

impl Drop for FrozenLeaf<'_> {
    fn drop(&mut self) {
        self.window.frozen.clear(self.number);
    }
}

fn window_offset(window: u32) -> u64 {
    BUFFERS_LEN + u64::from(window) * WINDOW_LEN
}

impl PageTable {
    /// Takes a new file, or the file of an earlier process, for a disk of `size` bytes.
    pub fn new(file: File, size: u64, blank: Entry) -> Result<Self> {
        let table = Self {
            buffers: Mapping::shared(&file, 0, BUFFERS_LEN as usize)?,
            file,
            blank,
            windows: (0..WINDOWS).map(|_| OnceLock::new()).collect(),
            all_frozen: AtomicBool::new(false),
            wanted: AtomicUsize::new(0),
            patterning: Mutex::new(()),
        };
        table.lengthen(size)?;
        let mut offset = BUFFERS_LEN;
        loop {
            let start = match rustix::fs::seek(&table.file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => return Ok(table),
                found => found?,
            };
            offset = rustix::fs::seek(&table.file, SeekFrom::Hole(start))?;
            for position in (start - BUFFERS_LEN..offset - BUFFERS_LEN).step_by(PAGE) {
                if position % WINDOW_LEN < ENTRIES_LEN {
                    let leaf = (position / WINDOW_LEN) as u32 * WINDOW_LEAVES
                        + (position % WINDOW_LEN / PAGE as u64) as u32;
                    let window = table.map(leaf / WINDOW_LEAVES)?;
                    window.exists.set(leaf);
                    window.may_be_blank.set(leaf);
                }
            }
        }
    }

    /// Makes the file long enough for a disk of `size` bytes.
    pub fn lengthen(&self, size: u64) -> Result<()> {
        let windows = size.div_ceil(u64::from(WINDOW_PAGES) * PAGE as u64) as u32;
        Ok(memory_file::lengthen(&self.file, window_offset(windows)).map(drop)?)
    }

    /// The host memory that the file takes.
    pub fn host_bytes(&self) -> u64 {
        rustix::fs::fstat(&self.file).map_or(0, |stat| stat.st_blocks as u64 * 512)
    }

    #[inline]
    fn map(&self, number: u32) -> Result<&Window> {
        let cell = self.windows.get(number as usize).context("it is past the largest disk")?;
        if let Some(window) = cell.get() {
            return Ok(window);
        }
        let mapping = Mapping::shared(&self.file, window_offset(number), WINDOW_LEN as usize)?;
        let (exists, frozen, may_be_blank) = Default::default();
        let ages = Ages::new(WINDOW_PAGES as usize);
        Ok(cell.get_or_init(|| Box::new(Window { mapping, exists, frozen, may_be_blank, ages })))
    }

    #[inline]
    fn window_of(&self, page: PageNumber) -> Option<&Window> {
        self.windows.get((page / WINDOW_PAGES) as usize)?.get().map(Box::as_ref)
    }

    /// The window of a page whose leaf exists.
    #[inline]
    fn holding(&self, page: PageNumber) -> Option<&Window> {
        self.window_of(page).filter(|window| window.exists.get(page / LEAF_PAGES))
    }

    /// Must succeed before any of these pages is written. It also asks for the first one's entry.
    #[inline]
    pub fn prepare(&self, pages: &Range<PageNumber>) -> Result<()> {
        let first = self.map(pages.start / WINDOW_PAGES).context("cannot map the table")?;
        prefetch(first.entry(pages.start).as_ptr().cast());
        self.map((pages.end - 1) / WINDOW_PAGES).context("cannot map the table").map(drop)
    }

    #[inline]
    pub fn get(&self, page: PageNumber) -> Entry {
        self.decode(self.holding(page).map_or(0, |window| window.entry(page).load(Acquire)))
    }

    #[inline]
    fn decode(&self, word: u64) -> Entry {
        if word == 0 { self.blank } else { Entry::from_word(word) }
    }

    #[inline]
    fn encode(&self, entry: Entry) -> u64 {
        if entry == self.blank { 0 } else { entry.to_word() }
    }

    /// Goes through `items`, and asks for the entries of the pages that are soon to come. Each is a
    /// miss in the caches and the TLB, and this lets those overlap.
    pub fn looking_ahead<'a, T>(
        &'a self,
        items: &'a [T],
        page_of: impl Fn(&T) -> PageNumber + 'a,
    ) -> impl Iterator<Item = &'a T> {
        const DISTANCE: usize = 16;
        let mut coming = items.iter().skip(DISTANCE).map(page_of);
        items.iter().inspect(move |_| {
            if let Some(page) = coming.next()
                && let Some(window) = self.window_of(page)
            {
                prefetch(window.entry(page).as_ptr().cast());
            }
        })
    }

    /// False if all pages in the leaf of `page` are blank.
    #[inline]
    pub fn has_leaf(&self, page: PageNumber) -> bool {
        self.holding(page).is_some()
    }

    #[inline]
    pub fn age(&self, page: PageNumber) -> Option<Age<'_>> {
        Some(self.window_of(page)?.ages.of((page % WINDOW_PAGES) as usize))
    }

    /// The word of a page that is [`Entry::Patterned`].
    pub fn pattern(&self, page: PageNumber) -> u64 {
        self.window_of(page).map_or(0, |window| window.pattern(page).load(Acquire))
    }

    pub fn buffer(&self, index: u16) -> Option<VolatileSlice<'_>> {
        self.buffers.bytes().subslice(usize::from(index) * PAGE, PAGE).ok()
    }

    /// Whether the contents of these pages may change now. The answer holds until the asking
    /// reader of the slots' grace moves on.
    #[inline]
    pub fn admits(&self, pages: &Range<PageNumber>) -> bool {
        if self.all_frozen.load(SeqCst) {
            return false;
        }
        for leaf in pages.start / LEAF_PAGES..=(pages.end - 1) / LEAF_PAGES {
            if self.window_of(leaf * LEAF_PAGES).is_some_and(|window| window.frozen.get(leaf)) {
                self.wanted.store(leaf as usize, Relaxed);
                return false;
            }
        }
        true
    }

    /// The entry of a page that has been prepared, in a leaf that exists from now on.
    #[inline]
    fn entry_to_write(&self, page: PageNumber, new: Entry) -> Option<&AtomicU64> {
        let window = self.window_of(page)?;
        window.exists.set(page / LEAF_PAGES);
        if new == self.blank {
            window.may_be_blank.set(page / LEAF_PAGES);
        }
        Some(window.entry(page))
    }

    /// Sets the entry of a page that has been prepared and admitted, and returns the old one.
    #[inline]
    pub fn swap(&self, page: PageNumber, new: Entry) -> Entry {
        let old = self.entry_to_write(page, new).map(|entry| entry.swap(self.encode(new), AcqRel));
        self.decode(old.unwrap_or(0))
    }

    /// Sets an entry only if it is still `old`. If that changes the page's contents, the page must
    /// have been prepared and admitted.
    #[inline]
    pub fn replace(&self, page: PageNumber, old: Entry, new: Entry) -> bool {
        self.entry_to_write(page, new).is_some_and(|entry| {
            entry.compare_exchange(self.encode(old), self.encode(new), AcqRel, Relaxed).is_ok()
        })
    }

    /// Like [`Self::replace`], for a page that is `word` all over.
    pub fn replace_with_filled(&self, page: PageNumber, old: Entry, word: u64) -> bool {
        let new = Entry::filled(word);
        if new != Entry::Patterned {
            return self.replace(page, old, new);
        }
        // Had the entry changed, the word beside it might belong to a newer write.
        let _alone = self.patterning.lock();
        let Some(window) = self.window_of(page).filter(|_| self.get(page) == old) else {
            return false;
        };
        window.pattern(page).store(word, Release);
        self.replace(page, old, new)
    }

    fn leaves_where(
        &self,
        bits: fn(&Window) -> &LeafBits,
    ) -> impl Iterator<Item = (Leaf, &Window)> {
        let windows = (0..).zip(&self.windows);
        let mapped = windows.filter_map(|(number, cell)| Some((number, cell.get()?)));
        mapped.flat_map(move |(number, window)| {
            let leaves = number * WINDOW_LEAVES..(number + 1) * WINDOW_LEAVES;
            leaves.filter(move |&leaf| bits(window).get(leaf)).map(move |leaf| (leaf, &**window))
        })
    }

    /// The leaves that exist, in order.
    pub fn leaves(&self) -> impl Iterator<Item = Leaf> {
        self.leaves_where(|window| &window.exists).map(|(leaf, _)| leaf)
    }

    /// The pages of a leaf that are not blank.
    pub fn entries_of(&self, leaf: Leaf) -> impl Iterator<Item = (PageNumber, Entry)> {
        self.holding(leaf * LEAF_PAGES).into_iter().flat_map(move |window| {
            let pages = leaf * LEAF_PAGES..(leaf + 1) * LEAF_PAGES;
            let words = pages.map(|page| (page, window.entry(page).load(Acquire)));
            words.filter(|(_, word)| *word != 0).map(|(page, word)| (page, Entry::from_word(word)))
        })
    }

    /// All pages that are not blank.
    pub fn entries(&self) -> impl Iterator<Item = (PageNumber, Entry)> {
        self.leaves().flat_map(|leaf| self.entries_of(leaf))
    }

    /// Freezes, at one moment, these `leaves` and all that exist. Only one thread at a time may
    /// freeze leaves.
    pub fn freeze_all(
        &self,
        grace: &Grace,
        mut leaves: BTreeSet<Leaf>,
    ) -> Result<Vec<FrozenLeaf<'_>>> {
        self.all_frozen.store(true, SeqCst);
        grace.synchronize();
        leaves.extend(self.leaves());
        let freeze = |leaf| Ok(FrozenLeaf::new(leaf, self.map(leaf / WINDOW_LEAVES)?));
        let frozen = leaves.into_iter().map(freeze).collect();
        self.all_frozen.store(false, SeqCst);
        frozen
    }

    /// Gives back the host memory of the leaves that have become blank. It freezes those.
    pub fn drop_blank_leaves(&self, grace: &Grace) {
        let is_blank = |leaf: Leaf| self.entries_of(leaf).next().is_none();
        let candidates = self.leaves_where(|window| &window.may_be_blank);
        let candidates = candidates.inspect(|(leaf, window)| window.may_be_blank.clear(*leaf));
        let blank: Vec<_> = candidates.filter(|(leaf, _)| is_blank(*leaf)).collect();
        if blank.is_empty() {
            return;
        }
        let frozen: Vec<_> = blank.iter().map(|&(leaf, it)| FrozenLeaf::new(leaf, it)).collect();
        grace.synchronize();
        // A write may have come behind the first look, so only the second decides.
        for frozen in frozen.into_iter().filter(|frozen| is_blank(frozen.number)) {
            let (leaf, window) = (frozen.number, frozen.window);
            window.exists.clear(leaf);
            let within = u64::from(leaf % WINDOW_LEAVES) * PAGE as u64;
            let entries = window_offset(leaf / WINDOW_LEAVES) + within;
            let _ = memory_file::punch_hole(&self.file, entries, PAGE as u64);
            let _ = memory_file::punch_hole(&self.file, entries + ENTRIES_LEN, PAGE as u64);
        }
    }

    /// Blanks the buffers, which no entry or reader may be using.
    pub fn clear_buffers(&self) {
        let _ = memory_file::punch_hole(&self.file, 0, BUFFERS_LEN);
    }

    /// Makes every page blank. Nothing else may be using the table.
    pub fn clear(&self) {
        let _ = memory_file::punch_hole(&self.file, BUFFERS_LEN, WINDOWS as u64 * WINDOW_LEN);
        self.clear_buffers();
        self.leaves_where(|it| &it.exists).for_each(|(leaf, window)| window.exists.clear(leaf));
    }
}
