//! The end of each piece that is on a GPU, kept in host memory to make room for its token.
//!
//! Drivers round an allocation up by as much as 2 MiB, so making it a little longer for a token
//! would waste 6 to 50% of the card. Instead the token takes the place of the piece's last 4 KiB,
//! its *tail*. All of a disk's tails are in one memory file, which the parent holds and no reset
//! can touch. For a disk of up to 8 GiB that is at most 1 MiB.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags};
use vm_memory::VolatileSlice;

use super::records::VolumeRecordStore;
use crate::sys::mapping::Mapping;

/// The largest block size, so that no block is divided between a device and the host.
pub const TAIL_LEN: usize = 4096;

/// The file starts with room for this many tails, and doubles when it must.
const FIRST_ROOM: usize = 256;

/// A sparse file with room for the tail of each piece, in their order.
struct TailFile {
    fd: Arc<OwnedFd>,
    mapping: Mapping,
}

impl TailFile {
    fn map(fd: Arc<OwnedFd>) -> Result<Arc<Self>> {
        let len = rustix::fs::fstat(&fd)?.st_size as usize;
        Ok(Arc::new(Self { mapping: Mapping::shared(&fd, 0, len)?, fd }))
    }

    /// Lengthens the file for piece `index`, and maps it anew. Older mappings stay valid.
    fn lengthen(fd: Arc<OwnedFd>, index: usize) -> Result<Arc<Self>> {
        let room = (index + 1).next_power_of_two().max(FIRST_ROOM);
        rustix::fs::ftruncate(&fd, (room * TAIL_LEN) as u64)?;
        Self::map(fd)
    }

    fn change_room(&self, index: usize, how: FallocateFlags) -> rustix::io::Result<()> {
        let offset = (index * TAIL_LEN) as u64;
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.fd, how, offset, TAIL_LEN as u64))
    }
}

/// One piece's tail. The old and the new memory of a piece that is being moved share it.
pub struct Tail {
    /// Where it starts in its piece.
    pub start: usize,
    pub len: usize,
    file: Arc<TailFile>,
    index: usize,
}

impl Tail {
    fn new(file: Arc<TailFile>, index: usize, piece_len: usize) -> Self {
        let len = piece_len.min(TAIL_LEN);
        Self { start: piece_len - len, len, file, index }
    }

    /// The `len` bytes at `offset` of the piece, which must lie in the tail.
    pub fn bytes(&self, offset: usize, len: usize) -> Result<VolatileSlice<'_>> {
        let tail = self.file.mapping.bytes().subslice(self.index * TAIL_LEN, self.len)?;
        Ok(tail.subslice(offset.wrapping_sub(self.start), len)?)
    }

    pub fn zero(&self) -> Result<()> {
        self.bytes(self.start, self.len)?.copy_from(&[0u8; TAIL_LEN]);
        Ok(())
    }
}

/// A disk's tails. One that has only ever been in RAM has no file for them.
#[derive(Default)]
pub struct Tails {
    file: Mutex<Option<Arc<TailFile>>>,
}

impl Tails {
    /// Takes over the file that an earlier process made.
    pub fn adopt(&self, fd: OwnedFd) -> Result<()> {
        *self.file.lock() = Some(TailFile::map(Arc::new(fd))?);
        Ok(())
    }

    /// The tail that an earlier process reserved for a piece.
    pub fn stored(&self, index: usize, piece_len: usize) -> Result<Tail> {
        let file =
            self.file.lock().clone().context("the record of the pieces' tails is missing")?;
        Ok(Tail::new(file, index, piece_len))
    }

    /// Makes sure that a piece's tail has memory. It keeps whatever it held.
    pub fn reserve(
        &self,
        index: usize,
        piece_len: usize,
        record_store: &VolumeRecordStore,
    ) -> Result<Tail> {
        let mut current = self.file.lock();
        let file = match &*current {
            Some(file) if index * TAIL_LEN < file.mapping.len() => file.clone(),
            Some(file) => TailFile::lengthen(file.fd.clone(), index)?,
            None => {
                let fd = rustix::fs::memfd_create("vram-tails", MemfdFlags::CLOEXEC)?;
                let new = TailFile::lengthen(Arc::new(fd), index)?;
                record_store.put_tails(&new.fd)?;
                new
            }
        };
        *current = Some(file.clone());
        file.change_room(index, FallocateFlags::empty()).context("out of host memory")?;
        Ok(Tail::new(file, index, piece_len))
    }

    /// Blanks a tail that nothing writes to any more, and gives its memory back.
    pub fn discard(&self, index: usize) {
        if let Some(file) = &*self.file.lock() {
            // A memory file that has no seals cannot refuse this.
            let _ = file.change_room(index, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
        }
    }
}
