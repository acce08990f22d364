//! A pin that holds on to its pages after a hole is punched, as a GPU's does. An io_uring
//! registered buffer is the one such pin that Linux offers without a device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use parking_lot::Mutex;
use rustix::mm::{self, Advice};

use crate::device::{Job, Op, Pin, Place};

pub struct SimPin {
    ring: Mutex<IoUring>,
    /// io_uring copies only to and from files.
    bounce: File,
    host: u64,
    len: usize,
    /// The thread of `keep_faulting_in`, which ends when the sender is dropped.
    refaulter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl SimPin {
    /// # Safety
    /// The range is mapped.
    pub unsafe fn new(host: *mut u8, len: usize) -> io::Result<Self> {
        let ring = IoUring::new(1)?;
        let range = libc::iovec { iov_base: host.cast(), iov_len: len };
        // SAFETY: as the caller promises.
        unsafe { ring.submitter().register_buffers(&[range]) }?;
        let bounce = rustix::fs::memfd_create("bounce", rustix::fs::MemfdFlags::CLOEXEC)?.into();
        Ok(Self { ring: Mutex::new(ring), bounce, host: host as u64, len, refaulter: None })
    }

    /// Plays a driver that follows the page tables, as KFD does, and so refills punched holes.
    pub fn keep_faulting_in(&mut self) -> io::Result<()> {
        let (host, len) = (self.host, self.len);
        let (stop, stopped) = channel();
        let thread = crate::sys::spawn("sim-refault", move || {
            while stopped.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: the range is mapped until the pin is dropped, which waits for this
                // thread. The advice leaves the contents alone.
                let _ = unsafe { mm::madvise(host as *mut _, len, Advice::LinuxPopulateWrite) };
            }
        })?;
        self.refaulter = Some((stop, thread));
        Ok(())
    }

    /// # Safety
    /// `job` reads or writes between this pin and live simulated memory.
    pub unsafe fn run(&self, job: &Job) -> io::Result<()> {
        let mut ring = self.ring.lock();
        let (file, host, len) =
            (types::Fd(self.bounce.as_raw_fd()), job.host.address as *mut u8, job.len as u32);
        // SAFETY: as the caller promises.
        let disk = unsafe { std::slice::from_raw_parts_mut(job.disk.address as *mut u8, job.len) };
        let entry = if job.op == Op::Read {
            self.bounce.write_all_at(disk, 0)?;
            opcode::ReadFixed::new(file, host, len, 0).build()
        } else {
            opcode::WriteFixed::new(file, host, len, 0).build()
        };
        // SAFETY: the entry completes before this returns.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
        while ring.completion().is_empty() {
            let _ = ring.submit_and_wait(1);
        }
        if ring.completion().next().map(|done| done.result()) != Some(len as i32) {
            return Err(io::Error::other("a short copy through a pin"));
        }
        if job.op == Op::Write { self.bounce.read_exact_at(disk, 0) } else { Ok(()) }
    }
}

impl Drop for SimPin {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.refaulter.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Pin for SimPin {
    fn place(&self) -> Place {
        Place { handle: &raw const *self as u64, address: self.host }
    }
}
