//! Slowing a guest that writes faster than the link carries, so that little is left at its pause.
//!
//! While more is unconfirmed than the link carries in a moment, the guest may add to it at half of
//! the link's speed. Writing a block again before it has been taken adds nothing, and is free.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const SECOND_NS: u64 = 1_000_000_000;
/// A link that has confirmed nothing for this long is stalled, and no guest waits for it.
pub const STALL_NS: u64 = SECOND_NS;
/// The time that the backlog may take to send, beyond a round trip.
const BACKLOG_NS: u64 = 20_000_000;
/// However slow the link, a guest gets one request through this often.
const LONGEST_WAIT_NS: u64 = 250_000_000;
/// The backlog that is allowed on any link, since it takes full frames to keep one busy.
const MIN_BACKLOG: u64 = 512 << 10;
/// The time of a frame with less data says little about the link's speed.
const MIN_MEASURED_FRAME: u64 = 64 << 10;
/// Measurements count for half each time that this much has been measured since.
const HALF_LIFE_NS: u64 = 200_000_000;

/// What the sender has seen of its link.
#[derive(Default)]
pub struct LinkSpeed {
    bytes: u64,
    nanoseconds: u64,
    shortest_round_trip: Option<u64>,
    last_answer: u64,
}

impl LinkSpeed {
    /// A frame with this much `data`, which was begun at `began`, has been answered.
    pub fn note_answer(&mut self, data: u64, began: u64, now: u64) {
        let shortest = self.shortest_round_trip.get_or_insert(u64::MAX);
        *shortest = (now - began).min(*shortest);
        if data >= MIN_MEASURED_FRAME {
            if self.nanoseconds > 2 * HALF_LIFE_NS {
                self.bytes /= 2;
                self.nanoseconds /= 2;
            }
            self.bytes += data;
            // Until the last answer, the link was busy with earlier frames.
            self.nanoseconds += self.silent_for(began, now).min(STALL_NS);
        }
        self.last_answer = now;
    }

    /// For how long a frame that was begun at `began` has been the next to be answered.
    pub fn silent_for(&self, began: u64, now: u64) -> u64 {
        now - began.max(self.last_answer)
    }

    fn carries_in(&self, nanoseconds: u64) -> u64 {
        let bytes = u128::from(self.bytes) * u128::from(nanoseconds);
        (bytes / u128::from(self.nanoseconds.max(1))) as u64
    }

    pub fn allowed_backlog(&self) -> u64 {
        self.carries_in(BACKLOG_NS + self.shortest_round_trip.unwrap_or(0)).max(MIN_BACKLOG)
    }
}

/// The sender sets the throttle, and the queues obey it.
#[derive(Default)]
pub struct Throttle {
    /// The throttle is released at this time, whatever has become of the sender.
    until: AtomicU64,
    /// The bytes that may be marked before the throttle engages.
    allowed: AtomicU64,
    bytes_per_second: AtomicU64,
    /// When the guest will have waited for all that it has written.
    paid_at: AtomicU64,
    /// When one request may start even though the guest has not waited long enough.
    next_exception: AtomicU64,
}

impl Throttle {
    /// `in_flight` bytes are sent and not confirmed, and the link has been `silent_for` that long.
    pub fn adjust(&self, link: &LinkSpeed, in_flight: u64, silent_for: u64, now: u64) {
        let speed = link.carries_in(SECOND_NS);
        // Before the link has been measured there is nothing to go by.
        let until = if speed == 0 { 0 } else { now + STALL_NS.saturating_sub(silent_for) };
        self.bytes_per_second.store(speed / 2, Relaxed);
        self.allowed.store((link.allowed_backlog() + 1).saturating_sub(in_flight), Relaxed);
        self.until.store(until, Relaxed);
    }

    pub fn release(&self) {
        self.until.store(0, Relaxed);
    }

    #[inline]
    fn is_engaged(&self, marked: u64, now: u64) -> bool {
        now < self.until.load(Relaxed) && marked >= self.allowed.load(Relaxed)
    }

    /// A write has added `bytes` to what is `marked`.
    #[inline]
    pub fn charge(&self, bytes: u64, marked: u64, now: u64) {
        if !self.is_engaged(marked, now) {
            // The backlog is gone, and with it the reason for any debt.
            if self.paid_at.load(Relaxed) != 0 {
                self.paid_at.store(0, Relaxed);
            }
            return;
        }
        let cost = bytes.saturating_mul(SECOND_NS) / self.bytes_per_second.load(Relaxed).max(1);
        let pay = |paid_at: u64| Some(paid_at.max(now).saturating_add(cost));
        if self.paid_at.fetch_update(Relaxed, Relaxed, pay).is_ok_and(|before| before <= now) {
            self.next_exception.store(now + LONGEST_WAIT_NS, Relaxed);
        }
    }

    /// Nanoseconds until the next request may start.
    #[inline]
    pub fn delay(&self, marked: u64, now: u64) -> u64 {
        if !self.is_engaged(marked, now) {
            return 0;
        }
        let debt = self.paid_at.load(Relaxed).saturating_sub(now);
        let until_exception = self.next_exception.load(Relaxed).saturating_sub(now);
        if debt > 0 && until_exception == 0 {
            self.next_exception.store(now + LONGEST_WAIT_NS, Relaxed);
        }
        debt.min(until_exception)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;
    const MIB: u64 = 1 << 20;

    /// A link that carries `speed` bytes a second, as measured at `now`.
    fn measured(speed: u64, now: u64) -> LinkSpeed {
        let mut link = LinkSpeed::default();
        link.note_answer(0, now - SECOND_NS, now - SECOND_NS);
        link.note_answer(speed, now - SECOND_NS, now);
        link
    }

    /// Ten seconds in which a guest would write `request` bytes every 100 µs. Returns the backlog
    /// at the end, the bytes written, and the longest wait.
    fn simulate(speed: u64, request: u64, mut backlog: u64) -> (u64, u64, u64) {
        let start = 10 * SECOND_NS;
        let link = measured(speed, start);
        let throttle = Throttle::default();
        let (mut written, mut longest_wait, mut last_request) = (0, 0, start);
        for now in (start..start + 10 * SECOND_NS).step_by(100_000) {
            backlog = backlog.saturating_sub(speed / 10_000);
            throttle.adjust(&link, 0, 0, now);
            if throttle.delay(backlog, now) == 0 {
                backlog += request;
                throttle.charge(request, backlog, now);
                written += request;
                longest_wait = longest_wait.max(now - last_request);
                last_request = now;
            }
        }
        (backlog, written, longest_wait)
    }

    #[test]
    fn a_fast_guest_converges_and_then_gets_the_whole_link() {
        let (backlog, written, _) = simulate(100 * MIB, MIB, 250 * MIB);
        assert!(backlog <= 4 * MIB, "{backlog} bytes are left");
        // Half of the link for five seconds, and all of it for five more.
        assert!((740 * MIB..760 * MIB).contains(&written), "{written}");
    }

    #[test]
    fn a_guest_that_is_slower_than_the_link_never_waits() {
        let (.., longest_wait) = simulate(100 * MIB, 4096, 0);
        assert_eq!(longest_wait, 100_000);
    }

    #[test]
    fn no_link_is_slow_enough_to_halt_a_guest() {
        let (.., longest_wait) = simulate(MIN_MEASURED_FRAME, MIB, 1 << 30);
        assert_eq!(longest_wait, LONGEST_WAIT_NS);
    }

    #[test]
    fn the_throttle_releases_after_a_second_without_an_answer_or_a_sender() {
        let now = 10 * SECOND_NS;
        let throttle = Throttle::default();
        throttle.adjust(&measured(MIB, now), 0, 900 * MILLISECOND, now);
        throttle.charge(100 * MIB, 100 * MIB, now);
        assert!(throttle.delay(100 * MIB, now + 99 * MILLISECOND) > 0);
        assert_eq!(throttle.delay(100 * MIB, now + 100 * MILLISECOND), 0);
    }
}
