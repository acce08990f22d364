//! The part of Linux's `ublk_cmd.h` that the daemon uses, under the kernel's own names.
//!
//! The crates that have it generate it at build time, which would make every user install libclang.

#![allow(non_camel_case_types)]

use rustix::ioctl::opcode::{read, read_write};

const GROUP: u8 = b'u';

pub const UBLK_U_CMD_GET_DEV_INFO: u32 = read::<ublksrv_ctrl_cmd>(GROUP, 0x02);
pub const UBLK_U_CMD_ADD_DEV: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x04);
/// Makes the block device. Every queue must have all of its commands waiting.
pub const UBLK_U_CMD_START_DEV: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x06);
/// Waits for the requests in flight, fails all others, removes the block device and aborts the
/// queues' commands.
pub const UBLK_U_CMD_STOP_DEV: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x07);
pub const UBLK_U_CMD_SET_PARAMS: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x08);
/// Frees the queues for new threads. It fails with `EBUSY` until the kernel has done with the old.
pub const UBLK_U_CMD_START_USER_RECOVERY: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x10);
/// Lets requests flow again. Every queue must have all of its commands waiting.
pub const UBLK_U_CMD_END_USER_RECOVERY: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x11);
pub const UBLK_U_CMD_GET_FEATURES: u32 = read::<ublksrv_ctrl_cmd>(GROUP, 0x13);
/// Deletes a device that is stopped. Its number is free once its last user has closed it.
pub const UBLK_U_CMD_DEL_DEV_ASYNC: u32 = read::<ublksrv_ctrl_cmd>(GROUP, 0x14);
pub const UBLK_U_CMD_UPDATE_SIZE: u32 = read_write::<ublksrv_ctrl_cmd>(GROUP, 0x15);
pub const UBLK_U_IO_FETCH_REQ: u32 = read_write::<ublksrv_io_cmd>(GROUP, 0x20);
pub const UBLK_U_IO_COMMIT_AND_FETCH_REQ: u32 = read_write::<ublksrv_io_cmd>(GROUP, 0x21);

pub const UBLK_MAX_QUEUE_DEPTH: usize = 4096;
pub const UBLK_IO_RES_OK: i32 = 0;

pub const UBLK_F_USER_RECOVERY: u64 = 1 << 3;
pub const UBLK_F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const UBLK_F_UPDATE_SIZE: u64 = 1 << 10;

pub const UBLK_S_DEV_DEAD: u16 = 0;
pub const UBLK_S_DEV_LIVE: u16 = 1;

pub const UBLK_IO_OP_READ: u32 = 0;
pub const UBLK_IO_OP_WRITE: u32 = 1;
pub const UBLK_IO_OP_FLUSH: u32 = 2;
pub const UBLK_IO_OP_DISCARD: u32 = 3;
pub const UBLK_IO_OP_WRITE_ZEROES: u32 = 5;

pub const UBLK_ATTR_READ_ONLY: u32 = 1 << 0;
pub const UBLK_PARAM_TYPE_BASIC: u32 = 1 << 0;
pub const UBLK_PARAM_TYPE_DISCARD: u32 = 1 << 1;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublksrv_ctrl_cmd {
    pub dev_id: u32,
    pub queue_id: u16,
    pub len: u16,
    pub addr: u64,
    pub data: [u64; 1],
    pub reserved: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublksrv_ctrl_dev_info {
    pub nr_hw_queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_buf_bytes: u32,
    pub dev_id: u32,
    pub ublksrv_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    pub ublksrv_flags: u64,
    pub owner_uid: u32,
    pub owner_gid: u32,
    pub reserved: [u64; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublksrv_io_desc {
    pub op_flags: u32,
    pub nr_sectors: u32,
    pub start_sector: u64,
    pub addr: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ublksrv_io_cmd {
    pub q_id: u16,
    pub tag: u16,
    pub result: i32,
    pub addr: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublk_param_basic {
    pub attrs: u32,
    pub logical_bs_shift: u8,
    pub physical_bs_shift: u8,
    pub io_opt_shift: u8,
    pub io_min_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub dev_sectors: u64,
    pub virt_boundary_mask: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublk_param_discard {
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved0: u16,
}

/// The kernel's has more members after these. It reads only `len` bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ublk_params {
    pub len: u32,
    pub types: u32,
    pub basic: ublk_param_basic,
    pub discard: ublk_param_discard,
    /// Makes the padding part of the value, since the kernel copies it.
    pub pad: u32,
}

const _: () = assert!(size_of::<ublksrv_ctrl_cmd>() == 32);
const _: () = assert!(size_of::<ublksrv_ctrl_dev_info>() == 64);
const _: () = assert!(size_of::<ublksrv_io_desc>() == 24);
const _: () = assert!(size_of::<ublksrv_io_cmd>() == 16);
const _: () = assert!(size_of::<ublk_params>() == 64);
