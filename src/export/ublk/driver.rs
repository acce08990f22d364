//! A process's access to the ublk driver, which all of its disks share.
//!
//! seccomp does not see an io_uring's operations. So every ring is made, and restricted to passing
//! commands to a driver, before the filter is installed. The filter then lets no other be made.

use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use io_uring::register::Restriction;
use io_uring::squeue::{Entry128, EntryMarker};
use io_uring::{Builder, IoUring, opcode, types};
use itertools::Itertools;
use parking_lot::Mutex;

use super::abi::*;
use super::lease::Lease;
use super::nodes;
use crate::text::quote::shown;
use crate::text::throttled_log::warn_throttled;

pub type UblkInfo = ublksrv_ctrl_dev_info;

/// The number of tags in a queue.
pub const DEPTH: u16 = 128;
/// Stands for no device, or for whichever is free.
pub const ANY: u32 = u32::MAX;
/// The most queues that a daemon's disks have together. Each queue needs an io_uring.
const QUEUE_RINGS: usize = 64;
/// A recovery that was cut short uses rings up. With these, every disk can try once more.
const RECOVERY_RINGS: usize = QUEUE_RINGS;
const RECOVERY: u64 = UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE;
/// Earlier kernels cannot delete an open device without waiting, and no feature bit says so.
const OLDEST_KERNEL: (u32, u32) = (6, 12);

pub struct Driver {
    pub lease: Lease,
    /// For control commands.
    ring: Mutex<IoUring<Entry128>>,
    /// The rings that no queue is using. No command is waiting in them.
    pub spare_rings: Mutex<Vec<IoUring>>,
    /// The `UBLK_F_*` features that every new device asks for.
    pub flags: u64,
    /// The host may swap to the disks, so a request must need no memory.
    pub locks_memory: bool,
}

impl Driver {
    /// Enough to delete devices, but not to serve one.
    fn without_queues(lease: Lease) -> Result<Self> {
        let ring = Mutex::new(restricted_ring(&mut IoUring::builder(), 4)?);
        Ok(Self { lease, ring, spare_rings: Mutex::default(), flags: 0, locks_memory: false })
    }

    /// Call this before the seccomp filter is installed.
    pub fn open(lease: Lease, locks_memory: bool) -> Result<Self> {
        let driver = Self::without_queues(lease)?;
        let features = driver.exchange(UBLK_U_CMD_GET_FEATURES, ANY, 0u64).unwrap_or(0);
        ensure!(
            features & RECOVERY == RECOVERY && kernel().is_none_or(|it| it >= OLDEST_KERNEL),
            "this kernel's ublk driver is too old for host disks: install Linux 6.12 or later"
        );
        let rings = (0..QUEUE_RINGS + RECOVERY_RINGS).map(|_| queue_ring());
        let flags = RECOVERY | features & UBLK_F_UPDATE_SIZE;
        Ok(Self { spare_rings: Mutex::new(rings.try_collect()?), flags, locks_memory, ..driver })
    }

    /// Whether a new disk may have this many queues.
    pub fn check_room(&self, count: usize) -> Result<()> {
        let spare = self.spare_rings.lock().len().saturating_sub(RECOVERY_RINGS);
        ensure!(
            count <= spare,
            "{count} queues are needed, and only {spare} of the daemon's {QUEUE_RINGS} are left: \
             give a smaller --num-queues, or start another daemon"
        );
        Ok(())
    }

    pub fn take_rings(&self, count: u16) -> Result<Vec<IoUring>> {
        let mut rings = self.spare_rings.lock();
        let rest = rings.len().checked_sub(count.into());
        let rest = rest.context("failed tries have used up this process's rings: run `restart`")?;
        Ok(rings.split_off(rest))
    }

    /// # Safety
    /// Memory that `header` points to suits the command.
    unsafe fn send(&self, code: u32, header: ublksrv_ctrl_cmd) -> io::Result<()> {
        let header = ublksrv_ctrl_cmd { queue_id: u16::MAX, ..header };
        let ring = &mut *self.ring.lock();
        let mut bytes = [0; 80];
        // SAFETY: the header is shorter than the bytes, and has no padding.
        unsafe { bytes.as_mut_ptr().cast::<ublksrv_ctrl_cmd>().write_unaligned(header) };
        let fd = types::Fd(self.lease.file.as_raw_fd());
        let command = opcode::UringCmd80::new(fd, code).cmd(bytes);
        // SAFETY: the command is waited for, whatever happens meanwhile.
        unsafe { ring.submission().push(&command.build()) }.map_err(io::Error::other)?;
        loop {
            // Any failure is transient, as for a signal, and the loop tries again.
            let _ = ring.submit_and_wait(1);
            match ring.completion().next().map(|end| end.result()) {
                Some(0..) => return Ok(()),
                Some(error) => return Err(io::Error::from_raw_os_error(-error)),
                None => {}
            }
        }
    }

    /// Sends a command that takes at most a number.
    pub fn tell(&self, code: u32, dev_id: u32, value: u64) -> io::Result<()> {
        // SAFETY: the header points to no memory.
        unsafe { self.send(code, ublksrv_ctrl_cmd { dev_id, data: [value], ..Default::default() }) }
    }

    /// Sends a command that reads or fills one of the driver's structures.
    pub fn exchange<T: Copy>(&self, code: u32, dev_id: u32, mut structure: T) -> io::Result<T> {
        let (addr, len) = (&raw mut structure as u64, size_of::<T>() as u16);
        // SAFETY: the driver keeps within `len`, and its structures are plain integers.
        unsafe { self.send(code, ublksrv_ctrl_cmd { dev_id, addr, len, ..Default::default() }) }?;
        Ok(structure)
    }

    /// `None` if there is no such device.
    pub fn info(&self, id: u32) -> io::Result<Option<UblkInfo>> {
        match self.exchange(UBLK_U_CMD_GET_DEV_INFO, id, UblkInfo::default()) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Deletes a device that has no queue running, and fails the I/O that waits for it.
    pub fn delete(&self, id: u32) -> io::Result<()> {
        nodes::remove_links(id);
        let stopped = self.tell(UBLK_U_CMD_STOP_DEV, id, 0);
        match stopped.and_then(|()| self.tell(UBLK_U_CMD_DEL_DEV_ASYNC, id, 0)) {
            // Another process has deleted the device first.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            outcome => outcome,
        }
    }

    /// Deletes the devices of daemons that are gone, and those of this one that are not `in_use`.
    pub fn delete_strays(&self, in_use: &[PathBuf]) -> Result<()> {
        for id in nodes::all_devices() {
            let node = nodes::block_node(id);
            // Another user's device may not even let itself be looked at.
            let Ok(Some(info)) = self.info(id) else { continue };
            if !in_use.contains(&node) && self.lease.may_delete(info.ublksrv_flags)? {
                let node = shown(&node);
                log::warn!("{node} was left by a process that was killed, and is deleted");
                self.delete(id).with_context(|| format!("cannot delete {node}"))?;
            }
        }
        Ok(())
    }
}

/// Deletes the devices of daemons that are gone.
pub fn sweep() -> Result<()> {
    if nodes::all_devices().is_empty() {
        return Ok(());
    }
    Driver::without_queues(Lease::take()?)?.delete_strays(&[])
}

/// Sweeps until this process is ended. The kernel sends no event when a device's server dies.
pub fn keep_sweeping() -> Result<()> {
    let driver = Driver::without_queues(Lease::take()?)?;
    loop {
        driver.delete_strays(&[]).unwrap_or_else(|error| warn_throttled!("{error:#}"));
        std::thread::sleep(Duration::from_secs(2));
    }
}

fn kernel() -> Option<(u32, u32)> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn queue_ring() -> Result<IoUring> {
    // A new request then sets a flag in the ring, and does not interrupt a thread that is busy.
    restricted_ring(IoUring::builder().setup_coop_taskrun().setup_taskrun_flag(), DEPTH.into())
}

fn restricted_ring<S: EntryMarker>(builder: &mut Builder<S>, entries: u32) -> Result<IoUring<S>> {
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

#[test]
fn a_ring_refuses_every_operation_but_a_command() {
    let mut ring = queue_ring().unwrap();
    let mut result_of = |entry| {
        // SAFETY: none of the entries points to memory.
        unsafe { ring.submission().push(&entry) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        -ring.completion().next().unwrap().result()
    };
    let socket = opcode::Socket::new(libc::AF_INET, libc::SOCK_STREAM, 0);
    assert_eq!(result_of(socket.build()), libc::EACCES);
    assert_eq!(result_of(opcode::Nop::new().build()), libc::EACCES);
    let command = opcode::UringCmd16::new(types::Fd(-1), 0);
    assert_eq!(result_of(command.build()), libc::EBADF);
}
