//! The contract of a GPU that compresses and decompresses pages itself, in the format of `block.rs`.
//!
//! A codec only ever reads device memory and writes host memory. As for a [`DeviceQueue`], a job is
//! finished when the CPU, and every job submitted later on any device queue, sees its effect, and a job
//! sees the effect of every device queue's job that had finished before it was submitted. Where a GPU reset
//! can cancel a job while the driver reports success, `poll` must have other evidence, or fail with
//! `ErrorKind::Lost`. [`Device::halt`] stops these jobs like any others.
//!
//! [`DeviceQueue`]: super::Device queue
//! [`Device::halt`]: super::Device::halt

use super::block::Compressed;
use super::contract::{Engine, Staging};
use super::error::Result;
use super::job::Place;

/// The most pages in one batch of a [`Compressor`].
pub const MAX_COMPRESS_JOBS: usize = 4096;

/// A device's programs for both directions, loaded. What it returns may outlive it.
pub trait Codec: Send + Sync {
    /// Whether another program is using the GPU, as far as the device can tell. The CPU then does
    /// the work under [`Engine::Auto`]. It is asked for every read, so it must be cheap, and it
    /// must turn false again by itself when the other program has gone.
    fn has_neighbour(&self, now_ns: u64) -> bool;

    fn open_compressor(&self) -> Result<Box<dyn Compressor>>;

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>>;
}

/// A page in device memory that is to be compressed.
#[derive(Clone, Copy, Debug)]
pub struct CompressJob {
    /// A multiple of [`ALIGNMENT`](super::ALIGNMENT).
    pub page: Place,
    pub salt: u32,
}

/// One thread's means of compressing, a batch at a time.
pub trait Compressor: Send {
    /// Where the blocks go: that of job `i` starts at `i * PAGE`. Its length sets the largest
    /// batch, which is at most [`MAX_COMPRESS_JOBS`]. Every device queue of the device accepts a place in it
    /// as a job's `host`.
    fn output(&self) -> Staging;

    /// Starts a batch that is not empty. The last one must have finished.
    ///
    /// A page may change while it is compressed. Its outcome is then of no use, but the other pages'
    /// must not suffer.
    ///
    /// # Safety
    /// Each page lies in live memory of this device, and stays alive until the batch is finished,
    /// [`Compressor::settle`] has returned or the device has halted.
    unsafe fn start(&mut self, jobs: &[CompressJob], engine: Engine) -> Result<()>;

    /// Whether the batch is finished. It does not block, and may be what keeps the batch going.
    /// The caller sleeps for 50 µs or more between calls.
    fn poll(&mut self) -> Result<bool>;

    /// What became of job `index` of the finished batch.
    fn outcome(&self, index: usize) -> Compressed;

    /// After an error: blocks until no job can touch memory any more. It is not used again.
    fn settle(&mut self);
}

/// A stored page that is to be restored into host memory.
#[derive(Clone, Copy, Debug)]
pub struct DecompressJob {
    /// In device memory, at a multiple of [`ALIGNMENT`](super::ALIGNMENT). It may be read up to the
    /// next such multiple after its end.
    pub block: Place,
    /// From 1 to `PAGE`. It and `key` mean what they do to [`decompress`](super::block::decompress).
    pub len: u32,
    pub key: u32,
    /// A whole page, in a pin or in the decompressor's staging buffer. It is aligned like `block`.
    pub host: Place,
}

/// One queue's means of decompressing. Jobs may run in any order and at once.
///
/// A block may hold anything. Unless it decodes to exactly one page with the right checksum, it is
/// *damaged*: its job ends in bounded time, and writes nothing.
pub trait Decompressor: Send {
    /// At least [`MIN_STAGING`](super::MIN_STAGING) bytes, and a multiple of `PAGE`.
    fn staging(&self) -> Staging;

    /// Starts a prefix of `jobs`, perhaps an empty one, and returns its length. No more than
    /// [`MAX_JOBS`](super::MAX_JOBS) are unfinished at once.
    ///
    /// # Safety
    /// As for [`DeviceQueue::submit`](super::Device queue::submit).
    unsafe fn submit(&mut self, jobs: &[DecompressJob], engine: Engine) -> Result<usize>;

    /// Appends to `intact`, for each more of the oldest jobs that is finished, whether its block
    /// was intact. It does not block, and may be what keeps the jobs going.
    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()>;

    /// After an error: blocks until no job can touch memory any more. It is not used again.
    fn settle(&mut self);
}
