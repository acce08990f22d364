//! Waits for the jobs that a dead process has left on a GPU.
//!
//! Jobs that have reached the hardware outlive their process under amdgpu and i915. One that ran
//! after its request had been done again, or failed, would overwrite newer data on the disk or in
//! the guest. Linux keeps each job's fence with the buffers that it uses, and under those drivers
//! a disk's buffers are dma-bufs.
//!
//! xe files its fences as bookkeeping, which polling ignores. But xe cancels a process's queues as
//! the process ends, and since Linux 6.15 it also waits for their jobs then (`xe_vm_close`).

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::PollFlags;

use crate::sys::{is_ready, path_of};

/// Waits until no job uses `memory`, if it is a dma-buf. False if `deadline` comes first.
pub fn wait_for_leftover_jobs(memory: BorrowedFd<'_>, deadline: Instant) -> bool {
    // This asks `/proc` rather than the file, which may be on storage that hangs.
    let target = std::fs::read_link(path_of(memory));
    let is_dma_buf = target.is_ok_and(|target| target.to_string_lossy().starts_with("/dmabuf:"));
    !is_dma_buf || wait_until_writable(memory, deadline)
}

/// A dma-buf polls as writable once all its fences are signalled.
fn wait_until_writable(buffer: BorrowedFd<'_>, deadline: Instant) -> bool {
    let time_left = || deadline.saturating_duration_since(Instant::now());
    while !is_ready(buffer, PollFlags::OUT, Some(time_left())) {
        if Instant::now() >= deadline {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::Duration;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    /// A full event counter stands in for a busy buffer: it is not writable until it is read.
    #[test]
    fn the_wait_ends_with_the_last_job_or_at_the_deadline() {
        let busy = eventfd(0, EventfdFlags::empty()).unwrap();
        rustix::io::write(&busy, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        let after = |milliseconds| Instant::now() + Duration::from_millis(milliseconds);
        assert!(!wait_until_writable(busy.as_fd(), after(20)));
        assert!(wait_for_leftover_jobs(busy.as_fd(), after(0)), "only dma-bufs are waited for");
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| wait_until_writable(busy.as_fd(), after(60_000)));
            rustix::io::read(&busy, &mut [0; 8]).unwrap();
            assert!(waiter.join().unwrap());
        });
    }
}
