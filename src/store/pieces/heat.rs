//! How much each piece has been used lately, which decides what leaves a card first.
//!
//! Each use counts for 1 at first, and fades exponentially. So that nothing has to be faded as time
//! passes, later uses count for more instead, and the logarithm of the sum is stored.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// In this time a use fades to 1/e.
const FADING_NS: f64 = 8e9;
/// Fewer uses than this may be chance, and are not worth moving a piece for.
const USES_OF_A_BUSY_PIECE: f64 = 16.0;
/// Two pieces change places only at this ratio, so that an even load moves nothing.
const MUCH_HOTTER: f64 = 4.0;

/// The bits of an `f64`. Zero stands for a piece that this process has not seen in use.
#[derive(Default)]
pub struct Uses(AtomicU64);

impl Uses {
    fn logarithm(&self) -> f64 {
        match self.0.load(Relaxed) {
            0 => f64::NEG_INFINITY,
            bits => f64::from_bits(bits),
        }
    }

    /// If two queues do this at once, one of the uses may not count.
    pub fn note(&self, now_ns: u64) {
        let now = now_ns as f64 / FADING_NS;
        let sum = now + (self.logarithm() - now).exp().ln_1p();
        self.0.store(sum.to_bits(), Relaxed);
    }

    /// The heat of a piece of `len` bytes.
    pub fn heat(&self, len: u64, now_ns: u64) -> Heat {
        let recent = self.logarithm() - now_ns as f64 / FADING_NS;
        Heat { density: recent - (len as f64).ln(), is_busy: recent >= USES_OF_A_BUSY_PIECE.ln() }
    }
}

#[derive(Clone, Copy)]
pub struct Heat {
    /// The logarithm of the recent uses for each byte. It keeps pieces in order however long ago
    /// they were used, and whatever their sizes.
    pub density: f64,
    pub is_busy: bool,
}

impl Heat {
    pub fn is_much_hotter_than(self, other: Self) -> bool {
        self.is_busy && self.density >= other.density + MUCH_HOTTER.ln()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn heat(uses: usize, at_second: u64, len: u64, now_second: u64) -> Heat {
        let piece = Uses::default();
        (0..uses).for_each(|_| piece.note(at_second * SECOND));
        piece.heat(len, now_second * SECOND)
    }

    #[test]
    fn pieces_stay_in_order_after_a_year_and_the_unused_come_last() {
        let year = 365 * 86_400;
        let order = [heat(0, 0, 1, year), heat(1000, 1, 1, year), heat(1, 100, 1, year)];
        assert!(order.is_sorted_by(|colder, hotter| colder.density < hotter.density));
    }

    #[test]
    fn only_many_recent_uses_for_its_size_make_a_piece_much_hotter() {
        let beats_100_uses = |hot: Heat| hot.is_much_hotter_than(heat(100, 50, 8, 50));
        assert!(beats_100_uses(heat(410, 50, 8, 50)) && beats_100_uses(heat(60, 50, 1, 50)));
        assert!(!beats_100_uses(heat(390, 50, 8, 50)) && !beats_100_uses(heat(410, 49, 8, 50)));
        assert!(!heat(15, 50, 1, 50).is_much_hotter_than(heat(0, 0, 1, 50)));
    }
}
