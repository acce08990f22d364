//! Checks that a GPU still runs our commands and still has its memory, for HSA and OpenCL.
//!
//! After a reset, amdgpu skips a context's jobs and reports them as done, and the memory may have
//! been wiped. So a device keeps a random pattern in its memory, and behind each batch the GPU
//! copies a *sample* of it to the host. The batch counts as finished only if the sample is right.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{ALIGNMENT, Error, Result};
use crate::sys::test_switch;

const PATTERN_LEN: usize = 64 << 10;
pub const SAMPLE_LEN: usize = ALIGNMENT;

pub struct CompletionCheck<M> {
    pattern: Vec<u8>,
    sampled: AtomicUsize,
    /// The device's copy of the pattern.
    pub memory: M,
}

impl<M> CompletionCheck<M> {
    /// `upload` puts the pattern into new memory on the device.
    pub fn new(upload: impl FnOnce(&[u8]) -> Result<M>) -> Result<Self> {
        let mut pattern = vec![0; PATTERN_LEN];
        fastrand::fill(&mut pattern);
        Ok(Self { memory: upload(&pattern)?, pattern, sampled: 0.into() })
    }

    /// The offset of the next sample. It moves on each time, so that an old sample that lingers in
    /// some buffer of the driver does not pass for a new one.
    pub fn next_offset(&self) -> usize {
        self.sampled.fetch_add(SAMPLE_LEN, Relaxed) % PATTERN_LEN
    }

    /// Checks what the GPU has copied from `offset`.
    pub fn verify(&self, offset: usize, sample: [u8; SAMPLE_LEN]) -> Result<()> {
        if sample == self.pattern[offset..][..SAMPLE_LEN] || test_switch::on("no-completion-check")
        {
            return Ok(());
        }
        Err(Error::lost("the GPU has skipped commands or lost its memory, as after a reset"))
    }
}
