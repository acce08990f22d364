//! The mapping that shows whether a pin's pages are still the guest's. The folder's comment gives
//! the argument.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use super::stamp::Stamp;
use crate::sys::mapping::{Mapping, open_pagemap};
use crate::sys::sigbus::{Untrusted, tripwire};
use crate::sys::test_switch;

/// From this length on, asking the page map is much cheaper than staging.
const WORTH_A_SYSTEM_CALL: usize = 16 << 10;
/// No file has this stamp.
const NEVER: u64 = u64::MAX;

/// Opens what the guard needs. A process must do so before it confines itself.
///
/// From then on a stale pin raises `SIGBUS` in the ordinary course of things, so the library, which
/// shares its signals with a stranger's program, does not call this and goes without tripwires.
pub fn prepare_guard() {
    open_pagemap();
    if !test_switch::on("no-tripwire")
        && let Err(why) = tripwire::enable()
    {
        log::info!(
            "userfaultfd cannot be used ({why}), so short requests are staged while a guest's \
             balloon is at work"
        );
    }
}

/// How a queue looks at the entries itself.
#[derive(Clone, Copy, PartialEq)]
enum Lookout {
    Tripwire,
    PageMap,
    /// It vouches for everything, so that tests can show that they fail without the guard.
    Blind,
}

pub struct Canary {
    mapping: Untrusted,
    page_size: usize,
    lookout: Lookout,
    /// A page was found missing. This is never taken back.
    dead: Arc<AtomicBool>,
    /// The settled stamp at which every page was last found in place.
    verified: AtomicU64,
}

impl Canary {
    /// Arms a canary over a range of `file`. Pin the range afterwards.
    pub fn new(file: &File, offset: u64, len: usize, page_size: usize) -> io::Result<Self> {
        open_pagemap().ok_or_else(|| io::Error::other("/proc/self/pagemap is not readable"))?;
        let dead = Arc::new(AtomicBool::new(false));
        let mapping = Untrusted::new(Mapping::foreign(file, offset, len)?, &dead)?;
        mapping.populate()?;
        mapping.set_apart()?;
        let lookout = if test_switch::on("no-guard") {
            Lookout::Blind
        } else if tripwire::set(&mapping).is_ok() {
            Lookout::Tripwire
        } else {
            Lookout::PageMap
        };
        Ok(Self { mapping, page_size, lookout, dead, verified: AtomicU64::new(NEVER) })
    }

    /// The addresses of its mapping and its flag, for prefetching.
    pub fn addresses(&self) -> (usize, usize) {
        (self.mapping.as_ptr() as usize, Arc::as_ptr(&self.dead) as usize)
    }

    /// Whether every page was found in place at this stamp.
    #[inline]
    pub fn was_verified_at(&self, stamp: Option<Stamp>) -> bool {
        stamp.is_some_and(|stamp| stamp.time == self.verified.load(Relaxed))
    }

    /// Whether a part of the range provably has the pages that were pinned. `stamp` was read after
    /// the request was seen, and is `None` where stamps mean nothing.
    #[inline]
    pub fn vouches_for(&self, offset: usize, len: usize, stamp: Option<Stamp>) -> bool {
        match self.lookout {
            Lookout::Blind => true,
            _ if self.was_verified_at(stamp) => true,
            _ if self.dead.load(Relaxed) => false,
            Lookout::Tripwire => self.touch(offset, len),
            // With a stamp, the pinner will answer for this pin again before long.
            Lookout::PageMap if stamp.is_some() && len < WORTH_A_SYSTEM_CALL => false,
            Lookout::PageMap => self.ask_page_map(offset, len),
        }
    }

    #[inline]
    fn touch(&self, offset: usize, len: usize) -> bool {
        if offset + len > self.mapping.len() {
            return false;
        }
        let mut page = offset & !(self.page_size - 1);
        while page < offset + len {
            // SAFETY: the page lies in the mapping. If its entry is gone, the handler of `SIGBUS`
            // sets `dead` and then puts blank memory in the mapping's place.
            unsafe { self.mapping.as_ptr().add(page).read_volatile() };
            page += self.page_size;
        }
        // If we have read that blank memory, on whichever thread's account, we must see the flag.
        fence(Acquire);
        !self.dead.load(Relaxed)
    }

    fn ask_page_map(&self, offset: usize, len: usize) -> bool {
        if !self.mapping.has_entries(offset, len) {
            self.dead.store(true, Relaxed);
        }
        !self.dead.load(Relaxed)
    }

    /// Whether all of the range has the pages that were pinned. `stamp` was read before the call.
    pub fn is_whole(&self, stamp: Option<Stamp>) -> bool {
        if self.lookout == Lookout::Blind {
            return true;
        }
        if self.was_verified_at(stamp) {
            return !self.dead.load(Relaxed);
        }
        let whole = self.ask_page_map(0, self.mapping.len());
        if let Some(stamp) = stamp
            && whole
            && stamp.settled
        {
            self.verified.store(stamp.time, Relaxed);
        }
        whole
    }

    /// For each page, whether its entry is still there. `None` once the tripwire has had the
    /// mapping replaced, which leaves nothing to tell by.
    pub fn entries(&self) -> Option<Vec<bool>> {
        let entries = self.mapping.entries().ok()?;
        (!self.mapping.was_replaced()).then_some(entries)
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{FallocateFlags, MemfdFlags};

    use super::*;

    const PAGE: usize = 4096;

    fn stamp(time: u64, settled: bool) -> Option<Stamp> {
        Some(Stamp { time, settled })
    }

    /// A canary without a tripwire, and its file.
    fn canary() -> (Canary, File) {
        let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(16 * PAGE as u64).unwrap();
        let canary = Canary::new(&file, 0, 16 * PAGE, PAGE).unwrap();
        (Canary { lookout: Lookout::PageMap, ..canary }, file)
    }

    #[test]
    fn only_a_settled_stamp_that_was_verified_spares_a_look_at_the_pages() {
        let (canary, _file) = canary();
        assert!(canary.is_whole(stamp(1, false)));
        assert!(!canary.vouches_for(0, PAGE, stamp(1, true)), "a punch may share that stamp");
        assert!(canary.is_whole(stamp(1, true)));
        assert!(canary.vouches_for(0, PAGE, stamp(1, true)));
        assert!(!canary.vouches_for(0, PAGE, stamp(2, true)));
    }

    #[test]
    fn a_punched_page_ends_a_canary_for_good() {
        let (canary, file) = canary();
        assert!(canary.is_whole(stamp(1, true)));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&file, punch, 15 * PAGE as u64, PAGE as u64).unwrap();
        assert!(canary.vouches_for(0, 15 * PAGE, stamp(2, false)));
        assert!(!canary.vouches_for(15 * PAGE - 16, 32, None));
        assert!(!canary.vouches_for(0, 15 * PAGE, stamp(2, false)));
        assert!(!canary.is_whole(stamp(1, true)));
    }
}
