//! The table of pieces: putting memory in, taking it out, and wiping it.
//!
//! New memory is recorded before the table points to it, so a kill at any instant leaves one whole
//! copy of each piece on record.
//!
//! The order of the locks: `contents`, `moves`, `targets`, `strays`, and then the others, which are
//! brief.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};

use super::descriptors::PersistedDescriptor;
use super::gate::Frozen;
use super::heat::Heat;
use super::layout::{Address, Piece, Run, Section, Sections};
use super::memory::{DisplacedPages, Location, PieceMemory};
use super::records::{
    COPIES, CopyRecord, Evidence, LISTED_SECTIONS, PIECES, PieceRecord, Placement, STORE,
    SectionRole, StoreRecord, put_export,
};
use super::targets::{GrowthTarget, Preallocation, Targets};
use crate::device::{Engine, ExportedMemory, Spec};
use crate::records::RecordStore;
use crate::store::request::Range;
use crate::text::size::Size;
use crate::transfer::{Allocation, Grace, OpenDevice, Pool, Reader};

/// Is told the bytes done and the total, and returns false to cancel.
pub type Report<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

/// For work that nobody watches or cancels.
pub const NO_REPORT: Report<'static> = &|_, _| true;

/// The sole right to move, free, save or wipe the pieces of a store that has not been released.
pub struct Maintenance<'a> {
    pub contents: ContentsLock<'a>,
    pub moves: MoveLock<'a>,
}

/// Keeps out all maintenance but moves, which do not change what a piece holds. A save keeps only
/// this lock for its whole length, so that a card can be freed meanwhile.
pub type ContentsLock<'a> = MutexGuard<'a, ()>;

/// The sole right to move the pieces of a store that has not been released.
pub struct MoveLock<'a> {
    _is_released: MutexGuard<'a, bool>,
}

/// A piece that has memory, and has not lost its contents.
pub struct LivePiece {
    pub index: usize,
    pub len: u64,
    pub placement: Placement,
    pub heat: Heat,
    /// It holds only copies of a file's pages.
    pub is_cache: bool,
    /// It may share its allocation with other pieces, and then frees no memory by leaving alone.
    pub is_in_bulk: bool,
}

/// How much of a disk is on one device.
pub struct Usage {
    pub device: Spec,
    /// `None` while the device is not open.
    pub open: Option<Arc<OpenDevice>>,
    pub bytes: u64,
    /// How many of `bytes` are here only until they are unparked.
    pub parked_bytes: u64,
    pub lost_bytes: u64,
}

/// Pieces that are about to be read, each with its memory, for [`Pieces::verify`] afterwards.
pub struct Origins(Vec<(usize, Arc<Location>)>);

pub struct Pieces {
    pub sections: Sections,
    pub displaced_pages: DisplacedPages,
    /// Tells when the queues have stopped using what was taken out of the table.
    pub grace: Arc<Grace>,
    pub pool: Arc<Pool>,
    pub record_store: RecordStore,
    /// Whether pieces get memory only when it is needed.
    pub is_thin: bool,
    /// Whether they hold only copies. Such pieces are dropped, where others would be moved.
    pub is_cache: bool,
    /// The most memory that the pieces take outside the spill. It changes only under maintenance.
    pub memory_limit: Mutex<Option<u64>>,
    /// Queue threads take this lock in [`Self::grow`], so no holder may wait for them.
    pub(super) targets: Mutex<Targets>,
    /// Pieces past the last section that may be on record, from a resize that did not finish.
    pub(super) strays: Mutex<Vec<usize>>,
    pub(super) preallocations: Mutex<BTreeMap<usize, Preallocation>>,
    /// Memory that an earlier process was moving a piece to or from. It may be the piece's own.
    pub(super) stale_copies: Mutex<Vec<(usize, CopyRecord, ExportedMemory)>>,
    /// True once the store is released. Its records may be another disk's by then, so nothing may
    /// write them or save the store.
    moves: Mutex<bool>,
    contents: Mutex<()>,
    /// Cancels moves and saves.
    interrupted: AtomicBool,
}

impl Pieces {
    /// Pieces that are all empty. It writes no record, and opens no target.
    pub fn new(record: &StoreRecord, pool: &Arc<Pool>, record_store: RecordStore) -> Self {
        let first = Section::new(record.first_section.clone(), record.stripe_size, None);
        let sections = Sections::new(first);
        for later in &record.later_sections {
            sections.append(sections.next(later.clone()));
        }
        Self {
            sections,
            displaced_pages: DisplacedPages::default(),
            grace: Grace::new(),
            pool: pool.clone(),
            record_store,
            is_thin: !record.targets.is_empty(),
            is_cache: false,
            memory_limit: Mutex::new(record.memory_limit),
            targets: Mutex::default(),
            strays: Mutex::default(),
            preallocations: Mutex::default(),
            stale_copies: Mutex::default(),
            moves: Mutex::new(false),
            contents: Mutex::default(),
            interrupted: AtomicBool::new(false),
        }
    }

    pub fn open_targets(&self, record: &StoreRecord) {
        let mut targets = record.targets.iter().map(|it| GrowthTarget::open(it, &self.pool));
        let columns = targets.by_ref().take(record.first_section.columns.len()).collect();
        *self.targets.lock() = Targets { columns, spill: targets.next() };
    }

    #[inline]
    pub fn piece(&self, index: usize) -> &Piece {
        self.sections.of(index).piece(index)
    }

    pub fn piece_len(&self, index: usize) -> u64 {
        self.sections.of(index).piece_len(index) as u64
    }

    /// `None` if the piece is empty.
    pub fn location(&self, index: usize) -> Option<Arc<Location>> {
        self.piece(index).location.snapshot()
    }

    /// The pieces that are not empty, with their numbers.
    pub fn locations(&self) -> impl Iterator<Item = (usize, Arc<Location>)> {
        (0..self.sections.piece_count()).filter_map(|index| Some((index, self.location(index)?)))
    }

    /// The memory at `address`, unless it is lost. `reader` holds up a move of its piece.
    #[inline]
    pub fn allocation<'r>(
        &'r self,
        reader: &'r Reader,
        address: Address,
    ) -> Option<&'r Allocation> {
        Some(&self.piece(address.piece()).location.get(reader)?.live().ok()?.allocation)
    }

    /// Whether a write to these addresses may start now. If not, their piece is being moved.
    #[inline]
    pub fn admits_write(&self, _: &Reader, range: Range) -> bool {
        let address = Address(range.offset);
        let run = Run { piece: address.piece(), offset: address.offset(), len: range.len as usize };
        let section = self.sections.of(run.piece);
        section.piece(run.piece).gate.admits(|| section.parts_of(&run))
    }

    pub(super) fn role_of(&self, index: usize) -> SectionRole {
        self.sections.of(index).record.role
    }

    /// Whether a piece keeps its memory even while it holds nothing.
    pub(super) fn is_permanent(&self, index: usize) -> bool {
        !self.is_thin || self.role_of(index) == SectionRole::PreallocatedSpill
    }

    /// Whether the parent holds a descriptor for each piece on `device`.
    pub fn outlives_process(&self, device: &OpenDevice) -> bool {
        self.record_store.is_persistent() && device.capabilities.exports
    }

    /// One entry for each device that holds a piece, or that is a target.
    pub fn usage(&self) -> Vec<Usage> {
        let locations: Vec<_> = self.locations().collect();
        let targets = self.target_placements();
        let placements = locations.iter().map(|(_, it)| &it.placement).chain(&targets);
        let usage_of = |device: &Spec| {
            let (mut bytes, mut parked_bytes, mut lost_bytes) = (0, 0, 0);
            for (index, it) in locations.iter().filter(|(_, it)| it.placement.device == *device) {
                let len = self.piece_len(*index);
                if it.live().is_ok() {
                    bytes += len;
                    parked_bytes += if it.placement.parked_from.is_some() { len } else { 0 };
                } else {
                    lost_bytes += len;
                }
            }
            let open = self.pool.find(device);
            Usage { device: device.clone(), open, bytes, parked_bytes, lost_bytes }
        };
        placements.map(|it| &it.device).unique().map(usage_of).collect()
    }

    pub fn live_pieces(&self) -> Vec<LivePiece> {
        let now = crate::sys::now_ns();
        let describe = |(index, location): (usize, Arc<Location>)| {
            let is_in_bulk = location.live().ok()?.device().capabilities.bulk;
            let len = self.piece_len(index);
            let heat = self.sections.of(index).uses(index).heat(len, now);
            let (placement, is_cache) = (location.placement.clone(), self.is_cache);
            Some(LivePiece { index, len, placement, heat, is_cache, is_in_bulk })
        };
        self.locations().filter_map(describe).collect()
    }

    /// Counts a request towards the heat of a piece.
    pub fn note_use(&self, index: usize, now_ns: u64) {
        self.sections.of(index).uses(index).note(now_ns);
    }

    /// Where new pieces would go. Empty if that cannot be told now.
    pub fn target_placements(&self) -> Vec<Placement> {
        // A queue may hold this lock inside a driver that hangs, which must not block the caller.
        let targets = self.targets.try_lock_for(Duration::from_millis(100));
        targets.map_or(Vec::new(), |targets| targets.placements())
    }

    pub fn maintain(&self) -> Result<Maintenance<'_>> {
        Ok(Maintenance { contents: self.contents.lock(), moves: self.lock_moves()? })
    }

    pub fn try_maintain(&self) -> Option<Maintenance<'_>> {
        let contents = self.contents.try_lock()?;
        let moves = MoveLock { _is_released: self.moves.try_lock().filter(|it| !**it)? };
        Some(Maintenance { contents, moves })
    }

    pub fn lock_moves(&self) -> Result<MoveLock<'_>> {
        let is_released = self.moves.lock();
        ensure!(!*is_released, "the disk has been removed");
        Ok(MoveLock { _is_released: is_released })
    }

    /// For a caller that has other disks to look after. `None` if the disk has been removed.
    pub(super) fn lock_moves_soon(&self) -> Result<Option<MoveLock<'_>>> {
        let lock = self.moves.try_lock_for(Duration::from_secs(1));
        let is_released = lock.context("a command is busy with the disk")?;
        Ok((!*is_released).then_some(MoveLock { _is_released: is_released }))
    }

    /// Cancels the move or save that is running, and waits for its end. One that was waiting for
    /// its turn may start afterwards.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Relaxed);
        drop(self.maintain());
        self.interrupted.store(false, Relaxed);
    }

    /// Reports how far a move or a save has come, and fails if it has been cancelled.
    pub fn report_progress(&self, report: Report<'_>, done: u64, total: u64) -> Result<()> {
        ensure!(!self.interrupted.load(Relaxed) && report(done, total), "cancelled");
        Ok(())
    }

    pub(super) fn describe(&self, targets: &Targets) -> StoreRecord {
        let first = &self.sections.first;
        let later = self.sections.iter().take(LISTED_SECTIONS).skip(1);
        StoreRecord {
            later_sections: later.map(|section| section.record.clone()).collect(),
            targets: targets.placements(),
            memory_limit: *self.memory_limit.lock(),
            ..StoreRecord::new(first.record.clone(), first.stripe_size)
        }
    }

    pub fn record(&self) -> StoreRecord {
        self.describe(&self.targets.lock())
    }

    /// Writes the [`StoreRecord`] with this limit, and then applies the limit.
    pub fn persist(&self, memory_limit: Option<u64>) -> Result<()> {
        let targets = self.targets.lock();
        let record = StoreRecord { memory_limit, ..self.describe(&targets) };
        self.record_store.put(STORE, &record, None)?;
        *self.memory_limit.lock() = memory_limit;
        Ok(())
    }

    pub fn persist_piece(
        &self,
        index: usize,
        record: &PieceRecord,
        export: Option<&ExportedMemory>,
    ) -> Result<()> {
        put_export(&self.record_store, &format!("{PIECES}/{index}"), record, export)
    }

    /// Allocations of zeros, which can be exported if the store outlives its process.
    pub(super) fn allocate_each(
        &self,
        device: &Arc<OpenDevice>,
        lens: &[usize],
    ) -> Result<Vec<Allocation>, crate::device::Error> {
        if self.record_store.is_persistent() {
            Allocation::allocate(device, lens)
        } else {
            Allocation::allocate_private(device, lens)
        }
    }

    /// An allocation of zeros for piece `index`.
    pub(super) fn allocate(&self, device: &Arc<OpenDevice>, index: usize) -> Result<Allocation> {
        let allocated = self.allocate_each(device, &[self.piece_len(index) as usize]);
        let allocation = allocated.with_context(|| device.spec.clone())?.pop();
        allocation.context("the device returned no memory")
    }

    /// Gives a new allocation on a GPU its reset marker. The displaced page keeps its contents,
    /// since the piece's present memory may be using it.
    pub(super) fn prepare(&self, index: usize, mut allocation: Allocation) -> Result<PieceMemory> {
        allocation.journal_position = Address::new(index, 0).0;
        let mut memory = PieceMemory::new(allocation);
        if memory.device().spec.is_gpu() {
            self.displaced_pages.allocate(index, &self.record_store)?;
            memory.displaced = self.displaced_pages.get(index, memory.allocation.len)?.into();
            memory.set_marker(memory.write_marker()?);
        }
        Ok(memory)
    }

    /// Writes down that `memory` holds piece `index`. From here on a crash leaves the piece there,
    /// so it must have the piece's contents, and go into the table before any further write.
    pub(super) fn commit(
        &self,
        index: usize,
        mut memory: PieceMemory,
        at: &Placement,
    ) -> Result<Location> {
        let mut persist = || {
            let is_persistent = self.record_store.is_persistent();
            let export = if is_persistent { memory.allocation.export()? } else { None };
            self.persist_piece(index, &memory.record(at), export.as_ref())?;
            anyhow::Ok(export.map(|_| PersistedDescriptor::new()))
        };
        let descriptor = persist().inspect_err(|_| memory.allocation.scrub())?;
        Ok(Location { placement: at.clone(), memory: Some(memory), descriptor })
    }

    /// Makes an allocation of zeros the memory of a piece that is empty or lost.
    pub(super) fn commit_blank(
        &self,
        index: usize,
        allocation: Allocation,
        at: &Placement,
    ) -> Result<Location> {
        // A kill may have left the displaced page of the piece's last memory behind.
        self.displaced_pages.discard(index);
        self.commit(index, self.prepare(index, allocation)?, at)
    }

    pub fn freeze<'a>(&'a self, _: &'a Maintenance<'_>, index: usize) -> Frozen<'a> {
        self.piece(index).gate.freeze(&self.grace)
    }

    /// Changes a piece's entry and thaws it. The old memory is wiped once no job can be using it.
    pub(super) fn switch(&self, index: usize, frozen: Frozen<'_>, location: Option<Location>) {
        let emptied = location.is_none();
        let keeps_page = location.as_ref().is_some_and(Location::has_displaced_page);
        let retired = self.piece(index).location.replace(location.map(Arc::new));
        if emptied {
            // Once an empty piece has thawed, a write may use its displaced page at any moment.
            self.displaced_pages.discard(index);
        }
        drop(frozen);
        for old in self.grace.reclaim([retired]) {
            if let Some(memory) = &old.memory {
                memory.allocation.scrub();
            }
        }
        if !emptied && !keeps_page {
            // Until here, a read of the old memory may have been using the displaced page.
            self.displaced_pages.discard(index);
        }
    }

    /// Empties a piece whose contents are not needed, and gives its memory back.
    pub fn free(&self, index: usize, frozen: Frozen<'_>) -> Result<()> {
        // Once the record has gone, a kill would free the memory as it is.
        if let Some(location) = self.location(index)
            && let Ok(memory) = location.live()
            && !memory.device().capabilities.scrubbed
        {
            let _ = memory.zero();
        }
        self.record_store.delete(&format!("{PIECES}/{index}"))?;
        self.switch(index, frozen, None);
        Ok(())
    }

    /// The memory that these pieces have now, as far as it is not lost already.
    pub fn origins(&self, indexes: impl Iterator<Item = usize>) -> Origins {
        let found =
            indexes.sorted_unstable().dedup().filter_map(|it| Some((it, self.location(it)?)));
        Origins(found.filter(|(_, location)| location.live().is_ok()).collect())
    }

    /// Whether any of these pieces has been given other memory since `origins` were taken.
    pub fn have_moved(&self, reader: &Reader, origins: &Origins) -> bool {
        origins.0.iter().any(|(index, then)| {
            self.piece(*index).location.get(reader).is_none_or(|now| !std::ptr::eq(now, &**then))
        })
    }

    /// Confirms that what was read since `origins` were taken is real data. It fails if a piece has
    /// moved meanwhile, or has lost its contents, in which case its device is taken out of use.
    pub fn verify(&self, origins: &Origins, engine: Engine) -> Result<()> {
        // A piece that is found in its place is not scrubbed before this reader has left.
        let reader = self.grace.reader();
        ensure!(!self.have_moved(&reader, origins), "a piece has moved");
        let mut memories: Vec<_> = origins.0.iter().map(|(_, it)| it.live()).try_collect()?;
        memories.retain(|memory| memory.marker.get().is_some());
        memories.sort_by_key(|memory| Arc::as_ptr(memory.device()));
        for memories in memories.chunk_by(|one, other| Arc::ptr_eq(one.device(), other.device())) {
            for (memory, is_intact) in
                memories.iter().zip(PieceMemory::are_intact(memories, engine)?)
            {
                if !is_intact {
                    memory.check_marker()?;
                }
            }
        }
        Ok(())
    }

    /// Makes sure that nothing which the pieces held can be read again. No queue may be running.
    ///
    /// They then read as zeros. A lost piece gets new memory if its device has any to give, and
    /// otherwise goes on giving I/O errors, which is no reason for the wipe to fail.
    pub fn wipe(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        for (index, location) in self.locations() {
            if !self.is_permanent(index) {
                self.free(index, self.freeze(maintenance, index))?;
            } else if location.live().and_then(PieceMemory::zero).is_err() {
                self.give_up(maintenance, index, &location)?;
            } else if !location.has_displaced_page() {
                // A move to a GPU that never finished may have left a copy there.
                self.displaced_pages.discard(index);
            }
        }
        let count = self.sections.piece_count();
        let preallocated = self.preallocations.lock().range(..count).map(|it| *it.0).collect_vec();
        // A file that cannot be zeroed now is zeroed before its next use.
        let _ = preallocated.into_iter().try_for_each(|it| self.blank_preallocation(it).map(drop));
        self.replace_lost_pieces(maintenance);
        Ok(())
    }

    /// Lets go of memory that cannot be blanked, so that no later process serves it.
    fn give_up(&self, maintenance: &Maintenance<'_>, index: usize, old: &Location) -> Result<()> {
        let placement = old.placement.clone();
        let record = PieceRecord { placement, evidence: Evidence::None, vram_losses: None };
        self.persist_piece(index, &record, None)?;
        self.displaced_pages.discard(index);
        // A device that has failed stays in the table. That keeps it open, and so known as failed.
        if old.memory.as_ref().is_none_or(|memory| memory.device().failure().is_none()) {
            let lost = Location { placement: record.placement, memory: None, descriptor: None };
            self.switch(index, self.freeze(maintenance, index), Some(lost));
        }
        Ok(())
    }

    fn replace_lost_pieces(&self, maintenance: &Maintenance<'_>) {
        // Each device's first refusal, and the bytes that stay lost on it.
        let mut refusals = HashMap::new();
        for (index, lost) in self.locations().filter(|(_, location)| location.live().is_err()) {
            let device = &lost.placement.device;
            if let Some((_, bytes)) = refusals.get_mut(device) {
                *bytes += self.piece_len(index);
                continue;
            }
            let allocation = self.pool.open_stored(device).and_then(|it| self.allocate(&it, index));
            match allocation.and_then(|it| self.commit_blank(index, it, &lost.placement)) {
                Ok(blank) => self.switch(index, self.freeze(maintenance, index), Some(blank)),
                Err(why) => _ = refusals.insert(device.clone(), (why, self.piece_len(index))),
            }
        }
        for (why, bytes) in refusals.into_values() {
            log::warn!(
                "{} of a wiped disk has no memory, and gives I/O errors until a `wipe` finds some \
                 (after a `restart`, if the device has failed): {why:#}",
                Size(bytes)
            );
        }
    }

    /// Scrubs and frees the copy that a kill in the middle of a move has left on a GPU. The markers
    /// tell it from the piece's own memory. No piece may have moved since the restore.
    pub fn scrub_stale_copies(&self) {
        let mut settled = Vec::new();
        for (index, record, export) in std::mem::take(&mut *self.stale_copies.lock()) {
            let location = self.location(index);
            if location.as_ref().is_some_and(|it| it.is_out_of_reach()) {
                // This process does not know the piece's marker, so a later one has to decide.
                continue;
            }
            settled.push(index);
            let own_marker = location.as_ref().and_then(|it| it.memory.as_ref()?.marker.get());
            let scrub = || {
                let device = self.pool.open_stored(&record.placement.device)?;
                let len = self.piece_len(index) as usize;
                anyhow::Ok(Allocation::import(&device, export, len)?.zero_front(len)?)
            };
            if own_marker != Some(&record.marker)
                && let Err(error) = scrub()
            {
                log::warn!("cannot wipe what an interrupted move has left on a GPU: {error:#}");
            }
        }
        for index in settled {
            // A record that stays makes the next process scrub that memory again, and no more.
            let _ = self.record_store.delete(&format!("{COPIES}/{index}"));
        }
    }

    /// Cancels what is running, and wipes and frees all memory. No queue may be running, now or
    /// later. Dropping the pieces does not wipe them, since the next process may need them.
    pub fn release(&self) {
        self.interrupted.store(true, Relaxed);
        let contents = self.contents.lock();
        let mut is_released = self.moves.lock();
        *is_released = true;
        let maintenance = Maintenance { contents, moves: MoveLock { _is_released: is_released } };
        *self.targets.lock() = Targets::default();
        self.preallocations.lock().clear();
        self.scrub_stale_copies();
        for (index, _) in self.locations() {
            self.switch(index, self.freeze(&maintenance, index), None);
        }
    }
}
