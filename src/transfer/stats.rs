//! Counts and latencies that one thread records on a request's path, and any thread reads.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A count that one thread adds to and any reads, so it needs no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Each doubling of the latency has this many buckets, so a percentile is at most 12.5% high.
const STEPS: u64 = 8;
const BUCKETS: usize = 36 * STEPS as usize;

pub struct Histogram([Counter; BUCKETS]);

impl Default for Histogram {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Counter::default()))
    }
}

impl Histogram {
    #[inline]
    pub fn add(&self, ns: u64) {
        self.0[bucket_of(ns)].add(1);
    }
}

#[inline]
fn bucket_of(ns: u64) -> usize {
    let shift = (ns | STEPS).ilog2() - STEPS.ilog2();
    let bucket = (u64::from(shift) * STEPS + (ns >> shift)) as usize;
    bucket.min(BUCKETS - 1)
}

/// The first latency that is too long for `bucket`.
fn limit(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    (bucket as u64 - shift * STEPS + 1) << shift
}

/// Some histograms together, at one moment.
pub struct Latencies([u64; BUCKETS]);

impl Latencies {
    pub fn of<'a>(histograms: impl Iterator<Item = &'a Histogram> + Clone) -> Self {
        Self(std::array::from_fn(|at| histograms.clone().map(|it| it.0[at].get()).sum()))
    }

    /// The buckets that are not empty: the nanoseconds that each stays under, and its count.
    pub fn buckets(&self) -> Vec<(u64, u64)> {
        let all = self.0.iter().enumerate().map(|(bucket, &count)| (limit(bucket), count));
        all.filter(|&(_, count)| count > 0).collect()
    }

    pub fn from_buckets(buckets: impl Iterator<Item = (u64, u64)>) -> Self {
        let mut counts = [0; BUCKETS];
        for (limit, count) in buckets {
            counts[bucket_of(limit.saturating_sub(1))] += count;
        }
        Self(counts)
    }

    /// The nanoseconds that `fraction` of the latencies stayed under; 0 if there were none.
    pub fn percentile(&self, fraction: f64) -> u64 {
        let mut left = (self.0.iter().sum::<u64>() as f64 * fraction).ceil() as u64;
        let reached = self.0.iter().position(|&count| {
            left = left.saturating_sub(count);
            count > 0 && left == 0
        });
        reached.map_or(0, limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_at_most_an_eighth_high() {
        let halves = [Histogram::default(), Histogram::default()];
        assert_eq!(Latencies::of(halves.iter()).percentile(0.5), 0);
        (1..=1000).for_each(|us| halves[us as usize % 2].add(us * 1000));
        let cases = [(0.001, 1000), (0.5, 500_000), (0.99, 990_000), (1.0, 1_000_000)];
        for (fraction, exact) in cases {
            let found = Latencies::of(halves.iter()).percentile(fraction);
            assert!(found > exact && found <= exact + exact / 8, "{found} for {exact}");
        }
    }
}
