//! One queue's exchange with the kernel: requests come in, and results go back.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use io_uring::{IoUring, opcode, types};
use rustix::event::{PollFd, PollFlags};
use rustix::param::page_size;

use super::abi::*;
use super::driver::{DEPTH, UblkInfo};
use crate::disk::Disk;
use crate::sys::mapping::Mapping;
use crate::sys::sync::EventFd;
use crate::sys::{memory_file, poll};
use crate::transfer::{GuestMemory, Pinner, RegionSpec, Segment};

/// One buffer for each tag of each queue, to and from which the kernel copies requests' data. To a
/// GPU they are like a guest's memory that never has a hole, so they are pinned once.
pub struct TagBuffers {
    pub pinner: Option<Pinner>,
    memory: GuestMemory,
    /// `--lock-memory` exempts a guest's memory, but not this second mapping of it.
    _locked: Mapping,
    each: usize,
}

impl TagBuffers {
    pub fn new(disk: &Disk, device: &UblkInfo) -> Result<Self> {
        let each = device.max_io_buf_bytes as usize;
        let len = usize::from(device.nr_hw_queues) * usize::from(DEPTH) * each;
        let file = memory_file::create_guest_like(len)?;
        let locked = Mapping::shared(&file, 0, len)?;
        let mut memory = GuestMemory::default();
        let size = len as u64;
        memory.add(RegionSpec { guest_address: 0, size, user_address: 0, file_offset: 0 }, file)?;
        // The first touch of a page makes its entry in the page table, which may need memory.
        let all = memory.whole(0, len).context("the buffers are not mapped")?;
        for offset in (0..len).step_by(page_size()) {
            all.bytes.offset(offset)?.copy_from(&[0u8]);
        }
        let pinner = Pinner::start(&disk.pinning, &disk.store.grace)?;
        if let Some(pinner) = &pinner {
            pinner.keep_idle_pins();
            for device in disk.store.usage().into_iter().filter_map(|usage| usage.open) {
                pinner.pin_ahead(&memory, &device);
            }
        }
        Ok(Self { pinner, memory, _locked: locked, each })
    }

    /// The first `len` bytes of a tag's buffer. `None` if it is shorter.
    #[inline]
    pub fn of(&self, queue: u16, tag: u16, len: usize) -> Option<Segment<'_>> {
        let offset = (usize::from(queue) * usize::from(DEPTH) + usize::from(tag)) * self.each;
        self.memory.whole(offset as u64, len).filter(|_| len <= self.each)
    }
}

/// The kernel's table of a queue's requests, by tag.
pub struct Descriptors(Mapping);

impl Descriptors {
    pub fn map(device: &File, queue: u16) -> std::io::Result<Self> {
        let len = |tags: usize| (tags * size_of::<ublksrv_io_desc>()).next_multiple_of(page_size());
        let offset = usize::from(queue) * len(UBLK_MAX_QUEUE_DEPTH);
        Mapping::read_only(device, offset as u64, len(DEPTH.into())).map(Self)
    }

    #[inline]
    pub fn get(&self, tag: u16) -> ublksrv_io_desc {
        let table = self.0.as_ptr().cast::<ublksrv_io_desc>();
        // SAFETY: the entry lies in the mapping, and any bytes are a valid descriptor.
        unsafe { table.add((tag % DEPTH).into()).read_volatile() }
    }
}

/// The kernel ties a queue to the thread that first uses it, so this stays on one thread.
pub struct CommandRing<'a> {
    ring: &'a mut IoUring,
    pub device: &'a File,
    pub queue: u16,
    buffers: &'a TagBuffers,
    /// The tags that will bring no more requests.
    pub aborted: u16,
}

impl<'a> CommandRing<'a> {
    pub fn new(
        ring: &'a mut IoUring,
        device: &'a File,
        queue: u16,
        buffers: &'a TagBuffers,
    ) -> Self {
        Self { ring, device, queue, buffers, aborted: 0 }
    }

    /// Offers every tag to the kernel. They go in one system call, which a kill cannot cut short.
    pub fn fetch_all(&mut self) {
        (0..DEPTH).for_each(|tag| self.push(UBLK_U_IO_FETCH_REQ, tag, 0));
        self.flush();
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

    /// Whether the kernel has left a command in the ring, or has ended one with an error. A waiting
    /// request does not count: newer kernels deliver requests before a recovery has ended.
    pub fn was_refused(&mut self) -> bool {
        let has_unsent = !self.ring.submission().is_empty();
        has_unsent || has_error_completion(self.ring)
    }

    /// The number of tags that have a request, or were aborted.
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

    /// During this call the kernel copies the data of answered reads and of new writes.
    #[inline]
    pub fn flush(&mut self) {
        if self.needs_flush() {
            // Commands that the kernel has no memory for stay in the ring until the next call.
            let _ = self.ring.submit();
        }
    }

    /// Sleeps until a command ends, `wake` is signalled or the time is over.
    pub fn wait(&mut self, wake: &EventFd, timeout: Option<Duration>) {
        if !self.needs_flush() {
            // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
            let ring = unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) };
            let ring = PollFd::from_borrowed_fd(ring, PollFlags::IN);
            poll(&mut [ring, PollFd::new(wake, PollFlags::IN)], timeout);
        }
    }
}

/// Looks at the ring's completions, and leaves them there.
fn has_error_completion(ring: &mut IoUring) -> bool {
    // Only dropping the queue tells the kernel which entries have been taken.
    ManuallyDrop::new(ring.completion()).any(|end| end.result() != UBLK_IO_RES_OK)
}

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
