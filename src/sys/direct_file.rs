//! A file or block device that is read and written past the host's page cache.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;

use parking_lot::RwLock;
use rustix::fs::{Advice, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

/// Direct I/O that is aligned to this suits every device.
const BLOCK: usize = 4096;
const ZEROS_AT_ONCE: u64 = 1 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Block([u8; BLOCK]);

/// Memory that is fit for direct I/O.
pub struct AlignedBuffer(Vec<Block>);

impl AlignedBuffer {
    /// At least `len` zeros, in whole blocks of 4 KiB.
    pub fn new(len: usize) -> Self {
        Self(vec![Block([0; BLOCK]); len.div_ceil(BLOCK)])
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a block is only its bytes, and the blocks lie side by side.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() * BLOCK) }
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and any bytes are a valid block.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len() * BLOCK) }
    }
}

#[derive(Debug)]
pub struct DirectFile {
    pub file: File,
    pub len: u64,
    /// If the file system has no direct I/O, the page cache is emptied after each use instead.
    is_direct: bool,
    /// Writes share this, except for one that has to rewrite the bytes around its own.
    writing: RwLock<()>,
}

impl DirectFile {
    pub fn new(mut file: File) -> io::Result<Self> {
        let len = file.seek(io::SeekFrom::End(0))?;
        let is_direct = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        if !is_direct {
            // The kernel would read ahead into the page cache.
            let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        }
        Ok(Self { file, len, is_direct, writing: RwLock::new(()) })
    }

    /// Fills `buffer`, with zeros where it reaches past the end.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if (offset as usize | buffer.len() | buffer.as_ptr().addr()).is_multiple_of(BLOCK) {
            return self.read_blocks(offset, buffer);
        }
        let within = offset as usize % BLOCK;
        let mut blocks = AlignedBuffer::new(within + buffer.len());
        self.read_blocks(offset - within as u64, &mut blocks)?;
        buffer.copy_from_slice(&blocks[within..][..buffer.len()]);
        Ok(())
    }

    fn read_blocks(&self, offset: u64, blocks: &mut [u8]) -> io::Result<()> {
        let present = self.len.saturating_sub(offset).min(blocks.len() as u64) as usize;
        let mut done = 0;
        while done < present {
            match self.file.read_at(&mut blocks[done..], offset + done as u64) {
                Ok(0) => return Err(io::Error::other("the file has been truncated")),
                Ok(len) => done += len,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        blocks[present..].fill(0);
        self.empty_page_cache(offset, blocks.len());
        Ok(())
    }

    /// Writes whole sectors, which lie in an [`AlignedBuffer`] as they do in their blocks.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let shared = self.writing.read();
        let written = self.file.write_all_at(bytes, offset);
        drop(shared);
        self.empty_page_cache(offset, bytes.len());
        match written {
            // The device has sectors of 4 KiB.
            Err(error) if error.kind() == ErrorKind::InvalidInput => self.rewrite(offset, bytes),
            written => written,
        }
    }

    fn rewrite(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let _alone = self.writing.write();
        let within = offset as usize % BLOCK;
        let start = offset - within as u64;
        let mut blocks = AlignedBuffer::new(within + bytes.len());
        self.read_blocks(start, &mut blocks)?;
        blocks[within..][..bytes.len()].copy_from_slice(bytes);
        self.file.write_all_at(&blocks, start)?;
        let has_grown = start + blocks.len() as u64 > self.len;
        if has_grown { self.file.set_len(self.len) } else { Ok(()) }
    }

    /// Makes whole sectors read as zeros, and frees their room where the storage can.
    pub fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        for how in [FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE] {
            let _shared = self.writing.read();
            match rustix::fs::fallocate(&self.file, how | FallocateFlags::KEEP_SIZE, offset, len) {
                Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::INTR) => {}
                outcome => return Ok(outcome?),
            }
        }
        let zeros = AlignedBuffer::new(len.min(ZEROS_AT_ONCE) as usize);
        (0..len).step_by(ZEROS_AT_ONCE as usize).try_for_each(|done| {
            self.write(offset + done, &zeros[..(len - done).min(ZEROS_AT_ONCE) as usize])
        })
    }

    /// Skips a hole at `offset`. `None` if there is nothing else from there on.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        next_data(&self.file, offset).filter(|&data| data < self.len)
    }

    fn empty_page_cache(&self, offset: u64, len: usize) {
        if !self.is_direct {
            let len = std::num::NonZero::new(len as u64);
            let _ = rustix::fs::fadvise(&self.file, offset, len, Advice::DontNeed);
        }
    }
}

/// The first block at or after `offset` that may hold data. `None` if only a hole follows.
pub fn next_data(file: &File, offset: u64) -> Option<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(data) => Some(offset.max(data - data % BLOCK as u64)),
        Err(Errno::NXIO) => None,
        // The file system cannot tell where its holes are.
        Err(_) => Some(offset),
    }
}

#[test]
fn a_rewrite_keeps_the_bytes_around_it_and_the_length() {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&[1; BLOCK + 1024], 0).unwrap();
    let file = DirectFile::new(file).unwrap();
    file.rewrite(BLOCK as u64 - 512, &[2; 1024]).unwrap();
    let mut found = vec![9; BLOCK + 2048];
    file.read(0, &mut found).unwrap();
    assert!(found == [&[1; BLOCK - 512][..], &[2; 1024], &[1; 512], &[0; 1024]].concat());
    assert_eq!(file.file.metadata().unwrap().len(), file.len);
}
