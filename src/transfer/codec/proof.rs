//! Holds a GPU's codec against the CPU's before it touches a disk's data.
//!
//! Packing replaces a page's only copy, so a codec that a driver has miscompiled would destroy data.

use std::sync::Arc;

use super::pack_queue::PackQueue;
use super::shapes;
use super::unpack_queue::{StoredBlock, UnpackQueue};
use crate::device::block::{self, PAGE, Packed};
use crate::device::{Codec, Engine, Error};
use crate::transfer::data::Data;
use crate::transfer::device_queue::Step;
use crate::transfer::extent::Extent;
use crate::transfer::open_device::OpenDevice;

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
    prove_packing(&scratch, codec, &pages)?;
    prove_unpacking(&scratch, codec, &pages)
}

/// A salt that uses all its bits.
pub fn salt(index: usize) -> u32 {
    (index as u32 + 1).wrapping_mul(0x9e37_79b9)
}

fn prove_packing(scratch: &Extent, codec: &dyn Codec, pages: &[[u8; PAGE]]) -> Result<(), Failure> {
    let mut queue = PackQueue::with_codec(&scratch.device, codec, Engine::Kernel)?;
    let jobs: Vec<_> = (0..pages.len()).map(|index| (scratch, index * PAGE, salt(index))).collect();
    for jobs in jobs.chunks(queue.capacity()) {
        queue.pack(jobs)?;
        for (index, &(_, offset, salt)) in jobs.iter().enumerate() {
            if let Err(why) = check_packed(&queue, index, &pages[offset / PAGE], salt) {
                return Err(Failure::WrongBytes(format!("packing page {} {why}", offset / PAGE)));
            }
        }
    }
    Ok(())
}

/// Checks job `index` of the queue's last batch. The error completes a sentence on packing the page.
pub fn check_packed(
    queue: &PackQueue,
    index: usize,
    page: &[u8; PAGE],
    salt: u32,
) -> Result<(), String> {
    let mut scratch = [0; PAGE];
    let found = queue.outcome(index);
    let expected = block::pack(page, salt, &mut scratch);
    let is_right = match (found, expected) {
        (Packed::Filled(_), _) | (_, Packed::Filled(_)) => found == expected,
        // Encoders differ, but none may miss this much.
        (Packed::Raw { .. }, Packed::Block { len }) if len < PAGE / 2 => false,
        (Packed::Raw { check }, _) => check == crc32fast::hash(page) ^ salt,
        (Packed::Block { len }, _) => {
            let (block, padding) = queue.padded_block(index).split_at(len);
            block::unpack(block, salt, &mut scratch)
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

/// Packs `page` on the CPU into `slot`, or copies it there if it makes no block.
pub fn store_by_cpu(page: &[u8; PAGE], index: usize, slot: &mut [u8; PAGE]) -> StoredBlock {
    let offset = index * PAGE;
    if let Packed::Block { len } = block::pack(page, salt(index), slot) {
        return StoredBlock { offset, len, key: salt(index) };
    }
    *slot = *page;
    StoredBlock { offset, len: PAGE, key: crc32fast::hash(page) }
}

fn prove_unpacking(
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
    for (index, found) in unpack_all(scratch, codec, &blocks)?.iter().enumerate() {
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
pub fn unpack_all(
    extent: &Extent,
    codec: &dyn Codec,
    blocks: &[StoredBlock],
) -> Result<Vec<Option<[u8; PAGE]>>, Error> {
    let mut pages = vec![[0; PAGE]; blocks.len()];
    let mut verdicts = Vec::new();
    let mut data = Data::from(pages.as_flattened_mut());
    let mut queue = UnpackQueue::open(&extent.device, codec, Engine::Kernel)?;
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
