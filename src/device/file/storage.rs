//! One allocation's file, and the system calls on it.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{Advice, FallocateFlags, IFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};

use super::cipher::Cipher;
use crate::device::{Error, ErrorKind, Export, Memory, Place, Result};
use crate::sys::new_file::unnamed_file;

/// How much is encrypted for each write.
const CHUNK: usize = 128 << 10;

/// Names what was being done in an error.
pub fn failed(doing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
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
    /// A file of zeros whose space is reserved.
    pub fn create(folder: &Path, len: usize) -> Result<Arc<Self>> {
        let file = unnamed_file(folder)
            .map_err(failed(format_args!("cannot make a file in {}", folder.display())))?;
        // Btrfs would need new blocks for each overwrite. With the flag it keeps no checksums, like
        // other file systems, which refuse the flag.
        if let Ok(flags) = rustix::fs::ioctl_getflags(&file) {
            let _ = rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW);
        }
        let reserve = || rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64);
        let reserved = match retry_on_intr(reserve) {
            Err(Errno::OPNOTSUPP) => write_zeros(&file, 0, len).and_then(|()| flush(&file)),
            result => result.map_err(io::Error::from),
        };
        reserved.map_err(failed(format_args!("cannot reserve space in {}", folder.display())))?;
        Self::new(file, Some(Cipher::for_new_file()?), len)
    }

    /// The export's detail is the file's nonce, or 0 if the file is not encrypted.
    pub fn import(export: Export, len: usize) -> Result<Arc<Self>> {
        let cipher = NonZeroU64::new(export.detail).map(Cipher::with_nonce).transpose()?;
        Self::new(export.fd.into(), cipher, len)
    }

    fn new(file: File, cipher: Option<Cipher>, len: usize) -> Result<Arc<Self>> {
        if file.metadata()?.len() < len as u64 {
            return Err(Error::new(ErrorKind::Other, "the file has been cut short"));
        }
        // Reading ahead would fill the page cache with what nobody has asked for.
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        let zeroing_frees_blocks =
            rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type == libc::XFS_SUPER_MAGIC);
        let storage = Self { file, cipher, zeroing_frees_blocks, writer: Mutex::new(()) };
        storage.drop_cache();
        Ok(Arc::new(storage))
    }

    /// The storage that `place` lies in.
    ///
    /// # Safety
    /// `place` is in a live [`FileMemory`].
    pub unsafe fn at(place: Place) -> Arc<Self> {
        let pointer = place.handle as *const Self;
        // SAFETY: the handle came from `Arc::as_ptr`, and that `Arc` is alive.
        unsafe {
            Arc::increment_strong_count(pointer);
            Arc::from_raw(pointer)
        }
    }

    /// Starts reading a range without waiting, so that the reads of a batch overlap.
    pub fn prefetch(&self, offset: u64, len: usize) {
        let _ =
            rustix::fs::fadvise(&self.file, offset, NonZeroU64::new(len as u64), Advice::WillNeed);
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)?;
        if let Some(cipher) = &self.cipher {
            cipher.decrypt(offset, buffer);
        }
        Ok(())
    }

    pub fn begin_writing(&self) -> Writer<'_> {
        Writer { storage: self, _alone: self.writer.lock() }
    }

    /// Gives the file's clean pages back to the host.
    pub fn drop_cache(&self) {
        let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
    }
}

/// Writes that count only once [`Writer::finish`] has succeeded.
#[must_use]
pub struct Writer<'a> {
    storage: &'a Storage,
    _alone: MutexGuard<'a, ()>,
}

impl Writer<'_> {
    /// The bytes are encrypted in `scratch`.
    pub fn write(&self, offset: u64, bytes: &[u8], scratch: &mut Vec<u8>) -> io::Result<()> {
        let Storage { file, cipher, .. } = self.storage;
        let Some(cipher) = cipher else { return file.write_all_at(bytes, offset) };
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            scratch.clear();
            scratch.extend_from_slice(chunk);
            cipher.encrypt(offset, scratch);
            file.write_all_at(scratch, offset)?;
        }
        Ok(())
    }

    /// Unlike a hole, this keeps the space reserved.
    pub fn zero(&self, offset: u64, len: usize) -> io::Result<()> {
        let Storage { file, cipher, zeroing_frees_blocks, .. } = self.storage;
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

    /// Waits until the storage has taken the writes. Linux drops a page whose write-back has
    /// failed, and later reads would find old data or zeros there without any error.
    pub fn finish(self) -> io::Result<()> {
        if crate::sys::test_switch::on("no-write-back-check") {
            Ok(())
        } else {
            flush(&self.storage.file)
        }
    }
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

/// The file does not outlive the host, so this spares the journal commit and the cache flush that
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

pub struct FileMemory(pub Arc<Storage>);

impl Memory for FileMemory {
    fn place(&self) -> Place {
        Place { handle: Arc::as_ptr(&self.0) as u64, address: 0 }
    }

    fn is_unencrypted_file(&self) -> bool {
        self.0.cipher.is_none()
    }

    fn export(&mut self) -> Result<Export> {
        let detail = self.0.cipher.as_ref().map_or(0, |cipher| cipher.nonce.get());
        Ok(Export { fd: self.0.file.try_clone()?.into(), detail })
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
