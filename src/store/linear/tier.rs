//! The pieces of a disk, by their numbers.
//!
//! A disk starts with one *tier* of pieces, and each `resize` appends another with a layout of its
//! own. Nothing about a tier ever changes, so queues search them without a lock, and a disk that
//! was never resized does not pay for it.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::backing::Backing;
use super::gate::WriteGate;
use super::layout::{Layout, Run};
use super::records::{Role, TierRecord};
use crate::transfer::Rcu;

/// The part of the disk that one allocation holds.
#[derive(Default)]
pub struct Piece {
    /// Empty on a thin disk while the piece is all zeros.
    pub backing: Rcu<Backing>,
    pub gate: WriteGate,
    /// Something was discarded, so the piece may be all zeros now.
    pub trimmed: AtomicBool,
}

impl Piece {
    /// Gives an empty piece its first backing.
    pub fn fill(&self, backing: Backing) {
        let _empty = self.backing.replace(Some(Arc::new(backing)));
    }
}

/// Offsets and piece numbers are the whole disk's, except in `layout`. The methods that take one
/// look in the later tiers too.
pub struct Tier {
    start: u64,
    first_piece: usize,
    pub layout: Layout,
    pub role: Role,
    pieces: Box<[Piece]>,
    /// Only a disk's first tier has any.
    later: OnceLock<Box<TierList>>,
}

/// A list that grows while it is read. Segment N has 2^N places, so no tier ever moves.
#[derive(Default)]
struct TierList {
    segments: [OnceLock<Box<[OnceLock<Tier>]>>; 32],
    len: AtomicUsize,
}

impl TierList {
    /// Tiers are numbered from 1.
    #[inline]
    fn get(&self, number: usize) -> Option<&Tier> {
        let segment = number.checked_ilog2()?;
        self.segments[segment as usize].get()?[number - (1 << segment)].get()
    }

    fn push(&self, tier: Tier) {
        let number = self.len.load(Acquire) + 1;
        let segment = number.ilog2();
        let places = self.segments[segment as usize]
            .get_or_init(|| (0..1usize << segment).map(|_| OnceLock::new()).collect());
        places[number - (1 << segment)].get_or_init(|| tier);
        self.len.store(number, Release);
    }
}

impl Tier {
    /// A tier of empty pieces, for the end of the disk that starts with `first`, or for a new disk.
    pub fn new(record: &TierRecord, stripe_size: u64, first: Option<&Tier>) -> Self {
        let layout = Layout::new(record.columns.clone(), stripe_size, record.piece_size);
        Self {
            start: first.map_or(0, Tier::end),
            first_piece: first.map_or(0, Tier::piece_count),
            pieces: (0..layout.pieces()).map(|_| Piece::default()).collect(),
            layout,
            role: record.role,
            later: OnceLock::new(),
        }
    }

    /// Makes `tier` part of the disk. Only one thread at a time may call this.
    pub fn append(&self, tier: Tier) {
        self.later.get_or_init(Box::default).push(tier);
    }

    /// How many tiers there are, with this one.
    #[inline]
    pub fn count(&self) -> usize {
        1 + self.later.get().map_or(0, |later| later.len.load(Acquire))
    }

    /// The tier at a `position` below [`Self::count`].
    #[inline]
    fn nth(&self, position: usize) -> &Tier {
        self.later.get().and_then(|later| later.get(position)).unwrap_or(self)
    }

    /// This tier and the later ones.
    pub fn chain(&self) -> impl Iterator<Item = &Tier> {
        (0..self.count()).map(|position| self.nth(position))
    }

    #[inline]
    fn last(&self) -> &Tier {
        self.nth(self.count() - 1)
    }

    /// A binary search for the last tier that starts early enough.
    fn last_that(&self, starts_early_enough: impl Fn(&Tier) -> bool) -> &Tier {
        let (mut found, mut too_late) = (0, self.count());
        while too_late - found > 1 {
            let middle = found.midpoint(too_late);
            if starts_early_enough(self.nth(middle)) {
                found = middle;
            } else {
                too_late = middle;
            }
        }
        self.nth(found)
    }

    pub fn record(&self) -> TierRecord {
        TierRecord {
            columns: self.layout.columns.clone(),
            piece_size: self.layout.piece_size,
            role: self.role,
        }
    }

    /// The size of the disk.
    #[inline]
    pub fn end(&self) -> u64 {
        let last = self.last();
        last.start + last.layout.size
    }

    pub fn piece_count(&self) -> usize {
        let last = self.last();
        last.first_piece + last.pieces.len()
    }

    /// Every piece, with its number.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, &Piece)> {
        self.chain().flat_map(|tier| (tier.first_piece..).zip(&tier.pieces))
    }

    /// The pieces of a column in this tier alone.
    pub fn pieces_of(&self, column: usize) -> Range<usize> {
        let pieces = self.layout.pieces_of(column);
        self.first_piece + pieces.start..self.first_piece + pieces.end
    }

    /// The first run of `len` bytes at `offset`, its piece and its layout. `None` past the end.
    #[inline]
    pub fn locate(&self, offset: u64, len: u64) -> Option<(Run, &Piece, &Layout)> {
        let tier =
            if offset < self.layout.size { self } else { self.last_that(|it| it.start <= offset) };
        let mut run = tier.layout.locate(offset - tier.start, len)?;
        let piece = &tier.pieces[run.piece];
        run.piece += tier.first_piece;
        Some((run, piece, &tier.layout))
    }

    /// The tier of a piece, and the piece's number in that tier's layout.
    #[inline]
    fn holding(&self, index: usize) -> (&Tier, usize) {
        let tier = if index < self.pieces.len() {
            self
        } else {
            self.last_that(|it| it.first_piece <= index)
        };
        (tier, index - tier.first_piece)
    }

    #[inline]
    pub fn piece(&self, index: usize) -> &Piece {
        let (tier, index) = self.holding(index);
        &tier.pieces[index]
    }

    pub fn piece_len(&self, index: usize) -> usize {
        let (tier, index) = self.holding(index);
        tier.layout.piece_len(index)
    }

    pub fn layout_of(&self, index: usize) -> &Layout {
        &self.holding(index).0.layout
    }

    pub fn role_of(&self, index: usize) -> Role {
        self.holding(index).0.role
    }

    pub fn column_of(&self, index: usize) -> usize {
        let (tier, index) = self.holding(index);
        tier.layout.position(index).0
    }

    /// The inverse of `locate`: a byte's offset on the disk, and how many are contiguous there.
    pub fn disk_offset(&self, index: usize, offset: usize) -> Option<(u64, u64)> {
        let (tier, index) = self.holding(index);
        let (in_tier, contiguous) = tier.layout.disk_offset(index, offset)?;
        Some((tier.start + in_tier, contiguous))
    }
}
