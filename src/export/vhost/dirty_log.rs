//! The dirty log: a bitmap that tells the front end which pages of guest memory we have written.
//!
//! The front end copies memory while the guest runs, and copies again what is marked. So a page is
//! marked only after its write has ended, whether the CPU or a GPU did that. A request's pages are
//! marked before its completion is published, and after a kill in between the request is repeated.

use std::fs::File;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Release;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vm_memory::{VolatileMemory, VolatileSlice};

use super::virtqueue::{Virtqueue, walk};
use crate::export::blk::{Chain, MAX_REQUEST};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{GuestMemory, RegionSpec};

/// The protocol has a bit for this many bytes, whatever the size of the host's pages.
const PAGE: u64 = 4096;
/// What we write to guest memory. The test switch `unlogged-KIND` leaves one kind unmarked.
const KINDS: [&str; 4] = ["data", "status", "used-ring", "kick-wish"];

/// Where the bitmap lies in its file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LogSpec {
    pub size: u64,
    pub offset: u64,
}

/// The bitmap is mapped as guest memory is, since the front end can truncate this file too.
#[derive(Clone)]
pub struct DirtyLog(GuestMemory);

impl DirtyLog {
    pub fn map(spec: LogSpec, file: File) -> Result<Self> {
        let (size, file_offset) = (spec.size, spec.offset);
        let region = RegionSpec { guest_address: 0, size, user_address: 0, file_offset };
        let mut memory = GuestMemory::default();
        memory.add(region, file).context("cannot use its dirty log")?;
        Ok(Self(memory))
    }
}

/// Marks what one queue's worker writes.
pub struct LogWriter<'m> {
    memory: &'m GuestMemory,
    bitmap: VolatileSlice<'m>,
    /// Where the used ring is in the log's terms, if the front end wants it logged.
    used: Option<u64>,
    unlogged: Vec<&'static str>,
    chain: Chain<'m>,
    buffers: Vec<(u64, usize)>,
}

impl<'m> LogWriter<'m> {
    pub fn new(log: &'m DirtyLog, memory: &'m GuestMemory, used: Option<u64>) -> Option<Self> {
        let bitmap = log.0.segment(0, usize::MAX)?.bytes;
        let is_unlogged = |kind: &&str| crate::sys::test_switch::on(&format!("unlogged-{kind}"));
        let unlogged = KINDS.into_iter().filter(is_unlogged).collect();
        Some(Self { memory, bitmap, used, unlogged, chain: Chain::default(), buffers: Vec::new() })
    }

    /// Marks the buffers of a request that has ended, even if it has failed part of the way.
    ///
    /// Its chain is walked again, so that requests need remember nothing for a log that is nearly
    /// always off. A guest that changes a chain before it has it back corrupts only itself.
    #[cold]
    pub fn mark_request(&mut self, virtqueue: &Virtqueue<'m>, head: u16) {
        self.buffers.clear();
        let note = |address, len| self.buffers.push((address, len));
        let Ok(walked) = walk(self.memory, virtqueue.table, head, &mut self.chain, note) else {
            return;
        };
        let mut left = self.chain.writable.len().min(MAX_REQUEST as usize);
        for &(address, len) in &self.buffers {
            let len = len.min(left);
            self.mark("data", address, len);
            left -= len;
        }
        self.mark("status", walked.status_address, 1);
    }

    #[cold]
    pub fn mark_used_ring(&self, virtqueue: &Virtqueue<'_>) {
        self.mark_in_used_ring("used-ring", virtqueue.completions_at());
    }

    #[cold]
    pub fn mark_kick_suppression(&self, virtqueue: &Virtqueue<'_>) {
        self.mark_in_used_ring("kick-wish", virtqueue.kick_suppression_at());
    }

    fn mark_in_used_ring(&self, kind: &str, part: std::ops::Range<usize>) {
        if let Some(used) = self.used {
            self.mark(kind, used.saturating_add(part.start as u64), part.len());
        }
    }

    fn mark(&self, kind: &str, address: u64, len: usize) {
        if len == 0 || self.unlogged.contains(&kind) {
            return;
        }
        let first = address / PAGE;
        let last = address.saturating_add(len as u64 - 1) / PAGE;
        for byte in first / 8..=last / 8 {
            let lowest = first.saturating_sub(byte * 8);
            let highest = (last - byte * 8).min(7);
            let bits = (0xff << lowest) & (0xff >> (7 - highest));
            let Ok(cell) = self.bitmap.get_atomic_ref::<AtomicU8>(byte as usize) else {
                return warn_throttled!(
                    "the front end's dirty log of {} bytes does not reach the address \
                     {address:#x}, so a migration would miss what was written there",
                    self.bitmap.len()
                );
            };
            // The front end clears bits meanwhile, and must see the data once it sees the bit.
            cell.fetch_or(bits, Release);
        }
    }
}
