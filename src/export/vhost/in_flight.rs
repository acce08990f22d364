//! The in-flight region: which requests a queue has taken and not completed.
//!
//! A disk that completes in order needs none, since it can resume at the used index. A disk with a
//! cache has a flag for each descriptor head here. A front end that knows `INFLIGHT_SHMFD` holds
//! the region, and brings it to the next daemon. For any other, the parent holds it.
//!
//! A flag is set before any later request completes, and cleared after its own completion has been
//! published. The region then notes the used index, so the next process can clear what a kill in
//! between has left. Later releases must read this layout.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use anyhow::{Result, ensure};
use rustix::fs::SealFlags;
use vm_memory::{Bytes, VolatileSlice};

use super::virtqueue::Virtqueue;
use crate::export::blk::MAX_QUEUES;
use crate::sys::mapping::Mapping;
use crate::sys::memory_file;

/// The key of a region's record, in a disk's folder or in a connection's.
pub const IN_FLIGHT: &str = "in-flight";

// The offsets in one queue's part.
const IS_KNOWN: usize = 0;
const USED_INDEX: usize = 2;
const FLAGS: usize = 4096;
/// With a flag for each head of the largest ring. Only the pages that are used take memory.
const PART_LEN: usize = FLAGS + 32768;
pub const REGION_LEN: usize = PART_LEN * MAX_QUEUES as usize;

const NO_REGION: &str = "its front end has no in-flight region, and so nothing tells which \
    requests the last daemon left unfinished";

#[derive(Clone)]
pub struct InFlightRegion(Arc<Mapping>);

impl InFlightRegion {
    pub fn new_file() -> Result<File> {
        Ok(memory_file::create_sealed("vram-in-flight", REGION_LEN as u64)?)
    }

    /// Takes only what [`Self::new_file`] has made, which nobody can truncate.
    pub fn map(file: &File) -> Result<Self> {
        let is_sealed =
            rustix::fs::fcntl_get_seals(file).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        let is_ours = is_sealed && file.metadata()?.len() == REGION_LEN as u64;
        ensure!(is_ours, "its in-flight region is that of another back end: reboot the guest");
        Ok(Self(Mapping::shared(file, 0, REGION_LEN)?.into()))
    }

    pub fn of_queue(&self, index: usize) -> Option<InFlightLog<'_>> {
        let part = self.0.bytes().subslice(index * PART_LEN, PART_LEN).ok()?;
        Some(InFlightLog { part, noted: 0, unfinished: Vec::new() })
    }
}

/// One queue's part of a region. A front end can write there, so nothing in it is trusted.
pub struct InFlightLog<'m> {
    part: VolatileSlice<'m>,
    /// The used index up to which flags are cleared.
    noted: u16,
    /// The heads that an earlier process had taken, and this one has yet to.
    pub unfinished: Vec<u16>,
}

impl InFlightLog<'_> {
    /// Finds the requests that an earlier process has left, and has `virtqueue` go on after them.
    pub fn recover(&mut self, virtqueue: &mut Virtqueue<'_>) -> Result<(), &'static str> {
        let (size, open) = (virtqueue.size(), virtqueue.refresh()?);
        self.noted = self.part.load(USED_INDEX, Relaxed).unwrap_or(0);
        let is_known =
            self.byte(IS_KNOWN) == 1 && virtqueue.used_index().wrapping_sub(self.noted) <= size;
        // Nothing has been overtaken on a ring that is new, or that an earlier daemon has stopped.
        if open == 0 || virtqueue.is_unused() || (!is_known && virtqueue.has_nonce()) {
            (0..size).for_each(|head| self.set(head, false));
            self.noted = virtqueue.used_index();
        } else if !is_known {
            return Err(NO_REGION);
        }
        self.note_completions(virtqueue);
        let _ = self.part.store(1u8, IS_KNOWN, Release);
        let is_set = |&head: &u16| self.byte(FLAGS + usize::from(head)) != 0;
        self.unfinished = (0..size).filter(is_set).take(open).collect();
        self.unfinished.iter().for_each(|_| virtqueue.advance());
        Ok(())
    }

    fn byte(&self, offset: usize) -> u8 {
        self.part.load(offset, Relaxed).unwrap_or(0)
    }

    #[inline]
    pub fn set(&self, head: u16, is_in_flight: bool) {
        let _ = self.part.store(u8::from(is_in_flight), FLAGS + usize::from(head), Release);
    }

    /// Clears the flags of the completions that have been published.
    #[inline(never)]
    pub fn note_completions(&mut self, virtqueue: &Virtqueue<'_>) {
        while self.noted != virtqueue.used_index() {
            self.set(virtqueue.used_id(self.noted) as u16, false);
            self.noted = self.noted.wrapping_add(1);
        }
        let _ = self.part.store(self.noted, USED_INDEX, Release);
    }
}
