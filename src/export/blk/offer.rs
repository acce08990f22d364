//! What the device tells a driver: its features and its configuration space.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::{VIRTIO_F_ANY_LAYOUT, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::disk::Disk;

pub const SECTOR: u64 = 512;
pub const MAX_QUEUES: u16 = 64;
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;
/// With a header and a status, this fills QEMU's default ring, whose size we learn too late.
const SEG_MAX: u32 = 126;
/// Windows ignores `seg_max` without it. SeaBIOS and libblkio multiply the two in 31 bits.
const SIZE_MAX: u32 = 4 << 20;
/// The most bytes in a request, and in one range of a discard.
pub const MAX_REQUEST: u64 = 1 << 30;
pub const MAX_RANGES: usize = 32;

pub fn features(disk: &Disk) -> u64 {
    let always = [
        VIRTIO_F_VERSION_1,
        // Legacy Windows drivers ask for it, and a chain is a stream of bytes here anyway.
        VIRTIO_F_ANY_LAYOUT,
        VIRTIO_RING_F_EVENT_IDX,
        VIRTIO_RING_F_INDIRECT_DESC,
        VIRTIO_BLK_F_SIZE_MAX,
        VIRTIO_BLK_F_SEG_MAX,
        VIRTIO_BLK_F_BLK_SIZE,
        VIRTIO_BLK_F_FLUSH,
        // With FLUSH alone, a guest assumes a write cache, and sends flushes that do nothing.
        VIRTIO_BLK_F_CONFIG_WCE,
        VIRTIO_BLK_F_TOPOLOGY,
        VIRTIO_BLK_F_MQ,
    ];
    let by_mode: &[u32] = if disk.settings.read_only {
        &[VIRTIO_BLK_F_RO]
    } else {
        &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]
    };
    always.iter().chain(by_mode).fold(0, |features, bit| features | 1 << bit)
}

/// `len` bytes of the configuration space. What lies past its end reads as zeros.
pub fn config_space(disk: &Disk, offset: usize, len: usize) -> Vec<u8> {
    let blocks_a_page = 4096 / disk.settings.block_size;
    let max_sectors = ((MAX_REQUEST / SECTOR) as u32).to_le_bytes();
    let max_ranges = (MAX_RANGES as u32).to_le_bytes();
    let fields: [&[u8]; 16] = [
        &(disk.store.size() / SECTOR).to_le_bytes(),
        &SIZE_MAX.to_le_bytes(),
        &SEG_MAX.to_le_bytes(),
        &[0; 4], // geometry
        &disk.settings.block_size.to_le_bytes(),
        &[blocks_a_page.ilog2() as u8, 0], // physical_block_exp, alignment_offset
        &(blocks_a_page as u16).to_le_bytes(), // min_io_size
        &[0; 4],                           // opt_io_size
        &[0; 2],                           // writeback: off
        &(disk.queues.len() as u16).to_le_bytes(),
        &max_sectors, // discard
        &max_ranges,
        &(4096 / SECTOR as u32).to_le_bytes(), // discard_sector_alignment
        &max_sectors,                          // write zeroes
        &max_ranges,
        &[disk.store.is_thin().into()], // write_zeroes_may_unmap
    ];
    fields.concat().into_iter().chain(std::iter::repeat(0)).skip(offset).take(len).collect()
}
