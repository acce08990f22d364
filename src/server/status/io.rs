//! What `status` reports about requests.

use serde::{Deserialize, Serialize};

use crate::disk::QueueStats;
use crate::transfer::Latencies;

/// Counts since the serving process started.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Io {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
    pub discards: u64,
    pub discarded_bytes: u64,
    pub others: u64,
    pub errors: u64,
    #[serde(flatten)]
    pub latency: Percentiles,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Percentiles {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}

impl From<Latencies> for Percentiles {
    fn from(latencies: Latencies) -> Self {
        let [p50_ns, p99_ns, p999_ns] = [0.5, 0.99, 0.999].map(|it| latencies.percentile(it));
        Self { p50_ns, p99_ns, p999_ns }
    }
}

impl Percentiles {
    pub fn all(self) -> [u64; 3] {
        [self.p50_ns, self.p99_ns, self.p999_ns]
    }
}

impl Io {
    pub(super) fn of(queues: &[QueueStats]) -> Self {
        let sum = |count: fn(&QueueStats) -> u64| queues.iter().map(count).sum();
        Self {
            reads: sum(|it| it.reads.requests.get()),
            read_bytes: sum(|it| it.reads.bytes.get()),
            writes: sum(|it| it.writes.requests.get()),
            written_bytes: sum(|it| it.writes.bytes.get()),
            discards: sum(|it| it.discards.requests.get()),
            discarded_bytes: sum(|it| it.discards.bytes.get()),
            others: sum(|it| it.others.requests.get()),
            errors: sum(|it| it.errors.get()),
            latency: Latencies::of(queues.iter().map(|it| &it.latencies)).into(),
        }
    }

    pub fn requests(&self) -> u64 {
        self.reads + self.writes + self.discards + self.others + self.errors
    }
}
