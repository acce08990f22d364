//! The stale-pin guard: how we know that a pin still has the guest's pages.
//!
//! # The danger
//!
//! A guest's memory is a file, and its balloon frees pages by punching holes in that file. A device
//! that has pinned those pages keeps the old ones. When the guest uses the addresses again it gets
//! new pages, and the device would silently copy to and from pages that nobody sees.
//!
//! # Why the guard is exact
//!
//! Each pin has a *canary*: a second mapping of the same range, whose page table entries are filled
//! in before the pin is made. A transfer uses a pin only if the canary's entries are still there.
//!
//! 1. A punch removes the entries. Before it returns, Linux has cleared the entries for its pages
//!    in every mapping of the file, and flushed them from every TLB.
//! 2. A removed entry never comes back. That would take a page fault in the canary, and the canary
//!    is either never touched, or set to raise `SIGBUS` in place of a fault.
//! 3. So if an entry is there, its page has not been punched since before the pin was made. The pin
//!    has that very page.
//! 4. One look is enough, at any time after the request was seen on the ring. A guest puts a page
//!    into a request only once any punch of that page has returned, and does not give the page to
//!    the balloon while the request runs. A guest that breaks this rule garbles only its own
//!    request.
//!
//! Any doubt, such as an entry that the host's swapping has cleared or a system call that fails,
//! sends the transfer through the staging buffer, which is always right.
//!
//! # Three checks that an entry is there, the cheapest first
//!
//! - **The stamp** is the file's change time, which every punch moves before it returns. In the
//!   background, the pinner reads the stamp, checks a whole canary through `/proc/self/pagemap`,
//!   and then notes that stamp. A queue that reads the same stamp, after seeing its requests, knows
//!   that the pinner's answer still holds. That costs one system call a batch.
//! - **The tripwire** is for when the stamp has moved. In a lively guest it usually has, since it
//!   also moves with holes elsewhere and with each first touch of a page. The queue then reads one
//!   byte of each page through the canary. The read succeeds if the entry is there, and otherwise
//!   sets a flag (see `sys::sigbus`). That costs a cache miss, whatever the guest does.
//! - **The page map** stands in for the tripwire where `userfaultfd` is forbidden, as in most
//!   containers. Asking it about one page costs as much as staging the page, so only long transfers
//!   ask. Short ones are staged until the pinner has caught up with the stamp.

mod table;

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, LazyLock};

use rustix::time::{ClockId, clock_gettime};

use crate::sys::mapping::{Mapping, open_pagemap};
use crate::sys::sigbus::{self, Untrusted};
use crate::sys::test_switch;

pub use self::table::{GuestPin, WINDOW, Window, Windows};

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
        && let Err(why) = sigbus::enable_tripwires()
    {
        log::info!(
            "userfaultfd cannot be used ({why}), so short requests are staged while a guest's \
             balloon is at work"
        );
    }
}

/// A file's change time, in nanoseconds. On tmpfs it moves with every punch, and also whenever a
/// page is first written through a mapping.
#[derive(Clone, Copy)]
pub struct Stamp {
    time: u64,
    /// The clock has moved past it, so any later punch gets another stamp. Before Linux 6.13 stamps
    /// move only once a tick, and a stamp from the present tick proves nothing.
    settled: bool,
}

impl Stamp {
    /// The file must be on tmpfs. `None` if the call fails.
    pub fn of(file: &File) -> Option<Self> {
        static TICK: LazyLock<u64> =
            LazyLock::new(|| if test_switch::on("coarse-stamps") { 1 << 29 } else { 1 });
        let ticks = |seconds: i64, nanos: u64| {
            (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanos) / *TICK
        };
        let stat = rustix::fs::fstat(file).ok()?;
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let time = ticks(stat.st_ctime, stat.st_ctime_nsec as _);
        Some(Self { time, settled: ticks(now.tv_sec, now.tv_nsec as u64) > time })
    }
}

/// How a queue checks the entries when the stamp has moved.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    Tripwire,
    PageMap,
    /// It vouches for everything, so that tests can show that they fail without the guard.
    Blind,
}

pub struct Canary {
    mapping: Untrusted,
    page_size: usize,
    check: Check,
    /// A page was found missing. This is never taken back.
    dead: Arc<AtomicBool>,
    /// The settled stamp at which every page was last found in place.
    verified: AtomicU64,
}

impl Canary {
    /// Maps a canary over a range of `file`. Pin the range afterwards.
    pub fn new(file: &File, offset: u64, len: usize, page_size: usize) -> io::Result<Self> {
        open_pagemap().ok_or_else(|| io::Error::other("/proc/self/pagemap is not readable"))?;
        let dead = Arc::new(AtomicBool::new(false));
        let mapping = Untrusted::new(Mapping::foreign(file, offset, len)?, &dead)?;
        mapping.populate()?;
        mapping.set_apart()?;
        let check = if test_switch::on("no-guard") {
            Check::Blind
        } else if sigbus::set_tripwire(&mapping).is_ok() {
            Check::Tripwire
        } else {
            Check::PageMap
        };
        Ok(Self { mapping, page_size, check, dead, verified: AtomicU64::new(NEVER) })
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
        match self.check {
            Check::Blind => true,
            _ if self.was_verified_at(stamp) => true,
            _ if self.dead.load(Relaxed) => false,
            Check::Tripwire => self.touch(offset, len),
            // With a stamp, the pinner will answer for this pin again before long.
            Check::PageMap if stamp.is_some() && len < WORTH_A_SYSTEM_CALL => false,
            Check::PageMap => self.ask_page_map(offset, len),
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
        // If we have read that blank memory, whichever thread tripped, we must see the flag.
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
        if self.check == Check::Blind {
            return true;
        }
        if self.was_verified_at(stamp) {
            return !self.dead.load(Relaxed);
        }
        let whole = self.ask_page_map(0, self.mapping.len());
        if let Some(stamp) = stamp.filter(|stamp| whole && stamp.settled) {
            self.verified.store(stamp.time, Relaxed);
        }
        whole
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::sys::memory_file;

    const PAGE: usize = 4096;

    fn stamp(time: u64, settled: bool) -> Option<Stamp> {
        Some(Stamp { time, settled })
    }

    /// A canary without a tripwire, and its file.
    fn canary() -> (Canary, File) {
        let file = memory_file::create("guest", 16 * PAGE as u64).unwrap();
        let canary = Canary::new(&file, 0, 16 * PAGE, PAGE).unwrap();
        (Canary { check: Check::PageMap, ..canary }, file)
    }

    #[test]
    fn only_a_settled_stamp_that_was_verified_skips_the_check_of_the_pages() {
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
        memory_file::punch_hole(&file, 15 * PAGE as u64, PAGE as u64).unwrap();
        assert!(canary.vouches_for(0, 15 * PAGE, stamp(2, false)));
        assert!(!canary.vouches_for(15 * PAGE - 16, 32, None));
        assert!(!canary.vouches_for(0, 15 * PAGE, stamp(2, false)));
        assert!(!canary.is_whole(stamp(1, true)));
    }
}
