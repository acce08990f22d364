//! Wrappers over Linux calls.

pub mod broker;
pub mod cache;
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

#[rustfmt::skip] pub use self::{file as claim, file as new_file, socket as packet, sync as activity, sync as event}; // SHIM
#[rustfmt::skip] pub mod attributes { pub use super::file::{Readers, copy_attributes as copy}; } // SHIM
#[rustfmt::skip] pub mod cpus { pub use super::host::{CpuList, cpus_near as near, is_cpu_allowed as allowed, set_affinity as confine_thread}; #[cfg(feature = "command")] pub use super::host::cpu_count as count; } // SHIM
#[rustfmt::skip] pub mod memory { pub use super::host::{available_memory as available, total_memory as total}; } // SHIM
#[rustfmt::skip] pub mod landlock { pub use super::sandbox::{has_new_devices, restrict_files as confine}; } // SHIM
#[rustfmt::skip] pub mod seccomp { pub use super::sandbox::{filter_system_calls as install, has_system_call_filter as active}; } // SHIM
#[rustfmt::skip] pub mod private_tmp { pub use super::systemd::is_private_tmp as contains; } // SHIM
#[rustfmt::skip] pub mod state_folder { pub use super::folders::{create_state as create, state as path}; } // SHIM
#[rustfmt::skip] pub mod runtime_folder { pub use super::folders::{check_runtime_is_in_memory as check_is_in_memory, create_runtime as create, fallback_runtime as last_resort, is_ours_alone, runtime as path, user_runtime as of_the_user}; } // SHIM

use std::os::fd::AsFd;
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
