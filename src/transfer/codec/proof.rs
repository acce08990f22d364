//! Holds a GPU's codec against the CPU's before it touches a disk's data.
//!
//! Compressing replaces a page's only copy, so a codec that a driver has miscompiled would destroy data.

use std::sync::Arc;

use super::compress_queue::CompressQueue;
use super::decompress_queue::{DecompressQueue, StoredBlock};
use super::shapes;
use crate::device::block::{self, Compressed, PAGE};
use crate::device::{Codec, Engine, Error};
use crate::transfer::data::Data;
use crate::transfer::extent::Extent;
use crate::transfer::open_device::OpenDevice;
use crate::transfer::transfer_queue::Step;

const PAGES: usize = 4 * shapes::KINDS as usize;

#[derive(Debug)]
pub enum Failure {
    Device(Error),
    WrongBytes(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}

pub fn prove(device: &Arc<OpenDevice>, codec: &dyn Codec) -> Result<(), Failure> {
    let scratch = Extent::allocate(device, &[PAGES * PAGE])?.remove(0);
    let mut pages: Vec<_> = (0..PAGES as u64).map(shapes::page).collect();
    scratch.write(0, pages.as_flattened_mut())?;
    prove_compressing(&scratch, codec, &pages)?;
    prove_decompressing(&scratch, codec, &pages)
}

/// A salt that uses all its bits.
pub fn salt(index: usize) -> u32 {
    (index as u32 + 1).wrapping_mul(0x9e37_79b9)
}

fn prove_compressing(
    scratch: &Extent,
    codec: &dyn Codec,
    pages: &[[u8; PAGE]],
) -> Result<(), Failure> {
    let mut queue = CompressQueue::with_codec(&scratch.device, codec, Engine::Kernel)?;
    let jobs: Vec<_> = (0..pages.len()).map(|index| (scratch, index * PAGE, salt(index))).collect();
    for jobs in jobs.chunks(queue.capacity()) {
        queue.compress(jobs)?;
        for (index, &(_, offset, salt)) in jobs.iter().enumerate() {
            if let Err(why) = check_compressed(&queue, index, &pages[offset / PAGE], salt) {
                return Err(Failure::WrongBytes(format!("packing page {} {why}", offset / PAGE)));
            }
        }
    }
    Ok(())
}

/// Checks job `index` of the queue's last batch. The error completes a sentence on compressing the page.
pub fn check_compressed(
    queue: &CompressQueue,
    index: usize,
    page: &[u8; PAGE],
    salt: u32,
) -> Result<(), String> {
    let mut scratch = [0; PAGE];
    let found = queue.outcome(index);
    let expected = block::compress(page, salt, &mut scratch);
    let is_right = match (found, expected) {
        (Compressed::Filled(_), _) | (_, Compressed::Filled(_)) => found == expected,
        // Encoders differ, but none may miss this much.
        (Compressed::Raw { .. }, Compressed::Block { len }) if len < PAGE / 2 => false,
        (Compressed::Raw { check }, _) => check == crc32fast::hash(page) ^ salt,
        (Compressed::Block { len }, _) => {
            let (block, padding) = queue.padded_block(index).split_at(len);
            block::decompress(block, salt, &mut scratch)
                && scratch == *page
                && padding.iter().all(|&byte| byte == 0)
        }
    };
    if is_right {
        Ok(())
    } else {
        Err(format!("gave a wrong {found:?}, and on the CPU {expected:?}"))
    }
}

/// Compresses `page` on the CPU into `slot`, or copies it there if it makes no block.
pub fn store_by_cpu(page: &[u8; PAGE], index: usize, slot: &mut [u8; PAGE]) -> StoredBlock {
    let offset = index * PAGE;
    if let Compressed::Block { len } = block::compress(page, salt(index), slot) {
        return StoredBlock { offset, len, key: salt(index) };
    }
    *slot = *page;
    StoredBlock { offset, len: PAGE, key: crc32fast::hash(page) }
}

fn prove_decompressing(
    scratch: &Extent,
    codec: &dyn Codec,
    pages: &[[u8; PAGE]],
) -> Result<(), Failure> {
    let mut slots = vec![[0xff; PAGE]; pages.len()];
    let mut blocks: Vec<_> = (pages.iter().zip(&mut slots).enumerate())
        .map(|(index, (page, slot))| store_by_cpu(page, index, slot))
        .collect();
    // One page of each kind is asked for under a wrong key, and must be refused.
    let refused = shapes::KINDS as usize;
    for block in &mut blocks[..refused] {
        block.key ^= 1;
    }
    scratch.write(0, slots.as_flattened_mut())?;
    for (index, found) in decompress_all(scratch, codec, &blocks)?.iter().enumerate() {
        let what = match found {
            Some(_) if index < refused => "missed a wrong checksum",
            Some(page) if *page != pages[index] => "gave wrong bytes",
            None if index >= refused => "refused an intact block",
            _ => continue,
        };
        return Err(Failure::WrongBytes(format!("unpacking page {index} {what}")));
    }
    Ok(())
}

/// The page of each block, or `None` if it is damaged.
pub fn decompress_all(
    extent: &Extent,
    codec: &dyn Codec,
    blocks: &[StoredBlock],
) -> Result<Vec<Option<[u8; PAGE]>>, Error> {
    let mut pages = vec![[0; PAGE]; blocks.len()];
    let mut verdicts = Vec::new();
    let mut data = Data::from(pages.as_flattened_mut());
    let mut queue = DecompressQueue::open(&extent.device, codec, Engine::Kernel)?;
    for &block in blocks {
        assert!(block.lies_in(extent));
        // SAFETY: the block lies in the extent, and the queue is drained while that is borrowed.
        while unsafe { queue.push((extent.place, block), None, &mut data, 0) } == Step::Busy {
            queue.drain(|_, intact| verdicts.push(intact));
        }
    }
    queue.drain(|_, intact| verdicts.push(intact));
    drop(queue);
    if let Some(error) = extent.device.failure() {
        return Err(error.clone());
    }
    Ok(pages.into_iter().zip(verdicts).map(|(page, intact)| intact.then_some(page)).collect())
}
