//! The one format in which a compressed page is stored, and the CPU's code for it.
//!
//! A block is a checksum of four bytes, little-endian, followed by a standard LZ4 block. The
//! checksum is the page's CRC-32 XORed with a *salt*, the page's number on the disk, so that an
//! intact block of another page does not pass for this one. Every GPU codec writes and reads the
//! same format, and is tested against the code here.

use std::cell::RefCell;

use lz4_flex::block::{CompressTable, compress_into_with_table, get_maximum_output_size};

use super::Compressed;

/// The unit of compression.
pub const PAGE: usize = 4096;
/// The longest block. A page that would need more saves too little to be worth decompressing.
pub const MAX_BLOCK: usize = 3840;
const CHECKSUM: usize = size_of::<u32>();

thread_local! {
    /// The encoder's table and output. It insists on room for its worst case, which exceeds a page.
    static WORKSPACE: RefCell<(CompressTable, Vec<u8>)> =
        RefCell::new((CompressTable::small(), vec![0; get_maximum_output_size(PAGE)]));
}

/// Compresses `page`. `block` is written only if the result is a [`Compressed::Block`].
pub fn compress(page: &[u8; PAGE], salt: u32, block: &mut [u8; PAGE]) -> Compressed {
    if page[8..] == page[..PAGE - 8] {
        let (words, _) = page.as_chunks();
        return Compressed::Filled(u64::from_le_bytes(words[0]));
    }
    let check = crc32fast::hash(page) ^ salt;
    WORKSPACE.with_borrow_mut(|(table, output)| {
        match compress_into_with_table(page, output, table) {
            Ok(encoded) if CHECKSUM + encoded <= MAX_BLOCK => {
                let len = CHECKSUM + encoded;
                block[..CHECKSUM].copy_from_slice(&check.to_le_bytes());
                block[CHECKSUM..len].copy_from_slice(&output[..encoded]);
                block[len..len.next_multiple_of(super::ALIGNMENT)].fill(0);
                Compressed::Block { len }
            }
            _ => Compressed::Incompressible { check },
        }
    })
}

/// Restores a page, and says whether it is intact. If not, `page` may hold anything.
///
/// If `stored` is a whole page long it is a raw page, and `key` is the CRC-32 that it must have.
/// Otherwise it is a block of its exact length, and `key` is the salt.
pub fn decompress(stored: &[u8], key: u32, page: &mut [u8; PAGE]) -> bool {
    if stored.len() == PAGE {
        page.copy_from_slice(stored);
        return crc32fast::hash(page) == key;
    }
    let Some((check, encoded)) = stored.split_first_chunk::<CHECKSUM>() else { return false };
    matches!(lz4_flex::block::decompress_into(encoded, page), Ok(PAGE))
        && crc32fast::hash(page) ^ key == u32::from_le_bytes(*check)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text() -> [u8; PAGE] {
        std::array::from_fn(|index| b"the quick brown fox "[index % 20] + (index / 700) as u8)
    }

    #[test]
    fn a_block_decompresses_only_whole_and_under_its_own_salt() {
        let (mut block, mut page) = ([0xff; PAGE], [0; PAGE]);
        let Compressed::Block { len } = compress(&text(), 7, &mut block) else {
            panic!("text shrinks")
        };
        assert_eq!(block[..4], (crc32fast::hash(&text()) ^ 7).to_le_bytes());
        assert!(block[len..len.next_multiple_of(16)].iter().all(|&byte| byte == 0));
        assert!(decompress(&block[..len], 7, &mut page) && page == text());
        assert!(!decompress(&block[..len], 8, &mut page));
        assert!((0..len).all(|shorter| !decompress(&block[..shorter], 7, &mut page)));
    }

    #[test]
    fn filled_pages_and_noise_make_no_block() {
        let (mut block, mut page) = ([0; PAGE], [0; PAGE]);
        let filled = std::array::from_fn(|index| index as u8 % 8);
        assert_eq!(compress(&filled, 1, &mut block), Compressed::Filled(0x0706_0504_0302_0100));

        let mut noise = [0; PAGE];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let Compressed::Incompressible { check } = compress(&noise, 9, &mut block) else {
            panic!("noise shrank")
        };
        assert!(decompress(&noise, check ^ 9, &mut page) && page == noise);
        noise[100] ^= 1;
        assert!(!decompress(&noise, check ^ 9, &mut page));
    }
}
