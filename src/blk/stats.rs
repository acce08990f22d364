//! What each queue has done. Only its own thread writes, so counting takes no locked instruction.

use super::request::Kind;
use crate::transfer::{Counter, Histogram};

#[derive(Default)]
pub struct Tally {
    pub requests: Counter,
    pub bytes: Counter,
}

#[derive(Default)]
#[repr(align(128))]
pub struct QueueStats {
    pub reads: Tally,
    pub writes: Tally,
    pub discards: Tally,
    pub others: Tally,
    pub errors: Counter,
    pub latencies: Histogram,
}

impl QueueStats {
    /// Counts a request that was `done`, or else failed.
    #[inline]
    pub(super) fn count(&self, done: Option<(Kind, u64)>, latency_ns: u64) {
        self.latencies.add(latency_ns);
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
