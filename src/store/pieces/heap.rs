//! The pieces as a heap, for a store that decides itself what goes where.
//!
//! Such a store takes whichever piece comes next in an [`Area`], and addresses it by its number
//! rather than through the stripes. It leaves the displaced pages unused.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::config::{Destination, StoreConfig, cannot_preallocate, divide, piece_size};
use super::layout::Section;
use super::memory::DISPLACED_LEN;
use super::records::{SectionRecord, SectionRole, StoreRecord};
use super::table::{Maintenance, Pieces};
use crate::device::Spec;
use crate::records::RecordStore;
use crate::text::size::{MIB, Size};
use crate::transfer::Pool;

/// Drivers round an allocation up to this, so no piece's length falls in between.
const GRAIN: u64 = 2 * MIB;
/// Addresses must fit in 42 bits.
const MOST_PIECES: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Area {
    /// On the disk's own devices. It is no longer than the memory limit.
    Primary,
    /// The spill. A heap that has none has its overflow here.
    Spill,
}

impl Area {
    /// The preferred one first.
    pub const ALL: [Self; 2] = [Self::Primary, Self::Spill];

    /// In the order in which their pieces are taken.
    fn roles(self) -> &'static [SectionRole] {
        match self {
            Self::Primary => &[SectionRole::Columns],
            Self::Spill => {
                &[SectionRole::Spill, SectionRole::PreallocatedSpill, SectionRole::Overflow]
            }
        }
    }
}

/// How much memory a heap may take.
#[derive(Clone, Copy)]
pub struct HeapLens {
    pub primary: u64,
    /// For a heap with a spill. A spill on demand and a preallocated one each get this much.
    pub spill: u64,
    /// For a heap without a spill.
    pub overflow: u64,
}

#[derive(Clone, Copy)]
pub struct HeapPiece {
    pub index: usize,
    /// How much of it may be used.
    pub len: usize,
    pub area: Area,
}

pub struct Heap {
    pub pieces: Pieces,
    /// The pieces that the store has. A preallocated piece has memory even while it is not taken.
    taken: Mutex<BTreeSet<usize>>,
    /// Their bytes, by area.
    taken_bytes: [AtomicU64; 2],
    /// The length of the sections, by role. Queues ask for it, and there may be many sections.
    lens: [AtomicU64; 4],
}

fn section_record(
    role: SectionRole,
    len: u64,
    weights: &[u64],
    on: &[Destination],
) -> Result<SectionRecord> {
    let len = len / GRAIN * GRAIN;
    let size = Size(piece_size(len, on));
    ensure!(
        size.0 >= MIB,
        "a device allocates at most {size} at once, and compression needs 1 MiB"
    );
    Ok(SectionRecord { columns: divide(len, weights, GRAIN), piece_size: size.0, role })
}

impl Heap {
    /// No piece counts as taken until the store adopts it.
    pub fn new(pieces: Pieces) -> Self {
        let lens: [AtomicU64; _] = Default::default();
        for section in pieces.sections.iter() {
            lens[section.record.role as usize].fetch_add(section.size, Relaxed);
        }
        Self { pieces, taken: Mutex::default(), taken_bytes: Default::default(), lens }
    }

    /// The record of a new heap of `len` bytes, which `columns` hold in proportion to `shares`.
    pub fn first_record(len: u64, shares: &[u64], columns: &[Destination]) -> Result<StoreRecord> {
        let first = section_record(SectionRole::Columns, len, shares, columns)?;
        let targets = columns.iter().map(|it| it.placement.clone()).collect();
        Ok(StoreRecord { targets, ..StoreRecord::new(first, GRAIN) })
    }

    pub fn create(
        config: &StoreConfig,
        lens: HeapLens,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (columns, shares) = config.columns(pool)?;
        let mut record = Self::first_record(lens.primary, &shares, &columns)?;
        let spill = config.spill(pool)?;
        let folder = config.preallocation_folder(pool)?;
        record.targets.extend(spill.iter().map(|it| it.placement.clone()));
        let heap = Self::new(Pieces::new(&record, pool, record_store));
        heap.pieces.open_targets(&record);
        heap.pieces.persist(None)?;
        let maintenance = heap.pieces.maintain()?;
        if spill.is_some_and(|spill| folder.iter().all(|it| it.placement != spill.placement)) {
            heap.lengthen(&maintenance, SectionRole::Spill, lens.spill)?;
        }
        if let Some(folder) = folder {
            heap.append(&maintenance, SectionRole::PreallocatedSpill, lens.spill, &[folder])?;
        }
        heap.extend(&maintenance, lens)?;
        drop(maintenance);
        Ok(heap)
    }

    /// Makes the areas this long, if they are shorter.
    pub fn extend(&self, maintenance: &Maintenance<'_>, lens: HeapLens) -> Result<()> {
        for role in [SectionRole::PreallocatedSpill, SectionRole::Spill] {
            if self.len_of(role) > 0 {
                self.lengthen(maintenance, role, lens.spill)?;
            }
        }
        if !self.has_spill() {
            self.lengthen(maintenance, SectionRole::Overflow, lens.overflow)?;
        }
        self.lengthen(maintenance, SectionRole::Columns, lens.primary)
    }

    /// Makes the sections of one role `len` long, if they are shorter.
    fn lengthen(&self, maintenance: &Maintenance<'_>, role: SectionRole, len: u64) -> Result<()> {
        let more = len.saturating_sub(self.len_of(role));
        if more < GRAIN {
            return Ok(());
        }
        let pieces = &self.pieces;
        let destinations = match role {
            SectionRole::Columns => pieces.destinations()?,
            SectionRole::Spill => {
                pieces.destinations()?.split_off(pieces.sections.first.record.columns.len())
            }
            SectionRole::PreallocatedSpill => vec![pieces.last_destination(role, 0)?],
            SectionRole::Overflow => vec![Destination::open(Spec::RAM.into(), &pieces.pool)?],
        };
        self.append(maintenance, role, more, &destinations)
    }

    fn append(
        &self,
        maintenance: &Maintenance<'_>,
        role: SectionRole,
        len: u64,
        on: &[Destination],
    ) -> Result<()> {
        let mut weights = self.pieces.sections.first.record.columns.clone();
        if role != SectionRole::Columns {
            // The spill is one device, so its sections have one column.
            weights.fill(0);
            weights[0] = 1;
        }
        let section = self.pieces.sections.next(section_record(role, len, &weights, on)?);
        ensure!(section.indexes().end <= MOST_PIECES, "its memory would be in too many pieces");
        let len = section.size;
        if role == SectionRole::PreallocatedSpill {
            let appended = self.pieces.append(maintenance, section, Some(on));
            appended.with_context(|| cannot_preallocate(len, &on[0].device.spec))?;
        } else {
            self.pieces.append(maintenance, section, None)?;
        }
        self.lens[role as usize].fetch_add(len, Relaxed);
        Ok(())
    }

    fn sections_of(&self, role: SectionRole) -> impl Iterator<Item = &Section> {
        self.pieces.sections.iter().filter(move |section| section.record.role == role)
    }

    fn len_of(&self, role: SectionRole) -> u64 {
        self.lens[role as usize].load(Relaxed)
    }

    /// Without a spill, [`Area::Spill`] is the overflow.
    pub fn has_spill(&self) -> bool {
        self.len_of(SectionRole::Spill) + self.len_of(SectionRole::PreallocatedSpill) > 0
    }

    /// The most memory that an area can have.
    pub fn len(&self, area: Area) -> u64 {
        area.roles().iter().map(|&role| self.len_of(role)).sum()
    }

    pub fn taken(&self, area: Area) -> u64 {
        self.taken_bytes[area as usize].load(Relaxed)
    }

    pub fn untaken(&self, area: Area) -> u64 {
        self.len(area).saturating_sub(self.taken(area))
    }

    /// The bytes that are preallocated, whether the store has taken them or not.
    pub fn preallocated(&self) -> u64 {
        let all = self.sections_of(SectionRole::PreallocatedSpill).flat_map(Section::indexes);
        all.filter(|&index| self.is_live(index)).map(|index| self.pieces.piece_len(index)).sum()
    }

    pub fn is_live(&self, index: usize) -> bool {
        self.pieces.location(index).is_some_and(|location| location.live().is_ok())
    }

    /// Counts a piece as taken.
    pub fn adopt_piece(&self, index: usize) -> Result<HeapPiece> {
        ensure!(index < self.pieces.sections.piece_count(), "the heap has no piece {index}");
        let len = self.pieces.piece_len(index);
        let is_primary = self.pieces.role_of(index) == SectionRole::Columns;
        let area = if is_primary { Area::Primary } else { Area::Spill };
        if self.taken.lock().insert(index) {
            self.taken_bytes[area as usize].fetch_add(len, Relaxed);
        }
        Ok(HeapPiece { index, len: len as usize - DISPLACED_LEN, area })
    }

    /// Adopts the pieces that have memory only because an earlier process had taken them.
    pub fn adopt_taken_pieces(&self) -> impl Iterator<Item = HeapPiece> {
        let taken = self.pieces.locations().filter(|(index, _)| !self.pieces.is_permanent(*index));
        taken.filter_map(|(index, _)| self.adopt_piece(index).ok())
    }

    /// One more piece, from the column that has given the least of its share. `None` if the area
    /// has no more. Only one thread at a time may call this.
    pub fn take_piece(&self, area: Area) -> Result<Option<HeapPiece>> {
        let mut refusal = None;
        for index in area.roles().iter().flat_map(|&role| self.candidates(role)) {
            match self.pieces.grow(index) {
                Ok(()) => return self.adopt_piece(index).map(Some),
                Err(error) => refusal = Some(error),
            }
        }
        refusal.map_or(Ok(None), Err)
    }

    /// The next piece of each column, in the order in which to try them.
    fn candidates(&self, role: SectionRole) -> Vec<usize> {
        let taken = self.taken.lock();
        let is_lost = |index| self.pieces.location(index).is_some_and(|it| it.live().is_err());
        let mut candidates = Vec::new();
        for column in 0..self.pieces.sections.first.record.columns.len() {
            let runs = || self.sections_of(role).map(|section| section.indexes_of(column));
            let all: usize = runs().map(|indexes| indexes.len()).sum();
            let used: usize = runs().map(|indexes| taken.range(indexes).count()).sum();
            let next = runs().flatten().find(|index| !taken.contains(index) && !is_lost(*index));
            candidates.extend(next.map(|index| (used as f64 / all as f64, index)));
        }
        candidates.sort_by(|one, other| one.0.total_cmp(&other.0));
        candidates.into_iter().map(|(_, index)| index).collect()
    }

    /// Takes back a piece that holds nothing, and frees its memory unless that is preallocated.
    pub fn return_piece(&self, maintenance: &Maintenance<'_>, piece: HeapPiece) -> Result<()> {
        let HeapPiece { index, area, .. } = piece;
        let mut outcome = Ok(());
        if !self.pieces.is_permanent(index) {
            outcome = self.pieces.free(index, self.pieces.freeze(maintenance, index));
        }
        self.taken.lock().remove(&index);
        self.taken_bytes[area as usize].fetch_sub(self.pieces.piece_len(index), Relaxed);
        outcome
    }

    /// Counts no piece as taken. The caller then wipes them.
    pub fn return_all(&self) {
        self.taken.lock().clear();
        self.taken_bytes.iter().for_each(|bytes| bytes.store(0, Relaxed));
    }
}
