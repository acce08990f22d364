//! Where a queue's thread runs, and what it does when it finds no work: spin, poll or sleep.

use super::instance::Disk;
use super::settings::Poll;
use crate::store::Io;
use crate::sys::host::{self, CpuList};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::back_off;

/// How long an empty queue is polled, if it was last idle for less than `SHORT_IDLE_NS`.
const POLL_NS: u64 = 100_000;
const SHORT_IDLE_NS: u64 = 400_000;
const TRIM_NS: u64 = 250_000_000;
/// The longest [`Pause::Nap`].
pub const NAP_NS: u64 = 10_000_000;

/// How a thread with no request in flight is to wait. A stop ends each of these.
pub enum Pause {
    /// The thread has waited a moment already.
    Over,
    /// Sleep for so many nanoseconds, even if requests come.
    Nap(u64),
    /// Spin until a request comes, or the clock passes this time.
    Watch(u64),
    /// Sleep until a request comes, or for at most so many nanoseconds. Then call `woke`.
    Sleep(Option<u64>),
}

pub struct IdlePolicy {
    /// The nanoseconds of `--poll`, if it was given.
    chosen_poll: Option<u64>,
    poll_for: u64,
    quiet_since: Option<u64>,
    /// The thread may have borrowed device queues, so a sleep must end in time to return them.
    has_device_queues: bool,
    trimmed_at: u64,
}

impl IdlePolicy {
    pub fn new(disk: &Disk) -> Self {
        let chosen_poll = disk.settings.poll.map(|poll| match poll {
            Poll::For(time) => u64::try_from(time.as_nanos()).unwrap_or(u64::MAX),
            Poll::Always => u64::MAX,
        });
        Self {
            chosen_poll,
            poll_for: chosen_poll.unwrap_or(0),
            quiet_since: None,
            has_device_queues: true,
            trimmed_at: now_ns(),
        }
    }

    /// Gives back device queues that are unused, or that another queue is waiting for.
    #[inline]
    pub fn trim_if_due(&mut self, now: u64, io: &mut Io<'_>) {
        if now.saturating_sub(self.trimmed_at) > TRIM_NS {
            self.has_device_queues = io.trim();
            self.trimmed_at = now;
        }
    }

    /// Something has happened in this round.
    #[inline]
    pub fn note_progress(&mut self) {
        self.quiet_since = None;
        self.has_device_queues = true;
    }

    /// Waits a moment for requests that are in flight.
    #[inline]
    pub fn wait_for_devices(&mut self, now: u64) {
        back_off(now - *self.quiet_since.get_or_insert(now));
    }

    /// Nothing is in flight, and the next request may not start for `delay` nanoseconds.
    #[inline]
    pub fn pause(&mut self, now: u64, delay: u64) -> Pause {
        let since = *self.quiet_since.get_or_insert(now);
        if delay > 0 {
            Pause::Nap(delay.min(NAP_NS))
        } else if now - since < self.poll_for.min(POLL_NS) {
            back_off(now - since);
            Pause::Over
        } else if now - since < self.poll_for {
            Pause::Watch(since.saturating_add(self.poll_for).min(now + TRIM_NS))
        } else {
            Pause::Sleep(self.has_device_queues.then_some(TRIM_NS))
        }
    }

    /// After a short idle time, the thread polls through the next.
    pub fn woke(&mut self) {
        let was_short = self.quiet_since.is_some_and(|since| now_ns() - since < SHORT_IDLE_NS);
        self.poll_for = self.chosen_poll.unwrap_or(if was_short { POLL_NS } else { 0 });
    }
}

/// Moves the thread of a disk's `queue` to its own CPU, or else near the disk's GPUs.
pub fn move_to_cpus(disk: &Disk, queue: usize) {
    let cpus = if let Some(CpuList(list)) = &disk.settings.cpus {
        vec![list[queue % list.len()]]
    } else {
        let usage = disk.store.usage_with_cache();
        let addresses = usage.iter().filter_map(|it| it.open.as_ref()?.info.pci.as_deref());
        addresses.flat_map(host::cpus_near).collect()
    };
    if !cpus.is_empty()
        && let Err(error) = host::set_affinity(&cpus)
    {
        warn_throttled!("cannot pin queue {queue} to its CPU: {error}");
    }
}
