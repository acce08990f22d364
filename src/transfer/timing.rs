//! How to wait for a device, which can only be polled, and for how long.

use std::time::Duration;

use crate::device::Capabilities;
use crate::sys::test_switch;

/// A device that makes no progress for this many ticks has hung. Time is counted in ticks rather
/// than read from a clock, so that a process that was stopped or suspended blames no device.
const TICKS_TO_HANG: u32 = 40;

/// Storage gets longer than a GPU. Linux itself waits 30 s for a disk, and then tries again.
pub fn ticks_to_hang(capabilities: Capabilities) -> u32 {
    if capabilities.is_storage { 6 * TICKS_TO_HANG } else { TICKS_TO_HANG }
}

pub fn tick() -> Duration {
    if test_switch::on("long-timeouts") {
        return Duration::from_secs(3);
    }
    Duration::from_millis(if test_switch::on("short-timeouts") { 40 } else { 250 })
}

/// How long a GPU may make no progress.
pub fn timeout() -> Duration {
    tick() * TICKS_TO_HANG
}

/// Pauses between two polls. The longer the wait has lasted, the longer the pause.
#[inline]
pub fn back_off(waited_ns: u64) {
    match waited_ns {
        ..30_000 => std::hint::spin_loop(),
        30_000..500_000 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_nanos((waited_ns / 16).min(2_000_000))),
    }
}

/// Like [`back_off`], but it always sleeps. It is for work that no guest is waiting for, where the
/// CPU's time matters more than a prompt answer.
pub fn nap(waited_ns: u64) {
    std::thread::sleep(Duration::from_nanos((waited_ns / 8).clamp(50_000, 2_000_000)));
}
