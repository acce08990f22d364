//! Reading the data of a raw image for either kind of volume, at a cost that follows that data.

use anyhow::Result;

use crate::image::{Image, is_zero};

/// Holes start and end on multiples of this.
const SHORTEST_READ: usize = 4096;
const LONGEST_READ: usize = 2 << 20;

/// Gives `write` the parts of `image` that are not all zeros, with their offsets, for a disk of
/// `size` bytes. A part is whole blocks of 4 KiB, unless it ends with the disk.
pub fn for_each_part(
    mut image: Image,
    size: u64,
    mut write: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    image.check_fits(size)?;
    let mut buffer = vec![0; LONGEST_READ];
    let mut len = SHORTEST_READ;
    let mut done = 0;
    while let Some(offset) = image.next_data(done) {
        if offset >= size {
            image.check_ends_at(size)?;
            break;
        }
        // Reads start short after a hole and then double, so they cover at most twice the data.
        len = if offset > done { SHORTEST_READ } else { LONGEST_READ.min(2 * len) };
        let part = &mut buffer[..(size - offset).min(len as u64) as usize];
        let present = image.read(offset, part)?;
        part[present..].fill(0);
        if !is_zero(part) {
            write(offset, part)?;
        }
        if present < part.len() {
            break;
        }
        done = offset + part.len() as u64;
    }
    image.check_unchanged()
}
