//! Where each byte of the disk lives.
//!
//! Each `--device` is a column. Stripes go round the columns; when the shortest is full, round the
//! rest. A column is cut into pieces, and each piece is one allocation. None of this ever changes:
//! moving a disk only changes which memory a piece has.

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
        let whole = |column: usize| columns[column] - columns[column] % stripe_size;
        let (mut zones, mut size, mut height) = (Vec::new(), 0, 0);
        let mut add = |column_offset: u64, each: u64, columns: Vec<usize>| {
            let len = each * columns.len() as u64;
            zones.push(Zone { start: size, len, column_offset, columns });
            size += len;
        };
        while let Some(next) = (0..columns.len()).map(whole).filter(|&top| top > height).min() {
            add(
                height,
                next - height,
                (0..columns.len()).filter(|&it| whole(it) >= next).collect(),
            );
            height = next;
        }
        for column in (0..columns.len()).filter(|&it| whole(it) < columns[it]) {
            add(whole(column), columns[column] % stripe_size, vec![column]);
        }
        let mut first_piece = vec![0];
        for len in &columns {
            first_piece
                .push(first_piece[first_piece.len() - 1] + len.div_ceil(piece_size) as usize);
        }
        Self { size, columns, stripe_size, piece_size, zones, first_piece }
    }

    /// A piece has up to 64 parts, whose writes a move tells apart.
    pub fn part_len(&self) -> usize {
        (self.piece_size as usize / 64).max(4096)
    }

    /// A bit for each part that a run touches.
    pub fn parts_of(&self, run: &Run) -> u64 {
        let [first, last] = [run.offset, run.offset + run.len - 1].map(|at| at / self.part_len());
        u64::MAX << first & u64::MAX >> (63 - last)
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
        let zone = self.zones.iter().find(|zone| offset - zone.start < zone.len)?;
        let inside = offset - zone.start;
        let (column, within, room) = if let [only] = zone.columns[..] {
            (only, inside, zone.len - inside)
        } else {
            let (shift, width) = (self.stripe_size.trailing_zeros(), zone.columns.len() as u64);
            let (stripe, into) = (inside >> shift, inside & (self.stripe_size - 1));
            (
                zone.columns[(stripe % width) as usize],
                ((stripe / width) << shift) + into,
                self.stripe_size - into,
            )
        };
        let at = zone.column_offset + within;
        let offset = at & (self.piece_size - 1);
        Some(Run {
            piece: self.first_piece[column] + (at >> self.piece_size.trailing_zeros()) as usize,
            offset: offset as usize,
            len: len.min(room).min(self.piece_size - offset) as usize,
        })
    }

    /// The inverse of `locate`: a byte's offset on the disk, and how many are contiguous there.
    pub fn disk_offset(&self, piece: usize, offset: usize) -> Option<(u64, u64)> {
        let (column, start) = self.position(piece);
        self.zones.iter().find_map(|zone| {
            let rank = zone.columns.iter().position(|&it| it == column)? as u64;
            let (width, stripe) = (zone.columns.len() as u64, self.stripe_size);
            let within = (start + offset as u64).checked_sub(zone.column_offset)?;
            let left = (zone.len / width).checked_sub(within).filter(|&left| left > 0)?;
            let at = zone.start + (within / stripe * width + rank) * stripe + within % stripe;
            Some((at, if width == 1 { left } else { stripe - within % stripe }))
        })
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
