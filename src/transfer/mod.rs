//! Moving bytes between guest memory and devices: what every kind of device needs, done once.

mod back_off;
mod canary;
mod counter;
mod data;
mod extent;
mod grace;
mod guest;
mod health;
mod lanes;
mod latency;
mod monitor;
mod open_device;
mod pin;
mod pinner;
mod pool;
mod port;
mod proof;
mod transfers;
mod watchdog;

pub use back_off::back_off;
pub use canary::open_pagemap;
pub use counter::Counter;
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
pub use proof::{ScratchStore, Verdict, Way, WayState};
pub use transfers::{Batch, Transfers};
