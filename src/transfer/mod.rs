//! Moves bytes between guest memory and devices: what every kind of device needs, done once.
//!
//! A *job* is a part of a request, most often one copy between device memory and host memory. It
//! reaches guest memory directly where that is pinned. Otherwise it is *staged*: it goes through a
//! buffer that the device can always reach. To follow a request, start at `transfers.rs` and go on
//! to `queue.rs`. To see how a device opens, start at `pool.rs`.

mod allocation;
mod budget;
mod codec;
mod data;
mod grace;
mod guest;
mod health;
mod mapped;
mod open_device;
mod pacing;
mod pin;
mod pinner;
mod pool;
mod proof;
mod queue;
mod room;
mod staging;
mod stats;
mod timing;
mod transfers;

pub use allocation::Allocation;
pub use budget::{Claim, Reclaimable};
pub use codec::{CompressQueue, StoredBlock};
pub use data::Data;
#[cfg(test)]
pub use grace::loom_model;
pub use grace::{Grace, Rcu, Reader};
pub use guest::{GuestMemory, MAX_REGIONS, RegionSpec, Segment};
pub use health::Fault;
pub use open_device::OpenDevice;
pub use pin::prepare_guard;
pub use pinner::{Pinner, Pinning};
pub use pool::Pool;
pub use proof::{CopyMethod, CopyMethodState, MethodVerdict, ScratchStore};
pub use queue::Step;
pub use room::PieceContents;
pub use stats::{Counter, Histogram, Latencies};
pub use timing::back_off;
pub use transfers::{Batch, Transfers};
