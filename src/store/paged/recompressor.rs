//! The thread that recompresses cold pages with zstd, which is slower than LZ4 and saves more.
//!
//! Like a compressor, it writes a new slot and then changes the entry, unless the page has been
//! overwritten. The compactor returns the memory that this frees, and recompresses pages itself
//! when a write finds no room. A page goes back to LZ4 only when it is written.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use itertools::{Itertools, izip};

use super::backlog::Changes;
use super::compaction::Compaction;
use super::entry::{Class, Entry, PageNumber, Slot};
use super::shared::Shared;
use super::space::COMPACTION_SLABS;
use super::table::{Leaf, Table};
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

/// What became of a batch.
#[derive(PartialEq)]
enum Outcome {
    Shrunk,
    NothingToGain,
    NoRoom,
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
fn candidates(table: &Table, leaf: Leaf) -> impl Iterator<Item = PageNumber> {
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
            let goes_on = !shared.is_full.load(SeqCst)
                && recompress(shared, pages, COMPACTION_SLABS) != Outcome::NoRoom;
            drop(working);
            if !goes_on || !shared.sleep(began.elapsed().mul_f64(REST)) {
                return true;
            }
        }
    }
    has_candidates
}

/// Recompresses some pages, however young, for a write that finds no room. False if it cannot. The
/// caller has paused the background, and `resume_at` is its place in the table between calls.
pub fn make_room(shared: &Shared, resume_at: &mut Leaf) -> bool {
    const BATCHES: usize = 8;
    // A refill has to fit, however long that takes. A guest's write holds up all others.
    let give_up = (!shared.space.is_refilling()).then(|| Instant::now() + LONGEST_SEARCH);
    let (table, first) = (&shared.table, *resume_at);
    let (earlier, later): (Vec<_>, Vec<_>) = table.leaves().partition(|&leaf| leaf < first);
    let pages = later.into_iter().chain(earlier).flat_map(|leaf| {
        *resume_at = leaf;
        candidates(table, leaf)
    });
    let mut shrunk = 0;
    for batch in &pages.chunks(BATCH) {
        if give_up.is_some_and(|at| Instant::now() > at) || shared.inbox.lock().stop {
            break;
        }
        // The first blocks need a slab before any is freed, so they may take a compaction's.
        match recompress(shared, &batch.collect_vec(), COMPACTION_SLABS - 1) {
            Outcome::Shrunk => shrunk += 1,
            Outcome::NothingToGain => continue,
            Outcome::NoRoom => break,
        }
        shared.free_retired_slots();
        if shrunk == BATCHES {
            break;
        }
    }
    if shrunk > 0 {
        Compaction { shared, is_interruptible: false }.fill_holes();
    }
    shrunk > 0
}

/// Moves each of `pages` that zstd shrinks into a smaller slot, and leaves `leave` slabs free.
fn recompress(shared: &Shared, pages: &[PageNumber], leave: usize) -> Outcome {
    let table = &shared.table;
    // While this reader lives, an entry that is found again still stands for the same bytes.
    let _no_slot_is_reused = shared.grace.reader();
    let entries = pages.iter().map(|&page| (page, table.get(page))).filter(|it| can_shrink(it.1));
    let entries = entries.filter_map(|(page, it)| Some((page, it, it.slot()?))).collect_vec();
    let mut buffers = vec![[0; PAGE]; entries.len()];
    let reads = entries.iter().zip(&mut buffers);
    let reads = reads.map(|(&(_, entry, slot), buffer)| (slot, entry.stored_len(), buffer));
    let were_read = shared.copy_blocks(Op::Read, reads);

    let (mut moves, mut writes, mut outcome) = (Vec::new(), Vec::new(), Outcome::NothingToGain);
    for (&(page, old, old_slot), buffer, was_read) in izip!(&entries, &mut buffers, were_read) {
        let mut bytes = [0; PAGE];
        let is_intact = was_read && old.decompress(page, buffer, &mut bytes);
        let len = is_intact.then(|| zstd_block::compress(&bytes, page, buffer)).flatten();
        let Some(len) = len.filter(|&len| Class::holding(len) < old_slot.class) else {
            table.age(page).inspect(|age| age.set_tried());
            continue;
        };
        match take_smaller(shared, Class::holding(len), old_slot, leave) {
            Some(slot) => {
                moves.push((page, old, Entry::Compressed { slot, len: len as u16, is_zstd: true }));
                writes.push((slot, len, buffer));
            }
            None => outcome = Outcome::NoRoom,
        }
    }

    let (mut changes, were_written) = (Changes::default(), shared.copy_blocks(Op::Write, writes));
    for ((page, old, new), was_written) in moves.into_iter().zip(were_written) {
        if was_written && changes.replace(table, page, old, new) {
            shared.excess.lock().count(new);
            outcome = Outcome::Shrunk;
        } else {
            shared.space.free(new.slot().as_slice());
        }
    }
    shared.backlog.submit(&mut changes);
    outcome
}

/// A slot for a block of `class` that is smaller than `old`. No block leaves the card for this.
fn take_smaller(shared: &Shared, class: Class, old: Slot, leave: usize) -> Option<Slot> {
    let space = &shared.space;
    let is_spilled = space.slabs.lock().area_of(old) == Some(Area::Spill);
    let areas = if is_spilled { &Area::ALL[..] } else { &[Area::Primary] };
    let slot = space.take_fitting(class, areas, leave)?;
    if slot.class >= old.class {
        space.free(&[slot]);
        return None;
    }
    Some(slot)
}
