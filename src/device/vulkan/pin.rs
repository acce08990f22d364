//! The two ways to import guest memory, and the choice between them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags};

use super::buffer::Buffer;
use super::context::Context;
use crate::device::{Error, ErrorKind, HostRange, Result};
use crate::sys::mapping::Mapping;

/// Mesa names every import in every submission, and the kernel checks each, so they must be few.
const MAX_DMA_BUFS: usize = 1024;
/// i915 does more for an imported address: it checks that the pages are still the mapped ones.
const MAX_ADDRESSES_ON_INTEL: usize = 256;

pub enum Importer {
    /// By its address in our process.
    HostPointer,
    /// As a dma-buf, for a driver that takes no address of shared memory. RADV offers to import
    /// addresses, but amdgpu accepts only private memory that way. It holds [`UDMABUF`] open.
    DmaBuf(File),
}

impl Importer {
    /// Chooses once, by trying a page of our own. A refusal of guest memory could be the guest's
    /// doing, and would say nothing about the driver.
    pub fn choose(context: &Arc<Context>) -> Result<Self> {
        // Intel's drivers follow an imported address: they fault back in the pages that a balloon
        // has released. A dma-buf keeps the pages that it began with.
        if context.is_intel()
            && context.imports_dma_bufs
            && let Ok(udmabuf) = open_udmabuf()
        {
            return Ok(Self::DmaBuf(udmabuf));
        }
        match import_shared_page(context) {
            Ok(()) => Ok(Self::HostPointer),
            // The shortage may pass, and `import` reports it for as long as it lasts.
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(Self::HostPointer),
            Err(_) if context.imports_dma_bufs => open_udmabuf().map(Self::DmaBuf),
            Err(error) => Err(Error::unsupported(format!(
                "the driver imports neither shared memory nor dma-bufs: {}",
                error.detail()
            ))),
        }
    }

    pub fn max_pins(importer: Option<&Self>, context: &Context) -> usize {
        // Imports count against the driver's limit on allocations.
        let allowed = context.physical.limits.max_memory_allocation_count as usize / 2;
        match importer {
            Some(Self::DmaBuf(_)) => allowed.min(MAX_DMA_BUFS),
            _ if context.is_intel() => allowed.min(MAX_ADDRESSES_ON_INTEL),
            _ => allowed,
        }
    }

    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn import(&self, context: &Arc<Context>, range: HostRange<'_>) -> Result<Buffer> {
        let HostRange { address, len, file } = range;
        match (self, file) {
            // SAFETY: the caller's promise is the same.
            (Self::HostPointer, _) => unsafe { Buffer::over_host(context, address, len) },
            (Self::DmaBuf(udmabuf), Some((file, offset))) => {
                Buffer::from_dma_buf(context, make_dma_buf(udmabuf, file, offset, len)?, len)
            }
            (Self::DmaBuf(_), None) => Err(Error::unsupported("this driver pins only a memfd")),
        }
    }
}

fn import_shared_page(context: &Arc<Context>) -> Result<()> {
    let len = rustix::param::page_size();
    let file = rustix::fs::memfd_create("import-trial", MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    let mapping = Mapping::shared(&file, 0, len)?;
    // SAFETY: the buffer is dropped at once, before the mapping.
    unsafe { Buffer::over_host(context, mapping.as_ptr(), len) }.map(drop)
}

/// Linux's device that makes a dma-buf of part of a memfd, and keeps its pages pinned.
const UDMABUF: &str = "/dev/udmabuf";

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

fn open_udmabuf() -> Result<File> {
    File::options().read(true).write(true).open(UDMABUF).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound => "use a kernel that has CONFIG_UDMABUF",
            _ => "give the daemon's user access to it, as the kvm group usually has",
        };
        let why = format!("this driver pins guest memory only through {UDMABUF}");
        Error::unsupported(format!("{why}: {error}; {advice}"))
    })
}

/// A dma-buf of whole pages of `file`. An error that no retry can mend is `Unsupported`.
fn make_dma_buf(udmabuf: &File, file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<OwnedFd> {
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
    let fd = unsafe { libc::ioctl(udmabuf.as_raw_fd(), CREATE as _, &raw const request) };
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
    Err(Error::new(kind, format!("{UDMABUF} refuses {len} bytes of guest memory: {error}")))
}
