//! Writes of part of a page. The page is read, merged with the new bytes and written to a new slot,
//! all over again if another write has replaced it meanwhile. A helper thread does that.

use std::sync::atomic::Ordering::SeqCst;

use super::backlog::Changes;
use super::entry::{Entry, page_at};
use super::shared::Shared;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::pieces::Area;

enum Attempt {
    Written,
    Failed,
    /// Another write has replaced the page meanwhile.
    Overtaken,
    /// The disk is full or is being saved, or the page is in a state that only the compactor can
    /// replace safely.
    NeedsCompactor,
}

/// Writes `part`, which lies in one page that has been prepared. It blocks.
pub fn write_part(shared: &Shared, offset: u64, part: Vec<u8>) -> bool {
    let page = page_at(offset);
    // The source may be slow, so it is read before anything else has to wait for this thread.
    let mut from_source = None;
    if shared.table.get(page) == Entry::Absent {
        let Some(bytes) = shared.read_page(page, Entry::Absent) else { return false };
        from_source = Some(bytes);
    }
    loop {
        match attempt(shared, offset, &part, from_source) {
            Attempt::Written => return true,
            Attempt::Failed => return false,
            Attempt::Overtaken => {}
            Attempt::NeedsCompactor => return *shared.ask_compactor(offset, part).succeeded.wait(),
        }
    }
}

fn attempt(shared: &Shared, offset: u64, part: &[u8], from_source: Option<[u8; PAGE]>) -> Attempt {
    let Shared { table, space, backlog, .. } = shared;
    let page = page_at(offset);
    // Each thread that copies takes a device queue, and a guest could ask for hundreds at once.
    let _alone = shared.merging.lock();
    // While this reader lives, an entry that is found again still stands for the same bytes.
    let _no_slot_is_reused = shared.grace.reader();
    let old = table.get(page);
    let is_full = shared.is_full.load(SeqCst) || space.has_overflow_pieces();
    if is_full
        || matches!(old, Entry::Patterned | Entry::Buffered(_))
        || !table.admits(&(page..page + 1))
    {
        return Attempt::NeedsCompactor;
    }
    let old_bytes = if old == Entry::Absent { from_source } else { shared.read_page(page, old) };
    let Some(mut bytes) = old_bytes else { return Attempt::Failed };
    let changed = &mut bytes[offset as usize % PAGE..][..part.len()];
    if changed == part {
        return Attempt::Written;
    }
    changed.copy_from_slice(part);

    let mut slots = Vec::new();
    if !space.take_whole_pages(Area::Primary, &mut slots, 1..=1, backlog.waiting_pages()) {
        return Attempt::NeedsCompactor;
    }
    let new = Entry::Uncompressed(slots[0]);
    let is_written = shared.copy_blocks(Op::Write, [(slots[0], PAGE, &mut bytes)]) == [true];
    let mut changes = Changes::default();
    if !is_written || !changes.replace(table, page, old, new) {
        space.free(&slots);
        return if is_written { Attempt::Overtaken } else { Attempt::Failed };
    }
    backlog.submit(&mut changes);
    Attempt::Written
}
