//! Counting each queue's requests, and limiting the requests and bytes a second of all queues.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::{Deserialize, Serialize};

use crate::transfer::{Counter, Histogram};

/// Unused allowance is kept this long, which makes up for threads that oversleep.
const BURST_NS: u64 = 20_000_000;
/// How long the queues of a suspended disk sleep at a time.
const SUSPENDED_NS: u64 = 100_000_000;

/// What a request does, whatever front end it came through.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Read,
    Write,
    /// Discard and write-zeroes, which are the same here.
    Zero,
    /// A request that leaves the contents alone.
    Other,
}

/// How a request has ended.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub operation: Operation,
    /// The bytes of the disk that it covers.
    pub bytes: u64,
    pub succeeded: bool,
}

#[derive(Default)]
pub struct Tally {
    pub requests: Counter,
    pub bytes: Counter,
}

/// What one queue has done. Only its own thread writes, so counting takes no locked instruction.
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
    #[inline]
    pub fn count(&self, outcome: Outcome, latency_ns: u64) {
        self.latencies.add(latency_ns);
        let tally = match outcome.operation {
            _ if !outcome.succeeded => return self.errors.add(1),
            Operation::Read => &self.reads,
            Operation::Write => &self.writes,
            Operation::Zero => &self.discards,
            Operation::Other => &self.others,
        };
        tally.requests.add(1);
        tally.bytes.add(outcome.bytes);
    }
}

/// Requests and bytes a second. 0 is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub iops: u64,
    pub bandwidth: u64,
}

#[derive(Default)]
struct Bucket {
    rate: AtomicU64,
    /// The time by which the rate will have covered all that was admitted so far.
    paid_at: AtomicU64,
}

impl Bucket {
    #[inline]
    fn charge(&self, amount: u64, now: u64) {
        let rate = self.rate.load(Relaxed);
        if rate == 0 {
            return;
        }
        let cost_ns = (amount * 1_000_000_000).saturating_add(rate / 2) / rate;
        let pay = |at: u64| Some(at.max(now.saturating_sub(BURST_NS)).saturating_add(cost_ns));
        let _ = self.paid_at.fetch_update(Relaxed, Relaxed, pay);
    }
}

/// Without limits the limiter is only read, so all queues can share its cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Limiter {
    requests: Bucket,
    bytes: Bucket,
    suspended: AtomicBool,
}

impl Limiter {
    pub fn set(&self, limits: Limits) {
        for (bucket, rate) in [(&self.requests, limits.iops), (&self.bytes, limits.bandwidth)] {
            bucket.rate.store(rate, Relaxed);
            bucket.paid_at.store(0, Relaxed);
        }
    }

    pub fn get(&self) -> Limits {
        Limits { iops: self.requests.rate.load(Relaxed), bandwidth: self.bytes.rate.load(Relaxed) }
    }

    /// Admits nothing until this process ends, not even requests that the previous process began.
    pub fn suspend(&self) {
        self.suspended.store(true, Relaxed);
    }

    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.suspended.load(Relaxed)
    }

    /// Nanoseconds until the next request may start.
    #[inline]
    pub fn delay(&self, now: u64) -> u64 {
        if self.is_suspended() {
            return SUSPENDED_NS;
        }
        let due = |bucket: &Bucket| {
            if bucket.rate.load(Relaxed) == 0 { 0 } else { bucket.paid_at.load(Relaxed) }
        };
        due(&self.requests).max(due(&self.bytes)).saturating_sub(now)
    }

    #[inline]
    pub fn charge(&self, bytes: u64, now: u64) {
        self.requests.charge(1, now);
        self.bytes.charge(bytes, now);
    }
}

#[test]
fn the_tighter_limit_holds_within_one_percent() {
    for (iops, bandwidth, bytes, expected) in [
        (100, 0, 4096, 1000),
        (300_000, 0, 512, 3_000_000),
        (0, 100 << 20, 1 << 20, 1000),
        (50_000, 4 << 20, 4096, 10_240),
    ] {
        let limiter = Limiter::default();
        limiter.set(Limits { iops, bandwidth });
        // Ten simulated seconds, for a thread that oversleeps.
        let (mut now, mut count) = (1_000_000_000, 0_u64);
        while now < 11_000_000_000 {
            while limiter.delay(now) == 0 {
                limiter.charge(bytes, now);
                count += 1;
            }
            now += limiter.delay(now) + 3_000_000;
        }
        assert!(count.abs_diff(expected) * 100 <= expected, "{count} for {expected}");
    }
}
