//! The threads that turn landed pages into blocks.
//!
//! A GPU compresses a batch into host memory, and ordinary jobs then store each block in a slot of its
//! size. Where there is no GPU to do it, or only a few pages, the CPU compresses them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Changes;
use super::copier::copy_blocks;
use super::entry::{Entry, PageNumber};
use super::slot::{Class, Slot};
use super::store::Store;
use crate::device::Op;
use crate::device::block::{self, Compressed, PAGE};
use crate::store::linear::Origins;
use crate::transfer::{CompressQueue, Extent, OpenDevice, Reader};

/// While one waits for the GPU, the others do their bookkeeping.
pub const COMPRESSORS: usize = 4;
const GPU_BATCH: usize = 4096;
/// Slots are freed only between batches, so one takes no more than a few milliseconds.
const CPU_BATCH: usize = 256;
/// The CPU compresses fewer pages than this before the GPU has started.
const WORTH_A_LAUNCH: usize = 32;
/// A GPU's buffers are freed, and the GPU is let go, when it has not been used for this long.
/// Freeing them holds up the GPU's other work, but `park` waits for the GPU to be let go.
const KEEP_GPU: Duration = Duration::from_secs(3);
const LOOK_AT_GPUS: Duration = Duration::from_millis(500);
const FOR_EVER: Duration = Duration::from_secs(3600);
/// The pause before pages are tried again whose new slots were in a piece that is being moved.
const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Landed {
    page: PageNumber,
    slot: Slot,
}

/// What has become of a batch. A page that is in none of these was overwritten, or is lost.
#[derive(Default)]
struct Outcome {
    changes: Changes,
    again: Vec<PageNumber>,
    stuck: Vec<PageNumber>,
}

struct Gpu {
    queue: CompressQueue,
    last_used: Instant,
}

pub fn run(store: &Store) {
    let mut gpus: Vec<Gpu> = Vec::new();
    loop {
        gpus.retain(|gpu| gpu.last_used.elapsed() < KEEP_GPU && gpu.queue.is_usable());
        let most = if gpus.is_empty() { CPU_BATCH } else { GPU_BATCH };
        let patience = if gpus.is_empty() { FOR_EVER } else { LOOK_AT_GPUS };
        let Some(pages) = store.backlog.next_batch(most, patience) else { return };
        let working = store.work_in_background();
        let mut outcome = Outcome::default();
        if !pages.is_empty() {
            compress_batch(store, &mut gpus, &pages, &mut outcome);
            store.backlog.hand_in(&mut outcome.changes);
        }
        let must_wait = !outcome.again.is_empty();
        store.backlog.end_batch(pages.len(), outcome.again, outcome.stuck);
        for slots in store.backlog.take_cooled(&store.grace) {
            store.space.free(&slots);
        }
        drop(working);
        if must_wait {
            std::thread::sleep(RETRY);
        }
    }
}

fn compress_batch(store: &Store, gpus: &mut Vec<Gpu>, pages: &[PageNumber], outcome: &mut Outcome) {
    // Without this, a page could be overwritten twice and land in the same slot again, and its old
    // contents would pass for the new.
    let _no_slot_is_reused = store.grace.reader();
    let mut landed = Vec::with_capacity(pages.len());
    for page in store.table.looking_ahead(pages, |&page| page).copied() {
        if let Entry::Landed(slot) = store.table.get(page) {
            landed.push(Landed { page, slot });
        }
    }
    for pages in compress_on_gpus(store, gpus, landed, outcome).chunks(CPU_BATCH) {
        compress_on_cpu(store, pages, outcome);
    }
}

/// Returns the pages that no GPU has taken.
fn compress_on_gpus(
    store: &Store,
    gpus: &mut Vec<Gpu>,
    landed: Vec<Landed>,
    outcome: &mut Outcome,
) -> Vec<Landed> {
    let heap = &store.space.heap;
    // A checksum must not come to vouch for what a reset has left in the place of a landed page.
    let origins = heap.origins(landed.iter().map(|it| it.slot.address));
    let reader = heap.reader();
    let mut by_device: Vec<(&Arc<OpenDevice>, Vec<Landed>, Vec<_>)> = Vec::new();
    for it in landed {
        let Some(extent) = heap.extent(&reader, it.slot.address) else { continue };
        let known = by_device.iter().position(|(device, ..)| Arc::ptr_eq(device, &extent.device));
        let (_, pages, sources) = match known {
            Some(position) => &mut by_device[position],
            None => by_device.push_mut((&extent.device, Vec::new(), Vec::new())),
        };
        pages.push(it);
        sources.push((extent, it.slot.address.offset(), it.page));
    }
    let mut left = Vec::new();
    for (device, pages, sources) in by_device {
        if pages.len() >= WORTH_A_LAUNCH
            && let Some(queue) = queue_on(store, gpus, device)
        {
            let most = queue.capacity();
            for (pages, sources) in pages.chunks(most).zip(sources.chunks(most)) {
                compress_on_gpu(store, (&reader, &origins), queue, (pages, sources), outcome);
            }
        } else {
            left.extend(pages);
        }
    }
    left
}

fn queue_on<'a>(
    store: &Store,
    gpus: &'a mut Vec<Gpu>,
    device: &Arc<OpenDevice>,
) -> Option<&'a mut CompressQueue> {
    let gpu = match gpus.iter().position(|gpu| Arc::ptr_eq(gpu.queue.device(), device)) {
        Some(position) => &mut gpus[position],
        None => {
            let queue = CompressQueue::open(device, store.engine)?;
            gpus.push_mut(Gpu { queue, last_used: Instant::now() })
        }
    };
    gpu.last_used = Instant::now();
    gpu.queue.is_usable().then_some(&mut gpu.queue)
}

fn compress_on_gpu(
    store: &Store,
    (reader, origins): (&Reader, &Origins),
    queue: &mut CompressQueue,
    (pages, sources): (&[Landed], &[(&Extent, usize, u32)]),
    outcome: &mut Outcome,
) {
    let heap = &store.space.heap;
    if queue.compress(sources).is_err() || heap.vouch_for(origins, store.engine).is_err() {
        outcome.again.extend(pages.iter().map(|it| it.page));
        return;
    }
    let compressed: Vec<_> = (0..pages.len()).map(|index| queue.outcome(index)).collect();
    enter(store, pages, &compressed, outcome, |blocks| {
        let mut writes = Vec::with_capacity(blocks.len());
        let mut stored = Vec::with_capacity(blocks.len());
        for &(index, slot) in blocks {
            let is_admitted = heap.admits_write(reader, slot.range(slot.class.len()));
            let extent = heap.extent(reader, slot.address).filter(|_| is_admitted);
            writes.extend(extent.map(|extent| (index, extent, slot.address.offset())));
            stored.push(extent.is_some());
        }
        if queue.store(&writes).is_err() {
            stored.fill(false);
        }
        stored
    });
}

fn compress_on_cpu(store: &Store, pages: &[Landed], outcome: &mut Outcome) {
    let heap = &store.space.heap;
    let origins = heap.origins(pages.iter().map(|it| it.slot.address));
    let mut buffers = vec![[0; PAGE]; pages.len()];
    let reads = pages.iter().zip(&mut buffers).map(|(it, buffer)| (it.slot, PAGE, buffer));
    let arrived = copy_blocks(store, Op::Read, reads);
    let mut readable = Vec::new();
    let mut compressed = Vec::new();
    let mut blocks = vec![[0; PAGE]; pages.len()];
    for ((it, buffer), _) in pages.iter().zip(&buffers).zip(arrived).filter(|(_, good)| *good) {
        compressed.push(block::compress(buffer, it.page, &mut blocks[readable.len()]));
        readable.push(*it);
    }
    if heap.vouch_for(&origins, store.engine).is_err() {
        // The pages of the devices that are still good get another try.
        outcome.again.extend(readable.iter().map(|it| it.page));
        return;
    }
    enter(store, &readable, &compressed, outcome, |places| {
        let mut places = places.iter().peekable();
        let writes = blocks.iter_mut().enumerate().filter_map(|(index, block)| {
            let &(_, slot) = places.next_if(|(wanted, _)| *wanted == index)?;
            Some((slot, slot.class.len(), block))
        });
        copy_blocks(store, Op::Write, writes)
    });
}

/// Finds slots for the blocks, and changes the entries of the pages that were not overwritten.
/// `store_blocks` gets each block's index and slot, in order, and says which ones it has written.
fn enter(
    store: &Store,
    pages: &[Landed],
    compressed: &[Compressed],
    outcome: &mut Outcome,
    store_blocks: impl FnOnce(&[(usize, Slot)]) -> Vec<bool>,
) {
    let table = &store.table;
    let mut indexes = Vec::with_capacity(pages.len());
    let mut classes = Vec::with_capacity(pages.len());
    for (index, (it, &compressed)) in
        table.looking_ahead(pages, |it| it.page).zip(compressed).enumerate()
    {
        let old = Entry::Landed(it.slot);
        let new = Entry::of(compressed, it.slot);
        let replaced = match compressed {
            Compressed::Filled(word) => table.replace_with_filled(it.page, old, word),
            Compressed::Raw { .. } => table.replace(it.page, old, new),
            Compressed::Block { len } => {
                indexes.push(index);
                classes.push(Class::holding(len));
                false
            }
        };
        if replaced {
            outcome.changes.note(it.page, old, new);
        }
    }
    let mut blocks = Vec::with_capacity(indexes.len());
    for (index, slot) in indexes.into_iter().zip(store.space.take_each(&classes)) {
        match slot {
            Some(slot) => blocks.push((index, slot)),
            None => outcome.stuck.push(pages[index].page),
        }
    }
    let mut unused = Vec::new();
    let stored = store_blocks(&blocks);
    if stored.contains(&false) {
        store.space.notice_losses();
    }
    let blocks = table.looking_ahead(&blocks, |&(index, _)| pages[index].page);
    for (&(index, slot), is_stored) in blocks.zip(stored) {
        let page = pages[index].page;
        let old = Entry::Landed(pages[index].slot);
        let new = Entry::of(compressed[index], slot);
        if is_stored && table.replace(page, old, new) {
            outcome.changes.note(page, old, new);
        } else {
            unused.push(slot);
        }
        if !is_stored {
            outcome.again.push(page);
        }
    }
    store.space.free(&unused);
}
