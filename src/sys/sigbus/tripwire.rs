//! Makes a mapping raise `SIGBUS` wherever it would otherwise take a page fault.
//!
//! Reading a byte of such a mapping then tells, with no system call, whether its page table entry
//! is still there, and never puts one back. This is `userfaultfd` with `UFFD_FEATURE_SIGBUS`, for
//! missing pages and for minor faults. It needs Linux 5.14, and no privilege.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use rustix::fs::{FallocateFlags, MemfdFlags};

use super::Untrusted;
use crate::sys::mapping::Mapping;

// From linux/userfaultfd.h.
const UFFD_USER_MODE_ONLY: libc::c_int = 1;
const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_SIGBUS: u64 = 1 << 7;
const UFFDIO_REGISTER_MODE_MISSING: u64 = 1 << 0;
const UFFDIO_REGISTER_MODE_MINOR: u64 = 1 << 2;
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<Api>(0xaa, 0x3f);
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<Register>(0xaa, 0x00);

#[repr(C)]
struct Api {
    api: u64,
    features: u64,
    ioctls: u64,
}

#[repr(C)]
struct Register {
    start: u64,
    len: u64,
    mode: u64,
    ioctls: u64,
}

/// Closing it would silently disarm every tripwire, so it stays open for the process's life.
static USERFAULTFD: OnceLock<OwnedFd> = OnceLock::new();

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Lets [`set`] work from now on, if a trial shows that this kernel does what is needed.
pub fn enable() -> io::Result<()> {
    let mut api = Api { api: UFFD_API, features: UFFD_FEATURE_SIGBUS, ioctls: 0 };
    // SAFETY: the first call returns a new descriptor, and the second takes a live `uffdio_api`.
    let descriptor = unsafe {
        let flags = libc::O_CLOEXEC | UFFD_USER_MODE_ONLY;
        let descriptor = check(libc::syscall(libc::SYS_userfaultfd, flags))?;
        let descriptor = OwnedFd::from_raw_fd(descriptor as _);
        check(libc::ioctl(descriptor.as_raw_fd(), UFFDIO_API, &mut api).into())?;
        descriptor
    };
    for refilled in [false, true] {
        if !trips(&descriptor, refilled)? {
            return Err(io::Error::other("it does not report a punched page"));
        }
    }
    let _ = USERFAULTFD.set(descriptor);
    Ok(())
}

/// Sets a tripwire on a shared mapping of tmpfs or hugetlbfs. It ends with the mapping.
pub fn set(mapping: &Untrusted) -> io::Result<()> {
    let descriptor = USERFAULTFD.get().ok_or(io::ErrorKind::Unsupported)?;
    // A driver may have compiled something since the device was opened.
    super::reclaim();
    register(descriptor, mapping)
}

fn register(descriptor: &OwnedFd, mapping: &Untrusted) -> io::Result<()> {
    let mut register = Register {
        start: mapping.as_ptr() as u64,
        len: mapping.len() as u64,
        mode: UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR,
        ioctls: 0,
    };
    // SAFETY: the argument is a live `uffdio_register`, and an `Untrusted` survives `SIGBUS`.
    check(unsafe { libc::ioctl(descriptor.as_raw_fd(), UFFDIO_REGISTER, &mut register) }.into())?;
    Ok(())
}

/// Whether a scratch page can be read before it is punched, and trips the wire afterwards.
fn trips(descriptor: &OwnedFd, refilled: bool) -> io::Result<bool> {
    let page = rustix::param::page_size();
    let file = File::from(rustix::fs::memfd_create("tripwire", MemfdFlags::CLOEXEC)?);
    file.write_all_at(&vec![1; page], 0)?;
    let flag = Arc::new(AtomicBool::new(false));
    let mapping = Untrusted::new(Mapping::foreign(&file, 0, page)?, &flag)?;
    mapping.populate()?;
    mapping.set_apart()?;
    register(descriptor, &mapping)?;
    let read_trips = || {
        // SAFETY: the page is mapped, and an `Untrusted` survives `SIGBUS`.
        unsafe { mapping.as_ptr().read_volatile() };
        mapping.was_replaced()
    };
    let too_early = read_trips();
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(&file, punch, 0, page as u64)?;
    if refilled {
        file.write_all_at(&[2], 0)?;
    }
    Ok(!too_early && read_trips())
}
