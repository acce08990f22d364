//! A disk's bytes. It knows no virtio and no vendor API.
//!
//! A store has one of two layouts, `linear` or `paged`, and both keep their data in `pieces`.
//! [`Store`], [`Io`] and [`Snapshot`] stand for either, so nothing above knows which a disk has.

mod linear;
mod paged;
pub mod pieces;
mod request;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use self::linear::{LinearIo, LinearStore};
use self::paged::{FrozenLeaf, LEAF_LEN, PagedIo, PagedOptions, PagedRecord, PagedStore, Source};
use self::pieces::{ContentsLock, Frozen, Inspect, PieceIo, Pieces, Relocation, WriteGate};
use self::request::BlockingIo;
use crate::device::block::PAGE;
use crate::device::{Engine, Op, Spec};
use crate::records::{Record, RecordStore, Records};
use crate::text::size::Size;
use crate::transfer::{Batch, Data, Grace, Pinner, Pool};

pub use self::paged::Compression;
pub use self::pieces::{
    LivePiece, MIN_MEMORY_LIMIT, Placement, Report, Rule, Share, StoreConfig, Usage, check_size,
};
pub use self::request::{AsyncIo, OnLongWait, Progress, Range, is_zero};

enum Layout {
    Linear(Box<LinearStore>),
    Paged(PagedStore),
}

/// What an earlier release has left in a store. Only `upgrade` looks at it.
#[derive(Default)]
pub struct Leftovers {
    pub is_format_1: bool,
    pub device_markers: Vec<Spec>,
    pub may_have_unencrypted_files: bool,
}

pub struct Store {
    layout: Layout,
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
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let Some(engine) = config.compress_with else {
            let linear = LinearStore::create(config, pool, record_store)?;
            return Ok(Self::new(Layout::Linear(linear.into())));
        };
        let compresses = !crate::sys::test_switch::on("paged-uncompressed");
        let options = PagedOptions { engine, compresses, source: None };
        Ok(Self::new(Layout::Paged(PagedStore::create(config, options, pool, record_store)?)))
    }

    /// Changes none of the disk's records, so the binary that wrote them can still take over
    /// instead. Once that is ruled out, call [`Self::finish_takeover`], before any queue runs.
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
        inspect: Inspect<'_>,
    ) -> Result<Self> {
        Ok(Self::new(if records.0.contains_key(PagedRecord::KEY) {
            Layout::Paged(PagedStore::restore(records, None, pool, record_store, inspect)?)
        } else {
            Layout::Linear(LinearStore::restore(records, pool, record_store, inspect)?.into())
        }))
    }

    /// Does the writing that [`Self::restore`] has left. It is safe to kill and to repeat, and the
    /// disk serves on whatever it returns.
    pub fn finish_takeover(&self) -> Result<()> {
        let maintenance = self.pieces().maintain()?;
        self.pieces().scrub_stale_copies();
        let deleted = self.pieces().delete_strays(&maintenance);
        deleted.and(match &self.layout {
            Layout::Linear(linear) => linear.start_journal(),
            Layout::Paged(paged) => paged.finish_takeover(&maintenance),
        })
    }

    pub fn pieces(&self) -> &Pieces {
        self.layout.pieces()
    }

    #[inline]
    pub fn size(&self) -> u64 {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.sections.size(),
            Layout::Paged(paged) => paged.size(),
        }
    }

    /// Whether memory is taken as it is needed, as it always is on a compressed disk.
    pub fn is_thin(&self) -> bool {
        self.pieces().is_thin
    }

    pub fn is_compressed(&self) -> bool {
        matches!(self.layout, Layout::Paged(_))
    }

    pub fn compression(&self) -> Option<Compression> {
        if let Layout::Paged(paged) = &self.layout { Some(paged.compression()) } else { None }
    }

    pub fn memory_limit(&self) -> Option<u64> {
        *self.pieces().memory_limit.lock()
    }

    pub fn raise_memory_limit(&self, limit: u64) -> Result<()> {
        let maintenance = self.pieces().maintain()?;
        let old = self.memory_limit().map(Size);
        let old =
            old.context("the disk has no memory limit, and can only be given one when it is made")?;
        let new = Size(limit);
        ensure!(
            new >= old,
            "a memory limit can only be raised: it is {old}, and {new} was asked for"
        );
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.persist(Some(limit)),
            Layout::Paged(paged) => paged.enlarge(&maintenance, self.size(), Some(limit)),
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
        check_size(size, if self.is_compressed() { PAGE as u64 } else { 512 })?;
        match &self.layout {
            Layout::Linear(linear) => linear.append(&maintenance, size - old),
            Layout::Paged(paged) => paged.enlarge(&maintenance, size, self.memory_limit()),
        }
    }

    /// Whether a write could ever find no room. Only preallocated memory counts.
    pub fn can_run_out(&self) -> bool {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.can_run_out(),
            Layout::Paged(paged) => paged.can_run_out(),
        }
    }

    /// How many bytes at the start of `range` are known to be zeros without reading them.
    pub fn blank_len(&self, range: Range) -> u64 {
        let is_empty = |&(index, _): &(usize, u64)| self.pieces().backing(index).is_none();
        match &self.layout {
            Layout::Linear(linear) => linear.runs(range).take_while(is_empty).map(|it| it.1).sum(),
            Layout::Paged(paged) => paged.blank_len(range),
        }
    }

    /// One entry for each device that holds part of the disk, or that it would grow on.
    pub fn usage(&self) -> Vec<Usage> {
        self.pieces().usage()
    }

    /// Fails unless the devices have room for applying `rule` to all `stores`.
    pub fn check_relocation<'a>(
        stores: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Relocation> {
        Pieces::check_relocation(stores.into_iter().map(Self::pieces), rule)
    }

    /// Moves device memory as `rule` says, and returns the bytes moved.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        self.pieces().relocate(rule, report)
    }

    /// Cancels the move or save that is running, and waits for its end.
    pub fn interrupt(&self) {
        self.pieces().interrupt();
    }

    fn thin_linear(&self) -> Option<&LinearStore> {
        if let Layout::Linear(linear) = &self.layout
            && self.is_thin()
        {
            Some(linear)
        } else {
            None
        }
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
        if let Layout::Paged(paged) = &self.layout {
            paged.shared.space.refill(write)
        } else {
            write()
        }
    }

    /// Does `requests`, each with its own buffer, and blocks until they have ended. False if one
    /// has failed. Between calls the thread holds no device queue and delays no grace period.
    pub fn transfer<'m>(
        &'m self,
        requests: impl IntoIterator<Item = (Op, Range, &'m mut [u8])>,
        on_long_wait: OnLongWait<'_>,
    ) -> Result<bool> {
        let mut io = BlockingIo::new(Io::new(self, self.layout.engine(), None), on_long_wait);
        for (op, range, buffer) in requests {
            io.submit(op, range, &mut buffer.into())?;
            if io.has_failed {
                break;
            }
        }
        io.finish()?;
        Ok(!io.has_failed)
    }

    /// Counts a request that has ended towards the heat of the piece that has its first byte.
    pub fn note_use(&self, offset: u64, now_ns: u64) {
        let index = match &self.layout {
            Layout::Linear(linear) => linear.runs(Range { offset, len: 1 }).next().map(|it| it.0),
            Layout::Paged(paged) => paged.piece_at(offset),
        };
        if let Some(index) = index {
            self.pieces().sections.of(index).uses(index).note(now_ns);
        }
    }

    /// The disk as it is at this moment. It waits for a move or another snapshot to end, and lets
    /// later moves run.
    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        let pieces = self.pieces();
        let maintenance = pieces.maintain()?;
        let regions = match &self.layout {
            Layout::Linear(linear) => {
                let gates = (0..pieces.sections.piece_count()).map(|it| &pieces.piece(it).gate);
                let frozen = WriteGate::freeze_all(gates, &self.grace).into_iter().enumerate();
                let with_data = frozen.filter(|(index, _)| pieces.backing(*index).is_some());
                with_data
                    .map(|(index, _frozen)| (index, Region::Piece { linear, _frozen }))
                    .collect()
            }
            Layout::Paged(paged) => {
                let leaves = paged.freeze(&maintenance)?.into_iter();
                leaves.map(|leaf| (leaf.0 as usize, Region::Leaf(paged, leaf))).collect()
            }
        };
        let _contents = maintenance.contents;
        let mut snapshot = Snapshot { store: self, regions, left: 0, _contents };
        snapshot.left = snapshot.regions.keys().map(|&number| snapshot.len_of(number)).sum();
        Ok(snapshot)
    }

    /// Makes sure that nothing which the disk held can ever be read again. No queue may be running.
    pub fn wipe(&self) -> Result<()> {
        let maintenance = self.pieces().maintain()?;
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.wipe(&maintenance),
            Layout::Paged(paged) => paged.wipe(&maintenance),
        }
    }

    /// Wipes and frees all memory. No queue may be running, now or later.
    pub fn release(&self) {
        match &self.layout {
            Layout::Linear(linear) => linear.pieces.release(),
            Layout::Paged(paged) => paged.release(),
        }
    }
}

impl Layout {
    fn pieces(&self) -> &Pieces {
        match self {
            Self::Linear(linear) => &linear.pieces,
            Self::Paged(paged) => paged.shared.pieces(),
        }
    }

    /// How the devices move data while no guest asks them to.
    fn engine(&self) -> Engine {
        if let Self::Paged(paged) = self { paged.shared.engine } else { Engine::Copy }
    }
}

impl Source for Store {
    fn read_page(&self, offset: u64, page: &mut [u8; PAGE]) -> Result<()> {
        let range = Range { offset, len: self.size().saturating_sub(offset).min(PAGE as u64) };
        ensure!(self.transfer([(Op::Read, range, &mut page[..])], &|_| Ok(()))?, "it is lost");
        Ok(())
    }
}

/// A part of a store that may hold data. Writes to it wait until this is dropped.
enum Region<'a> {
    Piece { linear: &'a LinearStore, _frozen: Frozen<'a> },
    Leaf(&'a PagedStore, FrozenLeaf<'a>),
}

/// A store's contents at one moment, which are read once, a region at a time. Guests' reads go on.
/// A write waits until its region has been read, and that region is taken next.
pub struct Snapshot<'a> {
    store: &'a Store,
    /// By the number of the piece or leaf. All else is zeros.
    regions: BTreeMap<usize, Region<'a>>,
    /// The bytes of `regions`.
    pub left: u64,
    _contents: ContentsLock<'a>,
}

impl Snapshot<'_> {
    fn len_of(&self, number: usize) -> u64 {
        match &self.store.layout {
            Layout::Linear(linear) => linear.pieces.piece_len(number),
            Layout::Paged(paged) => {
                paged.size().saturating_sub(number as u64 * LEAF_LEN).min(LEAF_LEN)
            }
        }
    }

    /// Reads one region, and gives `sink` its bytes, in parts with their offsets on the disk. They
    /// are known to be intact only once this has succeeded.
    pub fn read_next(
        &mut self,
        buffer: &mut Vec<u8>,
        on_long_wait: OnLongWait<'_>,
        mut sink: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (store, pieces) = (self.store, self.store.pieces());
        // What is read can be verified only in the memory that it was read from.
        let no_moves = pieces.lock_moves()?;
        let wanted = match &store.layout {
            Layout::Linear(linear) => linear.wanted.load(Relaxed),
            Layout::Paged(paged) => paged.shared.table.wanted.load(Relaxed),
        };
        let next = self.regions.remove_entry(&wanted).or_else(|| self.regions.pop_first());
        let (number, region) = next.context("the snapshot has been read")?;
        let len = self.len_of(number);
        self.left -= len;
        let (ranges, origins) = match &region {
            Region::Piece { linear, .. } => {
                (linear.ranges_of(number, LEAF_LEN)?, pieces.origins([number].into_iter()))
            }
            Region::Leaf(paged, leaf) => {
                (vec![Range { offset: number as u64 * LEAF_LEN, len }], paged.origins(leaf))
            }
        };
        let mut region = Some((region, no_moves));
        for (position, &range) in ranges.iter().enumerate() {
            buffer.resize(range.len as usize, 0);
            let is_last = position + 1 == ranges.len();
            let is_intact = store.transfer([(Op::Read, range, &mut buffer[..])], on_long_wait)?
                && (!is_last || pieces.verify(&origins, store.layout.engine()).is_ok());
            if !is_intact
                && !store.is_compressed()
                && let Some(backing) = pieces.backing(number)
            {
                // This error names the device.
                backing.live()?;
            }
            let Range { offset, len } = range;
            ensure!(is_intact, "some of the {} at byte {offset} are lost or damaged", Size(len));
            // Writes and moves need not wait for the last part to be stored.
            region.take_if(|_| is_last);
            sink(offset, buffer)?;
        }
        Ok(())
    }
}

/// One queue's I/O on a store.
///
/// Both layouts call into `transfer`, so the compiler would not inline those calls by itself, yet it
/// would inline the paged store into the queue's loop. The `inline` attributes reverse both choices,
/// so that the linear path stays short.
pub enum Io<'m> {
    Linear(LinearIo<'m>),
    Paged(Box<PagedIo<'m>>),
}

impl<'m> AsyncIo<'m> for Io<'m> {
    #[inline(always)]
    fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        match self {
            Self::Linear(linear) => linear.start(batch, op, range, data, request, jobs),
            Self::Paged(paged) => paged.start(batch, op, range, data, request, jobs),
        }
    }

    #[inline]
    fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        match self {
            Self::Linear(linear) => linear.io.reap(more, ended),
            Self::Paged(paged) => paged.reap(more, ended),
        }
    }
}

impl<'m> Io<'m> {
    /// Its owner must call `reap` regularly, or else [`Self::sleep`].
    pub fn new(store: &'m Store, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        match &store.layout {
            Layout::Linear(linear) => Self::Linear(LinearIo::new(linear, engine, pinner)),
            Layout::Paged(paged) => Self::Paged(PagedIo::new(&paged.shared, engine, pinner).into()),
        }
    }

    fn pause<T>(&mut self, pause: impl FnOnce(&mut PieceIo<'m>) -> T) -> T {
        match self {
            Self::Linear(linear) => pause(&mut linear.io),
            Self::Paged(paged) => paged.pause(pause),
        }
    }

    /// Spins until `done`, with the devices kept ready for a lone request.
    pub fn watch(&mut self, done: impl FnMut() -> bool) {
        self.pause(|io| io.transfers.watch(&mut io.reader, done));
    }

    /// Runs `sleep`. If no job is running, nobody has to wait for this queue meanwhile.
    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.pause(|io| io.transfers.sleep(&mut io.reader, sleep))
    }

    /// Lets go of devices that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        self.pause(|io| io.transfers.trim())
    }

    /// On a linear store, opens a device queue on each device that holds data, and keeps all device
    /// queues from then on, so that no request has to open one. If a device gives none here, its
    /// first request asks again.
    pub fn keep_device_queues(&mut self) {
        let Self::Linear(LinearIo { io, .. }) = self else { return };
        let usages = io.pieces.usage().into_iter().filter(|usage| usage.bytes > 0);
        usages.filter_map(|usage| usage.open).for_each(|it| io.transfers.keep_device_queue(&it));
    }
}
