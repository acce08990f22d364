//! Where each byte of a disk's tier lives.
//!
//! Each `--device` is a column. Stripes go round the columns; when the shortest is full, round the
//! rest. A column is cut into pieces, and each piece is one allocation. None of this ever changes:
//! moving a disk only changes which memory a piece has.

use crate::text::size::MIB;

/// The most that a move holds writes back for. Positions in a journal depend on it.
pub const LARGEST_PIECE: u64 = 32 * MIB;

/// A stretch of the disk that is striped over one set of columns.
struct Zone {
    start: u64,
    len: u64,
    /// Where it starts in each of its columns.
    column_offset: u64,
    columns: Vec<usize>,
}

pub struct Layout {
    pub size: u64,
    pub columns: Vec<u64>,
    /// A power of two, as is `piece_size`.
    pub stripe_size: u64,
    pub piece_size: u64,
    zones: Vec<Zone>,
    /// Each column's first piece, and then the number of pieces.
    first_piece: Vec<usize>,
}

/// Bytes that are contiguous both on the disk and in one piece.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub piece: usize,
    pub offset: usize,
    pub len: usize,
}

impl Layout {
    pub fn new(columns: Vec<u64>, stripe_size: u64, piece_size: u64) -> Self {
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
        // What a column has beyond its whole stripes is a zone of its own, at the disk's end.
        for (column, len) in columns.iter().enumerate() {
            if whole[column] < *len {
                add_zone(whole[column], len - whole[column], vec![column]);
            }
        }
        let mut first_piece = vec![0];
        let mut pieces = 0;
        for len in &columns {
            pieces += len.div_ceil(piece_size) as usize;
            first_piece.push(pieces);
        }
        Self { size, columns, stripe_size, piece_size, zones, first_piece }
    }

    /// A piece has up to 64 parts, whose writes a move tells apart.
    pub fn part_len(&self) -> usize {
        (self.piece_size as usize / 64).max(4096)
    }

    /// A bit for each part that a run touches.
    pub fn parts_of(&self, run: &Run) -> u64 {
        let first = run.offset / self.part_len();
        let last = (run.offset + run.len - 1) / self.part_len();
        (u64::MAX << first) & (u64::MAX >> (63 - last))
    }

    pub fn pieces(&self) -> usize {
        self.first_piece[self.columns.len()]
    }

    pub fn pieces_of(&self, column: usize) -> std::ops::Range<usize> {
        self.first_piece[column]..self.first_piece[column + 1]
    }

    /// A piece's column, and where it starts there.
    pub fn position(&self, piece: usize) -> (usize, u64) {
        let column = self.first_piece.partition_point(|&first| first <= piece) - 1;
        (column, (piece - self.first_piece[column]) as u64 * self.piece_size)
    }

    pub fn piece_len(&self, piece: usize) -> usize {
        let (column, start) = self.position(piece);
        (self.columns[column] - start).min(self.piece_size) as usize
    }

    /// The first run of `len` bytes at `offset`, or `None` past the end.
    #[inline]
    pub fn locate(&self, offset: u64, len: u64) -> Option<Run> {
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
        let pieces_before = in_column >> self.piece_size.trailing_zeros();
        let in_piece = in_column & (self.piece_size - 1);
        Some(Run {
            piece: self.first_piece[column] + pieces_before as usize,
            offset: in_piece as usize,
            len: len.min(contiguous).min(self.piece_size - in_piece) as usize,
        })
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
            return Some((zone.start + stripe * self.stripe_size + in_stripe, contiguous));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_run_marks_each_part_that_it_touches() {
        let layout = Layout::new(vec![1 << 20], 4096, 1 << 20);
        let parts = |offset, len| layout.parts_of(&Run { piece: 0, offset, len });
        assert_eq!([parts(0, 16384), parts(16383, 2), parts(32768, 32769)], [1, 0b11, 0b11100]);
        assert_eq!([parts(0, 1 << 20), parts((1 << 20) - 1, 1)], [u64::MAX, 1 << 63]);
    }

    #[test]
    fn stripes_go_round_the_columns_and_then_round_the_longer_ones() {
        let layout = Layout::new(vec![8192, 4096, 8192], 4096, 1 << 20);
        let places = [0, 1, 2, 3, 4].map(|stripe| layout.locate(stripe * 4096, 1 << 20).unwrap());
        let expected = [(0, 0), (1, 0), (2, 0), (0, 4096), (2, 4096)];
        assert_eq!(places, expected.map(|(piece, offset)| Run { piece, offset, len: 4096 }));
    }

    #[test]
    fn every_sector_has_a_place_of_its_own_and_maps_back() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let columns: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u64(1..300) * 512).collect();
            let layout = Layout::new(columns.clone(), 4096 << rng.u32(0..5), 4096 << rng.u32(0..5));
            assert_eq!(layout.size, columns.iter().sum::<u64>());
            assert_eq!(layout.locate(layout.size, 512), None);
            let mut seen = HashSet::new();
            for offset in (0..layout.size).step_by(512) {
                let run = layout.locate(offset, u64::MAX).unwrap();
                assert!(run.offset + run.len <= layout.piece_len(run.piece), "seed {seed}");
                assert!(seen.insert((run.piece, run.offset)), "seed {seed}");
                let (back, contiguous) = layout.disk_offset(run.piece, run.offset).unwrap();
                assert!(back == offset && contiguous >= run.len as u64, "seed {seed}");
                let last = layout.locate(offset + run.len as u64 - 1, 1).unwrap();
                assert_eq!((last.piece, last.offset), (run.piece, run.offset + run.len - 1));
            }
        }
    }
}
