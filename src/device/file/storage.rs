//! One allocation's file, and the system calls on it.

use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::{io, slice};

use parking_lot::Mutex;
use rustix::fs::{Advice, FallocateFlags, IFlags, SeekFrom, fadvise};
use rustix::io::{Errno, retry_on_intr};

use super::cipher::Cipher;
use crate::device::{Error, ExportedMemory, Job, Memory, Op, Place, Result};
use crate::sys::file::unnamed_file;
use crate::sys::test_switch;

/// How much is encrypted for each write.
const CHUNK: usize = 128 << 10;

/// A job, with a reference that keeps its file open.
pub type FileJob = (Arc<Storage>, Job);

/// Names what was being done in an error.
fn failed(doing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let error = Error::from(error);
        Error::new(error.kind, format!("{doing}: {}", error.detail()))
    }
}

pub struct Storage {
    file: File,
    /// `None` for a file that version 0.2 or an earlier one has made.
    cipher: Option<Cipher>,
    /// XFS zeroes a range by freeing its blocks and allocating new ones. Another program could take
    /// the room in between.
    zeroing_frees_blocks: bool,
    /// Linux reports a failed write-back once for each open file. So only one thread at a time may
    /// have writes pending, or another could take its error and leave it to report success.
    writer: Mutex<()>,
}

impl Storage {
    /// A file of zeros whose space is preallocated.
    pub fn create(folder: &Path, len: usize) -> Result<Box<dyn Memory>> {
        let file = unnamed_file(folder)
            .map_err(failed(format_args!("cannot make a file in {}", folder.display())))?;
        // Btrfs would need new blocks for each overwrite. With the flag it keeps no checksums, like
        // other file systems, which refuse the flag.
        if let Ok(flags) = rustix::fs::ioctl_getflags(&file) {
            let _ = rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW);
        }
        let preallocate = || rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64);
        let outcome = match retry_on_intr(preallocate) {
            Err(Errno::OPNOTSUPP) => write_zeros(&file, 0, len).and_then(|()| flush(&file)),
            result => result.map_err(io::Error::from),
        };
        outcome
            .map_err(failed(format_args!("cannot preallocate space in {}", folder.display())))?;
        Self::open(file, Some(Cipher::for_new_file()?), len)
    }

    /// `exported.detail` is the file's nonce, or 0 if the file is not encrypted.
    pub fn import(exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        let cipher = NonZeroU64::new(exported.detail).map(Cipher::with_nonce).transpose()?;
        Self::open(exported.fd.into(), cipher, len)
    }

    fn open(file: File, cipher: Option<Cipher>, len: usize) -> Result<Box<dyn Memory>> {
        if file.metadata()?.len() < len as u64 {
            return Err(Error::other("the file has been cut short"));
        }
        // Reading ahead would fill the page cache with what nobody has asked for.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let zeroing_frees_blocks =
            rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type == libc::XFS_SUPER_MAGIC);
        let storage = Self { file, cipher, zeroing_frees_blocks, writer: Mutex::new(()) };
        storage.drop_cache();
        Ok(Box::new(Arc::new(storage)))
    }

    /// The storage that `place` lies in.
    ///
    /// # Safety
    /// `place` is in live memory of this device.
    pub unsafe fn at(place: Place) -> Arc<Self> {
        let pointer = place.handle as *const Self;
        // SAFETY: the handle came from `Arc::as_ptr`, and that `Arc` is alive.
        unsafe {
            Arc::increment_strong_count(pointer);
            Arc::from_raw(pointer)
        }
    }

    /// Does writes and zeroing, and waits until the storage has taken them. Linux drops a page
    /// whose write-back has failed, and later reads would find old data or zeros without any error.
    fn write_jobs(&self, jobs: &[FileJob], scratch: &mut Vec<u8>) -> io::Result<()> {
        let mut writes = jobs.iter().filter(|(_, it)| it.op != Op::Read && it.len > 0).peekable();
        if writes.peek().is_none() {
            return Ok(());
        }
        let _alone = self.writer.lock();
        for (_, job) in writes {
            if job.op == Op::Zero {
                self.zero(job.disk.address, job.len)?;
            } else {
                // SAFETY: the job's part of the staging buffer is its own until it is finished.
                let bytes = unsafe { slice::from_raw_parts(job.host.address as _, job.len) };
                self.write(job.disk.address, bytes, scratch)?;
            }
        }
        if test_switch::on("no-write-back-check") { Ok(()) } else { flush(&self.file) }
    }

    /// Writes `bytes`, using `scratch` to encrypt them.
    fn write(&self, offset: u64, bytes: &[u8], scratch: &mut Vec<u8>) -> io::Result<()> {
        let Storage { file, cipher, .. } = self;
        let Some(cipher) = cipher else { return file.write_all_at(bytes, offset) };
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            scratch.clear();
            scratch.extend_from_slice(chunk);
            cipher.encrypt(offset, scratch);
            file.write_all_at(scratch, offset)?;
        }
        Ok(())
    }

    /// Unlike a hole, this keeps the space preallocated.
    fn zero(&self, offset: u64, len: usize) -> io::Result<()> {
        let Storage { file, cipher, zeroing_frees_blocks, .. } = self;
        if cipher.is_none() {
            // Marking the range as zeros would leave its readable data on the storage.
            return write_zeros(file, offset, len);
        }
        if *zeroing_frees_blocks {
            return overwrite_data(file, offset, len);
        }
        let zero = || rustix::fs::fallocate(file, FallocateFlags::ZERO_RANGE, offset, len as u64);
        match retry_on_intr(zero) {
            Err(Errno::OPNOTSUPP | Errno::NOSPC) => overwrite_data(file, offset, len),
            result => Ok(result?),
        }
    }

    /// Gives the file's clean pages back to the host.
    fn drop_cache(&self) {
        let _ = fadvise(&self.file, 0, None, Advice::DontNeed);
    }
}

/// Does a batch of jobs, file by file, and returns their number.
pub fn run(mut batch: Vec<FileJob>, scratch: &mut Vec<u8>) -> Result<usize> {
    // Start all reads without waiting, so that they overlap.
    for (storage, job) in batch.iter().filter(|(_, job)| job.op == Op::Read) {
        let len = NonZeroU64::new(job.len as u64);
        let _ = fadvise(&storage.file, job.disk.address, len, Advice::WillNeed);
    }
    batch.sort_by_key(|(_, job)| job.disk.handle);
    for jobs in batch.chunk_by(|(_, a), (_, b)| a.disk.handle == b.disk.handle) {
        let storage = &jobs[0].0;
        storage.write_jobs(jobs, scratch).map_err(failed("a write failed"))?;
        for (_, job) in jobs.iter().filter(|(_, job)| job.op == Op::Read) {
            // SAFETY: the job's part of the staging buffer is its own until it is finished.
            let bytes = unsafe { slice::from_raw_parts_mut(job.host.address as _, job.len) };
            storage.file.read_exact_at(bytes, job.disk.address).map_err(failed("a read failed"))?;
            if let Some(cipher) = &storage.cipher {
                cipher.decrypt(job.disk.address, bytes);
            }
        }
        storage.drop_cache();
    }
    Ok(batch.len())
}

/// Zeroes the parts of a range that have ever been written.
fn overwrite_data(file: &File, offset: u64, len: usize) -> io::Result<()> {
    let end = offset + len as u64;
    let mut done = offset;
    loop {
        let data = match rustix::fs::seek(file, SeekFrom::Data(done)) {
            Ok(data) if data < end => data,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        done = rustix::fs::seek(file, SeekFrom::Hole(data))?.min(end);
        write_zeros(file, data, (done - data) as usize)?;
    }
}

fn write_zeros(file: &File, offset: u64, len: usize) -> io::Result<()> {
    static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
    for done in (0..len).step_by(ZEROS.len()) {
        file.write_all_at(&ZEROS[..ZEROS.len().min(len - done)], offset + done as u64)?;
    }
    Ok(())
}

/// The file does not outlive the host, so this avoids the journal commit and the cache flush that
/// `fdatasync` would add.
fn flush(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer. A length of 0 means the whole file.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } == 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::ENOSYS) => file.sync_data(),
        error => Err(error),
    }
}

impl Memory for Arc<Storage> {
    fn place(&self) -> Place {
        Place { handle: Arc::as_ptr(self) as u64, address: 0 }
    }

    fn is_unencrypted_file(&self) -> bool {
        self.cipher.is_none()
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let detail = self.cipher.as_ref().map_or(0, |cipher| cipher.nonce.get());
        Ok(ExportedMemory { fd: self.file.try_clone()?.into(), detail })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overwriting_zeroes_the_data_in_its_range_and_no_other() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 20).unwrap();
        let mut expected = vec![0; 1 << 20];
        for offset in [0, 64 << 10, 512 << 10] {
            expected[offset..][..8192].fill(7);
            file.write_all_at(&[7; 8192], offset as u64).unwrap();
        }
        for (offset, len) in [(512, 512 << 10), (768 << 10, 256 << 10)] {
            overwrite_data(&file, offset as u64, len).unwrap();
            expected[offset..][..len].fill(0);
        }
        let mut found = vec![1; 1 << 20];
        file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == expected);
    }
}
