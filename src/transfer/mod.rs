//! Moving bytes between guest memory and devices: what every kind of device needs, done once.

mod back_off;
mod codec;
mod counter;
mod data;
mod device_queues;
mod extent;
mod grace;
mod guest;
mod health;
mod latency;
mod monitor;
mod open_device;
mod pin;
mod pinner;
mod pool;
mod proof;
mod region;
mod route;
mod transfer_queue;
mod transfers;
mod watchdog;

pub use back_off::back_off;
pub use codec::{CompressQueue, StoredBlock};
pub use counter::Counter;
pub use data::{Data, Segment};
pub use extent::Extent;
#[cfg(test)]
pub use grace::loom_model;
pub use grace::{Grace, Rcu, Reader};
pub use guest::{GuestMemory, MAX_REGIONS};
pub use health::Fault;
pub use latency::{Histogram, Latencies};
pub use open_device::OpenDevice;
pub use pin::prepare_guard;
pub use pinner::{Pinner, Pinning};
pub use pool::Pool;
pub use proof::{CopyMethod, CopyMethodState, ScratchStore, Verdict};
pub use region::RegionSpec;
pub use route::Batch;
pub use transfer_queue::Step;
pub use transfers::Transfers;
