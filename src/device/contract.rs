//! The traits that every kind of device implements, with the ordering and lifetimes they promise.
//!
//! A device only allocates, pins, copies and perhaps compresses. Bounds checks, staging, batching,
//! self-tests, the stale-pin guard and timeouts exist once for all devices, in `transfer`.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// The most unfinished jobs that a device queue or a decompressor is given.
pub const MAX_JOBS: usize = 1024;
/// The most pages in one batch of a [`Compressor`].
pub const MAX_COMPRESS_JOBS: usize = 4096;
/// The minimum length of a staging buffer.
pub const MIN_STAGING: usize = 256 << 10;

/// Every job's addresses and length are multiples of this. `transfer` stages what is not.
pub const ALIGNMENT: usize = 16;

/// A position in memory, in a device's own terms. Adding to `address` moves within the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub handle: u64,
    pub address: u64,
}

impl Place {
    /// For APIs with one flat address space.
    pub fn flat(address: u64) -> Self {
        Self { handle: 0, address }
    }

    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self { handle: self.handle, address: self.address + offset as u64 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// From the device to the host.
    Read,
    Write,
    Zero,
}

/// The unit of work that a device is given: one copy, or one range to zero.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub op: Op,
    pub disk: Place,
    /// In a pin or in the device queue's staging buffer. Unused by [`Op::Zero`].
    pub host: Place,
    pub len: usize,
}

impl Job {
    /// The source and the destination of the copy.
    #[inline]
    pub fn ends(&self) -> (Place, Place) {
        if self.op == Op::Read { (self.disk, self.host) } else { (self.host, self.disk) }
    }

    /// Whether `next` goes on where this job ends, on both sides, so that one copy can do both.
    #[inline]
    pub fn is_continued_by(&self, next: &Job) -> bool {
        self.op == next.op
            && self.disk.at(self.len) == next.disk
            && self.host.at(self.len) == next.host
    }

    /// Whether both jobs touch the same byte of the disk.
    pub fn overlaps(&self, other: &Job) -> bool {
        let starts_before_end = |a: &Job, b: &Job| a.disk.address < b.disk.at(b.len).address;
        self.disk.handle == other.disk.handle
            && starts_before_end(self, other)
            && starts_before_end(other, self)
    }
}

/// How a device moves data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Engine {
    /// A GPU kernel that stays only under load; the copy engine beside other CUDA work
    #[default]
    Auto,
    /// A GPU kernel whatever else the GPU does
    Kernel,
    /// The driver's copy commands only
    Copy,
}

/// The two parts of a GPU that can copy. Each is tested alone when a device opens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyUnit {
    /// Our own code on the GPU's cores: a CUDA or OpenCL kernel, or a compute shader.
    Kernel,
    /// The driver's copy commands.
    CopyEngine,
}

/// What an open device can do, and how it wants to be used.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// Whether the CPU copies through [`Memory::cpu`] in place of a device queue. That is only for
    /// host memory. For VRAM, see `maps`.
    pub cpu_copies: bool,
    /// Whether some allocations may be mapped, so that the CPU can copy a lone request itself.
    pub maps: bool,
    /// The shortest copy that is faster from pinned guest memory than staged, if it can pin.
    pub pin_from: Option<usize>,
    /// The most pins that leave the driver room for the disk's own allocations.
    pub max_pins: usize,
    /// Whether device queues keep going while another thread is in [`Device::pin`]. They stall
    /// where each batch takes a driver call, and `transfer` then limits the rate of new pins.
    pub pins_without_stalling: bool,
    /// How many jobs to gather for one submission while more requests are waiting.
    pub batch: usize,
    /// Whether allocations can outlive the process, through [`Memory::export`].
    pub exports: bool,
    /// Whether memory is zeroed when allocated, and zeroed by the system once freed.
    pub scrubbed: bool,
    /// Whether allocations are faster to use if one call of [`Device::allocate`] makes them all.
    pub bulk: bool,
    /// Whether the API promises that allocations stay in the card's own memory. If it does not,
    /// the layer above asks the kernel's driver how much is there.
    pub never_evicts: bool,
    /// Whether device queues have a [`CopyUnit::Kernel`], and so obey [`DeviceQueue::restrict`].
    pub has_kernel: bool,
    /// Whether [`Device::open_codec`] may succeed.
    pub has_codec: bool,
    /// Whether this is a file system rather than a GPU. Its calls may then take much longer, its
    /// jobs touch only what the device queue owns, and [`Device::halt`] is safe at any time.
    pub is_storage: bool,
}

/// An open device. What it returns may outlive it, and keeps the driver's context alive.
pub trait Device: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// How data moves right now under `engine`, and why.
    fn describe(&self, engine: Engine) -> String;

    /// The driver's name and version, for bug reports.
    fn driver(&self) -> Option<String> {
        None
    }

    /// What it costs to keep this device open while nothing moves, and what to do about it, as a
    /// sentence for start-up. `None` if the cost is not worth a user's attention.
    fn idle_cost(&self) -> Option<String> {
        None
    }

    /// The memory that is left after all programs' use. `None` if the API does not tell: the
    /// card's size, or a figure that leaves other programs out, is not an answer.
    fn free_memory(&self) -> Option<u64>;

    /// How much of our allocated memory is in the card's own memory now, if the API tells.
    fn resident_memory(&self) -> Option<u64> {
        None
    }

    /// One allocation for each length, or none. Only [`Capabilities::scrubbed`] memory is zeroed.
    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>>;

    /// Like [`Self::allocate`], for memory that will never be exported. Some drivers map no other.
    fn allocate_private(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        self.allocate(lens)
    }

    fn import(&self, _exported: ExportedMemory, _len: usize) -> Result<Box<dyn Memory>> {
        Err(Error::unsupported("this device cannot import memory"))
    }

    /// # Safety
    /// The range is page-aligned, pinned nowhere else, and stays mapped while the pin lives.
    unsafe fn pin(&self, _range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        Err(Error::unsupported("this device cannot pin host memory"))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>>;

    /// Loads the programs that compress and decompress pages. It is called only for a compressed
    /// disk, and not again once it has succeeded. Nothing of a codec may be allocated before.
    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        Err(Error::unsupported("this device cannot compress pages"))
    }

    /// The API's plain blocking copy to or from unpinned memory: the benchmark's baseline.
    ///
    /// # Safety
    /// `disk` starts a live range of this device as long as `host`.
    unsafe fn copy_blocking(&self, _op: Op, _disk: Place, _host: &mut [u8]) -> Result<()> {
        Err(Error::unsupported("this API has no plain copy"))
    }

    /// Called four times a second, even while other calls hang. It must not block.
    fn tick(&self) {}

    /// Destroys the context, so that no job can touch memory any more. False if the API cannot.
    ///
    /// # Safety
    /// No device queue of this device is in a call, and none is used or dropped afterwards.
    unsafe fn halt(&self) -> bool {
        false
    }
}

/// One allocation, freed on drop.
pub trait Memory: Send + Sync {
    fn place(&self) -> Place;

    /// The memory in our address space, where [`Capabilities::cpu_copies`] or [`Capabilities::maps`]
    /// allows it.
    fn cpu(&self) -> Option<usize> {
        None
    }

    /// Writes to memory that has not been exported, if there is a faster way to do that than a job.
    /// False if there is none, or if it has failed.
    fn write_new(&self, _offset: usize, _bytes: &[u8]) -> bool {
        false
    }

    /// Whether this is a file that an earlier release made without encryption.
    fn is_unencrypted_file(&self) -> bool {
        false
    }

    /// Lets another process import the memory. Called at most once, and only if
    /// [`Capabilities::exports`].
    fn export(&mut self) -> Result<ExportedMemory> {
        Err(Error::unsupported("this memory cannot be exported"))
    }
}

/// An allocation that another process can import. The memory lives while the descriptor is open.
pub struct ExportedMemory {
    pub fd: OwnedFd,
    /// Whatever else the API needs to import it.
    pub detail: u64,
}

impl ExportedMemory {
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, detail: self.detail })
    }
}

/// Host memory that is to be pinned.
#[derive(Clone, Copy)]
pub struct HostRange<'a> {
    pub address: *mut u8,
    pub len: usize,
    /// The file that the range maps and its offset there, for drivers that import files.
    pub file: Option<(BorrowedFd<'a>, u64)>,
}

/// Host memory that the device can reach, until dropped.
pub trait Pin: Send + Sync {
    fn place(&self) -> Place;
}

/// A queue's own host buffer. The device reaches it at `place`, and the CPU at address `cpu`.
#[derive(Clone, Copy)]
pub struct Staging {
    pub cpu: usize,
    pub place: Place,
    pub len: usize,
}

/// One thread's command queue on a device.
///
/// Jobs may run in any order and at once. A job is *finished* when its effect is visible to the
/// CPU, and to every job that is submitted later on any device queue. Where a GPU reset can cancel
/// a job while the driver reports success, a job is finished only after a completion check, such as
/// a word that the GPU writes behind the job. If the check fails, `poll` returns `ErrorKind::Lost`.
pub trait DeviceQueue: Send {
    fn staging(&self) -> Staging;

    /// Sends all later reads and writes to `only`, whatever their length, the load and the
    /// [`Engine`]. `None` gives the choice back to the device queue. Zeroing is not affected.
    /// It is called only while no job is running, and only if [`Capabilities::has_kernel`].
    fn restrict(&mut self, _only: Option<CopyUnit>) {}

    /// Starts a prefix of `jobs`, perhaps an empty one, and returns its length.
    ///
    /// # Safety
    /// Each job's ranges lie in live memory of this device, and stay alive until the job is
    /// finished, [`DeviceQueue::settle`] has returned or [`Device::halt`] has succeeded.
    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize>;

    /// How many of the oldest jobs have finished since the last call. It does not block, and jobs
    /// may need these calls to make progress.
    fn poll(&mut self) -> Result<usize>;

    /// Whether each copy costs so much at present that short writes to consecutive places are
    /// better staged, for the device queue to do as one. It does not call the driver.
    fn merges_writes(&self) -> bool {
        false
    }

    /// Called when no job is running and the thread is about to sleep.
    fn rest(&mut self) {}

    /// Called repeatedly while no job is running and the thread spins for its next request. The
    /// device queue may spend GPU time on answering that request sooner. It must not block.
    fn keep_ready(&mut self, _engine: Engine) -> Result<()> {
        Ok(())
    }

    /// After an error: blocks until no job can touch memory any more. The queue is not used again.
    fn settle(&mut self);
}

/// A GPU's loaded programs that compress and decompress pages, in the format of `block.rs`.
///
/// A codec only reads device memory and writes host memory. Its jobs finish, and are checked, as a
/// [`DeviceQueue`]'s are. Each sees the effect of every job that had finished before it was
/// submitted, and [`Device::halt`] stops them too. What a codec returns may outlive it.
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
    /// Its address is a multiple of [`ALIGNMENT`].
    pub page: Place,
    pub salt: u32,
}

/// The result of compressing a page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compressed {
    /// The page repeats this little-endian word, and needs no memory.
    Filled(u64),
    /// A block of exactly `len` bytes, the checksum included. Zeros follow it up to the next
    /// multiple of [`ALIGNMENT`], so a job can store it as it is.
    Block { len: usize },
    /// The page is to be kept as it is. `check` is its CRC-32 XORed with the salt.
    Incompressible { check: u32 },
}

impl Compressed {
    /// How many bytes of device memory the page needs.
    pub fn stored_len(self) -> usize {
        match self {
            Self::Filled(_) => 0,
            Self::Block { len } => len,
            Self::Incompressible { .. } => super::block::PAGE,
        }
    }
}

/// Compresses pages for one thread, a batch at a time.
pub trait Compressor: Send {
    /// Where the blocks go: job `i`'s starts at `i * PAGE`. The length sets the largest batch, at
    /// most [`MAX_COMPRESS_JOBS`]. Any queue of the device takes a place in it as a job's `host`.
    fn output(&self) -> Staging;

    /// Starts a batch that is not empty. The last one must have finished.
    ///
    /// A page may change while it is compressed. That may spoil its own outcome, but no other.
    ///
    /// # Safety
    /// Each page lies in live memory of this device, and stays alive until the batch is finished,
    /// [`Compressor::settle`] has returned or the device has halted.
    unsafe fn start(&mut self, jobs: &[CompressJob], engine: Engine) -> Result<()>;

    /// Whether the batch is finished. It does not block, and the batch may need these calls to
    /// make progress. The caller sleeps for 50 µs or more between calls.
    fn poll(&mut self) -> Result<bool>;

    /// The result of job `index` of the finished batch.
    fn outcome(&self, index: usize) -> Compressed;

    /// After an error: blocks until no job can touch memory any more. It is not used again.
    fn settle(&mut self);
}

/// A stored page that is to be restored into host memory.
#[derive(Clone, Copy, Debug)]
pub struct DecompressJob {
    /// In device memory, at a multiple of `ALIGNMENT`. The GPU may read on to the next multiple.
    pub block: Place,
    /// From 1 to `PAGE`. See [`decompress`](super::block::decompress) for this and `key`.
    pub len: u32,
    pub key: u32,
    /// A whole page, in a pin or in the decompressor's staging buffer. It is aligned like `block`.
    pub host: Place,
}

/// Decompresses pages for one queue. Jobs may run in any order and at once.
///
/// A block may hold anything. Unless it decodes to exactly one page with the right checksum, it is
/// *damaged*: its job ends in bounded time, and writes nothing.
pub trait Decompressor: Send {
    /// At least [`MIN_STAGING`] bytes, and a multiple of `PAGE`.
    fn staging(&self) -> Staging;

    /// Starts a prefix of `jobs`, perhaps an empty one, and returns its length. No more than
    /// [`MAX_JOBS`] are unfinished at once.
    ///
    /// # Safety
    /// As for [`DeviceQueue::submit`].
    unsafe fn submit(&mut self, jobs: &[DecompressJob], engine: Engine) -> Result<usize>;

    /// Like [`DeviceQueue::poll`], but appends for each finished job whether its block was intact.
    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()>;

    /// After an error: blocks until no job can touch memory any more. It is not used again.
    fn settle(&mut self);
}
