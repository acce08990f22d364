//! The threads that compress written pages into blocks, and free retired slots.
//!
//! A GPU compresses a batch into host memory, and ordinary jobs then store each block in a slot of
//! its size. Where there is no GPU to do it, or only a few pages, the CPU compresses them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::backlog::Changes;
use super::entry::{Entry, PageNumber, SizeClass, Slot};
use super::shared::Shared;
use crate::device::block::{self, PAGE};
use crate::device::{Compressed, Op};
use crate::transfer::{Allocation, CompressQueue, OpenDevice, Reader};

/// While one waits for the GPU, the others do their bookkeeping.
pub const COMPRESSORS: usize = 4;
const GPU_BATCH: usize = 4096;
/// Slots are freed only between batches, so a batch takes no more than a few milliseconds.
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

/// A page that awaits compression, and its slot.
type Waiting = (PageNumber, Slot);

/// The GPUs that this thread has used lately, each with the time of that.
type Gpus = Vec<(CompressQueue, Instant)>;

/// What becomes of a batch. A page that ends up in none of its lists was overwritten, or is lost.
struct PageBatch<'a> {
    shared: &'a Shared,
    changes: Changes,
    again: Vec<PageNumber>,
    stuck: Vec<PageNumber>,
}

/// In a store that does not compress, every batch is empty, and this only frees slots.
pub fn run(shared: &Shared) {
    let mut gpus = Gpus::new();
    loop {
        gpus.retain(|(queue, last_used)| last_used.elapsed() < KEEP_GPU && queue.is_usable());
        let (most, timeout) =
            if gpus.is_empty() { (CPU_BATCH, FOR_EVER) } else { (GPU_BATCH, LOOK_AT_GPUS) };
        let Some(pages) = shared.backlog.next_batch(most, timeout) else { return };
        let working = shared.work_in_background();
        let mut batch =
            PageBatch { shared, changes: Changes::default(), again: vec![], stuck: vec![] };
        if !pages.is_empty() {
            batch.compress(&mut gpus, &pages);
            shared.backlog.submit(&mut batch.changes);
        }
        let must_wait = !batch.again.is_empty();
        shared.backlog.end_batch(pages.len(), batch.again, batch.stuck);
        shared.free_expired_slots();
        drop(working);
        if must_wait {
            std::thread::sleep(RETRY);
        }
    }
}

fn queue_on<'a>(
    shared: &Shared,
    gpus: &'a mut Gpus,
    device: &Arc<OpenDevice>,
) -> Option<&'a mut CompressQueue> {
    let (queue, last_used) = match gpus.iter().position(|it| Arc::ptr_eq(&it.0.device, device)) {
        Some(position) => &mut gpus[position],
        None => gpus.push_mut((CompressQueue::open(device, shared.engine)?, Instant::now())),
    };
    *last_used = Instant::now();
    queue.is_usable().then_some(queue)
}

impl PageBatch<'_> {
    fn compress(&mut self, gpus: &mut Gpus, pages: &[PageNumber]) {
        let table = &self.shared.table;
        // Without this reader, a page could be overwritten twice and get the same slot again, and
        // its old contents would pass for the new.
        let _no_slot_is_reused = self.shared.grace.reader();
        let mut waiting = Vec::with_capacity(pages.len());
        for &page in table.looking_ahead(pages, |&page| page) {
            if let Entry::Uncompressed(slot) = table.get(page) {
                table.age(page).inspect(|age| age.note_write());
                waiting.push((page, slot));
            }
        }
        for pages in self.compress_on_gpus(gpus, waiting).chunks(CPU_BATCH) {
            self.compress_on_cpu(pages);
        }
    }

    /// Returns the pages that no GPU has taken.
    fn compress_on_gpus(&mut self, gpus: &mut Gpus, waiting: Vec<Waiting>) -> Vec<Waiting> {
        let (shared, pieces) = (self.shared, self.shared.pieces());
        // A checksum must not be taken of what a reset has left in the place of a page.
        let origins = pieces.origins(waiting.iter().map(|(_, slot)| slot.address.piece()));
        let reader = pieces.grace.reader();
        let mut by_device: Vec<Vec<(Waiting, &Allocation)>> = Vec::new();
        for page in waiting {
            let Some(allocation) = pieces.allocation(&reader, page.1.address) else { continue };
            match by_device.iter_mut().find(|it| Arc::ptr_eq(&it[0].1.device, &allocation.device)) {
                Some(pages) => pages.push((page, allocation)),
                None => by_device.push(vec![(page, allocation)]),
            }
        }
        let mut left = Vec::new();
        for here in by_device {
            let device = (here.len() >= WORTH_A_LAUNCH).then(|| &here[0].1.device);
            let Some(queue) = device.and_then(|device| queue_on(shared, gpus, device)) else {
                left.extend(here.iter().map(|it| it.0));
                continue;
            };
            for chunk in here.chunks(queue.capacity()) {
                let pages = chunk.iter().map(|it| it.0).collect_vec();
                let sources =
                    chunk.iter().map(|&((page, slot), it)| (it, slot.address.offset(), page));
                if queue.compress(&sources.collect_vec()).is_ok()
                    && pieces.verify(&origins, shared.engine).is_ok()
                {
                    self.store_from_gpu(queue, &reader, &pages);
                } else {
                    self.again.extend(pages.iter().map(|it| it.0));
                }
            }
        }
        left
    }

    /// Stores the blocks that `queue` has just made of `pages`.
    fn store_from_gpu(&mut self, queue: &mut CompressQueue, reader: &Reader, pages: &[Waiting]) {
        let pieces = self.shared.pieces();
        let compressed = queue.outcomes[..pages.len()].to_vec();
        self.enter(pages, &compressed, |blocks| {
            let mut writes = Vec::with_capacity(blocks.len());
            let mut stored = Vec::with_capacity(blocks.len());
            for &(index, slot) in blocks {
                let is_admitted = pieces.admits_write(reader, slot.range(slot.class.len()));
                let allocation = pieces.allocation(reader, slot.address).filter(|_| is_admitted);
                writes.extend(allocation.map(|it| (index, it, slot.address.offset())));
                stored.push(allocation.is_some());
            }
            if queue.store(&writes).is_err() {
                stored.fill(false);
            }
            stored
        });
    }

    fn compress_on_cpu(&mut self, pages: &[Waiting]) {
        let shared = self.shared;
        let origins = shared.pieces().origins(pages.iter().map(|(_, slot)| slot.address.piece()));
        let mut buffers = vec![[0; PAGE]; pages.len()];
        let reads = pages.iter().zip(&mut buffers).map(|(&(_, slot), buffer)| (slot, PAGE, buffer));
        let arrived = shared.copy_blocks(Op::Read, reads);
        let mut readable = Vec::new();
        let mut compressed = Vec::new();
        let mut blocks = vec![[0; PAGE]; pages.len()];
        for ((page, buffer), _) in pages.iter().zip(&buffers).zip(arrived).filter(|it| it.1) {
            compressed.push(block::compress(buffer, page.0, &mut blocks[readable.len()]));
            readable.push(*page);
        }
        if shared.pieces().verify(&origins, shared.engine).is_err() {
            // The pages of the devices that are still good get another try.
            return self.again.extend(readable.iter().map(|it| it.0));
        }
        self.enter(&readable, &compressed, |places| {
            let mut places = places.iter().peekable();
            let writes = blocks.iter_mut().enumerate().filter_map(|(index, block)| {
                let &(_, slot) = places.next_if(|(wanted, _)| *wanted == index)?;
                Some((slot, slot.class.len(), block))
            });
            shared.copy_blocks(Op::Write, writes)
        });
    }

    /// Finds slots for the blocks, and changes the entries of the pages that were not overwritten.
    /// `store_blocks` gets each block's index and slot, in order, and says which it has written.
    fn enter(
        &mut self,
        pages: &[Waiting],
        compressed: &[Compressed],
        store_blocks: impl FnOnce(&[(usize, Slot)]) -> Vec<bool>,
    ) {
        let Shared { table, space, .. } = self.shared;
        let mut indexes = Vec::with_capacity(pages.len());
        let mut classes = Vec::with_capacity(pages.len());
        for (index, &(page, slot)) in table.looking_ahead(pages, |it| it.0).enumerate() {
            let (old, new) = (Entry::Uncompressed(slot), Entry::of(compressed[index], slot));
            match compressed[index] {
                Compressed::Filled(word) => _ = self.changes.set_filled(table, page, old, word),
                Compressed::Incompressible { .. } => {
                    _ = self.changes.replace(table, page, old, new)
                }
                Compressed::Block { len } => {
                    indexes.push(index);
                    classes.push(SizeClass::holding(len));
                }
            }
        }
        let mut blocks = Vec::with_capacity(indexes.len());
        for (index, slot) in indexes.into_iter().zip(space.take_each(&classes)) {
            match slot {
                Some(slot) => blocks.push((index, slot)),
                None => self.stuck.push(pages[index].0),
            }
        }
        let stored = store_blocks(&blocks);
        if stored.contains(&false) {
            space.notice_losses();
        }
        let mut unused = Vec::new();
        let blocks = table.looking_ahead(&blocks, |&(index, _)| pages[index].0);
        for (&(index, slot), is_stored) in blocks.zip(stored) {
            let (page, old_slot) = pages[index];
            let (old, new) = (Entry::Uncompressed(old_slot), Entry::of(compressed[index], slot));
            if !is_stored || !self.changes.replace(table, page, old, new) {
                unused.push(slot);
                self.again.extend((!is_stored).then_some(page));
            }
        }
        space.free(&unused);
    }
}
