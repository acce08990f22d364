//! Waiting for a device, which can only be polled.

use std::time::Duration;

/// Waits a moment for something that must be polled: the less eagerly, the longer it has taken.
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
