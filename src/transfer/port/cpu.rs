//! The copies that a port leaves to the CPU.

use std::sync::atomic::Ordering::SeqCst;

use super::{Port, Step};
use crate::device::{CpuAccess, Job, Op, Place, copy_by_cpu};
use crate::sys::cache::{self, Move};
use crate::transfer::{Data, Extent};

/// Up to here, a copy by the CPU spends much of its time on its first cache miss.
const SHORT: usize = 16 << 10;
/// Up to here, the CPU writes to VRAM sooner than a command would.
const SMALL_WRITE: usize = 16 << 10;

impl<'m> Port<'m> {
    /// Does the transfer at once if the CPU is the better tool. `sparse` means light load.
    #[inline]
    pub fn by_cpu(
        &mut self,
        op: Op,
        extent: &Extent,
        offset: usize,
        len: usize,
        data: &mut Data<'m>,
        sparse: bool,
    ) -> bool {
        let Some(base) = extent.cpu else { return false };
        let across_bus = self.slot.traits.cpu != CpuAccess::Always;
        if across_bus
            && !(op == Op::Write && len <= SMALL_WRITE && sparse && self.tickets.is_empty())
        {
            return false;
        }
        let (disk, began) = ((base + offset) as *mut u8, self.stopwatch());
        // SAFETY: callers keep the range within the extent, and the parts add up to `len`.
        unsafe {
            if op == Op::Zero {
                disk.write_bytes(0, len);
            } else {
                data.consume(len, |part, at| {
                    copy_by_cpu(op, disk.add(at), part.as_ptr(), part.len())
                });
            }
        }
        if across_bus {
            // The stores are write-combined, and must leave before the request is reported.
            std::sync::atomic::fence(SeqCst);
        }
        Self::stop(&self.pulse, began);
        self.pulse.jobs.add(1);
        self.pulse.cpu_bytes.add(len as u64);
        true
    }

    /// Puts a short copy in host memory off until `reap`, so that the cache misses of a batch
    /// overlap. `None` if it is no such copy.
    ///
    /// # Safety
    /// The range lies in the extent, which stays alive until `reap` has reported the job.
    #[inline]
    pub unsafe fn by_cpu_later(
        &mut self,
        op: Op,
        (extent, offset): (&Extent, usize),
        len: usize,
        data: &mut Data<'m>,
        request: u32,
    ) -> Option<Step> {
        let fits = self.lane.is_none() && op != Op::Zero && len <= SHORT && self.has_room();
        let disk = extent.cpu.filter(|_| fits)? + offset;
        let host = data.front().filter(|front| front.len() >= len)?.as_ptr() as usize;
        data.consume(len, |_, _| ());
        // This starts the walk of the page tables too.
        cache::prefetch(disk as *const u8);
        self.pulse.cpu_bytes.add(len as u64);
        let [disk, host] = [disk, host].map(|address| Place::flat(address as u64));
        Some(self.push(Job { op, disk, host, len }, request, false, 0))
    }

    /// Turns the jobs of a port that has no lane into moves, and returns their number.
    pub(super) fn take_queued(&mut self) -> usize {
        self.moves.extend(self.queued.drain(..).map(|job| {
            let (from, to) = job.ends();
            Move { from: from.address as _, to: to.address as _, len: job.len }
        }));
        self.moves.len()
    }
}
