//! Limits on requests and bytes a second, shared by a disk's queues.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::{Deserialize, Serialize};

/// Unused allowance is kept this long, which makes up for threads that oversleep.
const BURST_NS: u64 = 20_000_000;
/// How long the queues of a suspended disk sleep at a time.
const SUSPENDED_NS: u64 = 100_000_000;

/// A second's worth of each. 0 is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub iops: u64,
    pub bandwidth: u64,
}

#[derive(Default)]
struct Bucket {
    rate: AtomicU64,
    /// When what was admitted so far has been paid for.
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

/// Without limits it is only read, so queues share its cache line.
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

    /// Admits nothing for the rest of this process, not even requests that the last one had begun.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests of `bytes` admitted in ten simulated seconds, by a thread that oversleeps.
    fn admitted(limits: Limits, bytes: u64) -> u64 {
        let limiter = Limiter::default();
        limiter.set(limits);
        let (mut now, mut count) = (1_000_000_000, 0);
        while now < 11_000_000_000 {
            match limiter.delay(now) {
                0 => {
                    limiter.charge(bytes, now);
                    count += 1;
                }
                delay => now += delay + 3_000_000,
            }
        }
        count
    }

    #[test]
    fn the_tighter_limit_holds_within_one_percent() {
        for (iops, bandwidth, bytes, expected) in [
            (100, 0, 4096, 1000),
            (300_000, 0, 512, 3_000_000),
            (0, 100 << 20, 1 << 20, 1000),
            (50_000, 4 << 20, 4096, 10_240),
        ] {
            let count = admitted(Limits { iops, bandwidth }, bytes);
            assert!(count.abs_diff(expected) * 100 <= expected, "{count} for {expected}");
        }
    }
}
