//! The store itself, and what commands do with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::cache::{Cache, CacheStatus, CachedFile, HostFile};
use super::linear::LinearStore;
use super::paged::{Compression, PagedRecord, PagedStore};
use super::pieces::{
    self, Evidence, Inspect, Pieces, Relocation, Report, Rule, StoreConfig, Usage, check_size,
};
use super::request::Range;
use crate::device::{Engine, Spec};
use crate::records::{Record, RecordStore, Records};
use crate::text::size::Size;
use crate::transfer::{Grace, Pool};

pub(super) enum Layout {
    Linear(Box<LinearStore>),
    /// With the base that it overlays, if it has one.
    Paged(PagedStore, Option<CachedFile>),
    /// All data is in a backing file.
    Backed(CachedFile),
}

/// What an earlier release has left in a store. Only `upgrade` looks at it.
#[derive(Default)]
pub struct Leftovers {
    pub is_format_1: bool,
    pub device_markers: Vec<Spec>,
    pub may_have_unencrypted_files: bool,
}

pub struct Store {
    pub(super) layout: Layout,
    /// Tells when the queues have stopped using device memory, or a pin, that was taken away.
    pub grace: Arc<Grace>,
    pub leftovers: Mutex<Leftovers>,
}

impl Store {
    fn new(layout: Layout) -> Self {
        let grace = layout.pieces().grace.clone();
        Self { layout, grace, leftovers: Mutex::default() }
    }

    pub fn create(
        config: &StoreConfig,
        file: Option<HostFile>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let cached = |file| CachedFile::create(file, config, pool, record_store.clone());
        let file = file.map(cached).transpose()?;
        let base = file.as_ref().map(CachedFile::as_base);
        Ok(Self::new(match file {
            Some(file) if file.backing().is_ok() => Layout::Backed(file),
            None if !config.compresses => {
                Layout::Linear(LinearStore::create(config, pool, record_store)?.into())
            }
            file => Layout::Paged(PagedStore::create(config, base, pool, record_store)?, file),
        }))
    }

    /// Changes none of the disk's records, so the binary that wrote them can still take over
    /// instead. Once that is ruled out, call [`Self::finish_takeover`], before any queue runs.
    pub fn restore(
        records: &mut Records,
        file: Option<HostFile>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
        inspect: Inspect<'_>,
    ) -> Result<Self> {
        let cached = |file| CachedFile::restore(file, records, pool, record_store.clone());
        let file = file.map(cached).transpose()?;
        let base = file.as_ref().map(CachedFile::as_base);
        Ok(Self::new(match file {
            Some(file) if file.backing().is_ok() => Layout::Backed(file),
            None if !records.0.contains_key(PagedRecord::KEY) => {
                Layout::Linear(LinearStore::restore(records, pool, record_store, inspect)?.into())
            }
            file => {
                let paged = PagedStore::restore(records, base, pool, record_store, inspect)?;
                Layout::Paged(paged, file)
            }
        }))
    }

    /// Wipes and frees what is in `records` of a store that was being made or released.
    pub fn release_remains(
        records: &mut Records,
        file: Option<HostFile>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<()> {
        // A wipe that was cut short may have reached a piece's marker before the rest of its data.
        // If that piece counted as lost, it would be freed as it is.
        let store = Self::restore(records, file, pool, record_store, &mut |_, piece, _| {
            (piece.evidence, piece.vram_losses) = (Evidence::None, None);
            Ok(None)
        })?;
        store.release();
        Ok(())
    }

    /// Does the writing that [`Self::restore`] has left. It is safe to kill and to repeat, and the
    /// disk serves on whatever it returns.
    pub fn finish_takeover(&self) -> Result<()> {
        let maintenance = self.pieces().maintain()?;
        self.pieces().scrub_stale_copies();
        let deleted = self.pieces().delete_strays(&maintenance);
        deleted.and(match &self.layout {
            Layout::Linear(linear) => linear.start_journal(),
            Layout::Paged(paged, _) => paged.finish_takeover(&maintenance),
            Layout::Backed(_) => Ok(()),
        })
    }

    /// A disk on a backing file has only its cache's pieces.
    pub fn pieces(&self) -> &Pieces {
        self.layout.pieces()
    }

    fn cached_file(&self) -> Option<&CachedFile> {
        match &self.layout {
            Layout::Linear(_) => None,
            Layout::Paged(_, base) => base.as_ref(),
            Layout::Backed(file) => Some(file),
        }
    }

    /// The cache of the disk's backing file or base. Disks on one base have the same.
    pub fn cache(&self) -> Option<&Arc<Cache>> {
        self.cached_file().map(CachedFile::cache)
    }

    pub fn cache_status(&self) -> Option<CacheStatus> {
        self.cached_file().map(CachedFile::status)
    }

    pub fn backing_file(&self) -> Option<&std::fs::File> {
        Some(&self.cached_file()?.backing().ok()?.file)
    }

    /// Whether the data is in a backing file, and so outlasts the disk.
    pub fn is_backed(&self) -> bool {
        matches!(self.layout, Layout::Backed(_))
    }

    #[inline]
    pub fn size(&self) -> u64 {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.sections.size(),
            Layout::Paged(paged, _) => paged.size(),
            Layout::Backed(file) => file.cache().shared.size.load(Relaxed),
        }
    }

    /// Whether memory is taken as it is needed, as it always is on a compressed or cached disk.
    pub fn is_thin(&self) -> bool {
        self.pieces().is_thin
    }

    pub fn is_compressed(&self) -> bool {
        match &self.layout {
            Layout::Linear(_) => false,
            Layout::Paged(paged, base) => base.is_none() || paged.shared.backlog.compresses,
            Layout::Backed(file) => file.cache().compresses,
        }
    }

    pub fn compression(&self) -> Option<Compression> {
        let Layout::Paged(paged, _) = &self.layout else { return None };
        self.is_compressed().then(|| paged.compression())
    }

    pub fn memory_limit(&self) -> Option<u64> {
        match &self.layout {
            Layout::Backed(file) => Some(file.cache().limit()),
            _ => *self.pieces().memory_limit.lock(),
        }
    }

    /// Also raises the limit of the disk's cache, if that is lower.
    pub fn raise_memory_limit(&self, limit: u64) -> Result<()> {
        if let Some(cache) = self.cache() {
            let is_only_limit = self.is_backed() || self.memory_limit().is_none();
            check_is_raised(if is_only_limit { cache.limit() } else { 0 }, limit)?;
            cache.raise_limit(limit)?;
            if is_only_limit {
                return Ok(());
            }
        }
        let maintenance = self.pieces().maintain()?;
        let none = "the disk has no memory limit, and can only be given one when it is made";
        check_is_raised(self.memory_limit().context(none)?, limit)?;
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.persist(Some(limit)),
            Layout::Paged(paged, _) => paged.enlarge(&maintenance, self.size(), Some(limit)),
            Layout::Backed(_) => Ok(()),
        }
    }

    /// Adds zeros to the disk's end. If that fails, the disk is as it was.
    pub fn resize(&self, size: u64) -> Result<()> {
        let maintenance = self.pieces().maintain()?;
        let old = self.size();
        if size == old {
            return Ok(());
        }
        let (has, asked) = (Size(old), Size(size));
        ensure!(
            size > old,
            "a disk cannot shrink: it has {has} ({old} bytes), and {asked} was asked for"
        );
        check_size(size, 512)?;
        match &self.layout {
            Layout::Linear(linear) => linear.append(&maintenance, size - old),
            Layout::Paged(paged, _) => paged.enlarge(&maintenance, size, self.memory_limit()),
            Layout::Backed(_) => bail!(
                "the disk has the size of its backing file: remove it, grow the file, and add it again"
            ),
        }
    }

    /// Whether a write could ever find no room. Only preallocated memory counts.
    pub fn can_run_out(&self) -> bool {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.can_run_out(),
            Layout::Paged(paged, _) => paged.can_run_out(),
            Layout::Backed(_) => false,
        }
    }

    /// How many bytes at the start of `range` are known to be zeros without reading them.
    pub fn blank_len(&self, range: Range) -> u64 {
        let is_empty = |&(index, _): &(usize, u64)| self.pieces().location(index).is_none();
        match &self.layout {
            Layout::Linear(linear) => linear.runs(range).take_while(is_empty).map(|it| it.1).sum(),
            Layout::Paged(paged, _) => paged.blank_len(range),
            Layout::Backed(_) => 0,
        }
    }

    /// One entry for each device that holds part of the disk's data, or that it would grow on.
    pub fn usage(&self) -> Vec<Usage> {
        if self.is_backed() { Vec::new() } else { self.pieces().usage() }
    }

    /// Like [`Self::usage`], followed by the cache's entries.
    pub fn usage_with_cache(&self) -> Vec<Usage> {
        let of_cache = self.cache().map(|cache| cache.pieces().usage());
        self.usage().into_iter().chain(of_cache.unwrap_or_default()).collect()
    }

    /// Fails unless the devices have room for applying `rule` to all `stores`.
    pub fn check_relocation<'a>(
        stores: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Relocation> {
        let with_data = stores.into_iter().filter(|it| !it.is_backed());
        pieces::check_relocation(with_data.map(Self::pieces), rule)
    }

    /// Moves data as `rule` says, and returns the bytes moved. What is cached is dropped instead.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        self.cache().map(|cache| cache.relocate(rule)).transpose()?;
        if self.is_backed() { Ok(0) } else { pieces::relocate(self.pieces(), rule, report) }
    }

    /// Cancels the move or save that is running, and waits for its end.
    pub fn interrupt(&self) {
        self.pieces().interrupt();
    }

    fn thin_linear(&self) -> Option<&LinearStore> {
        let Layout::Linear(linear) = &self.layout else { return None };
        self.is_thin().then_some(linear)
    }

    /// Frees what discards have emptied, unless the disk is being moved or saved. A paged store
    /// does that by itself. Call it regularly.
    pub fn free_discarded(&self) -> Result<()> {
        let Some(linear) = self.thin_linear() else { return Ok(()) };
        linear.pieces.try_maintain().map_or(Ok(()), |it| linear.free_blank_pieces(&it))
    }

    /// Frees at once what discards have emptied. False if that could give a write no more room.
    pub fn make_room(&self) -> Result<bool> {
        let Some(linear) = self.thin_linear() else { return Ok(false) };
        linear.free_blank_pieces(&linear.pieces.maintain()?).map(|()| true)
    }

    /// Gives `range` of a thin linear store its memory. A write would too, but could not say why
    /// that has failed.
    pub fn provision(&self, range: Range) -> Result<()> {
        let Some(linear) = self.thin_linear() else { return Ok(()) };
        linear.runs(range).try_for_each(|(index, _)| linear.pieces.grow(index))
    }

    /// Runs `write`, which puts in what another disk has held. A compressed disk has a little more
    /// room for that than it gives a guest, so no guest may be writing meanwhile.
    pub fn refill<T>(&self, write: impl FnOnce() -> T) -> T {
        let Layout::Paged(paged, _) = &self.layout else { return write() };
        paged.shared.space.refill(write)
    }

    /// Counts a request that has ended towards the heat of the piece that has its first byte.
    pub fn note_use(&self, offset: u64, now_ns: u64) {
        match &self.layout {
            Layout::Linear(linear) => {
                if let Some((index, _)) = linear.runs(Range { offset, len: 1 }).next() {
                    linear.pieces.note_use(index, now_ns);
                }
            }
            Layout::Paged(paged, _) if paged.shared.note_use(offset, now_ns) => {}
            _ => _ = self.cache().is_some_and(|cache| cache.shared.note_use(offset, now_ns)),
        }
    }

    /// Makes sure that nothing in the disk's memory can be read again. No queue may be running.
    /// A base shows through again, and a backing file keeps its data.
    pub fn wipe(&self) -> Result<()> {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.wipe(&linear.pieces.maintain()?)?,
            Layout::Paged(paged, _) => paged.wipe(&self.pieces().maintain()?)?,
            Layout::Backed(file) => file.cache().clear(),
        }
        Ok(())
    }

    /// Wipes and frees all memory. No queue may be running, now or later.
    pub fn release(&self) {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.release(),
            Layout::Paged(paged, _) => paged.release(),
            Layout::Backed(file) => _ = file.flush(),
        }
        self.cached_file().inspect(|file| file.leave());
    }
}

impl Layout {
    fn pieces(&self) -> &Pieces {
        match self {
            Self::Linear(linear) => &linear.pieces,
            Self::Paged(paged, _) => paged.shared.pieces(),
            Self::Backed(file) => file.cache().pieces(),
        }
    }

    /// How the devices move data while no guest asks them to.
    pub fn engine(&self) -> Engine {
        if let Self::Paged(paged, _) = self { paged.shared.engine } else { Engine::Copy }
    }
}

fn check_is_raised(old: u64, new: u64) -> Result<()> {
    let (old, new) = (Size(old), Size(new));
    ensure!(new >= old, "a memory limit can only be raised: it is {old}, and {new} was asked for");
    Ok(())
}
