//! Linux's udmabuf device, which makes a dma-buf of part of a memfd and keeps its pages pinned.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::SealFlags;

use crate::device::{Error, ErrorKind, Result};

const PATH: &str = "/dev/udmabuf";

/// `struct udmabuf_create` and its constants, from `linux/udmabuf.h`.
#[repr(C)]
struct Create {
    memfd: u32,
    flags: u32,
    offset: u64,
    size: u64,
}
const CLOSE_ON_EXEC: u32 = 1;
const CREATE: rustix::ioctl::Opcode = rustix::ioctl::opcode::write::<Create>(b'u', 0x42);

pub struct Udmabuf(File);

impl Udmabuf {
    pub fn open() -> Result<Self> {
        let error = match File::options().read(true).write(true).open(PATH) {
            Ok(device) => return Ok(Self(device)),
            Err(error) => error,
        };
        let advice = match error.kind() {
            io::ErrorKind::NotFound => "use a kernel that has CONFIG_UDMABUF",
            _ => "give the daemon's user access to it, as the kvm group usually has",
        };
        Err(Error::unsupported(format!(
            "this driver pins guest memory only through {PATH}: {error}; {advice}"
        )))
    }

    /// A dma-buf of whole pages of `file`. What no later attempt can change is
    /// [`ErrorKind::Unsupported`].
    pub fn export(&self, file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<OwnedFd> {
        let seals = rustix::fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) {
            return Err(Error::unsupported(
                "this driver pins only a memfd that is sealed against shrinking; with QEMU, use \
                 memory-backend-memfd",
            ));
        }
        let memfd = file.as_raw_fd() as u32;
        let request = Create { memfd, flags: CLOSE_ON_EXEC, offset, size: len as u64 };
        // SAFETY: the request has the layout that the kernel reads.
        let fd = unsafe { libc::ioctl(self.0.as_raw_fd(), CREATE as _, &raw const request) };
        if fd >= 0 {
            // SAFETY: the call returned a new descriptor.
            return Ok(unsafe { OwnedFd::from_raw_fd(fd) });
        }
        let error = io::Error::last_os_error();
        let kind = match error.raw_os_error() {
            // The kernel takes no file of this kind, such as huge pages in some versions.
            Some(libc::EINVAL | libc::EBADFD) => ErrorKind::Unsupported,
            Some(libc::ENOMEM) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Other,
        };
        Err(Error::new(kind, format!("{PATH} refuses {len} bytes of guest memory: {error}")))
    }
}
