//! The pieces by their numbers, and where each byte of a linear store lies in them.
//!
//! A store starts with one *section* of pieces, and appends another each time that it is made
//! larger. In a section, each `--device` is a *column*. Stripes go round the columns; when the
//! shortest is full, round the rest. A column is cut into pieces.
//!
//! None of this ever changes: a move only changes which memory a piece has. So queues search the
//! sections without a lock, and a disk that was never resized does not pay for them.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::gate::WriteGate;
use super::heat::Uses;
use super::memory::Location;
use super::records::SectionRecord;
use crate::text::size::MIB;
use crate::transfer::Rcu;

/// A move holds back the writes to at most this much. Stored addresses depend on it.
pub const LARGEST_PIECE: u64 = 32 * MIB;

/// A piece's number times [`LARGEST_PIECE`], plus an offset in the piece.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub u64);

impl Address {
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

#[derive(Default)]
pub struct Piece {
    /// `None` while the piece is empty: it then has no memory, and stands for zeros.
    pub location: Rcu<Location>,
    pub gate: WriteGate,
    /// Something was discarded, so the piece may be all zeros.
    pub may_be_blank: AtomicBool,
}

impl Piece {
    /// Gives an empty piece its first location.
    pub fn fill(&self, location: Location) {
        let _empty = self.location.replace(Some(Arc::new(location)));
    }
}

/// A stretch of a section that is striped over one set of columns.
struct Zone {
    start: u64,
    len: u64,
    /// Where it starts in each of its columns.
    column_offset: u64,
    columns: Vec<usize>,
}

/// Offsets and piece numbers are the whole store's.
pub struct Section {
    pub record: SectionRecord,
    pub size: u64,
    /// A power of two, as is the size of the pieces.
    pub stripe_size: u64,
    start: u64,
    first_piece: usize,
    pieces: Box<[Piece]>,
    /// Kept out of `pieces`, since queues write to `uses` but read `pieces` for every request.
    uses: Box<[Uses]>,
    zones: Vec<Zone>,
    /// Where each column starts in `pieces`, and then the number of pieces.
    column_starts: Vec<usize>,
}

/// Bytes that are contiguous both on the disk and in one piece.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub piece: usize,
    pub offset: usize,
    pub len: usize,
}

impl Section {
    /// A section of empty pieces, which follows `previous` if there is one.
    pub fn new(record: SectionRecord, stripe_size: u64, previous: Option<&Self>) -> Self {
        let columns = &record.columns;
        let mut zones = Vec::new();
        let mut size = 0;
        let mut add_zone = |column_offset: u64, len_in_each: u64, columns: Vec<usize>| {
            let len = len_in_each * columns.len() as u64;
            zones.push(Zone { start: size, len, column_offset, columns });
            size += len;
        };
        // Each zone reaches up to where the next shortest column has its last whole stripe.
        let whole: Vec<u64> = columns.iter().map(|len| len - len % stripe_size).collect();
        let mut bottom = 0;
        while let Some(&top) = whole.iter().filter(|&&top| top > bottom).min() {
            let tall_enough = (0..columns.len()).filter(|&column| whole[column] >= top);
            add_zone(bottom, top - bottom, tall_enough.collect());
            bottom = top;
        }
        // What a column has beyond its whole stripes is a zone of its own, at the end.
        for (column, len) in columns.iter().enumerate() {
            if whole[column] < *len {
                add_zone(whole[column], len - whole[column], vec![column]);
            }
        }
        let mut column_starts = vec![0];
        let mut count = 0;
        for len in columns {
            count += len.div_ceil(record.piece_size) as usize;
            column_starts.push(count);
        }
        let pieces = (0..count).map(|_| Piece::default()).collect();
        let uses = (0..count).map(|_| Uses::default()).collect();
        let (start, first_piece) =
            previous.map_or((0, 0), |it| (it.start + it.size, it.indexes().end));
        Self { record, size, stripe_size, start, first_piece, pieces, uses, zones, column_starts }
    }

    /// A piece has up to 64 parts, whose writes a move tells apart.
    pub fn part_len(&self) -> usize {
        (self.record.piece_size as usize / 64).max(4096)
    }

    /// A bit for each part that a run touches.
    pub fn parts_of(&self, run: &Run) -> u64 {
        let first = run.offset / self.part_len();
        let last = (run.offset + run.len - 1) / self.part_len();
        (u64::MAX << first) & (u64::MAX >> (63 - last))
    }

    pub fn indexes(&self) -> Range<usize> {
        self.first_piece..self.first_piece + self.pieces.len()
    }

    pub fn indexes_of(&self, column: usize) -> Range<usize> {
        let start_of = |column: usize| self.first_piece + self.column_starts[column];
        start_of(column)..start_of(column + 1)
    }

    #[inline]
    pub fn piece(&self, index: usize) -> &Piece {
        &self.pieces[index - self.first_piece]
    }

    pub fn uses(&self, index: usize) -> &Uses {
        &self.uses[index - self.first_piece]
    }

    /// A piece's column, and where it starts there.
    pub fn position(&self, index: usize) -> (usize, u64) {
        let index = index - self.first_piece;
        let column = self.column_starts.partition_point(|&first| first <= index) - 1;
        (column, (index - self.column_starts[column]) as u64 * self.record.piece_size)
    }

    pub fn piece_len(&self, index: usize) -> usize {
        let (column, start) = self.position(index);
        (self.record.columns[column] - start).min(self.record.piece_size) as usize
    }

    /// The first run of `len` bytes at `offset`, and its piece. `None` past the section's end.
    #[inline(always)]
    pub fn locate(&self, offset: u64, len: u64) -> Option<(Run, &Piece)> {
        let offset = offset - self.start;
        // Zones are in order, so the subtraction cannot overflow before the right one is found.
        let zone = self.zones.iter().find(|zone| offset - zone.start < zone.len)?;
        let in_zone = offset - zone.start;
        let mut column = zone.columns[0];
        let mut in_column = zone.column_offset;
        let contiguous;
        if zone.columns.len() == 1 {
            in_column += in_zone;
            contiguous = zone.len - in_zone;
        } else {
            let shift = self.stripe_size.trailing_zeros();
            let width = zone.columns.len() as u64;
            let stripe = in_zone >> shift;
            let in_stripe = in_zone & (self.stripe_size - 1);
            column = zone.columns[(stripe % width) as usize];
            in_column += ((stripe / width) << shift) + in_stripe;
            contiguous = self.stripe_size - in_stripe;
        }
        let piece_size = self.record.piece_size;
        let index =
            self.column_starts[column] + (in_column >> piece_size.trailing_zeros()) as usize;
        let offset = in_column & (piece_size - 1);
        let len = len.min(contiguous).min(piece_size - offset) as usize;
        let run = Run { piece: self.first_piece + index, offset: offset as usize, len };
        Some((run, &self.pieces[index]))
    }

    /// The inverse of `locate`: a byte's offset on the disk, and how many are contiguous there.
    pub fn disk_offset(&self, piece: usize, offset: usize) -> Option<(u64, u64)> {
        let (column, start) = self.position(piece);
        let in_column = start + offset as u64;
        for zone in &self.zones {
            let width = zone.columns.len() as u64;
            let covered = zone.column_offset..zone.column_offset + zone.len / width;
            let rank = zone.columns.iter().position(|&other| other == column);
            let Some(rank) = rank.filter(|_| covered.contains(&in_column)) else { continue };
            let row = (in_column - covered.start) / self.stripe_size;
            let in_stripe = (in_column - covered.start) % self.stripe_size;
            let stripe = row * width + rank as u64;
            let contiguous =
                if width == 1 { covered.end - in_column } else { self.stripe_size - in_stripe };
            let in_zone = stripe * self.stripe_size + in_stripe;
            return Some((self.start + zone.start + in_zone, contiguous));
        }
        None
    }
}

/// A list of sections that grows while it is read.
pub struct Sections {
    pub first: Section,
    /// Chunk N holds the 2^N sections from position 2^N on, so no section ever moves.
    later: [OnceLock<Box<[OnceLock<Section>]>>; 32],
    count: AtomicUsize,
}

impl Sections {
    pub fn new(first: Section) -> Self {
        Self { first, later: Default::default(), count: AtomicUsize::new(1) }
    }

    /// A section of empty pieces, which can be appended next.
    pub fn next(&self, record: SectionRecord) -> Section {
        Section::new(record, self.first.stripe_size, Some(self.last()))
    }

    /// Only one thread at a time may call this.
    pub fn append(&self, section: Section) {
        let position = self.count();
        let chunk = position.ilog2();
        let new_chunk = || (0..1usize << chunk).map(|_| OnceLock::new()).collect();
        let places = self.later[chunk as usize].get_or_init(new_chunk);
        places[position - (1 << chunk)].get_or_init(|| section);
        self.count.store(position + 1, Release);
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(Acquire)
    }

    /// The section at a `position` below [`Self::count`].
    #[inline]
    fn nth(&self, position: usize) -> &Section {
        let later = |chunk: u32| self.later[chunk as usize].get()?[position - (1 << chunk)].get();
        position.checked_ilog2().and_then(later).unwrap_or(&self.first)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Section> {
        (0..self.count()).map(|position| self.nth(position))
    }

    #[inline]
    fn last(&self) -> &Section {
        self.nth(self.count() - 1)
    }

    /// A binary search for the last section that starts early enough.
    fn last_that(&self, starts_early_enough: impl Fn(&Section) -> bool) -> &Section {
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

    /// The length of all sections together.
    #[inline]
    pub fn size(&self) -> u64 {
        let last = self.last();
        last.start + last.size
    }

    pub fn piece_count(&self) -> usize {
        self.last().indexes().end
    }

    /// The section of the byte at `offset`, or the last one if that is past the end.
    #[inline]
    pub fn at(&self, offset: u64) -> &Section {
        if offset < self.first.size { &self.first } else { self.last_that(|it| it.start <= offset) }
    }

    /// The section of piece `index`.
    #[inline]
    pub fn of(&self, index: usize) -> &Section {
        let is_in_first = index < self.first.pieces.len();
        if is_in_first { &self.first } else { self.last_that(|it| it.first_piece <= index) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn section(columns: Vec<u64>, stripe_size: u64, piece_size: u64) -> Section {
        let record = SectionRecord { columns, piece_size, role: Default::default() };
        Section::new(record, stripe_size, None)
    }

    #[test]
    fn a_run_has_a_bit_for_each_part_that_it_touches() {
        let layout = section(vec![1 << 20], 4096, 1 << 20);
        let parts = |offset, len| layout.parts_of(&Run { piece: 0, offset, len });
        assert_eq!([parts(0, 16384), parts(16383, 2), parts(32768, 32769)], [1, 0b11, 0b11100]);
        assert_eq!([parts(0, 1 << 20), parts((1 << 20) - 1, 1)], [u64::MAX, 1 << 63]);
    }

    #[test]
    fn stripes_go_round_the_columns_and_then_round_the_longer_ones() {
        let layout = section(vec![8192, 4096, 8192], 4096, 1 << 20);
        let places = [0, 1, 2, 3, 4].map(|stripe| layout.locate(stripe * 4096, 1 << 20).unwrap().0);
        let expected = [(0, 0), (1, 0), (2, 0), (0, 4096), (2, 4096)];
        assert_eq!(places, expected.map(|(piece, offset)| Run { piece, offset, len: 4096 }));
    }

    #[test]
    fn every_sector_has_a_place_of_its_own_and_maps_back() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let columns: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u64(1..300) * 512).collect();
            let layout = section(columns.clone(), 4096 << rng.u32(0..5), 4096 << rng.u32(0..5));
            assert_eq!(layout.size, columns.iter().sum::<u64>());
            assert!(layout.locate(layout.size, 512).is_none());
            let mut seen = HashSet::new();
            for offset in (0..layout.size).step_by(512) {
                let (run, _) = layout.locate(offset, u64::MAX).unwrap();
                assert!(run.offset + run.len <= layout.piece_len(run.piece), "seed {seed}");
                assert!(seen.insert((run.piece, run.offset)), "seed {seed}");
                let (back, contiguous) = layout.disk_offset(run.piece, run.offset).unwrap();
                assert!(back == offset && contiguous >= run.len as u64, "seed {seed}");
                let (last, _) = layout.locate(offset + run.len as u64 - 1, 1).unwrap();
                assert_eq!((last.piece, last.offset), (run.piece, run.offset + run.len - 1));
            }
        }
    }
}
