//! Plain and thin disks: each offset has a fixed place in one piece, and holds its bytes as they are.
//!
//! On a plain disk every piece has memory from the start. On a thin disk a piece gets memory at its
//! first write, and gives it back once it is all zeros. A discard really zeroes its range, and the
//! piece is then read back to see whether anything is left. So there is no map of used blocks to
//! keep right across crashes and racing requests.
//!
//! Queues write to host memory through a [`Journal`], so that a kill tears no sector. Its positions
//! are [`Address`]es, and the record `journal` holds its memory file.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};

use super::pieces::{
    self, Address, DisplacedPage, Inspect, Maintenance, PersistedDescriptor, PieceIo, PieceMemory,
    Pieces, SMALLEST_PIECE, SectionRecord, SectionRole, StoreConfig, StoreRecord, divide,
    piece_size,
};
use super::request::{AsyncIo, Progress, Range};
use crate::device::{Engine, Op};
use crate::records::{RecordStore, Records};
use crate::sys::journal::{Journal, JournalWriter, Unfinished};
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Pinner, Pool, Step};

const JOURNAL: &str = "journal";
/// Even a piece without memory costs some bytes, so a limit makes them at most this much smaller.
const FINEST: u64 = 128;
/// After copying this much itself, a queue looks at its other duties.
const CPU_TURN: usize = 16 << 20;
const SECTOR: usize = 512;

pub struct LinearStore {
    pub pieces: Pieces,
    /// A store that cannot outlive its process has none.
    journal: OnceLock<(Arc<Journal>, PersistedDescriptor)>,
    /// The last piece at whose gate a write had to wait. A save takes that piece next.
    pub wanted: AtomicUsize,
}

impl LinearStore {
    fn new(pieces: Pieces) -> Self {
        Self { pieces, journal: OnceLock::new(), wanted: AtomicUsize::new(0) }
    }

    pub fn create(
        config: &StoreConfig,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (destinations, columns) = config.columns(pool)?;
        let spill = config.spill(pool)?;
        let size: u64 = columns.iter().sum();
        // A limit is met in whole pieces, so it sets their size.
        let limit = config.memory_limit.unwrap_or(u64::MAX);
        let all = destinations.iter().chain(&spill);
        let piece_size = piece_size(limit.min(size).max(size / FINEST), all.clone());
        let (piece, limit) = (Size(piece_size), Size(limit));
        ensure!(
            piece <= limit,
            "the disk takes memory in pieces of {piece}, so its memory limit cannot be {limit}"
        );
        let first = SectionRecord { columns, piece_size, role: SectionRole::Columns };
        let mut record = StoreRecord::new(first, config.stripe_size);
        record.targets = all.filter(|_| config.thin).map(|it| it.placement.clone()).collect();
        let store = Self::new(Pieces::new(&record, pool, record_store));
        let pieces = &store.pieces;
        pieces.open_targets(&record);
        if !config.thin {
            pieces.allocate_section(&pieces.sections.first, &destinations)?;
        } else if let Some(folder) = config.preallocation_folder(pool)? {
            pieces.preallocate(&pieces.sections.first, &folder.device)?;
        }
        store.start_journal()?;
        pieces.persist(config.memory_limit)?;
        Ok(store)
    }

    /// Also finishes the writes that the last process was in the midst of.
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
        inspect: Inspect<'_>,
    ) -> Result<Self> {
        let store = Self::new(pieces::restore(records, pool, record_store, inspect)?);
        for (index, _) in store.pieces.locations() {
            // Only the old process knew which pieces had seen a discard.
            store.pieces.piece(index).may_be_blank.store(true, Relaxed);
        }
        if let Some(file) = records.take_fd(JOURNAL)? {
            let journal = Journal::recover(file, |write| {
                if let Err(error) = store.finish_write(write) {
                    log::warn!("a write that a crash cut short cannot be finished: {error:#}");
                }
            });
            let journal = journal.context("cannot read the journal")?;
            store.journal.get_or_init(|| (journal, PersistedDescriptor::new()));
        }
        Ok(store)
    }

    fn finish_write(&self, mut write: Unfinished) -> Result<()> {
        let address = Address(write.position);
        ensure!(address.piece() < self.pieces.sections.piece_count(), "it is past the disk's end");
        let location = self.pieces.location(address.piece()).context("its piece is empty")?;
        let memory = location.live()?;
        let end = address.offset() + write.bytes.len();
        ensure!(end <= memory.allocation.len, "it exceeds its piece");
        memory.write(address.offset(), &mut write.bytes)
    }

    /// Gives the store a journal, if it has none and a later process could use one.
    pub fn start_journal(&self) -> Result<()> {
        if self.pieces.record_store.is_persistent() && self.journal.get().is_none() {
            let (journal, file) = Journal::create().context("cannot make a journal")?;
            self.pieces.record_store.put(JOURNAL, &(), Some(file.as_fd()))?;
            self.journal.get_or_init(|| (journal, PersistedDescriptor::new()));
        }
        Ok(())
    }

    /// Appends `len` bytes of zeros, divided among the columns as the first section is.
    pub fn append(&self, maintenance: &Maintenance<'_>, len: u64) -> Result<()> {
        let pieces = &self.pieces;
        let destinations = pieces.destinations()?;
        let first = &pieces.sections.first;
        let mut piece_size = piece_size(len, &destinations);
        // Tiny first pieces mean that some device can allocate no more at once, though the disk may
        // be parked away from that device. And a limit is met in whole pieces.
        if first.record.piece_size < SMALLEST_PIECE || pieces.memory_limit.lock().is_some() {
            piece_size = piece_size.min(first.record.piece_size);
        }
        let columns = divide(len, &first.record.columns, first.stripe_size);
        let section =
            pieces.sections.next(SectionRecord { columns, piece_size, role: SectionRole::Columns });
        pieces.append(maintenance, section, (!pieces.is_thin).then_some(&destinations))
    }

    /// The pieces that `range` passes through, each with the length of its run.
    pub fn runs(&self, mut range: Range) -> impl Iterator<Item = (usize, u64)> {
        std::iter::from_fn(move || {
            let (run, _) = self.pieces.sections.at(range.offset).locate(range.offset, range.len)?;
            let len = run.len as u64;
            range = Range { offset: range.offset + len, len: range.len - len };
            (len > 0).then_some((run.piece, len))
        })
    }

    /// The inverse of [`Self::runs`]: a piece's ranges on the disk, none longer than `longest`.
    pub fn ranges_of(&self, index: usize, longest: u64) -> Result<Vec<Range>> {
        let (section, piece_len) = (self.pieces.sections.of(index), self.pieces.piece_len(index));
        let mut ranges = Vec::new();
        let mut done = 0;
        while done < piece_len {
            let found = section.disk_offset(index, done as usize);
            let (offset, contiguous) = found.context("the layout is broken")?;
            let len = contiguous.min(piece_len - done).min(longest);
            ranges.push(Range { offset, len });
            done += len;
        }
        Ok(ranges)
    }

    /// Frees the pieces of a thin disk that discards have emptied.
    pub fn free_blank_pieces(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        for index in 0..self.pieces.sections.piece_count() {
            let may_be_blank = &self.pieces.piece(index).may_be_blank;
            // Looking before swapping leaves the cache line alone, which queues are reading.
            if may_be_blank.load(Relaxed) && may_be_blank.swap(false, Relaxed) {
                self.free_if_blank(maintenance, index)?;
            }
        }
        Ok(())
    }

    fn free_if_blank(&self, maintenance: &Maintenance<'_>, index: usize) -> Result<()> {
        let Some(location) = self.pieces.location(index) else { return Ok(()) };
        let Ok(memory) = location.live() else { return Ok(()) };
        // Most discards leave something in the piece, so a first look holds no write back. The
        // discard itself must have finished for that look to mean anything.
        self.pieces.grace.synchronize();
        if holds_only_zeros(memory)? {
            // A write may have come behind the first look, so only the second decides.
            let frozen = self.pieces.freeze(maintenance, index);
            if holds_only_zeros(memory)? {
                self.pieces.free(index, frozen)?;
            }
        }
        Ok(())
    }
}

fn holds_only_zeros(memory: &PieceMemory) -> Result<bool> {
    if memory.leading_zeros()? < memory.allocation.len {
        return Ok(false);
    }
    // Memory that a reset has blanked is lost, and must not pass for discarded.
    memory.check_marker()?;
    Ok(true)
}

/// One queue's I/O on a linear store. It takes no lock, except to grow a thin disk.
pub struct LinearIo<'m> {
    pub io: PieceIo<'m>,
    wanted: &'m AtomicUsize,
    /// For writes to displaced pages.
    journal: Option<JournalWriter>,
}

impl<'m> AsyncIo<'m> for LinearIo<'m> {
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
        let mut by_cpu = 0;
        while range.len > 0 {
            if by_cpu >= CPU_TURN {
                return Progress::Blocked;
            }
            let step = self.step(batch, op, *range, data, request);
            if let Step::Done(len) = step {
                by_cpu += len;
            }
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        Progress::Started
    }

    #[inline]
    fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        self.io.reap(more, ended)
    }
}

impl<'m> LinearIo<'m> {
    pub fn new(store: &'m LinearStore, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        let mut io = PieceIo::new(&store.pieces, engine, pinner);
        if !crate::sys::test_switch::on("no-journal") {
            io.transfers.journal = store.journal.get().map(|(journal, _)| journal);
        }
        Self { journal: io.transfers.journal.and_then(Journal::writer), io, wanted: &store.wanted }
    }

    #[inline(always)]
    fn step(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: Range,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let section = self.io.pieces.sections.at(range.offset);
        let Some((run, piece)) = section.locate(range.offset, range.len) else {
            return Step::Failed;
        };
        if op != Op::Read && !piece.gate.admits(|| section.parts_of(&run)) {
            return self.wait_for(run.piece);
        }
        let Some(location) = piece.location.get(&self.io.reader) else {
            match op {
                Op::Read => data.write_zeros(run.len),
                Op::Zero => {}
                Op::Write => return self.grow(run.piece),
            }
            return Step::Done(run.len);
        };
        let Some(memory) = &location.memory else { return Step::Failed };
        if op == Op::Zero {
            piece.may_be_blank.store(true, Relaxed);
        }
        let mut bytes = run.offset..run.offset + run.len;
        if let Some(page) = memory.displaced.get().filter(|page| bytes.end > page.start) {
            if bytes.start >= page.start {
                return self.copy_displaced(op, memory, page, bytes, data);
            }
            bytes.end = page.start;
        }
        let on_device = (&self.io.reader, &memory.allocation);
        self.io.transfers.start(batch, on_device, op, bytes, data, request)
    }

    /// Does a transfer in a piece's displaced page.
    #[cold]
    fn copy_displaced(
        &self,
        op: Op,
        memory: &PieceMemory,
        page: &DisplacedPage,
        bytes: std::ops::Range<usize>,
        data: &mut Data<'_>,
    ) -> Step {
        let has_data = op == Op::Zero || data.len() >= bytes.len();
        if memory.device().failure().is_some() || !bytes.len().is_multiple_of(SECTOR) || !has_data {
            return Step::Failed;
        }
        for offset in bytes.clone().step_by(SECTOR) {
            let Ok(stored) = page.bytes(offset, SECTOR) else { return Step::Failed };
            let mut sector = [0u8; SECTOR];
            if op == Op::Read {
                stored.copy_to(&mut sector);
                data.write(&sector);
                continue;
            }
            if op == Op::Write {
                let Some(new) = data.read() else { return Step::Failed };
                sector = new;
            }
            let store = || stored.copy_from(&sector);
            match &self.journal {
                Some(journal) => {
                    journal.block().copy_from(&sector);
                    let position = memory.allocation.journal_position + offset as u64;
                    journal.write(position, SECTOR, store);
                }
                None => store(),
            }
        }
        Step::Done(bytes.len())
    }

    #[cold]
    fn wait_for(&self, piece: usize) -> Step {
        // This is repeated until the piece thaws, and the other queues read that cache line.
        if self.wanted.load(Relaxed) != piece {
            self.wanted.store(piece, Relaxed);
        }
        Step::Busy
    }

    #[cold]
    fn grow(&self, piece: usize) -> Step {
        if let Err(error) = self.io.pieces.grow(piece) {
            warn_throttled!("a write fails, since the thin disk cannot grow: {error:#}");
            return Step::Failed;
        }
        Step::Done(0)
    }
}
