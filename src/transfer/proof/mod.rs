//! Proves each way of moving data before it carries any.
//!
//! A driver that reports success has not shown that it moved the right bytes. So when a device
//! opens, each way moves a random pattern to scratch memory and back. A way that fails is not
//! used, and a device that is left with none is refused.

mod attempt;
mod exercise;
mod prove;
mod scratch;
mod ways;
mod zero_by_copy;

pub use prove::{Proof, ProvedDevice, Purpose, open_and_prove};
pub use scratch::ScratchStore;
pub use ways::{CopyMethod, CopyMethodState, CopyMethods, Verdict};
