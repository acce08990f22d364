//! Saving a store to a raw image, and loading it from one. Both skip zeros, so their cost follows
//! the data and not the disk's size.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use rustix::fs::OFlags;

use super::reading::Image;
use crate::device::Op;
use crate::store::{Range, Report, Store, is_zero};
use crate::text::size::Size;

/// The smallest run of zeros that is skipped. Holes in a file start and end on multiples of this.
const BLOCK: usize = 4096;
const LONGEST_READ: usize = 2 << 20;
/// A full card may never give a device queue.
const DEVICE_TIMEOUT_NS: u64 = 60_000_000_000;

fn check_timeout(waited_ns: u64) -> Result<()> {
    ensure!(waited_ns < DEVICE_TIMEOUT_NS, "the disk's device has not answered for a minute");
    Ok(())
}

/// The runs of blocks in `bytes` that are not zeros, with their ranges if `bytes` is at `offset`.
fn runs_of_data(mut offset: u64, mut bytes: &mut [u8]) -> Vec<(Range, &mut [u8])> {
    let are_zeros: Vec<bool> = bytes.chunks(BLOCK).map(is_zero).collect();
    let mut runs = Vec::new();
    for alike in are_zeros.chunk_by(|one, next| one == next) {
        let run;
        (run, bytes) = bytes.split_at_mut(bytes.len().min(alike.len() * BLOCK));
        let range = Range { offset, len: run.len() as u64 };
        offset += range.len;
        runs.extend((!alike[0]).then_some((range, run)));
    }
    runs
}

/// Writes the disk as it is at this moment, and returns its size. Zeros are left out, and the rest
/// is written in any order, so the file must be new.
pub fn save(store: &Store, file: &File, report: Report<'_>) -> Result<u64> {
    let metadata = file.metadata()?;
    let appends = rustix::fs::fcntl_getfl(file)?.contains(OFlags::APPEND);
    ensure!(metadata.is_file() && metadata.len() == 0 && !appends, "it is not a new ordinary file");
    let mut snapshot = store.snapshot()?;
    let size = store.size();
    file.set_len(size)?;
    let mut buffer = Vec::new();
    while snapshot.left > 0 {
        store.pieces().report_progress(report, size - snapshot.left, size)?;
        snapshot.read_next(&mut buffer, &check_timeout, |offset, bytes| {
            let mut runs = runs_of_data(offset, bytes).into_iter();
            Ok(runs.try_for_each(|(range, run)| file.write_all_at(run, range.offset))?)
        })?;
    }
    report(size, size);
    Ok(size)
}

/// Fills a new disk. What the image does not cover stays blank.
pub fn load(store: &Store, mut image: Image) -> Result<()> {
    let size = store.size();
    if let Some(len) = image.len() {
        ensure!(len <= size, "it has {len} bytes, and the disk only {size} ({})", Size(size));
    }
    store.refill(|| {
        let mut buffer = vec![0; LONGEST_READ];
        let (mut len, mut done) = (BLOCK, 0);
        while let Some(offset) = image.next_data(done) {
            if offset >= size {
                let has_more = image.read(size, &mut [0])? > 0;
                ensure!(!has_more, "it is longer than the disk's {size} bytes ({})", Size(size));
                break;
            }
            // Reads start short after a hole and then double, so they cover at most twice the data.
            len = if offset > done { BLOCK } else { LONGEST_READ.min(2 * len) };
            let part = &mut buffer[..(size - offset).min(len as u64) as usize];
            let present = image.read(offset, part)?;
            part[present..].fill(0);
            write(store, offset, part)?;
            if present < part.len() {
                break;
            }
            done = offset + part.len() as u64;
        }
        image.check_unchanged()
    })
}

fn write(store: &Store, offset: u64, bytes: &mut [u8]) -> Result<()> {
    let runs = runs_of_data(offset, bytes);
    runs.iter().try_for_each(|(range, _)| store.provision(*range))?;
    let writes = runs.into_iter().map(|(range, run)| (Op::Write, range, run));
    let succeeded = store.transfer(writes, &check_timeout)?;
    let loaded = Size(offset);
    ensure!(succeeded || store.is_compressed(), "the disk's device has failed after {loaded}");
    ensure!(
        succeeded,
        "there was room for only its first {loaded}: raise --memory-limit, or add a --spill"
    );
    Ok(())
}
