//! Wrappers over Linux calls.

pub mod activity;
pub mod attributes;
pub mod broker;
pub mod cache;
pub mod claim;
pub mod cpus;
pub mod event;
pub mod journal;
pub mod landlock;
pub mod mapping;
pub mod memory;
pub mod new_file;
pub mod packet;
pub mod private_tmp;
pub mod process;
pub mod runtime_folder;
pub mod seccomp;
pub mod sigbus;
pub mod signals;
pub mod socket;
pub mod state_folder;
pub mod systemd;
pub mod test_switch;

use std::time::Duration;

use rustix::event::{PollFd, Timespec};

/// Nanoseconds on the monotonic clock.
pub fn now_ns() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Waits until one of `fds` is ready. It may return early, so callers check why they woke.
pub fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = rustix::event::poll(fds, timeout.as_ref());
}

/// Starts a named thread.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// Opens a file for reading. A plain open of a pipe that has no writer would wait for ever.
pub fn open_without_waiting(path: &std::path::Path) -> std::io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}
