//! One allocation's file, and the system calls on it.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{Advice, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::device::{Error, ErrorKind, Export, Memory, Place, Result};
use crate::sys::new_file::unnamed_file;

/// Names what was being done in an error.
pub fn failed(doing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let error = Error::from(error);
        Error::new(error.kind, format!("{doing}: {}", error.detail()))
    }
}

pub struct Storage {
    file: File,
    /// Linux reports a failed write-back once for each open file. So only one thread at a time may
    /// have writes pending, or another could take its error and leave it to report success.
    writer: Mutex<()>,
}

impl Storage {
    /// A file of zeros whose space is reserved.
    pub fn create(folder: &Path, len: usize) -> Result<Arc<Self>> {
        let file = unnamed_file(folder)
            .map_err(failed(format_args!("cannot make a file in {}", folder.display())))?;
        let reserve = || rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64);
        let reserved = match retry_on_intr(reserve) {
            Err(Errno::OPNOTSUPP) => write_zeros(&file, 0, len).and_then(|()| flush(&file)),
            result => result.map_err(io::Error::from),
        };
        reserved.map_err(failed(format_args!("cannot reserve space in {}", folder.display())))?;
        Self::adopt(file, len)
    }

    pub fn adopt(file: File, len: usize) -> Result<Arc<Self>> {
        if file.metadata()?.len() < len as u64 {
            return Err(Error::new(ErrorKind::Other, "the file has been cut short"));
        }
        // Reading ahead would fill the page cache with what nobody has asked for.
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        let storage = Self { file, writer: Mutex::new(()) };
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
        self.file.read_exact_at(buffer, offset)
    }

    pub fn begin_writing(&self) -> Writer<'_> {
        Writer { file: &self.file, _alone: self.writer.lock() }
    }

    /// Gives the file's clean pages back to the host.
    pub fn drop_cache(&self) {
        let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
    }
}

/// Writes that count only once [`Writer::finish`] has succeeded.
#[must_use]
pub struct Writer<'a> {
    file: &'a File,
    _alone: MutexGuard<'a, ()>,
}

impl Writer<'_> {
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Unlike a hole, this keeps the space reserved.
    pub fn zero(&self, offset: u64, len: usize) -> io::Result<()> {
        let zero =
            || rustix::fs::fallocate(self.file, FallocateFlags::ZERO_RANGE, offset, len as u64);
        match retry_on_intr(zero) {
            Err(Errno::OPNOTSUPP) => write_zeros(self.file, offset, len),
            result => Ok(result?),
        }
    }

    /// Waits until the storage has taken the writes. Linux drops a page whose write-back has
    /// failed, and later reads would find old data or zeros there without any error.
    pub fn finish(self) -> io::Result<()> {
        if crate::hooks::on("no-write-back-check") { Ok(()) } else { flush(self.file) }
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

    fn export(&mut self) -> Result<Export> {
        Ok(Export { fd: self.0.file.try_clone()?.into(), detail: 0 })
    }
}
