//! Raw images of a compressed disk. They are read and written as a queue would do it.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

use super::entry::Entry;
use super::io::CompressedIo;
use super::store::Store;
use super::table::{LEAF_PAGES, pages_of};
use crate::device::Op;
use crate::device::block::PAGE;
use crate::image::{Image, check_new, is_zero, write_sparsely};
use crate::store::linear::Report;
use crate::store::loading::for_each_part;
use crate::store::range::{Progress, Range};
use crate::sys::now_ns;
use crate::text::size::Size;
use crate::transfer::{Batch, Data, back_off};

const LEAF_LEN: usize = LEAF_PAGES as usize * PAGE;

/// Does a request for each buffer at its offset, and says whether all have succeeded.
fn transfer<'m>(
    store: &'m Store,
    op: Op,
    requests: impl IntoIterator<Item = (u64, &'m mut [u8])>,
) -> bool {
    let mut requests = requests.into_iter();
    let mut range = Range::default();
    let mut data = Data::default();
    let mut io = CompressedIo::new(store, store.engine, None);
    let mut batch = Batch::default();
    let mut jobs = 0;
    let mut succeeded = true;
    let mut last_progress = now_ns();
    loop {
        if range.len == 0
            && succeeded
            && let Some((offset, buffer)) = requests.next()
        {
            range = Range { offset, len: buffer.len() as u64 };
            data.set_to(buffer.into());
        }
        if range.len == 0 && jobs == 0 {
            return succeeded;
        }
        let before = range;
        if io.start(&mut batch, op, &mut range, &mut data, 0, &mut jobs) == Progress::Failed {
            succeeded = false;
            range.len = 0;
        }
        let ended = io.reap(false, |_, good| {
            jobs -= 1;
            succeeded &= good;
        });
        if ended || range != before {
            last_progress = now_ns();
        }
        back_off(now_ns() - last_progress);
    }
}

/// Writes the disk as it is at this moment, and returns its size. Reads go on. A write waits until
/// its leaf has been saved, and that leaf is taken next.
pub fn save_to(store: &Store, file: &File, report: Report<'_>) -> Result<u64> {
    check_new(file)?;
    let heap = &store.space.heap;
    let _maintenance = heap.maintain()?;
    let size = store.size.load(Relaxed);
    file.set_len(size)?;
    let mut unsaved = {
        // The keeper is no reader, so a grace period would not wait for a write that it is doing.
        let _quiet = store.quiet();
        store.table.freeze_all(&store.grace)
    };
    let mut buffer = vec![0; LEAF_LEN];
    while let Some(&first) = unsaved.leaves.first() {
        let left = (unsaved.leaves.len() * LEAF_LEN) as u64;
        heap.report_progress(report, size.saturating_sub(left), size)?;
        let wanted = store.table.wanted.load(Relaxed);
        let leaf = if unsaved.leaves.contains(&wanted) { wanted } else { first };
        let offset = u64::from(pages_of(leaf).start) * PAGE as u64;
        let part = &mut buffer[..size.saturating_sub(offset).min(LEAF_LEN as u64) as usize];
        // A page that has only just landed has no checksum yet, so its piece must vouch for it.
        let landed = store.table.entries_of(leaf).filter_map(|(_, entry)| match entry {
            Entry::Landed(slot) => Some(slot.address),
            _ => None,
        });
        let origins = heap.origins(landed);
        ensure!(
            transfer(store, Op::Read, [(offset, &mut *part)])
                && heap.vouch_for(&origins, store.engine).is_ok(),
            "some of the {} at byte {offset} are lost or damaged",
            Size(part.len() as u64)
        );
        unsaved.thaw(leaf);
        write_sparsely(file, part, offset)?;
    }
    report(size, size);
    Ok(size)
}

/// Fills a new disk. What the image does not cover stays blank.
pub fn load(store: &Store, image: Image) -> Result<()> {
    for_each_part(image, store.size.load(Relaxed), |offset, part| {
        ensure!(
            transfer(store, Op::Write, runs_of_data(offset, part)),
            "there was room for only its first {}: raise --memory-limit, or add a --spill",
            Size(offset)
        );
        Ok(())
    })
}

/// The runs of pages in `bytes` that are not zeros, with their offsets. A page of zeros would land,
/// and wait for a compressor, like any other.
fn runs_of_data(mut offset: u64, bytes: &mut [u8]) -> impl Iterator<Item = (u64, &mut [u8])> {
    let (pages, _) = bytes.as_chunks_mut::<PAGE>();
    let runs = pages.chunk_by_mut(|page, next| is_zero(page) == is_zero(next));
    runs.filter_map(move |run| {
        let start = offset;
        offset += (run.len() * PAGE) as u64;
        (!is_zero(&run[0])).then_some((start, run.as_flattened_mut()))
    })
}
