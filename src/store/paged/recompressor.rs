//! The thread that recompresses cold pages with zstd, which is slower than LZ4 and saves more.
//!
//! Like a compressor, it writes a new slot and then changes the entry, unless the page has been
//! overwritten. The compactor returns the memory that this frees, and recompresses pages itself
//! when a write finds no room. A page goes back to LZ4 only when it is written.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use itertools::{Itertools, izip};

use super::backlog::Changes;
use super::compaction::Compaction;
use super::entry::{Entry, PageNumber, SizeClass, Slot};
use super::shared::Shared;
use super::space::COMPACTION_SLABS;
use super::table::{Leaf, PageTable};
use super::zstd_block;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::pieces::Area;

pub const DEFAULT_AFTER: Duration = Duration::from_secs(60);
/// About 5 ms of work, during which the pages' slots cannot be reused.
const BATCH: usize = 256;
/// The thread rests for this many times as long as it has worked. With the compactor's part, that
/// keeps within a quarter of a core.
const REST: f64 = 3.6;
/// The time between sweeps of a disk that is nearly full.
const HURRIED: Duration = Duration::from_secs(2);
/// How long a write looks for pages that shrink, among those that do not, before it fails.
const LONGEST_SEARCH: Duration = Duration::from_secs(2);
/// This many pages are recompressed for a write that finds no room, so that later writes find some.
const FOR_ONE_WRITE: usize = 8 * BATCH;
/// Choosing pages for that takes a pass over the table. This many passes choose all of them.
const PASSES: usize = 64;

/// A page that zstd has made smaller, and that is still in its old slot.
struct Block {
    page: PageNumber,
    old: Entry,
    old_slot: Slot,
    bytes: [u8; PAGE],
    len: usize,
}

/// Recompresses the pages that lie unread for about `after`.
pub fn run(shared: &Shared, after: Duration) {
    // A page is taken between one and two sweeps after its last use.
    let period = after * 3 / 4;
    let (mut last_sweep, mut seen_activity, mut has_candidates) = (Instant::now(), 0, true);
    while shared.sleep(period.min(HURRIED)) {
        let activity = shared.backlog.activity();
        let is_due = || last_sweep.elapsed() >= period || shared.space.is_nearly_full();
        if (has_candidates || activity != seen_activity) && is_due() {
            (last_sweep, seen_activity) = (Instant::now(), activity);
            has_candidates = sweep(shared);
        }
    }
}

/// The pages of a leaf that zstd may shrink.
fn candidates(table: &PageTable, leaf: Leaf) -> impl Iterator<Item = PageNumber> {
    let entries = table.entries_of(leaf).filter(|(_, entry)| can_shrink(*entry));
    entries.map(|(page, _)| page).filter(|&page| table.age(page).is_some_and(|it| !it.was_tried()))
}

fn can_shrink(entry: Entry) -> bool {
    matches!(entry, Entry::Compressed { is_zstd: false, .. } | Entry::Incompressible { .. })
}

/// Recompresses the cold pages, and flags the others as idle. False if it finds no candidate.
fn sweep(shared: &Shared) -> bool {
    let table = &shared.table;
    let (mut cold, mut has_candidates) = (Vec::new(), false);
    let mut leaves = table.leaves().peekable();
    while let Some(leaf) = leaves.next() {
        {
            // A wipe may not clear the table while it is read.
            let _working = shared.work_in_background();
            let found = candidates(table, leaf).inspect(|_| has_candidates = true);
            cold.extend(found.filter(|&page| table.age(page).is_some_and(|it| it.set_idle())));
        }
        if cold.len() < BATCH && leaves.peek().is_some() {
            continue;
        }
        for pages in std::mem::take(&mut cold).chunks(BATCH) {
            let began = Instant::now();
            let working = shared.work_in_background();
            // On a full disk the compactor needs every slot, and recompresses what it must.
            let goes_on = !shared.is_full.load(SeqCst) && recompress_cold(shared, pages);
            drop(working);
            if !goes_on || !shared.sleep(began.elapsed().mul_f64(REST)) {
                return true;
            }
        }
    }
    has_candidates
}

/// False if some pages have shrunk, and none of them has found room.
fn recompress_cold(shared: &Shared, pages: &[PageNumber]) -> bool {
    let _no_slot_is_reused = shared.grace.reader();
    let blocks = shrink(shared, pages);
    blocks.is_empty() || store(shared, blocks, COMPACTION_SLABS) > 0
}

/// Recompresses some pages, however young, for a write that finds no room. False if it cannot. The
/// caller has paused the background.
pub fn make_room(shared: &Shared) -> bool {
    // A refill has to fit, however long that takes. A guest's write holds up all others.
    let (is_for_a_guest, began) = (!shared.space.is_refilling(), Instant::now());
    let (mut shrunk, mut last_choice) = (0, Vec::new());
    'search: while shrunk == 0 {
        // The choice differs from the last if that had pages which do not shrink.
        let choice = largest_candidates(shared);
        if choice == last_choice {
            break;
        }
        let kind = |slot: Slot| (slot.class, area_of(shared, slot));
        let by_kind = choice.chunk_by(|&(one, _), &(other, _)| kind(one) == kind(other));
        for batch in by_kind.flat_map(|all| all.chunks(all[0].0.class.slots_in_a_slab())) {
            let is_enough = shrunk >= FOR_ONE_WRITE || began.elapsed() > LONGEST_SEARCH;
            if (is_for_a_guest && is_enough) || shared.inbox.lock().stop {
                break 'search;
            }
            if recompress_when_full(shared, batch) {
                shrunk += batch.len();
            }
        }
        last_choice = choice;
    }
    shrunk > 0
}

/// Recompresses blocks of one class, in one area. True if any has shrunk.
///
/// A slab's worth of them may borrow one of the [`COMPACTION_SLABS`], since they all fit that slab,
/// and the slots that they leave amount to another. Fewer might never give it back.
fn recompress_when_full(shared: &Shared, batch: &[(Slot, PageNumber)]) -> bool {
    let area = area_of(shared, batch[0].0);
    let free_slabs = || shared.space.slabs.lock().free_slabs(area);
    let (free_before, slabs_worth) = (free_slabs(), batch[0].0.class.slots_in_a_slab());
    if batch.len() < slabs_worth && free_before <= COMPACTION_SLABS {
        return false;
    }
    let no_slot_is_reused = shared.grace.reader();
    let blocks = shrink(shared, &batch.iter().map(|&(_, page)| page).collect_vec());
    let may_borrow = blocks.len() == slabs_worth && free_before <= COMPACTION_SLABS;
    let leave = if may_borrow { free_before.saturating_sub(1) } else { COMPACTION_SLABS };
    let moved = store(shared, blocks, leave);
    drop(no_slot_is_reused);
    shared.free_retired_slots();
    if free_slabs() < free_before.min(COMPACTION_SLABS) {
        Compaction { shared, is_interruptible: false }.fill_holes();
    }
    moved > 0
}

/// The candidates in the largest slots, slab by slab. In that order the slots that they leave add up
/// to free slabs. In the table's order they would be scattered over all classes.
fn largest_candidates(shared: &Shared) -> Vec<(Slot, PageNumber)> {
    let table = &shared.table;
    let pages = table.leaves().flat_map(|leaf| candidates(table, leaf));
    let blocks = pages.filter_map(|page| Some((table.get(page).slot()?, page)));
    let count = FOR_ONE_WRITE.max(shared.backlog.stored_pages() as usize / PASSES);
    blocks.k_smallest_by_key(count, |(slot, _)| (Reverse(slot.class), slot.address.0)).collect()
}

/// Recompresses `pages`, and returns those that then need a smaller slot. The caller is a reader
/// until it has stored them, so that an entry which is found again stands for the same bytes.
fn shrink(shared: &Shared, pages: &[PageNumber]) -> Vec<Block> {
    let table = &shared.table;
    let entries = pages.iter().map(|&page| (page, table.get(page))).filter(|it| can_shrink(it.1));
    let entries = entries.filter_map(|(page, it)| Some((page, it, it.slot()?))).collect_vec();
    let mut buffers = vec![[0; PAGE]; entries.len()];
    let reads = entries.iter().zip(&mut buffers);
    let reads = reads.map(|(&(_, entry, slot), buffer)| (slot, entry.stored_len(), buffer));
    let were_read = shared.copy_blocks(Op::Read, reads);

    let mut blocks = Vec::with_capacity(entries.len());
    for ((page, old, old_slot), mut bytes, was_read) in izip!(entries, buffers, were_read) {
        let mut whole = [0; PAGE];
        let is_intact = was_read && old.decompress(page, &mut bytes, &mut whole);
        let len = is_intact.then(|| zstd_block::compress(&whole, page, &mut bytes)).flatten();
        match len.filter(|&len| SizeClass::holding(len) < old_slot.class) {
            Some(len) => blocks.push(Block { page, old, old_slot, bytes, len }),
            None => _ = table.age(page).inspect(|age| age.set_tried()),
        }
    }
    blocks
}

/// Moves those of `blocks` that find a slot while `leave` slabs stay free, and returns their number.
fn store(shared: &Shared, mut blocks: Vec<Block>, leave: usize) -> usize {
    // If only one slab can be opened, the longest block opens it, so that all others fit its slots.
    let longest_first = blocks.iter_mut().sorted_by_key(|block| Reverse(block.len));
    let take =
        |block: &Block| take_smaller(shared, SizeClass::holding(block.len), block.old_slot, leave);
    let mut placed = longest_first.filter_map(|block| Some((take(block)?, block))).collect_vec();
    let writes = placed.iter_mut().map(|(slot, block)| (*slot, block.len, &mut block.bytes));
    let were_written = shared.copy_blocks(Op::Write, writes);

    let (mut changes, mut moved) = (Changes::default(), 0);
    for ((slot, block), was_written) in placed.into_iter().zip(were_written) {
        let new = Entry::Compressed { slot, len: block.len as u16, is_zstd: true };
        if was_written && changes.replace(&shared.table, block.page, block.old, new) {
            shared.excess.lock().count(new);
            moved += 1;
        } else {
            shared.space.free(&[slot]);
        }
    }
    shared.backlog.submit(&mut changes);
    moved
}

fn area_of(shared: &Shared, slot: Slot) -> Area {
    shared.space.slabs.lock().area_of(slot).unwrap_or(Area::Primary)
}

/// A slot for a block of `class` that is smaller than `old`. It is in the same area, so that no
/// block leaves the card for this, and a borrowed slab returns to the area that has lent it.
fn take_smaller(shared: &Shared, class: SizeClass, old: Slot, leave: usize) -> Option<Slot> {
    let space = &shared.space;
    let slot = space.take_fitting(class, &[area_of(shared, old)], leave)?;
    if slot.class >= old.class {
        space.free(&[slot]);
        return None;
    }
    Some(slot)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::device::Spec;
    use crate::records::RecordStore;
    use crate::store::paged::{PagedIo, PagedStore};
    use crate::store::request::BlockingIo;
    use crate::store::{Range, StoreConfig};
    use crate::text::size::MIB;

    /// Half a page of letters, which zstd shrinks and LZ4 does not, and then zeros.
    fn contents(page: PageNumber) -> [u8; PAGE] {
        let mut rng = fastrand::Rng::with_seed(page.into());
        std::array::from_fn(|at| if at < PAGE / 2 { rng.u8(b'a'..=b'p') } else { 0 })
    }

    fn write(shared: &Shared, page: PageNumber) {
        let mut bytes = contents(page);
        let mut io = BlockingIo::new(PagedIo::new(shared, shared.engine, None), &|_| Ok(()));
        let range = Range { offset: u64::from(page) * PAGE as u64, len: PAGE as u64 };
        io.submit(Op::Write, range, &mut bytes.as_mut_slice().into()).unwrap();
        io.finish().unwrap();
        assert!(!io.has_failed);
    }

    #[test]
    fn blocks_of_the_overflow_take_no_slab_of_the_full_card() {
        let config = StoreConfig {
            size: Some(64 * MIB),
            memory_limit: Some(4 * MIB),
            shares: vec![Spec::RAM.into()],
            block_size: 512,
            stripe_size: MIB,
            compresses: true,
            recompress_after: Some(0),
            ..StoreConfig::default()
        };
        let store = PagedStore::create(&config, None, &Arc::default(), RecordStore::default());
        let shared = &*store.as_ref().unwrap().shared;
        // In LZ4 these pages take more than the limit.
        let pages = 0..2300;
        shared.space.refill(|| {
            pages.clone().for_each(|page| write(shared, page));
            let began = Instant::now();
            while shared.backlog.waiting_pages() > 0 {
                assert!(began.elapsed().as_secs() < 60, "the compressors never finish");
                std::thread::yield_now();
            }
            let _paused = shared.pause_background();
            let blocks = pages.map(|page| (shared.table.get(page).slot().unwrap(), page));
            let overflowed = blocks.filter(|&(slot, _)| area_of(shared, slot) == Area::Spill);
            let by_class = overflowed.into_group_map_by(|(slot, _)| slot.class.index());
            let mut batch = by_class.into_values().max_by_key(Vec::len).unwrap();
            batch.truncate(batch[0].0.class.slots_in_a_slab());
            let free_slabs = || shared.space.slabs.lock().free_slabs(Area::Primary);
            let before = free_slabs();

            assert!(recompress_when_full(shared, &batch));
            assert!(free_slabs() >= before);
            for (_, page) in batch {
                let entry = shared.table.get(page);
                assert!(entry.is_zstd() && area_of(shared, entry.slot().unwrap()) == Area::Spill);
                assert_eq!(shared.read_page(page, entry), Some(contents(page)));
            }
        });
    }
}
