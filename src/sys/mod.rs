//! Wrappers over Linux calls.

pub mod broker;
pub mod cache;
pub mod direct_file;
pub mod file;
pub mod folders;
pub mod host;
pub mod journal;
pub mod mapping;
pub mod memory_file;
pub mod process;
pub mod sandbox;
pub mod sigbus;
pub mod signals;
pub mod socket;
pub mod sync;
pub mod systemd;

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Switches that let tests force rare paths. Without the `test-hooks` feature all are off.
pub mod test_switch {
    /// Whether the comma-separated variable `VRAM_TEST` names this switch. Not for hot paths.
    pub fn on(name: &str) -> bool {
        cfg!(feature = "test-hooks")
            && std::env::var("VRAM_TEST").is_ok_and(|list| list.split(',').any(|it| it == name))
    }
}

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

/// Whether `fd` shows one of `events`, an error or a hang-up, after a [`poll`] of it alone.
pub fn is_ready(fd: impl AsFd, events: PollFlags, timeout: Option<Duration>) -> bool {
    let mut fds = [PollFd::new(&fd, events)];
    poll(&mut fds, timeout);
    !fds[0].revents().is_empty()
}

/// The path by which this process can name or reopen what `fd` refers to.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Starts a named thread.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// Opens a file for reading. A plain open of a pipe that has no writer would wait for ever.
pub fn open_without_waiting(path: &Path) -> std::io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}
