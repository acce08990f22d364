//! The virtio-blk device (virtio 1.2, section 5.2): what it offers, and how it serves requests.
//!
//! [`Queue::start`] checks a descriptor chain and starts its request. [`Queue::complete`] writes
//! the statuses of those that have ended.

use std::sync::atomic::Ordering::Relaxed;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::{VIRTIO_F_ANY_LAYOUT, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::{Bytes, VolatileSlice};

use crate::disk::Operation::{self, Other, Read, Write, Zero};
use crate::disk::{Attachment, Disk, Requests};
use crate::store::{Io, Range};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data};

pub const SECTOR: u64 = 512;
pub const MAX_QUEUES: u16 = 64;
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;
/// With a header and a status, this fills QEMU's default ring, whose size we learn too late.
const SEG_MAX: u32 = 126;
/// Windows ignores `seg_max` without `size_max`. SeaBIOS and libblkio multiply the two in 31 bits.
const SIZE_MAX: u32 = 4 << 20;
/// The most bytes in a request, and in one range of a discard.
pub const MAX_REQUEST: u64 = 1 << 30;
const MAX_RANGES: usize = 32;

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
        VIRTIO_BLK_F_TOPOLOGY,
        VIRTIO_BLK_F_MQ,
    ];
    let zeroing = [VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES];
    let by_mode: &[u32] = if disk.settings.read_only { &[VIRTIO_BLK_F_RO] } else { &zeroing };
    // With FLUSH alone a guest assumes a write cache, which only a backing file has.
    let no_write_cache = (!disk.store.is_backed()).then_some(&VIRTIO_BLK_F_CONFIG_WCE);
    always.iter().chain(by_mode).chain(no_write_cache).fold(0, |features, bit| features | 1 << bit)
}

/// `len` bytes of the configuration space. What lies past its end reads as zeros.
pub fn config_space(disk: &Disk, offset: usize, len: usize) -> Vec<u8> {
    let blocks_per_page = 4096 / disk.settings.block_size;
    let max_sectors = ((MAX_REQUEST / SECTOR) as u32).to_le_bytes();
    let max_ranges = (MAX_RANGES as u32).to_le_bytes();
    let fields: [&[u8]; 16] = [
        &(disk.store.size() / SECTOR).to_le_bytes(),
        &SIZE_MAX.to_le_bytes(),
        &SEG_MAX.to_le_bytes(),
        &[0; 4], // geometry
        &disk.settings.block_size.to_le_bytes(),
        &[blocks_per_page.ilog2() as u8, 0], // physical_block_exp, alignment_offset
        &(blocks_per_page as u16).to_le_bytes(), // min_io_size
        &[0; 4],                             // opt_io_size
        &[disk.store.is_backed().into(), 0], // writeback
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

/// A descriptor chain as two streams of bytes, whatever its layout was.
#[derive(Default)]
pub struct Chain<'m> {
    pub readable: Data<'m>,
    /// Without its last byte, which is the status.
    pub writable: Data<'m>,
}

/// Why a request fails without reaching the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    /// A buffer lies outside guest memory.
    Unmapped,
    Malformed(&'static str),
    Unsupported,
    /// The guest's data is not on this disk.
    Refused,
}

/// What completes a request. Completing it consumes this, so nothing completes twice.
pub struct GuestReply<'m> {
    head: u16,
    status: VolatileSlice<'m>,
    /// The bytes that the request writes to its buffers, if it succeeds.
    data_len: u32,
    error: u8,
    /// The length in the used ring, if it fails.
    error_len: u32,
}

/// One virtqueue's requests.
pub struct Queue<'m> {
    disk: &'m Disk,
    pub requests: Requests<'m, GuestReply<'m>>,
    /// The newest request's buffers. Fill it only while `requests` has room.
    pub chain: Chain<'m>,
    newest_is_read: bool,
}

impl<'m> Queue<'m> {
    pub fn new(attachment: &'m Attachment, index: usize, io: Io<'m>) -> Self {
        let requests = Requests::new(attachment, index, io, 0);
        Self { disk: &attachment.disk, requests, chain: Chain::default(), newest_is_read: false }
    }

    /// Starts the request in `chain`, or refuses it if the chain has a `defect`.
    #[inline(always)]
    pub fn start(
        &mut self,
        batch: &mut Batch,
        head: u16,
        status: VolatileSlice<'m>,
        defect: Option<Defect>,
        now: u64,
    ) {
        let error = VIRTIO_BLK_S_IOERR as u8;
        let reply = GuestReply { head, status, data_len: 0, error, error_len: 1 };
        if let Some(defect) = defect {
            return self.refuse(reply, defect, now);
        }
        let (operation, data_len) = match self.parse() {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return self.requests.flush(reply, now),
            Err(defect) => return self.refuse(reply, defect, now),
        };
        self.newest_is_read = operation == Read;
        let Chain { readable, writable } = &mut self.chain;
        let data = if self.newest_is_read { writable } else { readable };
        let reply = GuestReply { data_len: data_len as u32, ..reply };
        self.requests.start(batch, reply, operation, data, now);
    }

    /// Reads the header once, checks all of the request (section 5.2.6), and lists the ranges that
    /// it touches. Returns its operation, and how many bytes of data the guest gets back, or `None`
    /// for a flush.
    #[inline(always)]
    fn parse(&mut self) -> Result<Option<(Operation, usize)>, Defect> {
        let Self { disk, chain, requests, .. } = self;
        let header = chain.readable.read().ok_or(Defect::Malformed("its header is short"))?;
        let (code, sector) = halves(header);
        let (code, readable, writable) = (code as u32, chain.readable.len(), chain.writable.len());
        let (operation, len, stray) = match code {
            VIRTIO_BLK_T_IN => (Read, writable, readable),
            VIRTIO_BLK_T_OUT => (Write, readable, writable),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => (Zero, readable, writable),
            VIRTIO_BLK_T_FLUSH => return Ok(None),
            VIRTIO_BLK_T_GET_ID => return Ok(Some((Other, self.write_serial()))),
            _ => return Err(Defect::Unsupported),
        };
        if stray > 0 {
            return Err(Defect::Malformed("its data goes the wrong way"));
        }
        if operation != Read && disk.settings.read_only {
            return Err(Defect::Malformed("the disk is read-only"));
        }
        if operation != Zero {
            requests.ranges.push(range(disk, sector, len as u64)?);
            return Ok(Some((operation, writable)));
        }
        if len == 0 || !len.is_multiple_of(16) || len / 16 > MAX_RANGES {
            return Err(Defect::Malformed("it does not have 1 to 32 whole ranges"));
        }
        let known =
            if code == VIRTIO_BLK_T_DISCARD { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
        while let Some((sector, rest)) = chain.readable.read().map(halves) {
            let (sectors, flags) = (rest as u32, (rest >> 32) as u32);
            if flags & !known != 0 {
                return Err(Defect::Unsupported);
            }
            requests.ranges.push(range(disk, sector, u64::from(sectors) * SECTOR)?);
        }
        Ok(Some((operation, 0)))
    }

    /// Returns how much of the serial number fitted.
    fn write_serial(&mut self) -> usize {
        let mut serial = self.disk.settings.serial.clone().into_bytes();
        serial.resize(SERIAL_LEN, 0);
        self.chain.writable.write(&serial)
    }

    #[cold]
    fn refuse(&mut self, mut reply: GuestReply<'m>, defect: Defect, now: u64) {
        match defect {
            Defect::Malformed(why) => warn_throttled!("a request is refused: {why}"),
            // It is not logged, since drivers probe for what is supported.
            Defect::Unsupported => reply.error = VIRTIO_BLK_S_UNSUPP as u8,
            // With the status byte counted, a refused guest's failed writes would look like served
            // ones in its used ring, and could add up to a fingerprint that is not its own.
            Defect::Refused => reply.error_len = 0,
            // The session logs this, with the remedy.
            Defect::Unmapped => {}
        }
        self.requests.refuse(reply, now);
    }

    /// Starts what is left of the newest request. True if anything was started.
    #[inline]
    pub fn resume(&mut self, batch: &mut Batch) -> bool {
        let Chain { readable, writable } = &mut self.chain;
        self.requests.resume(batch, if self.newest_is_read { writable } else { readable })
    }

    /// Writes the status of the oldest requests that have ended, and passes on each one's head
    /// and the bytes written to its buffers. True if there were any.
    #[inline]
    pub fn complete(&mut self, mut add_used: impl FnMut(u16, u32)) -> bool {
        self.requests.complete(|reply, outcome| {
            let (status, len) = if outcome.succeeded {
                (VIRTIO_BLK_S_OK as u8, reply.data_len + 1)
            } else {
                (reply.error, reply.error_len)
            };
            let _ = reply.status.store(status, 0, Relaxed);
            add_used(reply.head, len);
        })
    }
}

#[inline(always)]
fn range(disk: &Disk, sector: u64, len: u64) -> Result<Range, Defect> {
    if !len.is_multiple_of(SECTOR) || len > MAX_REQUEST {
        return Err(Defect::Malformed("its length is not whole sectors, or is over 1 GiB"));
    }
    range_within(disk, sector, len).ok_or(Defect::Malformed("it lies beyond the end of the disk"))
}

/// The `len` bytes from `sector`, if they all lie within the disk.
#[inline(always)]
pub fn range_within(disk: &Disk, sector: u64, len: u64) -> Option<Range> {
    let offset = sector.checked_mul(SECTOR)?;
    (offset.checked_add(len)? <= disk.store.size()).then_some(Range { offset, len })
}

/// Splits the header of a request, or one range of a discard, into its two halves.
fn halves(bytes: [u8; 16]) -> (u64, u64) {
    let whole = u128::from_le_bytes(bytes);
    (whole as u64, (whole >> 64) as u64)
}
