//! What each queue has done. Only its own thread writes, so counting takes no locked instruction.

use super::request::Kind;
use crate::transfer::Counter;

/// Each doubling of the latency has this many buckets, so a percentile is at most 12.5% high.
const STEPS: u64 = 8;
const BUCKETS: usize = 36 * STEPS as usize;

#[derive(Default)]
pub struct Tally {
    pub requests: Counter,
    pub bytes: Counter,
}

#[repr(align(128))]
pub struct QueueStats {
    pub reads: Tally,
    pub writes: Tally,
    pub discards: Tally,
    pub others: Tally,
    pub errors: Counter,
    latencies: [Counter; BUCKETS],
}

impl Default for QueueStats {
    fn default() -> Self {
        let [reads, writes, discards, others] = Default::default();
        let latencies = std::array::from_fn(|_| Counter::default());
        Self { reads, writes, discards, others, errors: Counter::default(), latencies }
    }
}

impl QueueStats {
    /// Counts a request that was `done`, or else failed.
    #[inline]
    pub(super) fn count(&self, done: Option<(Kind, u64)>, latency_ns: u64) {
        self.latencies[bucket(latency_ns)].add(1);
        let Some((kind, bytes)) = done else { return self.errors.add(1) };
        let tally = match kind {
            Kind::Read => &self.reads,
            Kind::Write => &self.writes,
            Kind::Zero => &self.discards,
            Kind::Flush | Kind::GetId => &self.others,
        };
        tally.requests.add(1);
        tally.bytes.add(bytes);
    }
}

#[inline]
fn bucket(ns: u64) -> usize {
    let shift = (ns | STEPS).ilog2() - STEPS.ilog2();
    ((u64::from(shift) * STEPS + (ns >> shift)) as usize).min(BUCKETS - 1)
}

/// The first latency that is too long for `bucket`.
fn limit(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    (bucket as u64 - shift * STEPS + 1) << shift
}

/// The latencies of some queues together.
pub struct Latencies([u64; BUCKETS]);

impl Latencies {
    pub fn of(queues: &[QueueStats]) -> Self {
        Self(std::array::from_fn(|at| queues.iter().map(|queue| queue.latencies[at].get()).sum()))
    }

    /// The nanoseconds that `fraction` of the requests stayed under; 0 if there were none.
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
        let stats = [QueueStats::default()];
        assert_eq!(Latencies::of(&stats).percentile(0.5), 0);
        (1..=1000).for_each(|us| stats[0].count(None, us * 1000));
        for (fraction, exact) in [(0.001, 1000), (0.5, 500_000), (0.99, 990_000), (1.0, 1_000_000)]
        {
            let found = Latencies::of(&stats).percentile(fraction);
            assert!(found > exact && found <= exact + exact / 8, "{found} for {exact}");
        }
    }
}
