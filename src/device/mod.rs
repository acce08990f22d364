//! Every kind of memory that can hold a disk, behind the one contract in `contract.rs`.
//!
//! `cuda/`, `vulkan/`, `hsa/` and `opencl/` each implement the contract for one GPU API. `ram.rs`
//! and `file/` implement it for host memory and for files, and `sim/` for tests. `catalog.rs` finds
//! and opens devices, and `drm/` asks Linux's GPU drivers about a card, whichever API drives it.
//! `gauge.rs` reads how full a card is, also while we do not have it open.
//!
//! To add a kind of device:
//! 1. Make a folder here, with `list` and `open` functions and a type that implements [`Device`].
//!    `hsa/` is the smallest example of a GPU.
//! 2. Name it in [`Api`], in `spec.rs`. Call the two functions from `catalog.rs`.
//! 3. Add it to `tests/suite/conformance.rs`, which holds every device to the contract.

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
#[cfg(any(test, feature = "command"))]
pub mod liblz4;
pub mod numbering;
mod opencl;
mod ram;
#[cfg(feature = "test-hooks")]
mod sim;
mod spec;
mod vulkan;
mod worker;

pub use catalog::LOST_IN_A_CRASH;
pub use contract::*;
pub use error::{Error, ErrorKind, Result};
pub use file::inherit_key as inherit_file_key;
pub use ram::copy_by_cpu;
#[cfg(feature = "test-hooks")]
pub use sim::sabotage;
pub use spec::{Api, Class, Info, Spec};
