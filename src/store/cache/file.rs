//! One disk's use of a file and its cache: the blocking work that helper threads do for a request.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::filler::{self, Fill, FillQueue};
use super::pages::{Cache, CacheRecord};
use crate::device::block::PAGE;
use crate::records::{RecordStore, Records};
use crate::store::helpers::End;
use crate::store::paged::Base;
use crate::store::paged::entry::{PageNumber, page_at};
use crate::store::pieces::{Area, StoreConfig};
use crate::store::request::Range;
use crate::store::source::Source;
use crate::sys::direct_file::{AlignedBuffer, DirectFile};
use crate::sys::file::FileVersion;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Data, Pool};

/// This record exists once a flush has failed.
const FAILED_FLUSH: &str = "failed-flush";

/// The bases that disks are using.
static BASES: Mutex<Vec<Weak<Cached>>> = Mutex::new(Vec::new());

/// The file that a disk is served from.
#[derive(Clone)]
pub enum HostFile {
    /// It holds the disk, and takes its writes.
    Backing(Arc<DirectFile>),
    /// It never changes.
    Base(Arc<dyn Source>, Vec<BasePart>),
}

/// One file of a base. Disks share a cache if all of these are the same.
#[derive(Clone, PartialEq)]
pub struct BasePart {
    pub device: u64,
    pub version: FileVersion,
    pub is_qcow2: bool,
}

impl HostFile {
    pub fn source(&self) -> Arc<dyn Source> {
        match self {
            Self::Backing(file) => file.clone(),
            Self::Base(source, _) => source.clone(),
        }
    }
}

/// How well a disk's cache works.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CacheStatus {
    /// The pages of 4 KiB that this disk has read from the cache, and from the file.
    pub hits: u64,
    pub misses: u64,
    /// The pages in the cache that are not zeros, at their full size.
    pub cached_bytes: u64,
    /// The device memory that holds them.
    pub memory_bytes: u64,
    pub limit_bytes: u64,
    /// How many disks share the cache.
    pub disks: usize,
    /// The file may have lost writes, so every flush fails.
    pub has_failed_flush: bool,
}

/// A file with its cache and filler, which the disks on one base share.
struct Cached {
    file: HostFile,
    source: Arc<dyn Source>,
    cache: Arc<Cache>,
    fills: Arc<FillQueue>,
    filler: Mutex<Option<JoinHandle<()>>>,
}

impl Cached {
    fn new(file: HostFile, record: &CacheRecord, pool: &Arc<Pool>) -> Result<Arc<Self>> {
        let source = file.source();
        let cache = Cache::new(record, source.size(), pool)?;
        let fills = Arc::<FillQueue>::default();
        let theirs = (cache.clone(), fills.clone());
        let filler = crate::sys::spawn("cache-filler", move || filler::run(&theirs.0, &theirs.1))?;
        Ok(Arc::new(Self { file, source, cache, fills, filler: Some(filler).into() }))
    }

    /// Whether a new disk on `file` can share this cache.
    fn serves(&self, file: &HostFile, pool: &Arc<Pool>) -> bool {
        let (HostFile::Base(_, ours), HostFile::Base(_, theirs)) = (&self.file, file) else {
            return false;
        };
        let is_same = ours == theirs && Arc::ptr_eq(&self.cache.pieces().pool, pool);
        is_same && !self.cache.users.lock().is_empty()
    }
}

pub struct CachedFile {
    cached: Arc<Cached>,
    record_store: Arc<RecordStore>,
    pub(super) hits: AtomicU64,
    pub(super) misses: AtomicU64,
    /// Linux reports a lost write to only one of the flushes that are running, so they take turns.
    flushing: Mutex<()>,
    /// How many flushes have begun.
    flushes: AtomicU64,
    has_failed_flush: AtomicBool,
}

impl CachedFile {
    pub fn create(
        file: HostFile,
        config: &StoreConfig,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        // The devices stay open from here until the cache has them.
        let _devices = config.columns(pool)?;
        let record = CacheRecord::new(config, file.source().size(), pool)?;
        let file = Self::join(file, &record, pool, record_store)?;
        file.cache().raise_limit(config.memory_limit.unwrap_or(0))?;
        Ok(file)
    }

    /// The cache starts empty. It writes no record.
    pub fn restore(
        file: HostFile,
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (record, _) = records.take_record()?.context("the cache's record is missing")?;
        let file = Self::join(file, &record, pool, record_store)?;
        file.has_failed_flush.store(records.0.contains_key(FAILED_FLUSH), Relaxed);
        Ok(file)
    }

    /// Uses the cache that the base has already, or else makes one as `record` says.
    fn join(
        file: HostFile,
        record: &CacheRecord,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let mut bases = BASES.lock();
        bases.retain(|it| it.strong_count() > 0);
        let found = bases.iter().filter_map(Weak::upgrade).find(|it| it.serves(&file, pool));
        let cached = match found {
            Some(cached) => cached,
            None => Cached::new(file, record, pool).inspect(|it| bases.push(Arc::downgrade(it)))?,
        };
        let record_store = Arc::new(record_store);
        cached.cache.users.lock().push(record_store.clone());
        let (hits, misses, flushing, flushes, has_failed_flush) = Default::default();
        Ok(Self { cached, record_store, hits, misses, flushing, flushes, has_failed_flush })
    }

    /// Ends this disk's use of the cache, and frees the cache after its last use.
    pub fn leave(&self) {
        let bases = BASES.lock();
        let mut users = self.cache().users.lock();
        users.retain(|user| !Arc::ptr_eq(user, &self.record_store));
        let filler = self.cached.filler.lock().take_if(|_| users.is_empty());
        drop((users, bases));
        if let Some(filler) = filler {
            self.cached.fills.stop();
            let _ = filler.join();
            self.cache().pieces().release();
        }
    }

    pub fn cache(&self) -> &Arc<Cache> {
        &self.cached.cache
    }

    pub fn source(&self) -> &Arc<dyn Source> {
        &self.cached.source
    }

    pub fn as_base(&self) -> Base {
        Base { source: self.source().clone(), grace: self.cache().pieces().grace.clone() }
    }

    pub fn status(&self) -> CacheStatus {
        let cache = self.cache();
        CacheStatus {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            cached_bytes: cache.shared.backlog.stored_pages() * PAGE as u64,
            memory_bytes: cache.shared.space.heap.taken(Area::Primary),
            limit_bytes: cache.limit(),
            disks: cache.users.lock().len(),
            has_failed_flush: self.has_failed_flush.load(Relaxed),
        }
    }

    pub fn backing(&self) -> io::Result<&DirectFile> {
        match &self.cached.file {
            HostFile::Backing(file) => Ok(file),
            HostFile::Base(..) => Err(io::Error::other("a base is never written")),
        }
    }

    /// Reads a miss. The bytes go through memory of our own, since a guest could change its buffer
    /// before the cache had them.
    pub(super) fn read(&self, range: Range, mut data: Data<'_>, end: End<'_>) {
        let (source, cache) = (self.source(), self.cache());
        let unit = source.read_unit(range.offset);
        let start = range.offset / unit * unit;
        let len = (range.offset + range.len).next_multiple_of(unit).min(source.size()) - start;
        let mut pages = AlignedBuffer::new(len as usize);
        let time = cache.writes.lock().now;
        let succeeded = has_succeeded("read", source.read(start, &mut pages));
        if succeeded {
            data.write(&pages[(range.offset - start) as usize..]);
        }
        end.report(succeeded);
        if succeeded {
            self.cached.fills.offer(Fill::new(cache, page_at(start), pages, time, pages_of(range)));
        }
    }

    /// With `is_durable`, the write ends only after a flush.
    pub(super) fn write(&self, range: Range, mut data: Data<'_>, is_durable: bool, end: End<'_>) {
        let (within, len) = (range.offset as usize % PAGE, range.len as usize);
        let mut pages = AlignedBuffer::new(within + len);
        data.read_into(&mut pages[within..][..len]);
        let write = || self.backing()?.write(range.offset, &pages[within..][..len]);
        let (written, time) = self.cache().around_write(pages_of(range), write);
        let succeeded = has_succeeded("write to", written) && (!is_durable || self.flush());
        end.report(succeeded);
        if succeeded && pages.len() == len {
            let written = pages_of(range);
            self.cached.fills.offer(Fill::new(self.cache(), written.start, pages, time, written));
        }
    }

    pub(super) fn zero(&self, range: Range, is_durable: bool) -> bool {
        let zero = || self.backing()?.zero(range.offset, range.len);
        let (zeroed, _) = self.cache().around_write(pages_of(range), zero);
        has_succeeded("zero part of", zeroed) && (!is_durable || self.flush())
    }

    /// Makes the writes that have ended durable. After one failure it never succeeds again, since
    /// Linux forgets the writes that it could not store.
    pub fn flush(&self) -> bool {
        let begun_before = self.flushes.load(SeqCst);
        let _alone = self.flushing.lock();
        // A flush that has begun since this call has covered the same writes.
        let is_covered = self.flushes.load(SeqCst) > begun_before;
        if !is_covered && !self.has_failed_flush.load(Relaxed) {
            self.flushes.fetch_add(1, SeqCst);
            if let Err(error) = self.backing().and_then(|it| it.file.sync_data()) {
                let _ = self.record_store.put(FAILED_FLUSH, &(), None);
                self.has_failed_flush.store(true, Relaxed);
                log::error!(
                    "cannot flush a backing file, which may have lost writes: {error}. Every flush \
                     fails until the disk is removed and added again"
                );
            }
        }
        !self.has_failed_flush.load(Relaxed)
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        self.leave();
    }
}

pub(super) fn pages_of(Range { offset, len }: Range) -> std::ops::Range<PageNumber> {
    page_at(offset)..(offset + len).div_ceil(PAGE as u64) as PageNumber
}

fn has_succeeded(action: &str, outcome: io::Result<()>) -> bool {
    outcome.inspect_err(|error| warn_throttled!("cannot {action} a disk's file: {error}")).is_ok()
}
