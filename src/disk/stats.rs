//! What each queue has done. Only its own thread writes, so counting takes no locked instruction.

use crate::transfer::{Counter, Histogram};

/// What a request does, whatever front end it came through.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Read,
    Write,
    /// Discard and write-zeroes, which are the same here.
    Zero,
    /// It leaves the contents alone, as a flush does.
    Other,
}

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
    pub fn count(&self, done: Option<(Operation, u64)>, latency_ns: u64) {
        self.latencies.add(latency_ns);
        let Some((operation, bytes)) = done else { return self.errors.add(1) };
        let tally = match operation {
            Operation::Read => &self.reads,
            Operation::Write => &self.writes,
            Operation::Zero => &self.discards,
            Operation::Other => &self.others,
        };
        tally.requests.add(1);
        tally.bytes.add(bytes);
    }
}
