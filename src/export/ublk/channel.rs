//! One queue's exchange with the kernel: requests come in, and results go back.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use rustix::event::{PollFd, PollFlags};

use super::abi::*;
use super::buffers::Buffers;
use super::rings::{DEPTH, completions_of};
use crate::sys::event::Event;
use crate::sys::mapping::Mapping;
use crate::sys::poll;

/// A request as the kernel describes it.
pub type Descriptor = ublksrv_io_desc;

/// The kernel ties a queue to the thread that first uses it, so a channel stays on one thread.
pub struct Channel<'a> {
    ring: &'a mut IoUring,
    device: &'a File,
    queue: u16,
    buffers: &'a Buffers,
    /// The tags that will bring no more requests.
    pub aborted: u16,
}

/// Looks at the ring's completions, and leaves them there.
fn has_error_completion(ring: &mut IoUring) -> bool {
    // Only dropping the queue tells the kernel which entries have been taken.
    let mut completions = ManuallyDrop::new(ring.completion());
    completions.any(|end| end.result() != UBLK_IO_RES_OK)
}

/// The kernel's table of a queue's requests, by tag.
pub struct Descriptors(Mapping);

impl Descriptors {
    pub fn map(device: &File, queue: u16) -> io::Result<Self> {
        let len_for = |depth: usize| {
            (depth * size_of::<Descriptor>()).next_multiple_of(rustix::param::page_size())
        };
        let offset = usize::from(queue) * len_for(UBLK_MAX_QUEUE_DEPTH);
        Mapping::read_only(device, offset as u64, len_for(DEPTH.into())).map(Self)
    }

    /// The request that has come under `tag`.
    #[inline]
    pub fn get(&self, tag: u16) -> Descriptor {
        let table = self.0.as_ptr().cast::<Descriptor>();
        // SAFETY: the entry lies in the mapping, and any bytes are a valid descriptor.
        unsafe { table.add((tag % DEPTH).into()).read_volatile() }
    }
}

impl<'a> Channel<'a> {
    /// Offers every tag to the kernel. They go in one system call, which a kill cannot cut short.
    pub fn open(ring: &'a mut IoUring, device: &'a File, queue: u16, buffers: &'a Buffers) -> Self {
        let mut channel = Self { ring, device, queue, buffers, aborted: 0 };
        for tag in 0..DEPTH {
            channel.push(UBLK_U_IO_FETCH_REQ, tag, 0);
        }
        channel.flush();
        channel
    }

    #[inline]
    fn push(&mut self, code: u32, tag: u16, result: i32) {
        let buffer = self.buffers.of(self.queue, tag, 0);
        let addr = buffer.map_or(0, |buffer| buffer.as_ptr() as u64);
        let command = ublksrv_io_cmd { q_id: self.queue, tag, result, addr };
        // SAFETY: the command is 16 bytes of integers, with no padding.
        let bytes = unsafe { std::mem::transmute::<ublksrv_io_cmd, [u8; 16]>(command) };
        let entry = opcode::UringCmd16::new(types::Fd(self.device.as_raw_fd()), code).cmd(bytes);
        // SAFETY: the kernel touches the buffer only from within this thread, which ends before the
        // buffers do. The ring has room, since it has an entry for each tag.
        let _ = unsafe { self.ring.submission().push(&entry.build().user_data(tag.into())) };
    }

    /// Whether the kernel has left a command in the ring, or has ended one with an error. A request is
    /// no refusal: newer kernels deliver those once the queue is ready, before a recovery has ended.
    pub fn was_refused(&mut self) -> bool {
        let has_unsent = !self.ring.submission().is_empty();
        has_unsent || has_error_completion(self.ring)
    }

    /// The number of tags that have news.
    #[inline]
    pub fn pending(&mut self) -> usize {
        self.ring.completion().len()
    }

    /// The tag of the next request.
    #[inline]
    pub fn next(&mut self) -> Option<u16> {
        for end in self.ring.completion() {
            if end.result() == UBLK_IO_RES_OK {
                return Some(end.user_data() as u16);
            }
            self.aborted += 1;
        }
        None
    }

    /// Answers a request with its length or a negative error number, at the next [`Self::flush`].
    #[inline]
    pub fn answer(&mut self, tag: u16, result: i32) {
        self.push(UBLK_U_IO_COMMIT_AND_FETCH_REQ, tag, result);
    }

    /// Whether there are answers to send, or requests that the kernel has yet to put in the ring.
    #[inline]
    pub fn needs_flush(&mut self) -> bool {
        let submissions = self.ring.submission();
        !submissions.is_empty() || submissions.taskrun()
    }

    /// The kernel copies data during this call: that of answered reads, and that of new writes.
    #[inline]
    pub fn flush(&mut self) {
        if self.needs_flush() {
            // What it has no memory for stays in the ring, and goes with the next call.
            let _ = self.ring.submit();
        }
    }

    /// Sleeps until there is news, `wake` is signalled or the time is over.
    pub fn wait(&mut self, wake: &Event, timeout: Option<Duration>) {
        if !self.needs_flush() {
            let news = completions_of(self.ring);
            poll(&mut [news, PollFd::new(wake, PollFlags::IN)], timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs io_uring, which containers forbid"]
    fn an_early_request_is_no_refusal_and_stays_for_the_worker() {
        let mut ring = IoUring::new(4).unwrap();
        let complete = |ring: &mut IoUring, entry: io_uring::squeue::Entry| {
            let before = ring.completion().len();
            // SAFETY: neither entry points to memory.
            unsafe { ring.submission().push(&entry) }.unwrap();
            ring.submit_and_wait(before + 1).unwrap();
        };
        complete(&mut ring, opcode::Nop::new().build());
        assert!(!has_error_completion(&mut ring));
        complete(&mut ring, opcode::Fsync::new(types::Fd(-1)).build());
        assert!(has_error_completion(&mut ring));
        assert_eq!(ring.completion().len(), 2);
    }
}
