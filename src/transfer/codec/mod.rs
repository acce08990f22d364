//! Loads a GPU's codec on first use, and proves it against the CPU's before it touches a disk.
//!
//! Compressing replaces a page's only copy, so a codec that a driver has miscompiled would destroy
//! data. Nothing is loaded or allocated until a compressed disk asks for it. Whenever a GPU cannot
//! or should not do the work, the caller is told so, and uses the CPU's code in `device::block`.

mod compress;
mod decompress;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use fastrand::Rng;

use super::{Allocation, Data, OpenDevice, Step};
use crate::device::block::{self, PAGE};
use crate::device::{Codec, Compressed, CopyUnit, Engine, Error, ErrorKind};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;

pub use self::compress::CompressQueue;
pub use self::decompress::{DecompressQueue, StoredBlock};

type Page = [u8; PAGE];
type Loaded = Box<dyn Codec>;

/// How long after a proof that could not run, as on a full card, the next is tried.
const RETRY_NS: u64 = 2_000_000_000;
/// How many kinds of page [`sample_page`] makes.
const KINDS: usize = 16;

impl CompressQueue {
    /// `None` if the CPU has to compress, for now or for good. The first call on a device waits for
    /// the codec's proof. The queue holds up to 16 MiB of pinned host memory.
    pub fn open(device: &Arc<OpenDevice>, engine: Engine) -> Option<Self> {
        let opened = Self::new(device, once_proved(device, engine)?, engine);
        if let Err(error) = &opened {
            warn_throttled!("the CPU compresses for now, since {} cannot: {error}", device.spec);
        }
        opened.ok()
    }
}

/// The codec, if it is to be used right now. The first call starts its proof on another thread.
#[inline]
pub fn without_waiting(device: &Arc<OpenDevice>, engine: Engine) -> Option<&dyn Codec> {
    if device.codec.verdict.get().is_none() && may_have_codec(device, engine) {
        prove_in_background(device);
    }
    device.usable_codec(engine)
}

/// Like [`without_waiting`], but it waits for the proof.
fn once_proved(device: &Arc<OpenDevice>, engine: Engine) -> Option<&dyn Codec> {
    if device.codec.verdict.get().is_none() && may_have_codec(device, engine) {
        prove(device);
    }
    device.usable_codec(engine)
}

fn may_have_codec(device: &OpenDevice, engine: Engine) -> bool {
    // A GPU that cannot be trusted with a kernel that copies is not asked to run a codec.
    let trusted = || device.proof.methods.only_unit() != Some(CopyUnit::CopyEngine);
    device.wants_codec(engine) && device.capabilities.has_codec && trusted()
}

#[cold]
fn prove_in_background(device: &Arc<OpenDevice>) {
    let now = now_ns();
    let due = |next: u64| (now >= next).then_some(now + RETRY_NS);
    let is_running = device.codec.loaded.is_locked();
    if !is_running && device.codec.next_thread.fetch_update(Relaxed, Relaxed, due).is_ok() {
        let device = device.clone();
        // Without a thread the CPU goes on decompressing, and a later call tries again.
        let _ = crate::sys::spawn("proof", move || prove(&device));
    }
}

/// Gives the device's codec its verdict, unless the card has no room for the proof.
fn prove(device: &Arc<OpenDevice>) {
    let mut loaded = device.codec.loaded.lock();
    let not_before = device.codec.not_before.load(Relaxed);
    if device.codec.verdict.get().is_some() || now_ns() < not_before {
        return;
    }
    let spec = &device.spec;
    let verdict = load_and_prove(device, &mut loaded);
    let is_full = |error: &Error| error.kind == ErrorKind::OutOfMemory;
    match &verdict {
        Ok(_) => log::info!("{spec} compresses and decompresses pages itself"),
        Err(why) if why.downcast_ref().is_some_and(is_full) => {
            if not_before == 0 {
                log::warn!("{spec}: the CPU compresses until the GPU has room to do so: {why}");
            }
            return device.codec.not_before.store(now_ns() + RETRY_NS, Relaxed);
        }
        Err(why) => log::warn!("{spec}: the CPU compresses, as the GPU's codec is not used: {why}"),
    }
    let _ = device.codec.verdict.set(verdict.map_err(|why| why.to_string()));
}

fn load_and_prove(device: &Arc<OpenDevice>, loaded: &mut Option<Loaded>) -> Result<Loaded> {
    let codec = match loaded {
        Some(codec) => codec,
        None => loaded.insert(device.call(|driver| driver.open_codec())?),
    };
    let mut pages: Vec<_> = (0..4 * KINDS as u64).map(sample_page).collect();
    let scratch = filled_with(device, &mut pages)?;
    prove_compressing(&scratch, &**codec, &pages, |_, _| ())?;
    prove_decompressing(&scratch, &**codec, &pages)?;
    loaded.take().context("the codec is not loaded")
}

fn filled_with(device: &Arc<OpenDevice>, pages: &mut [Page]) -> Result<Allocation> {
    let allocation = Allocation::allocate_one(device, pages.len() * PAGE)?;
    allocation.write(0, pages.as_flattened_mut())?;
    Ok(allocation)
}

/// A salt that uses all its bits.
fn salt(index: usize) -> u32 {
    (index as u32 + 1).wrapping_mul(0x9e37_79b9)
}

/// Compresses and checks the `pages` that `scratch` holds. Tests look further into each batch.
fn prove_compressing(
    scratch: &Allocation,
    codec: &dyn Codec,
    pages: &[Page],
    mut each_batch: impl FnMut(&mut CompressQueue, &[Page]),
) -> Result<()> {
    let mut queue = CompressQueue::new(&scratch.device, codec, Engine::Kernel)?;
    let jobs: Vec<_> = (0..pages.len()).map(|index| (scratch, index * PAGE, salt(index))).collect();
    for (jobs, pages) in jobs.chunks(queue.capacity()).zip(pages.chunks(queue.capacity())) {
        queue.compress(jobs)?;
        for (index, (&(_, offset, salt), page)) in jobs.iter().zip(pages).enumerate() {
            let (found, mut buffer) = (queue.outcomes[index], [0; PAGE]);
            let expected = block::compress(page, salt, &mut buffer);
            let is_right = match (found, expected) {
                (Compressed::Filled(_), _) | (_, Compressed::Filled(_)) => found == expected,
                // Encoders differ, but none may miss this much.
                (Compressed::Incompressible { .. }, Compressed::Block { len })
                    if len < PAGE / 2 =>
                {
                    false
                }
                (Compressed::Incompressible { check }, _) => check == crc32fast::hash(page) ^ salt,
                (Compressed::Block { len }, _) => {
                    let (block, padding) = queue.padded_block(index).split_at(len);
                    let decodes = block::decompress(block, salt, &mut buffer) && buffer == *page;
                    decodes && padding.iter().all(|&byte| byte == 0)
                }
            };
            if !is_right {
                let what = format!("gave a wrong {found:?}, and on the CPU {expected:?}");
                bail!("it failed its proof: compressing page {} {what}", offset / PAGE);
            }
        }
        each_batch(&mut queue, pages);
    }
    Ok(())
}

/// Each page as the CPU stores it, in a slot of its own whose other bytes are not zeros.
fn stored_by_cpu(pages: &[Page]) -> (Vec<Page>, Vec<StoredBlock>) {
    let store = |(index, page): (usize, &Page)| {
        let (offset, key, mut slot) = (index * PAGE, salt(index), [0xff; PAGE]);
        match block::compress(page, key, &mut slot) {
            Compressed::Block { len } => (slot, StoredBlock { offset, len, key }),
            _ => (*page, StoredBlock { offset, len: PAGE, key: crc32fast::hash(page) }),
        }
    };
    pages.iter().enumerate().map(store).unzip()
}

fn prove_decompressing(scratch: &Allocation, codec: &dyn Codec, pages: &[Page]) -> Result<()> {
    let (mut slots, mut blocks) = stored_by_cpu(pages);
    // One page of each kind is asked for under a wrong key, and must be refused.
    blocks[..KINDS].iter_mut().for_each(|block| block.key ^= 1);
    scratch.write(0, slots.as_flattened_mut())?;
    for (index, found) in decompress_all(scratch, codec, &blocks)?.iter().enumerate() {
        let what = match found {
            Some(_) if index < KINDS => "missed a wrong checksum",
            Some(page) if *page != pages[index] => "gave wrong bytes",
            None if index >= KINDS => "refused an intact block",
            _ => continue,
        };
        bail!("it failed its proof: decompressing page {index} {what}");
    }
    Ok(())
}

/// The page of each block, or `None` if the block is damaged.
fn decompress_all(
    allocation: &Allocation,
    codec: &dyn Codec,
    blocks: &[StoredBlock],
) -> Result<Vec<Option<Page>>> {
    let mut pages = vec![[0; PAGE]; blocks.len()];
    let mut verdicts = Vec::new();
    let mut data = Data::from(pages.as_flattened_mut());
    let mut queue = DecompressQueue::open(&allocation.device, codec, Engine::Kernel)?;
    for &block in blocks {
        // SAFETY: the queue is drained while the allocation is borrowed.
        while unsafe { queue.push(allocation, block, None, &mut data, 0) } == Step::Busy {
            queue.drain(|_, intact| verdicts.push(intact));
        }
    }
    queue.drain(|_, intact| verdicts.push(intact));
    drop(queue);
    allocation.device.health.check()?;
    assert_eq!(verdicts.len(), blocks.len(), "a block lies outside the allocation");
    Ok(pages.into_iter().zip(verdicts).map(|(page, intact)| intact.then_some(page)).collect())
}

/// Successive seeds give pages that take a codec through all its cases.
fn sample_page(seed: u64) -> Page {
    let mut random = Rng::with_seed(seed);
    let mut page = [0; PAGE];
    match seed % KINDS as u64 {
        0 => random.fill(&mut page),
        // One word all over: as it is, and but for one byte.
        kind @ (1 | 2) => {
            let word = if random.bool() { random.u64(..).to_le_bytes() } else { [0; 8] };
            page = std::array::from_fn(|index| word[index % 8]);
            if kind == 2 {
                let odd = [0, PAGE - 1, PAGE - random.usize(1..20), random.usize(..PAGE)];
                page[odd[random.usize(..odd.len())]] ^= 1;
            }
        }
        // Noise that leaves the block close to the longest that is allowed.
        3 => {
            let len = random.usize(3780..3850);
            random.fill(&mut page[..len]);
        }
        // As many short matches as there can be.
        4 => page.fill_with(|| random.u8(..2)),
        5 => {
            let words: [[u8; 4]; 24] = std::array::from_fn(|_| random.u32(..).to_le_bytes());
            page.as_chunks_mut().0.fill_with(|| words[random.usize(..words.len())]);
        }
        kind => patchwork(&mut page, &mut random, 4 << (kind - 6)),
    }
    page
}

/// Noise, runs of one byte and copies from near and far, each up to `longest` bytes.
fn patchwork(page: &mut Page, random: &mut Rng, longest: usize) {
    let mut start = 0;
    while start < PAGE {
        let end = (start + random.usize(1..=longest)).min(PAGE);
        match random.u8(..4) {
            0 => page[start..end].fill(random.u8(..)),
            kind @ (1 | 2) if start > 0 => {
                let farthest = if kind == 1 { start.min(20) } else { start };
                let offset = random.usize(1..=farthest);
                for index in start..end {
                    page[index] = page[index - offset];
                }
            }
            _ => random.fill(&mut page[start..end]),
        }
        start = end;
    }
}
