//! A thin volume's pieces as a heap, for a store that decides itself what goes where.
//!
//! The pieces are recorded, moved, parked and vouched for like any disk's. They are addressed by
//! their numbers and not through the stripes, and their tails are left unused.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::backing::Backing;
use super::blueprint::{Blueprint, Home, divide};
use super::create::piece_size;
use super::layout::{LARGEST_PIECE, Run};
use super::records::{Format, Role, TierRecord, VolumeRecord};
use super::reservations::cannot_set_aside;
use super::table::{Maintenance, PlainVolume, Report};
use super::tails::TAIL_LEN;
use super::targets::Targets;
use super::tier::Tier;
use crate::device::{Engine, Spec};
use crate::records::{RecordStore, Records};
use crate::store::range::Range;
use crate::text::size::{MIB, Size};
use crate::transfer::{Extent, Pool, Reader};

/// Drivers round an allocation up to this, so no piece's length falls in between.
const GRAIN: u64 = 2 * MIB;
/// Addresses must fit in 42 bits.
const MOST_PIECES: usize = 1 << 17;

/// In the order in which their pieces are taken.
const ROLES: [Role; 4] = [Role::Columns, Role::Spill, Role::ReservedSpill, Role::Overflow];

/// A piece's number times the size of the largest piece, plus an offset in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeapAddress(pub u64);

impl HeapAddress {
    pub fn new(piece: usize, offset: usize) -> Self {
        Self(piece as u64 * LARGEST_PIECE + offset as u64)
    }

    #[inline]
    pub fn piece(self) -> usize {
        (self.0 / LARGEST_PIECE) as usize
    }

    #[inline]
    pub fn offset(self) -> usize {
        (self.0 % LARGEST_PIECE) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Area {
    /// On the disk's own devices. Its length is the memory limit.
    Home,
    /// The spill. A heap that has none has its overflow here.
    Spill,
}

impl Area {
    /// The preferred one first.
    pub const ALL: [Self; 2] = [Self::Home, Self::Spill];

    fn of(role: Role) -> Self {
        if role == Role::Columns { Self::Home } else { Self::Spill }
    }

    fn roles(self) -> impl Iterator<Item = Role> {
        ROLES.into_iter().filter(move |&role| Self::of(role) == self)
    }
}

#[derive(Clone, Copy)]
pub struct HeapLens {
    pub home: u64,
    /// If the heap has a spill. One that is taken as needed, and one that is reserved, each have this.
    pub spill: u64,
    /// In place of a spill.
    pub overflow: u64,
}

#[derive(Clone, Copy)]
pub struct HeapPiece {
    pub index: usize,
    /// How much of it may be used.
    pub len: usize,
    pub area: Area,
}

/// Pieces that something is about to be read from, with their memory.
pub struct Origins(Vec<(usize, Arc<Backing>)>);

pub struct Heap {
    volume: PlainVolume,
    /// The pieces that the store has. A reserved piece has memory even while it is not among them.
    taken: Mutex<BTreeSet<usize>>,
    /// Their bytes, by area.
    taken_bytes: [AtomicU64; 2],
    /// The length of the tiers, by role. Queues ask for it, and there may be many tiers.
    lens: [AtomicU64; ROLES.len()],
}

fn whole_grains(len: u64) -> u64 {
    len / GRAIN * GRAIN
}

fn tier_record(len: u64, weights: &[u64], homes: &[Home]) -> Result<TierRecord> {
    let piece_size = piece_size(len, homes);
    ensure!(
        piece_size >= MIB,
        "a device allocates at most {} at once, and compression needs 1 MiB",
        Size(piece_size)
    );
    Ok(TierRecord { columns: divide(len, weights, GRAIN), piece_size, role: Role::Columns })
}

impl Heap {
    fn new(volume: PlainVolume) -> Self {
        let lens: [AtomicU64; _] = Default::default();
        for tier in volume.tiers.chain() {
            lens[tier.role as usize].fetch_add(tier.layout.size, Relaxed);
        }
        Self { volume, taken: Mutex::default(), taken_bytes: Default::default(), lens }
    }

    pub fn create(
        blueprint: &Blueprint,
        lens: HeapLens,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (mut homes, shares) = blueprint.columns(pool)?;
        let first_tier = tier_record(whole_grains(lens.home), &shares, &homes)?;
        let spill = blueprint.spill(pool)?;
        let reserve_folder = blueprint.reserve_folder(pool)?;
        let is_reserved = |spill: &Home| {
            reserve_folder.as_ref().is_some_and(|it| it.placement == spill.placement)
        };
        let has_unreserved_spill = spill.as_ref().is_some_and(|spill| !is_reserved(spill));
        homes.extend(spill);
        let record = VolumeRecord {
            format: Format::Two,
            first_tier,
            later_tiers: Vec::new(),
            stripe_size: GRAIN,
            targets: homes.iter().map(|home| home.placement.clone()).collect(),
            memory_limit: None,
        };
        let heap = Self::new(PlainVolume::empty(&record, pool, record_store));
        *heap.volume.targets.lock() = Targets::open(&record, pool);
        heap.volume.record_store.put_volume(&record)?;
        let maintenance = heap.maintain()?;
        if has_unreserved_spill {
            heap.lengthen(&maintenance, Role::Spill, lens.spill)?;
        }
        if let Some(folder) = reserve_folder {
            heap.add_tier(&maintenance, Role::ReservedSpill, whole_grains(lens.spill), &[folder])?;
        }
        heap.extend(&maintenance, lens)?;
        drop(maintenance);
        Ok(heap)
    }

    /// Like [`PlainVolume::restore`]. The store must then adopt the pieces that it had.
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        PlainVolume::restore(records, pool, record_store).map(Self::new)
    }

    /// An earlier release may have left the areas shorter than `lens`.
    pub fn finish_takeover(&self, lens: HeapLens) -> Result<()> {
        let maintenance = self.maintain()?;
        self.volume.delete_strays(&maintenance)?;
        self.extend(&maintenance, lens)
    }

    /// Makes the areas this long, if they are shorter.
    pub fn extend(&self, maintenance: &Maintenance<'_>, lens: HeapLens) -> Result<()> {
        for role in [Role::ReservedSpill, Role::Spill] {
            if self.len_of(role) > 0 {
                self.lengthen(maintenance, role, lens.spill)?;
            }
        }
        if !self.has_spill() {
            self.lengthen(maintenance, Role::Overflow, lens.overflow)?;
        }
        self.lengthen(maintenance, Role::Columns, lens.home)
    }

    /// Makes the tiers of one role `len` long, if they are shorter.
    fn lengthen(&self, maintenance: &Maintenance<'_>, role: Role, len: u64) -> Result<()> {
        let more = whole_grains(len.saturating_sub(self.len_of(role)));
        if more == 0 {
            return Ok(());
        }
        let volume = &self.volume;
        let homes = match role {
            Role::Columns => volume.homes()?,
            Role::Spill => volume.homes()?.split_off(volume.tiers.layout.columns.len()),
            Role::ReservedSpill => {
                let last = self.tiers_of(role).flat_map(|tier| tier.pieces_of(0)).last();
                let backing = last.and_then(|index| volume.tiers.piece(index).backing.snapshot());
                let placement = backing.context("the disk has been released")?.placement.clone();
                vec![Home::open(placement, &volume.pool)?]
            }
            Role::Overflow => vec![Home::open(Spec::RAM.into(), &volume.pool)?],
        };
        self.add_tier(maintenance, role, more, &homes)
    }

    fn add_tier(
        &self,
        maintenance: &Maintenance<'_>,
        role: Role,
        len: u64,
        homes: &[Home],
    ) -> Result<()> {
        let tiers = &self.volume.tiers;
        let mut weights = tiers.layout.columns.clone();
        if role != Role::Columns {
            // The spill is one device, so its tiers have one column.
            weights.fill(0);
            weights[0] = 1;
        }
        let record = TierRecord { role, ..tier_record(len, &weights, homes)? };
        let tier = Tier::new(&record, GRAIN, Some(tiers));
        ensure!(tier.piece_count() <= MOST_PIECES, "its memory would be in too many pieces");
        if role == Role::ReservedSpill {
            let appended = self.volume.append_tier(maintenance, tier, Some(homes));
            appended.with_context(|| cannot_set_aside(len, &homes[0].device.spec))?;
        } else {
            self.volume.append_tier(maintenance, tier, None)?;
        }
        self.lens[role as usize].fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn volume(&self) -> &PlainVolume {
        &self.volume
    }

    pub fn maintain(&self) -> Result<Maintenance<'_>> {
        self.volume.maintain()
    }

    pub fn try_maintain(&self) -> Option<Maintenance<'_>> {
        self.volume.try_maintain()
    }

    pub fn report_progress(&self, report: Report<'_>, done: u64, total: u64) -> Result<()> {
        self.volume.report_progress(report, done, total)
    }

    fn tiers_of(&self, role: Role) -> impl Iterator<Item = &Tier> {
        self.volume.tiers.chain().filter(move |tier| tier.role == role)
    }

    fn len_of(&self, role: Role) -> u64 {
        self.lens[role as usize].load(Relaxed)
    }

    /// If not, [`Area::Spill`] is the overflow.
    pub fn has_spill(&self) -> bool {
        self.len_of(Role::Spill) + self.len_of(Role::ReservedSpill) > 0
    }

    /// The most memory that an area can have.
    pub fn len(&self, area: Area) -> u64 {
        area.roles().map(|role| self.len_of(role)).sum()
    }

    pub fn taken(&self, area: Area) -> u64 {
        self.taken_bytes[area as usize].load(Relaxed)
    }

    pub fn untaken(&self, area: Area) -> u64 {
        self.len(area).saturating_sub(self.taken(area))
    }

    /// The bytes that are set aside, whether the store has them or not.
    pub fn reserved(&self) -> u64 {
        let tiers = self.tiers_of(Role::ReservedSpill);
        let pieces = tiers.flat_map(|tier| tier.pieces_of(0)).filter(|&index| self.is_live(index));
        pieces.map(|index| self.volume.tiers.piece_len(index) as u64).sum()
    }

    pub fn is_live(&self, index: usize) -> bool {
        self.volume.tiers.piece(index).backing.snapshot().is_some_and(|it| it.live().is_ok())
    }

    /// Counts a piece as the store's.
    pub fn adopt_piece(&self, index: usize) -> Result<HeapPiece> {
        let tiers = &self.volume.tiers;
        ensure!(index < tiers.piece_count(), "the heap has no piece {index}");
        let len = tiers.piece_len(index);
        let area = Area::of(tiers.role_of(index));
        if self.taken.lock().insert(index) {
            self.taken_bytes[area as usize].fetch_add(len as u64, Relaxed);
        }
        Ok(HeapPiece { index, len: len - TAIL_LEN, area })
    }

    /// Adopts the pieces that have memory only because an earlier process had taken them.
    pub fn adopt_unreserved_pieces(&self) -> impl Iterator<Item = HeapPiece> {
        let indexes = self.volume.backings().map(|(index, _)| index);
        let unreserved = indexes.filter(|&index| !self.volume.is_reserved(index));
        unreserved.filter_map(|index| self.adopt_piece(index).ok())
    }

    /// One more piece, from the column that has given the least of its share. `None` if the area
    /// has no more. Only one thread at a time may call this.
    pub fn take_piece(&self, area: Area) -> Result<Option<HeapPiece>> {
        let mut refusal = None;
        for index in area.roles().flat_map(|role| self.candidates(role)) {
            match self.volume.grow(index) {
                Ok(()) => return self.adopt_piece(index).map(Some),
                Err(error) => refusal = Some(error),
            }
        }
        refusal.map_or(Ok(None), Err)
    }

    /// The next piece of each column, in the order in which to try them.
    fn candidates(&self, role: Role) -> Vec<usize> {
        let tiers = &self.volume.tiers;
        let taken = self.taken.lock();
        let is_lost =
            |index| tiers.piece(index).backing.snapshot().is_some_and(|it| it.live().is_err());
        let mut candidates = Vec::new();
        for column in 0..tiers.layout.columns.len() {
            let runs = || self.tiers_of(role).map(|tier| tier.pieces_of(column));
            let all: usize = runs().map(|pieces| pieces.len()).sum();
            let used: usize = runs().map(|pieces| taken.range(pieces).count()).sum();
            let next = runs().flatten().find(|index| !taken.contains(index) && !is_lost(*index));
            candidates.extend(next.map(|index| (used as f64 / all as f64, index)));
        }
        candidates.sort_by(|one, other| one.0.total_cmp(&other.0));
        candidates.into_iter().map(|(_, index)| index).collect()
    }

    /// Takes back a piece that holds nothing, and frees its memory unless that is reserved.
    pub fn return_piece(&self, maintenance: &Maintenance<'_>, piece: HeapPiece) -> Result<()> {
        let mut outcome = Ok(());
        if !self.volume.is_reserved(piece.index) {
            outcome = self.volume.free(piece.index, self.volume.freeze(maintenance, piece.index));
        }
        self.taken.lock().remove(&piece.index);
        self.taken_bytes[piece.area as usize].fetch_sub((piece.len + TAIL_LEN) as u64, Relaxed);
        outcome
    }

    /// Takes back all pieces, and blanks or frees them.
    pub fn wipe(&self, maintenance: &Maintenance<'_>) -> Result<()> {
        self.taken.lock().clear();
        for bytes in &self.taken_bytes {
            bytes.store(0, Relaxed);
        }
        self.volume.wipe_pieces(maintenance)
    }

    /// While it lives, what [`Self::extent`] has returned holds its piece. It holds up a move.
    pub fn reader(&self) -> Reader {
        self.volume.grace.reader()
    }

    /// `None` if the piece is lost.
    #[inline]
    pub fn extent<'r>(&'r self, reader: &'r Reader, address: HeapAddress) -> Option<&'r Extent> {
        let backing = self.volume.tiers.piece(address.piece()).backing.get(reader)?;
        Some(&backing.live().ok()?.extent)
    }

    /// Whether a write to these addresses may start now. If not, their piece is being moved.
    #[inline]
    pub fn admits_write(&self, _: &Reader, range: Range) -> bool {
        let address = HeapAddress(range.offset);
        let run = Run { piece: address.piece(), offset: address.offset(), len: range.len as usize };
        let tiers = &self.volume.tiers;
        tiers.piece(run.piece).gate.admits(|| tiers.layout_of(run.piece).parts_of(&run))
    }

    /// The memory that holds these addresses now, as far as it is not lost already.
    pub fn origins(&self, addresses: impl Iterator<Item = HeapAddress>) -> Origins {
        let mut pieces: Vec<_> = addresses.map(HeapAddress::piece).collect();
        pieces.sort_unstable();
        pieces.dedup();
        let backing = |index| Some((index, self.volume.tiers.piece(index).backing.snapshot()?));
        Origins(
            pieces.into_iter().filter_map(backing).filter(|(_, it)| it.live().is_ok()).collect(),
        )
    }

    /// Vouches for what was read since `origins` were taken. It fails if a piece has moved
    /// meanwhile, or has lost its contents, in which case its device is taken out of use.
    pub fn vouch_for(&self, origins: &Origins, engine: Engine) -> Result<()> {
        // A piece that is found in its place is not scrubbed before this reader has left.
        let reader = self.reader();
        let mut unchecked = Vec::new();
        for (index, backing) in &origins.0 {
            let present = self.volume.tiers.piece(*index).backing.get(&reader);
            ensure!(present.is_some_and(|it| std::ptr::eq(it, &**backing)), "a piece has moved");
            let memory = backing.live()?;
            unchecked.extend(memory.token.get().map(|token| (memory, token)));
        }
        while let Some(&(first, _)) = unchecked.first() {
            let device = first.device();
            let here: Vec<_> =
                unchecked.extract_if(.., |(it, _)| Arc::ptr_eq(it.device(), device)).collect();
            let places: Vec<_> =
                here.iter().map(|(it, _)| (&it.extent, it.len_on_device())).collect();
            for ((memory, token), found) in
                here.iter().zip(Extent::read_each(device, &places, engine)?)
            {
                if found != **token {
                    memory.check_token()?;
                }
            }
        }
        Ok(())
    }
}
