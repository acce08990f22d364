//! Moving bytes between guest memory and devices: what every kind of device needs, done once.

mod canary;
mod data;
mod extent;
mod grace;
mod guest;
mod health;
mod latency;
mod open_device;
mod pin;
mod pinner;
mod pool;
mod port;
mod transfers;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use canary::open_pagemap;
pub use data::Data;
pub use extent::Extent;
pub use grace::{Grace, Rcu, Reader};
pub use guest::{FileId, GuestMemory, MAX_REGIONS, RegionSpec};
pub use health::Fault;
pub use latency::{Histogram, Latencies};
pub use open_device::OpenDevice;
pub use pinner::{Pinner, Pinning};
pub use pool::Pool;
pub use port::Step;
pub use transfers::{Batch, Transfers};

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

/// Waits a moment for something that must be polled: the less eagerly, the longer it has taken.
#[inline]
pub fn back_off(waited_ns: u64) {
    match waited_ns {
        ..30_000 => std::hint::spin_loop(),
        30_000..500_000 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_nanos((waited_ns / 16).min(2_000_000))),
    }
}
