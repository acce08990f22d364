//! Evidence that a GPU still runs our commands and still has its memory.
//!
//! After a reset, amdgpu skips a context's jobs and reports them as done, and the memory may have
//! been wiped. So a device keeps random bytes in its memory, and behind each batch the GPU copies
//! a few of them to the host. A batch counts as finished only if they arrive.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::error::{Error, ErrorKind, Result};
use super::job::ALIGNMENT;

pub const LEN: usize = 64 << 10;
/// How many of the bytes vouch for one batch.
pub const ANSWER_LEN: usize = ALIGNMENT;

pub struct Witness {
    bytes: Vec<u8>,
    questions: AtomicUsize,
}

impl Witness {
    /// The caller is to put [`Self::bytes`] into the device's memory.
    pub fn new() -> Self {
        let mut bytes = vec![0; LEN];
        fastrand::fill(&mut bytes);
        Self { bytes, questions: 0.into() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The offset to copy from next. It moves on each time, so that an old answer that lingers in
    /// some buffer of the driver does not pass for a new one.
    pub fn next_question(&self) -> usize {
        self.questions.fetch_add(ANSWER_LEN, Relaxed) % LEN
    }

    /// Checks what the GPU has copied from `offset`.
    pub fn check(&self, offset: usize, answer: [u8; ANSWER_LEN]) -> Result<()> {
        if answer == self.bytes[offset..][..ANSWER_LEN] || crate::sys::test_switch::on("no-witness")
        {
            return Ok(());
        }
        let why = "the GPU has skipped commands or lost its memory, as after a reset";
        Err(Error::new(ErrorKind::Lost, why))
    }
}
