//! The io_uring instances, which can do nothing but pass commands to a driver.
//!
//! A ring's operations are not seen by seccomp. So every ring is made and restricted before the
//! filter is installed, and the filter then lets no other be made.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, anyhow, ensure};
use io_uring::register::Restriction;
use io_uring::squeue::{Entry128, EntryMarker};
use io_uring::{Builder, IoUring, opcode};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

/// The requests that a queue can have at once.
pub const DEPTH: u16 = 128;
/// The queues of all of a daemon's disks.
const QUEUE_RINGS: usize = 64;
/// A recovery that was cut short uses rings up. These let every disk mend one, and no new disk gets them.
const RESERVE: usize = QUEUE_RINGS;

fn restricted<S: EntryMarker>(builder: &mut Builder<S>, entries: u32) -> Result<IoUring<S>> {
    let mut make = || {
        let ring = builder.dontfork().setup_r_disabled().build(entries)?;
        let only_commands = &mut [Restriction::sqe_op(opcode::UringCmd16::CODE)];
        ring.submitter().register_restrictions(only_commands)?;
        ring.submitter().register_enable_rings()?;
        io::Result::Ok(ring)
    };
    make().map_err(|error| {
        anyhow!(
            "host disks need io_uring, which is refused here ({error}): set the sysctl \
             kernel.io_uring_disabled to 0 or 1, and in a container allow its system calls"
        )
    })
}

pub fn for_control() -> Result<IoUring<Entry128>> {
    restricted(&mut IoUring::builder(), 4)
}

/// It is ready once the ring has a completion.
pub fn completions_of(ring: &IoUring) -> PollFd<'_> {
    // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
    PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }, PollFlags::IN)
}

/// The rings that no queue is using.
pub struct SpareRings(Mutex<Vec<IoUring>>);

impl SpareRings {
    pub fn new() -> Result<Self> {
        // A new request then sets a flag in the ring, and does not interrupt a thread that is busy.
        let mut builder = IoUring::builder();
        builder.setup_coop_taskrun().setup_taskrun_flag();
        let rings = (0..QUEUE_RINGS + RESERVE).map(|_| restricted(&mut builder, DEPTH.into()));
        Ok(Self(Mutex::new(rings.collect::<Result<_>>()?)))
    }

    /// Whether a new disk may have this many queues.
    pub fn check_room(&self, count: usize) -> Result<()> {
        let spare = self.0.lock().len().saturating_sub(RESERVE);
        ensure!(
            count <= spare,
            "{count} queues are needed, and only {spare} of the daemon's {QUEUE_RINGS} are left: \
             give a smaller --num-queues, or start another daemon"
        );
        Ok(())
    }

    pub fn take(&self, count: usize) -> Result<Vec<IoUring>> {
        let mut rings = self.0.lock();
        let rest = rings.len().checked_sub(count);
        let rest = rest.context("failed tries have used up this process's rings: run `restart`")?;
        Ok(rings.split_off(rest))
    }

    /// No command may be waiting in it.
    pub fn put_back(&self, ring: IoUring) {
        self.0.lock().push(ring);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_refuses_every_operation_but_a_command() {
        let mut ring = SpareRings::new().unwrap().take(1).unwrap().remove(0);
        let mut result_of = |entry| {
            // SAFETY: none of the entries points to memory.
            unsafe { ring.submission().push(&entry) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            -ring.completion().next().unwrap().result()
        };
        let socket = opcode::Socket::new(libc::AF_INET, libc::SOCK_STREAM, 0);
        assert_eq!(result_of(socket.build()), libc::EACCES);
        assert_eq!(result_of(opcode::Nop::new().build()), libc::EACCES);
        let command = opcode::UringCmd16::new(io_uring::types::Fd(-1), 0);
        assert_eq!(result_of(command.build()), libc::EBADF);
    }
}
