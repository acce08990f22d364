//! A compressed disk's life: its records, its threads, and what is done to it as a whole.
//!
//! | Key | Record | Descriptor |
//! |---|---|---|
//! | `compressed` | [`CompressedRecord`] | The table's file |
//! | `heap/...` | Those of a plain volume | The pieces' memory |
//!
//! A release without compression finds no `volume` here, so it cannot take the heap for the disk.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::backlog::Changes;
use super::compressor::{self, COMPRESSORS};
use super::entry::{Entry, PageNumber};
use super::io::CompressedIo;
use super::sizing::{heap_lens, worst_case};
use super::slabs::{Slabs, slab_of};
use super::store::Store;
use super::table::{LEAF_PAGES, Table};
use super::tight::Tight;
use super::{image, keeper};
use crate::device::Engine;
use crate::device::block::PAGE;
use crate::image::Image;
use crate::records::{Record, RecordStore, Records};
use crate::store::linear::{
    Area, Blueprint, Heap, Maintenance, PlainVolume, Report, check_growth, check_higher_limit,
};
use crate::store::range::Range;
use crate::sys::spawn;
use crate::transfer::{Pinner, Pool};

const HEAP: &str = "heap";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct CompressedRecord {
    size: u64,
    memory_limit: Option<u64>,
    engine: Engine,
}

impl Record for CompressedRecord {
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
}

pub struct CompressedVolume {
    pub(super) store: Arc<Store>,
    /// It changes only under the heap's maintenance.
    memory_limit: Mutex<Option<u64>>,
    record_store: RecordStore,
    /// Tells the threads whether to work or to end. They change the table, so they wait for it.
    go: Arc<OnceLock<bool>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl CompressedVolume {
    pub fn create(
        blueprint: &Blueprint,
        engine: Engine,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let size = blueprint.total_size()?;
        let memory_limit = blueprint.memory_limit;
        let table = Table::create(size).context("cannot make the table of pages")?;
        let lens = heap_lens(size, memory_limit);
        let heap = Heap::create(blueprint, lens, pool, record_store.folder(HEAP))?;
        let record = CompressedRecord { size, memory_limit, engine };
        let volume = Self::new(record, table, heap, record_store)?;
        volume.write_record(size, memory_limit)?;
        volume.go.get_or_init(|| true);
        Ok(volume)
    }

    pub fn is_in(records: &Records) -> bool {
        records.0.contains_key(CompressedRecord::KEY)
    }

    /// Changes neither a record nor the table until [`Self::finish_takeover`].
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (record, file) = records.take_record()?.context("the volume's record is missing")?;
        let table = Table::adopt(file.context("the table of pages is missing")?)?;
        let heap = Heap::restore(&mut records.take_folder(HEAP), pool, record_store.folder(HEAP))?;
        Self::new(record, table, heap, record_store)
    }

    fn new(
        record: CompressedRecord,
        table: Table,
        heap: Heap,
        record_store: RecordStore,
    ) -> Result<Self> {
        let store = Arc::new(Store::new(record.size, record.engine, table, heap)?);
        let tight = take_stock(&store).context("the table of pages is damaged")?;
        let volume = Self {
            store,
            memory_limit: Mutex::new(record.memory_limit),
            record_store,
            go: Arc::default(),
            threads: Mutex::default(),
        };
        volume.start_thread("keeper", move |store| keeper::run(store, tight))?;
        for _ in 0..COMPRESSORS {
            volume.start_thread("packer", compressor::run)?;
        }
        Ok(volume)
    }

    fn start_thread(&self, name: &str, work: impl FnOnce(&Store) + Send + 'static) -> Result<()> {
        let store = self.store.clone();
        let go = self.go.clone();
        let thread = spawn(name, move || {
            if *go.wait() {
                work(&store);
            }
        });
        self.threads.lock().push(thread.with_context(|| format!("cannot start a {name}"))?);
        Ok(())
    }

    fn stop_threads(&self) {
        self.go.get_or_init(|| false);
        self.store.errands.lock().stop = true;
        self.store.wake_keeper.notify_one();
        self.store.backlog.stop();
        for thread in self.threads.lock().drain(..) {
            let _ = thread.join();
        }
    }

    fn write_record(&self, size: u64, memory_limit: Option<u64>) -> Result<()> {
        let record = CompressedRecord { size, memory_limit, engine: self.store.engine };
        self.record_store.persist(&record, Some(self.store.table.file().as_fd()))
    }

    pub fn finish_takeover(&self) -> Result<()> {
        self.go.get_or_init(|| true);
        self.store.space.heap.finish_takeover(heap_lens(self.size(), self.memory_limit()))
    }

    /// The volume whose pieces are the heap, for moving them and for telling where they are.
    pub fn pieces(&self) -> &PlainVolume {
        self.store.space.heap.volume()
    }

    pub fn io<'m>(&'m self, engine: Engine, pinner: Option<&'m Pinner>) -> CompressedIo<'m> {
        CompressedIo::new(&self.store, engine, pinner)
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.store.size.load(Relaxed)
    }

    pub fn memory_limit(&self) -> Option<u64> {
        *self.memory_limit.lock()
    }

    /// Whether room is set aside for the disk's worst case.
    pub fn is_fully_reserved(&self) -> bool {
        self.store.space.heap.reserved() >= worst_case(self.size())
    }

    pub fn compression(&self) -> Compression {
        let store = &self.store;
        let stored_bytes = store.backlog.stored_pages() * PAGE as u64;
        let spilled_bytes = store.space.heap.taken(Area::Spill);
        let memory_bytes = store.space.heap.taken(Area::Home) + spilled_bytes;
        Compression {
            stored_bytes,
            memory_bytes,
            spilled_bytes,
            waiting_bytes: (store.backlog.decompressed_pages() * PAGE) as u64,
            host_bytes: store.table.host_bytes() + store.space.slabs.lock().host_bytes(),
            ratio: (memory_bytes > 0).then(|| stored_bytes as f64 / memory_bytes as f64),
        }
    }

    pub fn blank_len(&self, range: Range) -> u64 {
        let table = &self.store.table;
        let end = range.offset.saturating_add(range.len).min(self.size());
        let mut page = (range.offset.min(end) / PAGE as u64) as PageNumber;
        while u64::from(page) * (PAGE as u64) < end && table.get(page) == Entry::Zeros {
            page = if table.has_leaf(page) {
                page + 1
            } else {
                (page + 1).next_multiple_of(LEAF_PAGES)
            };
        }
        (u64::from(page) * PAGE as u64).min(end).saturating_sub(range.offset)
    }

    pub fn resize(&self, size: u64) -> Result<()> {
        let maintenance = self.store.space.heap.maintain()?;
        if size == self.size() {
            return Ok(());
        }
        check_growth(self.size(), size, PAGE as u64)?;
        self.enlarge(&maintenance, size, self.memory_limit())
    }

    pub fn raise_memory_limit(&self, limit: u64) -> Result<()> {
        let maintenance = self.store.space.heap.maintain()?;
        check_higher_limit(self.memory_limit(), limit)?;
        self.enlarge(&maintenance, self.size(), Some(limit))
    }

    /// The heap grows first. If the rest then fails, the disk is as it was, with more room to grow.
    fn enlarge(
        &self,
        maintenance: &Maintenance<'_>,
        size: u64,
        memory_limit: Option<u64>,
    ) -> Result<()> {
        let heap = &self.store.space.heap;
        heap.extend(maintenance, heap_lens(size, memory_limit))?;
        self.store.table.lengthen(size)?;
        self.write_record(size, memory_limit)?;
        *self.memory_limit.lock() = memory_limit;
        self.store.size.store(size, SeqCst);
        self.store.space.forget_refusals();
        Ok(())
    }

    pub fn save_to(&self, file: &File, report: Report<'_>) -> Result<u64> {
        image::save_to(&self.store, file, report)
    }

    pub fn load(&self, image: Image) -> Result<()> {
        self.refill(|| image::load(&self.store, image))
    }

    /// Runs `write`, which puts back what another disk has held. See [`Space::refill`].
    ///
    /// [`Space::refill`]: super::space::Space::refill
    pub fn refill<T>(&self, write: impl FnOnce() -> T) -> T {
        self.store.space.refill(write)
    }

    /// No queue may be running.
    pub fn wipe(&self) -> Result<()> {
        let store = &self.store;
        let maintenance = store.space.heap.maintain()?;
        let _quiet = store.quiet();
        // The table goes first, so that a kill leaves no entry whose piece has gone.
        store.table.clear();
        store.backlog.clear();
        *store.space.slabs.lock() = Slabs::default();
        store.space.forget_refusals();
        store.space.heap.wipe(&maintenance)
    }

    pub fn release(&self) {
        self.stop_threads();
        // A save that is running holds up the release of the pieces, and so sees no cleared table.
        self.pieces().release();
        self.store.table.clear();
    }
}

impl Drop for CompressedVolume {
    fn drop(&mut self) {
        self.stop_threads();
    }
}

/// Works out from the table which slots are in use, and what the last process left undone.
fn take_stock(store: &Store) -> Result<Tight> {
    let heap = &store.space.heap;
    let mut slabs = store.space.slabs.lock();
    let mut tight = Tight::default();
    let mut changes = Changes::default();
    for piece in heap.adopt_unreserved_pieces() {
        slabs.add_closed_piece(piece);
    }
    let mut entries = Vec::new();
    for leaf in store.table.leaves() {
        entries.extend(store.table.entries_of(leaf));
        // Guests wait for all this, and most of it is a cache miss for each page's slab.
        for slot in entries.iter().filter_map(|(_, entry)| entry.slot()) {
            slabs.prefetch(slab_of(slot));
        }
        for (page, entry) in entries.drain(..) {
            changes.note(page, Entry::Zeros, entry);
            tight.excess.count(entry);
            if let Entry::Held(index) = entry {
                tight.held.push((page, index));
            }
            let Some(slot) = entry.slot() else { continue };
            if !slabs.has_piece(slot.address.piece()) {
                slabs.add_closed_piece(heap.adopt_piece(slot.address.piece())?);
            }
            slabs.claim(slot)?;
        }
    }
    slabs.reopen_all();
    drop(slabs);
    store.space.notice_losses();
    store.backlog.hand_in(&mut changes);
    store.is_tight.store(!tight.held.is_empty(), SeqCst);
    Ok(tight)
}
