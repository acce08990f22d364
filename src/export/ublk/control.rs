//! The driver's control commands.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::Result;
use io_uring::squeue::Entry128;
use io_uring::{IoUring, opcode, types};
use parking_lot::Mutex;

use super::abi::*;
use super::rings;

pub type Info = ublksrv_ctrl_dev_info;

/// Stands for no device, or for whichever is free.
const ANY: u32 = u32::MAX;

pub struct Control {
    file: File,
    ring: Mutex<IoUring<Entry128>>,
}

fn for_device(id: u32) -> ublksrv_ctrl_cmd {
    ublksrv_ctrl_cmd { dev_id: id, queue_id: u16::MAX, ..Default::default() }
}

impl Control {
    pub fn new(file: &File) -> Result<Self> {
        Ok(Self { file: file.try_clone()?, ring: Mutex::new(rings::for_control()?) })
    }

    /// # Safety
    /// Memory that `header` points to suits the command.
    unsafe fn send(&self, code: u32, header: ublksrv_ctrl_cmd) -> io::Result<()> {
        let ring = &mut *self.ring.lock();
        let mut bytes = [0; 80];
        // SAFETY: the header is shorter than the bytes, and has no padding.
        unsafe { bytes.as_mut_ptr().cast::<ublksrv_ctrl_cmd>().write_unaligned(header) };
        let command = opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), code).cmd(bytes);
        // SAFETY: the command is waited for, whatever happens meanwhile.
        unsafe { ring.submission().push(&command.build()) }.map_err(io::Error::other)?;
        loop {
            // It fails only for the moment, as for a signal, and is then tried again.
            let _ = ring.submit_and_wait(1);
            if let Some(end) = ring.completion().next() {
                return match end.result() {
                    0.. => Ok(()),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
        }
    }

    fn tell(&self, code: u32, id: u32, value: u64) -> io::Result<()> {
        // SAFETY: the header points to no memory.
        unsafe { self.send(code, ublksrv_ctrl_cmd { data: [value], ..for_device(id) }) }
    }

    /// Sends a command that reads or fills one of the driver's structures.
    fn exchange<T: Copy>(&self, code: u32, id: u32, mut structure: T) -> io::Result<T> {
        let addr = &raw mut structure as u64;
        let header = ublksrv_ctrl_cmd { addr, len: size_of::<T>() as u16, ..for_device(id) };
        // SAFETY: the driver keeps within `len`, and its structures are plain integers.
        unsafe { self.send(code, header) }?;
        Ok(structure)
    }

    pub fn features(&self) -> io::Result<u64> {
        self.exchange(UBLK_U_CMD_GET_FEATURES, ANY, 0)
    }

    /// Makes a device that has no block device yet, and returns what the driver made of `wanted`.
    pub fn add(&self, wanted: Info) -> io::Result<Info> {
        self.exchange(UBLK_U_CMD_ADD_DEV, ANY, Info { dev_id: ANY, ..wanted })
    }

    /// `None` if there is no such device.
    pub fn info(&self, id: u32) -> io::Result<Option<Info>> {
        match self.exchange(UBLK_U_CMD_GET_DEV_INFO, id, Info::default()) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub fn describe(&self, id: u32, parameters: ublk_params) -> io::Result<()> {
        let len = size_of::<ublk_params>() as u32;
        self.exchange(UBLK_U_CMD_SET_PARAMS, id, ublk_params { len, ..parameters }).map(drop)
    }

    /// Makes the block device. Every queue must have all of its commands waiting.
    pub fn start(&self, id: u32) -> io::Result<()> {
        self.tell(UBLK_U_CMD_START_DEV, id, std::process::id().into())
    }

    /// Frees the queues for new threads. It fails with `EBUSY` until the kernel has done with the old.
    pub fn begin_recovery(&self, id: u32) -> io::Result<()> {
        self.tell(UBLK_U_CMD_START_USER_RECOVERY, id, 0)
    }

    /// Lets requests flow again. Every queue must have all of its commands waiting.
    pub fn end_recovery(&self, id: u32) -> io::Result<()> {
        self.tell(UBLK_U_CMD_END_USER_RECOVERY, id, std::process::id().into())
    }

    pub fn set_sectors(&self, id: u32, sectors: u64) -> io::Result<()> {
        self.tell(UBLK_U_CMD_UPDATE_SIZE, id, sectors)
    }

    /// Waits for the requests in flight, fails all others, removes the block device and aborts the
    /// queues' commands.
    pub fn stop(&self, id: u32) -> io::Result<()> {
        self.tell(UBLK_U_CMD_STOP_DEV, id, 0)
    }

    /// Deletes a device that is stopped. Its number is free once its last user has closed it.
    pub fn delete(&self, id: u32) -> io::Result<()> {
        self.tell(UBLK_U_CMD_DEL_DEV_ASYNC, id, 0)
    }
}
