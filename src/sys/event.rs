//! Event descriptors.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, ReadWriteFlags};

/// An eventfd.
pub struct Event(OwnedFd);

impl Event {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Takes a descriptor from a front end. Any other kind of file could block, or stay ready
    /// for ever, so it is refused.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let name = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        if name.as_os_str() != "anon_inode:[eventfd]" {
            return Err(io::Error::other(format!("{} is not an eventfd", name.display())));
        }
        fcntl_setfl(&fd, fcntl_getfl(&fd)? | OFlags::NONBLOCK)?;
        Ok(Self(fd))
    }

    pub fn signal(&self) {
        // It fails only when the counter is full, and then the event is signalled already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Frees a thread that is blocked in `signal` because the counter is full.
    pub fn unblock(&self) {
        let mut fds = [PollFd::new(&self.0, PollFlags::OUT)];
        super::poll(&mut fds, Some(std::time::Duration::ZERO));
        if !fds[0].revents().contains(PollFlags::OUT) {
            self.clear();
        }
    }

    /// Resets the event without blocking, even if its other holder has cleared `O_NONBLOCK`.
    pub fn clear(&self) {
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        if rustix::io::preadv2(&self.0, buffers, u64::MAX, ReadWriteFlags::NOWAIT)
            == Err(Errno::OPNOTSUPP)
        {
            let _ = rustix::io::read(&self.0, &mut count);
        }
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
