//! The stale-pin guard.
//!
//! A balloon punches holes in guest memory, and a device keeps the old pages. Each pin therefore
//! has a canary: a second mapping, populated before the pin and never touched. A punch clears the
//! canary's page table entries for good, which `/proc/self/pagemap` shows. That check is slow, so
//! it is skipped while the file's change time says that nothing was punched since the last one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, OnceLock};

use rustix::time::{ClockId, clock_gettime};

use super::guest::{FileSystem, Region};
use crate::hooks;
use crate::sys::mapping::Mapping;

const PRESENT: u64 = 1 << 63;

/// Opens the page map. An unprivileged process must do so before it stops being dumpable.
pub fn open_pagemap() -> Option<&'static File> {
    static PAGEMAP: OnceLock<Option<File>> = OnceLock::new();
    PAGEMAP.get_or_init(|| File::open("/proc/self/pagemap").ok()).as_ref()
}

/// A file's change time, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Stamp {
    time: u64,
    /// The clock has moved past it, so any later punch gets another. Before Linux 6.13 stamps move
    /// only once a tick, and an unsettled one proves nothing.
    settled: bool,
}

impl Stamp {
    /// Read it after taking requests off the ring: the stamp moves when a punch ends, and a guest
    /// reuses pages only after that. `None` where the stamp cannot be trusted.
    pub fn of(region: &Region) -> Option<Self> {
        static TICK: LazyLock<u64> =
            LazyLock::new(|| if hooks::on("coarse-stamps") { 1 << 29 } else { 1 });
        (region.file_system == FileSystem::Tmpfs).then_some(())?;
        let ticks = |seconds: i64, nanos: u64| {
            (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanos) / *TICK
        };
        let file = rustix::fs::fstat(&region.file).ok()?;
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let time = ticks(file.st_ctime, file.st_ctime_nsec as _);
        Some(Self { time, settled: ticks(now.tv_sec, now.tv_nsec as u64) > time })
    }
}

pub struct Canary {
    mapping: Mapping,
    pagemap: &'static File,
    /// The settled stamp at which every page was last found in place.
    verified: AtomicU64,
    /// The stamp of the last partial check.
    tried: AtomicU64,
    dead: AtomicBool,
    /// Lets tests show that they fail without the guard.
    blind: bool,
}

impl Canary {
    /// Arms a canary over a range of the region's file. Pin the range afterwards.
    pub fn new(region: &Region, offset: u64, len: usize) -> io::Result<Self> {
        let pagemap =
            open_pagemap().ok_or_else(|| io::Error::other("/proc/self/pagemap is not readable"))?;
        let mapping = Mapping::foreign(&region.file, offset, len)?;
        mapping.populate()?;
        mapping.set_apart()?;
        let (never, blind) = (|| AtomicU64::new(u64::MAX), hooks::on("no-guard"));
        Ok(Self { mapping, pagemap, verified: never(), tried: never(), dead: false.into(), blind })
    }

    /// Whether a part of the range provably has the pages that were pinned.
    #[inline]
    pub fn vouches_for(&self, offset: usize, len: usize, stamp: Option<Stamp>) -> bool {
        match stamp {
            _ if self.dead.load(Relaxed) => false,
            Some(stamp) if stamp.time == self.verified.load(Relaxed) => true,
            // Checking every page pays only if the stamp stays, so wait to see it twice.
            Some(Stamp { time, settled: true }) if self.tried.swap(time, Relaxed) == time => {
                self.is_whole(stamp)
            }
            _ => self.check(offset, len),
        }
    }

    /// Whether all of the range has the pages that were pinned.
    pub fn is_whole(&self, stamp: Option<Stamp>) -> bool {
        let verified = stamp.is_some_and(|stamp| stamp.time == self.verified.load(Relaxed));
        if self.dead.load(Relaxed) || !(verified || self.check(0, self.mapping.len())) {
            return false;
        }
        if let Some(stamp) = stamp.filter(|stamp| stamp.settled) {
            self.verified.store(stamp.time, Relaxed);
        }
        true
    }

    fn check(&self, offset: usize, len: usize) -> bool {
        let (page, start) = (rustix::param::page_size(), self.mapping.as_ptr() as usize + offset);
        let (first, end) = (start / page, (start + len).div_ceil(page));
        let mut entries = [[0u8; 8]; 128];
        let present = (first..end).step_by(entries.len()).all(|from| {
            let entries = &mut entries[..(end - from).min(128)];
            self.pagemap.read_exact_at(entries.as_flattened_mut(), from as u64 * 8).is_ok()
                && entries.iter().all(|entry| u64::from_ne_bytes(*entry) & PRESENT != 0)
        });
        if !present && !self.blind {
            self.dead.store(true, Relaxed);
        }
        present || self.blind
    }
}
