//! The format in which a cold page is stored. Only the CPU reads and writes it.
//!
//! A block is a standard zstd frame, whose magic number is replaced by the same checksum that an
//! LZ4 block starts with.

use std::cell::RefCell;

use zstd::bulk::{Compressor, Decompressor};

use crate::device::block::{MAX_BLOCK, PAGE};

/// Higher levels gain little on so short an input.
const LEVEL: i32 = 1;
const MAGIC: [u8; 4] = zstd::zstd_safe::MAGICNUMBER.to_le_bytes();

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = new_compressor().ok().into();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

fn new_compressor() -> std::io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(LEVEL)?;
    // Fewer, longer matches take less time to encode, and cost 1% of the ratio.
    compressor.set_parameter(zstd::zstd_safe::CParameter::MinMatch(6))?;
    Ok(compressor)
}

fn checksum(page: &[u8; PAGE], salt: u32) -> [u8; 4] {
    (crc32fast::hash(page) ^ salt).to_le_bytes()
}

/// The length of the block, or `None` if the page does not shrink. Zeros follow the block.
pub fn compress(page: &[u8; PAGE], salt: u32, block: &mut [u8; PAGE]) -> Option<usize> {
    let len = COMPRESSOR
        .with_borrow_mut(|it| it.as_mut()?.compress_to_buffer(page, &mut block[..]).ok())?;
    block[..MAGIC.len()].copy_from_slice(&checksum(page, salt));
    block[len..].fill(0);
    (len <= MAX_BLOCK).then_some(len)
}

/// Restores a page, and says whether it is intact. It spoils `block`.
pub fn decompress(block: &mut [u8], salt: u32, page: &mut [u8; PAGE]) -> bool {
    let Some(start) = block.first_chunk_mut() else { return false };
    let check = std::mem::replace(start, MAGIC);
    let len = DECOMPRESSOR.with_borrow_mut(|it| it.decompress_to_buffer(block, &mut page[..]));
    matches!(len, Ok(PAGE)) && checksum(page, salt) == check
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_decompresses_only_whole_and_under_its_own_salt() {
        let mut rng = fastrand::Rng::with_seed(1);
        let text = std::array::from_fn(|_| rng.lowercase() as u8);
        let (mut block, mut page) = ([0xff; PAGE], [0; PAGE]);
        let len = compress(&text, 7, &mut block).unwrap();
        assert!(decompress(&mut { block }[..len], 7, &mut page) && page == text);
        assert!(!decompress(&mut { block }[..len], 8, &mut page));
        assert!((0..len).all(|shorter| !decompress(&mut { block }[..shorter], 7, &mut page)));
        for at in 0..len {
            let mut damaged = block;
            damaged[at] ^= rng.u8(1..);
            assert!(!decompress(&mut damaged[..len], 7, &mut page) || page == text);
        }
        rng.fill(&mut page);
        assert_eq!(compress(&page, 7, &mut block), None);
    }
}
