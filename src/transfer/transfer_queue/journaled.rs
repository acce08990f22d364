//! Writes to a disk in host memory, a block at a time through its journal, so that a kill leaves
//! every sector whole.

use crate::device::{Job, Op};
use crate::sys::cache::{self, Move};
use crate::sys::journal::{BLOCK, JournalWriter};
use crate::transfer::data::Data;

/// Copies the journal's block to `to`. With the `next` source, it passes by the cache and fetches
/// that meanwhile, and [`cache::finish_streaming`] must follow.
///
/// # Safety
/// `to` is valid for `len` bytes, which are at most a block.
#[inline]
unsafe fn put_block(
    journal: &JournalWriter,
    position: u64,
    to: *mut u8,
    len: usize,
    next: Option<*const u8>,
) {
    let from = journal.block().ptr_guard().as_ptr();
    // SAFETY: as the caller promises, and the block lies in no disk.
    journal.write(position, len, || unsafe {
        match next {
            Some(next) => cache::stream(Move { from, to, len }, next),
            None => to.copy_from_nonoverlapping(from, len),
        }
    });
}

/// Writes the next `len` bytes of `data` at once. A `long` write is not left in the cache.
///
/// # Safety
/// `disk` is valid for `len` bytes.
#[inline]
pub unsafe fn write(
    journal: &JournalWriter,
    position: u64,
    disk: *mut u8,
    len: usize,
    data: &mut Data<'_>,
    long: bool,
) {
    let block = journal.block().ptr_guard_mut().as_ptr();
    for done in (0..len).step_by(BLOCK) {
        let step = BLOCK.min(len - done);
        // SAFETY: the parts are mapped, and add up to no more than a block.
        data.consume(step, |part, at| unsafe {
            block.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len())
        });
        let next = data.front().filter(|_| long).map(|front| front.as_ptr().cast_const());
        // SAFETY: as the caller promises.
        unsafe { put_block(journal, position + done as u64, disk.add(done), step, next) };
    }
    if long {
        cache::finish_streaming();
    }
}

/// Does the writes among `jobs`. The handle of each one's disk is its position in the journal.
///
/// # Safety
/// Both places of each job are addresses in this process, valid for its length.
#[inline]
pub unsafe fn write_all(journal: &JournalWriter, jobs: &[Job]) {
    let block = journal.block().ptr_guard_mut().as_ptr();
    let mut writes = jobs.iter().filter(|job| job.op == Op::Write).peekable();
    if writes.peek().is_none() {
        return;
    }
    // Side by side in one short loop, the walks of the page tables overlap.
    for job in writes.clone() {
        cache::prefetch(job.host.address as *const u8);
        cache::prefetch(job.disk.address as *const u8);
    }
    while let Some(job) = writes.next() {
        let following = writes.peek().map_or(job.host, |next| next.host);
        for done in (0..job.len).step_by(BLOCK) {
            let step = BLOCK.min(job.len - done);
            let from = job.host.at(done).address as *const u8;
            let to = job.disk.at(done).address as *mut u8;
            let next = if done + step < job.len { job.host.at(done + step) } else { following };
            // SAFETY: as the caller promises.
            unsafe {
                block.copy_from_nonoverlapping(from, step);
                put_block(
                    journal,
                    job.disk.handle + done as u64,
                    to,
                    step,
                    Some(next.address as _),
                );
            }
        }
    }
    cache::finish_streaming();
}
