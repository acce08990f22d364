//! From a chain of buffers to a checked request (section 5.2.6).

use virtio_bindings::virtio_blk::*;
use vm_memory::VolatileSlice;

use super::offer::{MAX_RANGES, MAX_REQUEST, SECTOR};
use crate::disk::{Disk, Operation};
use crate::store::Range;
use crate::transfer::Data;

/// A descriptor chain as two streams of bytes, whatever its layout was.
#[derive(Default)]
pub struct Chain<'m> {
    pub readable: Data<'m>,
    /// Without its last byte, which is the status.
    pub writable: Data<'m>,
}

/// Why a request is refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    /// A buffer lies outside guest memory.
    Unmapped,
    Malformed(&'static str),
    Unsupported,
    /// The guest's data is not on this disk.
    Refused,
}

impl Defect {
    pub(super) fn status(self) -> u8 {
        (if self == Defect::Unsupported { VIRTIO_BLK_S_UNSUPP } else { VIRTIO_BLK_S_IOERR }) as u8
    }

    /// The status byte counts, except for a refused guest. Its failed writes would otherwise leave
    /// the same trace in its ring as served ones, and could add up to a fingerprint that is not its own.
    pub(super) fn used_len(self) -> u32 {
        if self == Defect::Refused { 0 } else { 1 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    /// Discard and write-zeroes, which are the same here.
    Zero,
    Flush,
    GetId,
}

impl Kind {
    #[inline]
    pub fn operation(self) -> Operation {
        match self {
            Kind::Read => Operation::Read,
            Kind::Write => Operation::Write,
            Kind::Zero => Operation::Zero,
            Kind::Flush | Kind::GetId => Operation::Other,
        }
    }
}

/// Where a request's outcome goes. Completing it uses it up, so nothing completes twice.
pub struct Reply<'m> {
    pub head: u16,
    pub status: VolatileSlice<'m>,
}

fn range(disk: &Disk, sector: u64, len: u64) -> Result<Range, Defect> {
    if !len.is_multiple_of(SECTOR) || len > MAX_REQUEST {
        return Err(Defect::Malformed("its length is not whole sectors, or is over 1 GiB"));
    }
    let inside = |offset: &u64| offset.checked_add(len).is_some_and(|end| end <= disk.store.size());
    let offset = sector.checked_mul(SECTOR).filter(inside);
    Ok(Range {
        offset: offset.ok_or(Defect::Malformed("it lies beyond the end of the disk"))?,
        len,
    })
}

/// Splits the header of a request, or one range of a discard, into its two halves.
fn halves(bytes: [u8; 16]) -> (u64, u64) {
    let whole = u128::from_le_bytes(bytes);
    (whole as u64, (whole >> 64) as u64)
}

/// Reads the header once, checks all of the request, and lists what it touches in `ranges`.
#[inline]
pub fn parse(disk: &Disk, chain: &mut Chain<'_>, ranges: &mut Vec<Range>) -> Result<Kind, Defect> {
    let (code, sector) =
        halves(chain.readable.read().ok_or(Defect::Malformed("its header is short"))?);
    let (code, readable, writable) = (code as u32, chain.readable.len(), chain.writable.len());
    let (kind, len, stray) = match code {
        VIRTIO_BLK_T_IN => (Kind::Read, writable, readable),
        VIRTIO_BLK_T_OUT => (Kind::Write, readable, writable),
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => (Kind::Zero, readable, writable),
        VIRTIO_BLK_T_FLUSH => return Ok(Kind::Flush),
        VIRTIO_BLK_T_GET_ID => return Ok(Kind::GetId),
        _ => return Err(Defect::Unsupported),
    };
    if stray > 0 {
        return Err(Defect::Malformed("its data goes the wrong way"));
    }
    if kind != Kind::Read && disk.settings.read_only {
        return Err(Defect::Malformed("the disk is read-only"));
    }
    if kind != Kind::Zero {
        ranges.push(range(disk, sector, len as u64)?);
        return Ok(kind);
    }
    if len == 0 || !len.is_multiple_of(16) || len / 16 > MAX_RANGES {
        return Err(Defect::Malformed("it does not have 1 to 32 whole ranges"));
    }
    let known_flags =
        if code == VIRTIO_BLK_T_DISCARD { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
    while let Some((sector, rest)) = chain.readable.read().map(halves) {
        let (sectors, flags) = (rest as u32, (rest >> 32) as u32);
        if flags & !known_flags != 0 {
            return Err(Defect::Unsupported);
        }
        ranges.push(range(disk, sector, u64::from(sectors) * SECTOR)?);
    }
    Ok(kind)
}
