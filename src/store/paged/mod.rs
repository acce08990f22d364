//! A store whose pages can lie anywhere. It may compress them, and may have a [`Base`] below it.
//!
//! The *table* has one word for each page, which says what the page is and where. Device memory is
//! a heap of pieces, cut into *slabs*, and each slab into *slots* of one size.
//!
//! 1. A write goes as it is into a free slot, and its entry then points there (`writing`).
//! 2. A compressor may later move it into a smaller slot, unless it was overwritten (`compressor`).
//!    Once the page is cold, it moves again in the same way (`recompressor`).
//! 3. A slot that no entry points to is free again after a grace period (`backlog`).
//! 4. The compactor empties sparse pieces and returns them (`compaction`), and does the writes that
//!    find no free slot (`compactor`).
//!
//! No slot that an entry points to is ever written, and an entry changes in one atomic step. So
//! every instant is a valid state to be killed in. The parent holds the table, and the next process
//! works out from it which slots are free.
//!
//! The record `packed` holds a [`PagedRecord`] and the table's file. The pieces' records are under
//! `heap/`, so that a release which knows no paged store cannot take them for a linear one.

mod ages;
pub mod backlog;
pub mod compaction;
mod compactor;
mod compressor;
pub mod entry;
mod excess;
mod io;
mod merging;
mod reading;
mod recompressor;
pub mod shared;
mod slabs;
pub mod space;
pub mod table;
pub mod tasks;
mod writing;
mod zstd_block;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::backlog::Changes;
use self::compactor::Compactor;
use self::entry::{Entry, page_at};
use self::shared::Shared;
use self::slabs::{Slabs, slab_of};
use self::space::{heap_lens, worst_case};
use self::table::{LEAF_PAGES, Leaf, PageTable};
use super::pieces::{self, Area, Heap, Inspect, Maintenance, Origins, StoreConfig};
use super::request::Range;
use crate::device::Engine;
use crate::device::block::PAGE;
use crate::records::{Record, RecordStore, Records, is_default};
use crate::sys::memory_file;
use crate::transfer::Pool;

pub use self::io::PagedIo;
pub use self::shared::{Base, PagedOptions};
pub use self::table::{FrozenLeaf, LEAF_LEN};

const HEAP: &str = "heap";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PagedRecord {
    size: u64,
    memory_limit: Option<u64>,
    engine: Engine,
    #[serde(default, skip_serializing_if = "is_default")]
    uncompressed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    has_source: bool,
    /// In seconds, where 0 is never, unless it is the default.
    #[serde(default)]
    recompress_after: Option<u64>,
}

impl Record for PagedRecord {
    const KEY: &str = "packed";
}

/// How well a disk's data compresses.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Compression {
    /// The pages that are not zeros, at their full size.
    pub stored_bytes: u64,
    /// The device memory that holds them, with all that is unused in it, and the spill's too.
    pub memory_bytes: u64,
    /// How much of `memory_bytes` is in the spill.
    pub spilled_bytes: u64,
    /// How much of `stored_bytes` is waiting to be compressed.
    pub waiting_bytes: u64,
    /// The host memory that says where each page is.
    pub host_bytes: u64,
    /// `stored_bytes` for each of `memory_bytes`. `None` while the disk takes no memory.
    pub ratio: Option<f64>,
    /// The pages that each codec holds. Pages that do not shrink are in neither.
    #[serde(default)]
    pub lz4: CodecUse,
    #[serde(default)]
    pub zstd: CodecUse,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CodecUse {
    pub stored_bytes: u64,
    /// `stored_bytes` for each byte of their slots.
    pub ratio: Option<f64>,
}

/// The setting `--recompress-after` as a time, or `None` for never.
fn recompression_delay(seconds: Option<u64>) -> Option<Duration> {
    // With this switch, every test of a compressed disk races the recompressor.
    let is_eager = crate::sys::test_switch::on("eager-zstd");
    let by_default = if is_eager { Duration::from_millis(20) } else { recompressor::DEFAULT_AFTER };
    Some(seconds.map_or(by_default, Duration::from_secs)).filter(|time| !time.is_zero())
}

pub struct PagedStore {
    pub shared: Arc<Shared>,
    record_store: RecordStore,
    /// Tells the threads whether to work or to end. They change the table, so they wait for it.
    go: Arc<OnceLock<bool>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl PagedStore {
    pub fn create(
        config: &StoreConfig,
        base: Option<Base>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let compresses = config.compresses && !crate::sys::test_switch::on("paged-uncompressed");
        let recompress_after = recompression_delay(config.recompress_after);
        let options = PagedOptions { engine: config.engine, compresses, recompress_after, base };
        let (size, limit) = (config.total_size()?, config.memory_limit);
        let file =
            memory_file::create("vram-table", 0).context("cannot make the table of pages")?;
        let heap = Heap::create(config, heap_lens(size, limit), pool, record_store.folder(HEAP))?;
        let store = Self::new(size, options, file, heap, record_store)?;
        store.persist(size, limit)?;
        store.go.get_or_init(|| true);
        Ok(store)
    }

    /// Changes neither a record nor the table until [`Self::finish_takeover`].
    pub fn restore(
        records: &mut Records,
        base: Option<Base>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
        inspect: Inspect<'_>,
    ) -> Result<Self> {
        let (record, file) = records.take_record()?.context("the store's record is missing")?;
        let PagedRecord { size, engine, uncompressed, has_source, recompress_after, .. } = record;
        ensure!(has_source == base.is_some(), "the disk must keep the source that it had");
        let file = File::from(file.context("the table of pages is missing")?);
        let mut of_heap = records.take_folder(HEAP);
        let pieces = pieces::restore(&mut of_heap, pool, record_store.folder(HEAP), inspect)?;
        *pieces.memory_limit.lock() = record.memory_limit;
        let recompress_after = recompression_delay(recompress_after);
        let options = PagedOptions { engine, compresses: !uncompressed, recompress_after, base };
        Self::new(size, options, file, Heap::new(pieces), record_store)
    }

    fn new(
        size: u64,
        options: PagedOptions,
        file: File,
        heap: Heap,
        record_store: RecordStore,
    ) -> Result<Self> {
        let blank = if options.base.is_some() { Entry::Absent } else { Entry::Zeros };
        let (name, count) = if options.compresses {
            ("compressor", compressor::COMPRESSORS)
        } else {
            ("slot-freer", 1)
        };
        let table = PageTable::new(file, size, blank).context("cannot map the table of pages")?;
        let shared = Arc::new(Shared::new(size, options, table, heap)?);
        let compactor = scan_table(&shared).context("the table of pages is damaged")?;
        let store = Self { shared, record_store, go: Arc::default(), threads: Mutex::default() };
        store.start_thread("compactor", move |shared| compactor.run(shared))?;
        (0..count).try_for_each(|_| store.start_thread(name, compressor::run))?;
        if let Some(after) = store.shared.recompress_after {
            store.start_thread("recompressor", move |shared| recompressor::run(shared, after))?;
        }
        Ok(store)
    }

    fn start_thread(&self, name: &str, work: impl FnOnce(&Shared) + Send + 'static) -> Result<()> {
        let (shared, go) = (self.shared.clone(), self.go.clone());
        let thread = crate::sys::spawn(name, move || {
            if *go.wait() {
                work(&shared);
            }
        });
        self.threads.lock().push(thread.with_context(|| format!("cannot start a {name}"))?);
        Ok(())
    }

    fn stop_threads(&self) {
        self.go.get_or_init(|| false);
        self.shared.inbox.lock().stop = true;
        self.shared.wake_compactor.notify_one();
        self.shared.wake_recompressor.notify_one();
        self.shared.backlog.stop();
        self.threads.lock().drain(..).for_each(|thread| _ = thread.join());
    }

    /// Writes the store's record with this size and limit, and then applies them.
    fn persist(&self, size: u64, memory_limit: Option<u64>) -> Result<()> {
        let Shared { backlog, source, table, .. } = &*self.shared;
        let (uncompressed, has_source) = (!backlog.compresses, source.is_some());
        let (engine, delay) = (self.shared.engine, self.shared.recompress_after);
        let recompress_after =
            (delay != recompression_delay(None)).then(|| delay.map_or(0, |it| it.as_secs()));
        let record =
            PagedRecord { size, memory_limit, engine, uncompressed, has_source, recompress_after };
        self.record_store.persist(&record, Some(table.file.as_fd()))?;
        *self.shared.pieces().memory_limit.lock() = memory_limit;
        self.shared.size.store(size, SeqCst);
        Ok(())
    }

    pub fn finish_takeover(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        self.go.get_or_init(|| true);
        // An earlier release may have left the heap's areas shorter.
        let lens = heap_lens(self.size(), *self.shared.pieces().memory_limit.lock());
        self.shared.space.heap.extend(maintenance, lens)
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.shared.size.load(Relaxed)
    }

    /// Whether less room is preallocated than the disk needs in the worst case.
    pub fn can_run_out(&self) -> bool {
        self.shared.space.heap.preallocated() < worst_case(self.size())
    }

    pub fn compression(&self) -> Compression {
        let Shared { backlog, space, table, .. } = &*self.shared;
        let stored_bytes = backlog.stored_pages() * PAGE as u64;
        let spilled_bytes = space.heap.taken(Area::Spill);
        let memory_bytes = space.heap.taken(Area::Primary) + spilled_bytes;
        let ratio = |stored: u64, bytes: u64| (bytes > 0).then(|| stored as f64 / bytes as f64);
        let [lz4, zstd] = backlog.blocks().map(|[blocks, bytes]| {
            let stored_bytes = blocks * PAGE as u64;
            CodecUse { stored_bytes, ratio: ratio(stored_bytes, bytes) }
        });
        Compression {
            lz4,
            zstd,
            stored_bytes,
            memory_bytes,
            spilled_bytes,
            waiting_bytes: (backlog.waiting_pages() * PAGE) as u64,
            host_bytes: table.host_bytes() + space.slabs.lock().host_bytes(),
            ratio: ratio(stored_bytes, memory_bytes),
        }
    }

    pub fn blank_len(&self, range: Range) -> u64 {
        let table = &self.shared.table;
        let end = range.offset.saturating_add(range.len).min(self.size());
        let mut page = page_at(range.offset.min(end));
        while u64::from(page) * (PAGE as u64) < end && table.get(page) == Entry::Zeros {
            page = (page + 1).next_multiple_of(if table.has_leaf(page) { 1 } else { LEAF_PAGES });
        }
        (u64::from(page) * PAGE as u64).min(end).saturating_sub(range.offset)
    }

    /// The heap grows first. If the rest then fails, the disk is as it was.
    pub fn enlarge(
        &self,
        maintenance: &Maintenance<'_>,
        size: u64,
        limit: Option<u64>,
    ) -> Result<()> {
        self.shared.space.heap.extend(maintenance, heap_lens(size, limit))?;
        self.shared.table.lengthen(size)?;
        self.persist(size, limit)?;
        self.shared.space.forget_refusals();
        Ok(())
    }

    /// Freezes, at one moment, every leaf that may stand for data.
    pub fn freeze(&self, _: &Maintenance<'_>) -> Result<Vec<FrozenLeaf<'_>>> {
        let mut in_source = BTreeSet::new();
        let mut offset = 0;
        while let Some(data) = self.shared.source.as_ref().and_then(|it| it.next_data(offset)) {
            in_source.insert((data / LEAF_LEN) as Leaf);
            offset = (data + 1).next_multiple_of(LEAF_LEN);
        }
        // Pause the compactor first, because grace periods do not cover its writes.
        let _paused = self.shared.pause_background();
        self.shared.table.freeze_all(&self.shared.grace, in_source)
    }

    /// The pieces in which a leaf has pages without a checksum.
    pub fn origins(&self, leaf: &FrozenLeaf<'_>) -> Origins {
        let entries = self.shared.table.entries_of(leaf.number);
        self.shared.pieces().origins(entries.filter_map(|(_, entry)| entry.unchecked_piece()))
    }

    pub fn wipe(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        let Shared { backlog, space, table, .. } = &*self.shared;
        let _paused = self.shared.pause_background();
        // The table goes first, so that a kill leaves no entry whose piece has gone.
        table.clear();
        backlog.clear();
        *space.slabs.lock() = Slabs::default();
        space.forget_refusals();
        space.heap.return_all();
        space.heap.pieces.wipe(maintenance)
    }

    pub fn release(&self) {
        self.stop_threads();
        // A save that is running holds up the release of the pieces, and so sees no cleared table.
        self.shared.pieces().release();
        self.shared.table.clear();
    }
}

impl Drop for PagedStore {
    fn drop(&mut self) {
        self.stop_threads();
    }
}

/// Works out from the table which slots are in use, and what the last process left undone.
fn scan_table(shared: &Shared) -> Result<Compactor> {
    let heap = &shared.space.heap;
    let mut slabs = shared.space.slabs.lock();
    let mut compactor = Compactor::default();
    let mut excess = shared.excess.lock();
    let mut changes = Changes::default();
    heap.adopt_taken_pieces().for_each(|piece| slabs.add_closed_piece(piece));
    let mut entries = Vec::new();
    for leaf in shared.table.leaves() {
        entries.extend(shared.table.entries_of(leaf));
        // Guests wait for all this, and most of it is a cache miss for each page's slab.
        for slot in entries.iter().filter_map(|(_, entry)| entry.slot()) {
            slabs.prefetch(slab_of(slot));
        }
        for (page, entry) in entries.drain(..) {
            changes.note(page, Entry::Zeros, entry);
            excess.count(entry);
            if let Entry::Buffered(index) = entry {
                compactor.buffered.push((page, index));
            }
            let Some(slot) = entry.slot() else { continue };
            if !slabs.has_piece(slot.address.piece()) {
                slabs.add_closed_piece(heap.adopt_piece(slot.address.piece())?);
            }
            slabs.adopt(slot)?;
        }
    }
    slabs.reopen_all();
    drop(slabs);
    shared.space.notice_losses();
    shared.backlog.submit(&mut changes);
    shared.is_full.store(!compactor.buffered.is_empty(), SeqCst);
    Ok(compactor)
}
