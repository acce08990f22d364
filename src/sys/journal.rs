//! Writes to shared memory that a kill cannot leave half done.
//!
//! A kill stops a thread at any instruction, so a plain copy can leave a sector part old and part
//! new. Instead each block is first gathered in a memory file that outlives the process, with a
//! note that says where it belongs, and only then copied there. The next process repeats any copy
//! whose note is still there. The extra copy stays within the processor's L1 cache.
//!
//! All stores that a thread has executed take effect before it counts as dead. So their order in
//! the program is all that matters, and only the compiler needs fences.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use parking_lot::Mutex;
use vm_memory::VolatileSlice;

use super::mapping::Mapping;
use super::memory_file;

/// The most that is written in one step.
pub const BLOCK: usize = 4096;

// The file has a `Note` for each writer, on a cache line of its own, and then a block for each. It
// is read by later releases, so none of this may change.
const WRITERS: usize = 256;
const LINE: usize = 64;
const FILE_LEN: usize = WRITERS * (LINE + BLOCK);
/// A flag in a note's length: the write stores zeros, rather than the block's bytes.
const ZEROS: u64 = 1 << 32;

/// What a writer is doing.
#[repr(C)]
struct Note {
    /// 0 between writes.
    len: AtomicU64,
    position: AtomicU64,
}

/// A write that a kill may have cut short.
#[derive(Debug, PartialEq)]
pub struct Unfinished {
    /// The position that was passed to [`JournalWriter::write`] or [`JournalWriter::zero`].
    pub position: u64,
    pub bytes: Vec<u8>,
}

pub struct Journal {
    mapping: Mapping,
    /// The writers' slots that are not in use. The last is given out next.
    free: Mutex<Vec<usize>>,
}

impl Journal {
    /// Returns the file too, which must be kept for the next process.
    pub fn create() -> io::Result<(Arc<Self>, OwnedFd)> {
        let (file, mapping) = memory_file::create_mapped("vram-journal", FILE_LEN)?;
        Ok((Self::new(mapping), file.into()))
    }

    fn new(mapping: Mapping) -> Arc<Self> {
        Arc::new(Self { mapping, free: Mutex::new((0..WRITERS).rev().collect()) })
    }

    /// Takes over the file of a process that has ended, once `finish` has repeated its unfinished
    /// writes. If this process is killed too, the next gets the same writes again.
    pub fn recover(file: OwnedFd, mut finish: impl FnMut(Unfinished)) -> io::Result<Arc<Self>> {
        let journal = Self::new(Mapping::shared(&file, 0, FILE_LEN)?);
        for slot in 0..WRITERS {
            let note = journal.note(slot);
            let len = note.len.load(Relaxed);
            if len == 0 {
                continue;
            }
            let mut bytes = vec![0; (len % ZEROS) as usize];
            if len & ZEROS == 0 {
                journal.block(slot).copy_to(&mut bytes);
            }
            finish(Unfinished { position: note.position.load(Relaxed), bytes });
            compiler_fence(SeqCst);
            note.len.store(0, Relaxed);
        }
        // The blocks hold a guest's data, which must not outlast a wipe.
        memory_file::punch_hole(&file, 0, FILE_LEN as u64)?;
        Ok(journal)
    }

    /// `None` if every slot is in use. Each of a disk's queues needs at most two.
    pub fn writer(self: &Arc<Self>) -> Option<JournalWriter> {
        let slot = self.free.lock().pop()?;
        // The file has holes, and the first write must not be the one that has to fill them.
        self.note(slot).len.store(0, Relaxed);
        self.block(slot).copy_from(&[0u8; BLOCK]);
        Some(JournalWriter { slot, journal: self.clone() })
    }

    #[inline]
    fn note(&self, slot: usize) -> &Note {
        // SAFETY: the address is aligned and in the mapping, and is only ever used as this note.
        unsafe { &*self.mapping.as_ptr().add(slot % WRITERS * LINE).cast() }
    }

    #[inline]
    fn block(&self, slot: usize) -> VolatileSlice<'_> {
        let offset = WRITERS * LINE + slot % WRITERS * BLOCK;
        // SAFETY: the range lies in the mapping, and no reference to it exists.
        unsafe { VolatileSlice::new(self.mapping.as_ptr().add(offset), BLOCK) }
    }
}

/// One thread's slot in a journal.
pub struct JournalWriter {
    journal: Arc<Journal>,
    slot: usize,
}

impl JournalWriter {
    /// Where to gather the bytes of the next [`Self::write`].
    #[inline]
    pub fn block(&self) -> VolatileSlice<'_> {
        self.journal.block(self.slot)
    }

    /// Runs `copy`, which must put the block's first `len` bytes at what `position` stands for.
    #[inline]
    pub fn write<T>(&self, position: u64, len: usize, copy: impl FnOnce() -> T) -> T {
        debug_assert!(len <= BLOCK);
        self.noted(position, len, 0, copy)
    }

    /// Runs `fill`, which must put `len` zeros, fewer than 4 GiB, at what `position` stands for.
    #[inline]
    pub fn zero(&self, position: u64, len: usize, fill: impl FnOnce()) {
        self.noted(position, len, ZEROS, fill);
    }

    #[inline]
    fn noted<T>(&self, position: u64, len: usize, kind: u64, work: impl FnOnce() -> T) -> T {
        let note = self.journal.note(self.slot);
        note.position.store(position, Relaxed);
        compiler_fence(SeqCst);
        note.len.store(kind + len as u64, Relaxed);
        compiler_fence(SeqCst);
        let result = work();
        compiler_fence(SeqCst);
        // This comes before the write is reported, so no later write is ever undone by a repeat.
        note.len.store(0, Relaxed);
        compiler_fence(SeqCst);
        result
    }
}

impl Drop for JournalWriter {
    fn drop(&mut self) {
        self.block().copy_from(&[0u8; BLOCK]);
        self.journal.free.lock().push(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_repeated_by_the_next_process_only_while_it_is_being_done() {
        let (journal, file) = Journal::create().unwrap();
        let left = || {
            let mut left = Vec::new();
            Journal::recover(file.try_clone().unwrap(), |write| left.push(write)).unwrap();
            left
        };
        let (_idle, writer) = (journal.writer().unwrap(), journal.writer().unwrap());
        let position = (5 << 40) + 512;
        writer.block().copy_from(&[7u8; BLOCK]);
        writer.write(position, 1024, || {
            assert_eq!(left(), [Unfinished { position, bytes: vec![7; 1024] }]);
            assert_eq!(left(), []);
        });
        writer.zero(0, 32 << 20, || {
            assert!(left() == [Unfinished { position: 0, bytes: vec![0; 32 << 20] }]);
        });
        writer.write(position, 512, || ());
        assert_eq!(left(), []);
    }
}
