//! Every kind of memory that can hold a disk, behind the one contract in `contract.rs`.
//!
//! `cuda/`, `vulkan/`, `hsa/` and `opencl/` each implement the contract for one GPU API. `ram.rs`
//! and `file/` implement it for host memory and for files, and `sim/` for tests. `catalog.rs` finds
//! and opens devices, and `drm/` asks Linux's GPU drivers about a card, whichever API drives it.
//! `gauge.rs` reads how full a card is, also while we do not have it open.
//!
//! CONTRIBUTING.md says how to add a kind of device.

pub mod block;
pub mod catalog;
mod completion_check;
mod contract;
mod cuda;
pub mod drm;
mod error;
mod file;
pub mod gauge;
mod hsa;
mod job_thread;
#[cfg(any(test, feature = "command"))]
pub mod liblz4;
pub mod numbering;
mod opencl;
mod ram;
#[cfg(feature = "test-hooks")]
mod sim;
mod spec;
mod vulkan;

pub use catalog::LOST_IN_A_CRASH;
pub use contract::*;
pub use error::{Error, ErrorKind, Result};
pub use file::inherit_key as inherit_file_key;
pub use ram::copy_by_cpu;
#[cfg(feature = "test-hooks")]
pub use sim::sabotage;
pub use spec::{Api, Class, Info, Spec};
