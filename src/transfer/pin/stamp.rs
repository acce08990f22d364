//! The change time of a memory file.

use std::fs::File;
use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

use crate::sys::test_switch;

/// A file's change time, in nanoseconds. On tmpfs it moves with every punch, and also whenever a
/// page is first written through a mapping.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub(super) time: u64,
    /// The clock has moved past it, so any later punch gets another. Before Linux 6.13 stamps move
    /// only once a tick, and one from the present tick proves nothing.
    pub(super) settled: bool,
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
