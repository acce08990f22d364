//! Waits for the jobs that a dead process has left on a GPU.
//!
//! Jobs that have reached the hardware outlive their process under amdgpu and i915. One that ran
//! after its request had been done again, or failed, would overwrite newer data on the disk or in
//! the guest. Linux keeps each job's fence with the buffers that it uses, and those of a disk are
//! dma-bufs there.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

/// amdgpu ends a hung job after 10 s. This leaves time for that and for the reset, and stays under
/// the time that a serving process has to start.
const LONGEST_WAIT: Duration = Duration::from_secs(40);

/// This asks `/proc` rather than the file, which may be on storage that hangs.
fn is_dma_buf(fd: BorrowedFd<'_>) -> bool {
    let target = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
    target.is_ok_and(|target| target.to_string_lossy().starts_with("/dmabuf:"))
}

/// Waits until no job uses any dma-buf among `descriptors`. False if that took too long.
pub fn wait_for_leftover_jobs<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> bool {
    wait_until_writable(descriptors.filter(|&fd| is_dma_buf(fd)), LONGEST_WAIT)
}

/// A dma-buf polls as writable once all its fences are signalled.
fn wait_until_writable<'a>(buffers: impl Iterator<Item = BorrowedFd<'a>>, most: Duration) -> bool {
    let deadline = Instant::now() + most;
    for buffer in buffers {
        loop {
            let mut fds = [PollFd::new(&buffer, PollFlags::OUT)];
            crate::sys::poll(&mut fds, Some(deadline.saturating_duration_since(Instant::now())));
            if !fds[0].revents().is_empty() {
                break;
            }
            if Instant::now() >= deadline {
                return false;
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    /// A full event counter stands in for a busy buffer: it is not writable until it is read.
    #[test]
    fn the_wait_ends_with_the_last_job_or_at_the_deadline() {
        let [idle, busy] = [(); 2].map(|()| eventfd(0, EventfdFlags::empty()).unwrap());
        rustix::io::write(&busy, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        let both = || [idle.as_fd(), busy.as_fd()].into_iter();
        assert!(!wait_until_writable(both(), Duration::from_millis(20)));
        assert!(wait_for_leftover_jobs(both()), "only dma-bufs are waited for");
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| wait_until_writable(both(), LONGEST_WAIT));
            rustix::io::read(&busy, &mut [0; 8]).unwrap();
            assert!(waiter.join().unwrap());
        });
    }
}
