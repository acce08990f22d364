//! The pieces of a disk, by their numbers.
//!
//! A disk starts with one *tier* of pieces, and each `resize` appends another with a layout of its
//! own. Nothing about a tier ever changes, so queues follow the chain without a lock, and a disk
//! that was never resized does not pay for it.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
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
    next: OnceLock<Box<Tier>>,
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
            next: OnceLock::new(),
        }
    }

    /// Makes `tier` part of the disk. Only one thread at a time may call this.
    pub fn append(&self, tier: Tier) {
        self.last().next.get_or_init(|| Box::new(tier));
    }

    /// This tier and the later ones.
    #[inline]
    pub fn chain(&self) -> impl Iterator<Item = &Tier> {
        std::iter::successors(Some(self), |tier| tier.next.get().map(Box::as_ref))
    }

    #[inline]
    fn last(&self) -> &Tier {
        let mut tier = self;
        while let Some(next) = tier.next.get() {
            tier = next;
        }
        tier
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
        let mut tier = self;
        // Tiers are in order, so the subtraction cannot overflow before the right one is found.
        while offset - tier.start >= tier.layout.size {
            tier = tier.next.get()?;
        }
        let mut run = tier.layout.locate(offset - tier.start, len)?;
        let piece = &tier.pieces[run.piece];
        run.piece += tier.first_piece;
        Some((run, piece, &tier.layout))
    }

    /// The tier of a piece, and the piece's number in that tier's layout.
    #[inline]
    fn holding(&self, index: usize) -> (&Tier, usize) {
        let tier = self.chain().take_while(|tier| tier.first_piece <= index).last().unwrap_or(self);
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
