//! What threads wait for: a count of running work, and eventfds.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::path_of;

#[derive(Default)]
struct State {
    running: usize,
    closed: bool,
}

/// A count of running work that another thread can wait for, and can close to new work.
#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    ended: Condvar,
}

/// Counts as running until it is dropped, on whatever thread.
pub struct Running(Arc<Activity>);

impl Activity {
    /// Counts new work as running. `None` while the activity is closed.
    pub fn begin(self: &Arc<Self>) -> Option<Running> {
        let mut state = self.state.lock();
        if state.closed {
            return None;
        }
        state.running += 1;
        Some(Running(self.clone()))
    }

    pub fn count(&self) -> usize {
        self.state.lock().running
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    /// Closes the activity if `condition` is true of the running count, with no work starting in
    /// between. Returns the condition.
    pub fn close_if(&self, condition: impl FnOnce(usize) -> bool) -> bool {
        let mut state = self.state.lock();
        let is_met = condition(state.running);
        state.closed |= is_met;
        is_met
    }

    pub fn reopen(&self) {
        self.state.lock().closed = false;
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// Whether nothing is running, after waiting up to `timeout` for that.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.ended.wait_while_for(&mut state, |state| state.running > 0, timeout);
        state.running == 0
    }

    pub fn wait(&self) {
        self.ended.wait_while(&mut self.state.lock(), |state| state.running > 0);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.state.lock().running -= 1;
        self.0.ended.notify_all();
    }
}

/// An eventfd.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Takes a descriptor from a front end. Any other kind of file could block, or stay ready
    /// for ever, so it is refused.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let name = std::fs::read_link(path_of(&fd))?;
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
        super::poll(&mut fds, Some(Duration::ZERO));
        if !fds[0].revents().contains(PollFlags::OUT) {
            self.clear();
        }
    }

    /// Resets the event without blocking, even if the front end has cleared `O_NONBLOCK`.
    pub fn clear(&self) {
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        if preadv2(&self.0, buffers, u64::MAX, ReadWriteFlags::NOWAIT) == Err(Errno::OPNOTSUPP) {
            let _ = rustix::io::read(&self.0, &mut count);
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
