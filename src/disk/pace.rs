//! What a queue's thread does when a round has brought nothing: spin, poll or sleep.

use super::instance::Disk;
use super::poll::Poll;
use crate::store::Io;
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::back_off;

/// How long an empty queue is polled, if the last silence was short.
const POLL_NS: u64 = 100_000;
const SHORT_SILENCE_NS: u64 = 400_000;
const TRIM_NS: u64 = 250_000_000;
/// The longest sleep that nothing can cut short but a stop.
pub const NAP_NS: u64 = 10_000_000;

/// How a thread with no request in flight is to wait. A stop ends each of these.
pub enum Pause {
    /// It has waited a moment already.
    Over,
    /// Sleep for so many nanoseconds, even if requests come.
    Nap(u64),
    /// Spin until a request comes, or the clock passes this time.
    Watch(u64),
    /// Sleep until a request comes, or for at most so many nanoseconds. Then call [`Pace::woke`].
    Sleep(Option<u64>),
}

pub struct Pace {
    /// The time of `--poll`.
    chosen_poll: Option<u64>,
    poll_for: u64,
    quiet_since: Option<u64>,
    /// The queue may hold device queues, so a sleep must end in time to give them back.
    has_device_queues: bool,
    trimmed_at: u64,
}

impl Pace {
    pub fn new(disk: &Disk) -> Self {
        let chosen_poll = disk.settings.poll.map(Poll::nanoseconds);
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

    /// A silence that was short makes the thread poll through the next one.
    pub fn woke(&mut self) {
        let was_short = self.quiet_since.is_some_and(|since| now_ns() - since < SHORT_SILENCE_NS);
        self.poll_for = self.chosen_poll.unwrap_or(if was_short { POLL_NS } else { 0 });
    }
}

/// Moves the calling thread to the CPUs on which a disk's `queue` should run.
pub fn move_to_cpus(disk: &Disk, queue: usize) {
    let cpus = disk.cpus_for(queue);
    if !cpus.is_empty()
        && let Err(error) = crate::sys::cpus::confine_thread(&cpus)
    {
        warn_throttled!("cannot pin queue {queue} to its CPU: {error}");
    }
}
