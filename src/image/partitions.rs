//! Which block size an image's partition table is meant for.
//!
//! A table counts in blocks and does not say how large they are. On a disk with the other size, a
//! guest finds no GPT at all, and looks for an MBR's partitions in the wrong place.

/// How much of an image's start holds both kinds of table, at either block size.
pub const TABLES_LEN: usize = 8192;
const GPT_SIGNATURE: &[u8] = b"EFI PART";
/// The type of the one MBR entry that stands for a GPT.
const PROTECTIVE: u8 = 0xee;

pub enum Table {
    /// Its header is the second block, so there is a header at each size that the table suits.
    Gpt { block_sizes: Vec<u64> },
    /// The first block of its first partition, and the block after its last partition.
    Mbr { start: u64, end: u64 },
}

impl Table {
    /// The table in the first bytes of a disk of `len` bytes, if there is one.
    pub fn find(bytes: &[u8], len: u64) -> Option<Self> {
        if bytes.get(510..512)? != [0x55, 0xaa] {
            return None;
        }
        let entries = || bytes[446..510].chunks(16);
        let has_header = |&size: &u64| {
            bytes.get(size as usize..).is_some_and(|block| block.starts_with(GPT_SIGNATURE))
        };
        let block_sizes: Vec<_> = [512, 4096].into_iter().filter(has_header).collect();
        if !block_sizes.is_empty() && entries().any(|entry| entry[4] == PROTECTIVE) {
            return Some(Self::Gpt { block_sizes });
        }
        // A file system's boot sector ends like an MBR, and has code in the place of the entries.
        if entries().any(|entry| entry[0] & 0x7f != 0) {
            return None;
        }
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &it| sum << 8 | u64::from(it));
        let partitions = || {
            entries()
                .filter(|entry| entry[4] != 0 && entry[4] != PROTECTIVE)
                .map(|entry| (number(&entry[8..12]), number(&entry[12..])))
                .filter(|&(start, count)| start > 0 && count > 0 && start * 512 < len)
        };
        let start = partitions().map(|(start, _)| start).min()?;
        let end = partitions().map(|(start, count)| start + count).max()?;
        Some(Self::Mbr { start, end })
    }
}
