//! Every kind of memory, behind the one contract in `contract.rs`. Each API has a folder.

mod auto;
pub mod block;
pub mod catalog;
mod codec;
mod contract;
mod cuda;
pub mod drm;
mod error;
mod file;
mod hsa;
mod info;
mod job;
#[cfg(any(test, feature = "command"))]
pub mod liblz4;
pub mod numbering;
mod opencl;
mod ram;
#[cfg(feature = "test-hooks")]
mod sim;
mod spec;
mod vulkan;
mod witness;

pub use auto::LOST_IN_A_CRASH;
pub use codec::{Codec, CompressJob, Compressor, DecompressJob, Decompressor, MAX_COMPRESS_JOBS};
pub use contract::{
    CpuAccess, Device, DeviceQueue, Engine, Export, HostRange, MAX_JOBS, MIN_STAGING, Memory,
    Mover, Pin, Staging, Traits,
};
pub use error::{Error, ErrorKind, Result};
pub use file::inherit_key as inherit_file_key;
use info::text_before_nul;
pub use info::{Class, Info};
pub use job::{ALIGNMENT, Job, Op, Place};
pub use ram::{copy_by_cpu, guest_like_file};
#[cfg(feature = "test-hooks")]
pub use sim::sabotage;
pub use spec::{Api, Spec};
