//! A vhost-user front end made of libblkio, which stands in for a VM in `bench` and `selftest`.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use blkio::{Blkio, Blkioq, Completion, MemoryRegion};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::sys::mapping::Mapping;
use crate::text::quote::shown;

/// Longer than the 15 s after which the daemon fails the requests of a hung device.
const IO_TIMEOUT: Duration = Duration::from_secs(30);

/// Memory that a back end can map, as it maps a guest's.
pub struct GuestMemory {
    pub mapping: Mapping,
    pub file: File,
}

impl GuestMemory {
    /// It takes no host memory until it is written.
    pub fn new(len: usize) -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("guest", flags)?);
        file.set_len(len as u64)?;
        // QEMU seals a guest's memory in the same way, and some drivers pin only such files.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::shared(&file, 0, len).context("cannot map the buffers")?;
        Ok(Self { mapping, file })
    }

    /// Gives pages back to the host, as a balloon does.
    pub fn punch(&self, offset: usize, len: usize) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, flags, offset as u64, len as u64)
            .context("cannot punch a hole in the buffers' file")
    }
}

/// It must be dropped after its queues, and before the memory that it has shared.
pub struct Connection {
    blkio: Blkio,
    pub capacity: u64,
    pub block_size: usize,
}

impl Connection {
    pub fn open(socket: &Path, writable: bool) -> Result<Self> {
        let mut blkio = Blkio::new("virtio-blk-vhost-user")?;
        blkio.set_str("path", socket.to_str().context("the socket's path is not UTF-8")?)?;
        blkio.set_bool("read-only", !writable)?;
        blkio.connect().with_context(|| format!("cannot use {}", shown(socket)))?;
        let capacity = blkio.get_u64("capacity")?;
        Ok(Self { capacity, block_size: blkio.get_i32("request-alignment")? as usize, blkio })
    }

    /// Starts `count` queues, or as many as the back end has. Without `interrupts` they poll.
    pub fn start(&mut self, count: usize, interrupts: bool) -> Result<Vec<Blkioq>> {
        let count = self.blkio.get_i32("max-queues")?.min(count as i32);
        self.blkio.set_i32("queue-size", 1024)?;
        self.blkio.set_i32("num-queues", if interrupts { count } else { 0 })?;
        self.blkio.set_i32("num-poll-queues", if interrupts { 0 } else { count })?;
        let started = self.blkio.start()?;
        Ok(if interrupts { started.queues } else { started.poll_queues })
    }

    /// Has the back end map the first `len` bytes of `memory`.
    pub fn share(&mut self, memory: &GuestMemory, len: usize) -> Result<()> {
        let (addr, fd) = (memory.mapping.as_ptr() as usize, memory.file.as_raw_fd());
        let region = MemoryRegion { addr, iova: 0, len, fd, fd_offset: 0, flags: 0 };
        Ok(self.blkio.map_mem_region(&region)?)
    }
}

/// Submits what is queued, and waits until `at_least` requests have completed.
#[inline]
pub fn complete<'a>(
    queue: &mut Blkioq,
    room: &'a mut [MaybeUninit<Completion>],
    at_least: usize,
) -> Result<&'a [Completion]> {
    let count = queue.do_io(room, at_least, Some(&mut { IO_TIMEOUT }), None);
    let count = count.with_context(|| format!("the back end gave no answer in {IO_TIMEOUT:?}"))?;
    // SAFETY: `do_io` has filled this many.
    Ok(unsafe { room[..count].assume_init_ref() })
}
