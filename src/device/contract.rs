//! The contract that every kind of memory fulfils.
//!
//! A device only allocates, pins and copies. Bounds, staging, batching, proofs, the stale-pin guard
//! and time-outs exist once, in `transfer`.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::codec::Codec;
use super::error::{Error, Result};
use super::job::{Job, Op, Place};

/// The most jobs that a device queue is given before the first has finished.
pub const MAX_JOBS: usize = 1024;
/// The least length of a device queue's staging buffer.
pub const MIN_STAGING: usize = 256 << 10;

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

/// The two parts of a GPU that can copy. Each is proved alone when a device opens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mover {
    /// Our own code on the GPU's cores: a CUDA or OpenCL kernel, or a compute shader.
    Kernel,
    /// The driver's copy commands.
    CopyEngine,
}

/// Whether the CPU copies through [`Memory::cpu`] in place of a device queue. That is only for memory
/// that is the host's: a store across the bus can be dropped in a reset without a trace.
#[derive(Clone, Copy, PartialEq)]
pub enum CpuAccess {
    Never,
    Always,
}

/// How an open device wants to be used.
#[derive(Clone, Copy)]
pub struct Traits {
    pub cpu: CpuAccess,
    /// The shortest run that is faster from pinned guest memory than staged, if it can pin.
    pub pin_from: Option<usize>,
    /// The most pins that leave the driver room for the disk's own allocations.
    pub max_pins: usize,
    /// How many jobs to gather for one submission while more requests are waiting.
    pub batch: usize,
    /// Whether allocations can outlive the process.
    pub exports: bool,
    /// Whether memory is blank when allocated, and blanked by the system once freed.
    pub scrubbed: bool,
    /// Whether memory that is allocated in one call is faster to use than the same in many.
    pub bulk: bool,
}

/// An allocation as another process can take it. Holding the descriptor keeps the memory.
pub struct Export {
    pub fd: OwnedFd,
    /// Whatever else the API needs to import it.
    pub detail: u64,
}

impl Export {
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, detail: self.detail })
    }
}

/// One allocation, freed on drop.
pub trait Memory: Send + Sync {
    fn place(&self) -> Place;

    /// The memory in our address space, where [`Traits::cpu`] allows it.
    fn cpu(&self) -> Option<usize> {
        None
    }

    /// Does now what would slow the first copy down.
    fn warm(&self) {}

    /// Whether this is a file that an earlier release made without encryption.
    fn is_unencrypted_file(&self) -> bool {
        false
    }

    /// Called at most once, and only if [`Traits::exports`].
    fn export(&mut self) -> Result<Export> {
        Err(Error::unsupported("this memory cannot be exported"))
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

/// A device queue's own host memory, which the device can always reach.
#[derive(Clone, Copy)]
pub struct Staging {
    pub cpu: usize,
    pub place: Place,
    pub len: usize,
}

/// One thread's command queue on a device.
///
/// Jobs may run in any order and at once. A job is finished when the CPU, and every job that is
/// submitted later on any device queue, sees its effect. Where a GPU reset can cancel a job while the
/// driver reports success, the device queue must have other evidence, such as a word that the GPU wrote
/// behind the job. Without it, [`DeviceQueue::poll`] fails with `ErrorKind::Lost`.
pub trait DeviceQueue: Send {
    fn staging(&self) -> Staging;

    /// From now on every read and write goes to `only`, whatever its length, the load and the
    /// [`Engine`] that it is submitted with. `None` gives the choice back to the device queue. Zeroing is
    /// not affected.
    ///
    /// It is called only while no job is running, and only if [`Device::has_kernel`].
    fn restrict(&mut self, _only: Option<Mover>) {}

    /// Starts a prefix of `jobs`, perhaps an empty one, and returns its length.
    ///
    /// # Safety
    /// Each job's ranges lie in live memory of this device, and stay alive until the job is
    /// finished, [`DeviceQueue::settle`] has returned or [`Device::halt`] has succeeded.
    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize>;

    /// How many more of the oldest jobs are finished. It does not block, and may be what keeps
    /// the jobs going.
    fn poll(&mut self) -> Result<usize>;

    /// No job is running, and the thread is about to sleep.
    fn rest(&mut self) {}

    /// No job is running, and the thread spins until its next request, calling this all the while.
    /// The device queue may spend some of the GPU on answering that request sooner. It must not block.
    fn keep_ready(&mut self, _engine: Engine) -> Result<()> {
        Ok(())
    }

    /// After an error: blocks until no job can touch memory any more. The device queue is not used again.
    fn settle(&mut self);
}

/// An open device. What it returns may outlive it, and keeps its context alive.
pub trait Device: Send + Sync {
    fn traits(&self) -> Traits;

    /// How data moves right now under `engine`, and why.
    fn describe(&self, engine: Engine) -> String;

    /// Whether its device queues have a [`Mover::Kernel`] beside the copy engine, and so obey
    /// [`DeviceQueue::restrict`].
    fn has_kernel(&self) -> bool {
        false
    }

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

    /// Whether the API promises that allocations stay in the card's own memory. If it does not,
    /// the layer above asks the kernel's driver how much is there.
    fn never_evicts(&self) -> bool {
        false
    }

    /// How much of what it has allocated is in the card's own memory now, if the API tells.
    fn resident_memory(&self) -> Option<u64> {
        None
    }

    /// One allocation for each length, or none. Unless [`Traits::scrubbed`], they hold anything.
    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>>;

    fn import(&self, _export: Export, _len: usize) -> Result<Box<dyn Memory>> {
        Err(Error::unsupported("this device cannot import memory"))
    }

    /// # Safety
    /// The range is page-aligned, pinned nowhere else, and stays mapped while the pin lives.
    unsafe fn pin(&self, _range: HostRange<'_>) -> Result<Box<dyn Pin>> {
        Err(Error::unsupported("this device cannot pin host memory"))
    }

    /// Whether device queues stand still while another thread is inside [`Device::pin`], as they do where
    /// each batch takes a driver call. Pins are then made slowly until they have paid for it.
    fn pinning_stalls_device_queues(&self) -> bool {
        true
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>>;

    /// Whether [`Device::open_codec`] is worth a try.
    fn has_codec(&self) -> bool {
        false
    }

    /// Loads the programs that compress and decompress pages. It is called only for a compressed disk, and
    /// not again once it has succeeded. Nothing of a codec may be loaded or allocated before.
    fn open_codec(&self) -> Result<Box<dyn Codec>> {
        Err(Error::unsupported("this device cannot pack pages"))
    }

    /// The API's plain blocking copy to or from unpinned memory: the benchmark's baseline.
    ///
    /// # Safety
    /// `disk` starts a live range of this device as long as `host`.
    unsafe fn copy_plainly(&self, _op: Op, _disk: Place, _host: &mut [u8]) -> Result<()> {
        Err(Error::unsupported("this API has no plain copy"))
    }

    /// Whether this is a file system rather than a GPU. Its calls may then take much longer, its
    /// jobs touch nothing that the device queue does not hold, and [`Device::halt`] is safe at any time.
    fn is_storage(&self) -> bool {
        false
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
