//! Keeps pinning from costing more than it gains.
//!
//! Some drivers submit nothing while they make a pin. A guest would then be slower in its first
//! seconds than if nothing were ever pinned. So the pinner takes only a small share of the driver's
//! time at first, and more as the pins that it has made speed the queues up.

use std::time::{Duration, Instant};

use super::OpenDevice;

/// The share of the driver's time that pinning may take before any pin has helped.
const FIRST_SHARE: f64 = 0.06;
/// This much more may be taken once all transfers are pinned, and in proportion before that. Pins
/// gain more, but the queues lose time in getting going again after each stall.
const EARNED_SHARE: f64 = 0.3;
/// The pinner works on until this much rest is due. A pin that follows a sleep keeps the driver
/// more than twice as long as one that follows another pin.
const SHORTEST_REST: Duration = Duration::from_millis(40);
/// A pin that was slow for another reason must not hold up the sweep or a disconnection.
const LONGEST_REST: Duration = Duration::from_millis(60);

pub struct Pacing {
    /// When the pinner is back within its share. Its work outside the driver counts as rest.
    rest_until: Instant,
    /// The device's counts at the end of the last rest.
    pinned_bytes: u64,
    staged_bytes: u64,
    /// The share of the bytes between the last two rests that went through pins.
    pinned_share: f64,
}

impl Pacing {
    pub fn new() -> Self {
        Self { rest_until: Instant::now(), pinned_bytes: 0, staged_bytes: 0, pinned_share: 0.0 }
    }

    /// Counts a pin that took `driver_time` in the driver, and sleeps if a rest is due.
    pub fn rest_after_pin(&mut self, device: &OpenDevice, driver_time: Duration) {
        if device.capabilities.pins_without_stalling {
            return;
        }
        let Some(rest) = self.rest_for(driver_time, Instant::now()) else { return };
        std::thread::sleep(rest);
        // On a disk with several such devices the counts mix, which only makes the pace less exact.
        let traffic = device.health.traffic();
        let pinned = traffic.pinned_bytes.saturating_sub(self.pinned_bytes);
        let staged = traffic.staged_bytes.saturating_sub(self.staged_bytes);
        // The first counts include earlier connections, so they give no share.
        if self.staged_bytes > 0 {
            self.pinned_share = pinned as f64 / (pinned + staged).max(1) as f64;
        }
        (self.pinned_bytes, self.staged_bytes) = (traffic.pinned_bytes, traffic.staged_bytes);
    }

    /// Counts a pin that has just ended, and returns the rest to take, if one is due.
    fn rest_for(&mut self, driver_time: Duration, now: Instant) -> Option<Duration> {
        let period = driver_time.div_f64(FIRST_SHARE + EARNED_SHARE * self.pinned_share);
        self.rest_until = (self.rest_until.max(now - driver_time) + period).min(now + LONGEST_REST);
        Some(self.rest_until.saturating_duration_since(now)).filter(|&rest| rest >= SHORTEST_REST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRIVER_TIME: Duration = Duration::from_micros(200);

    /// The driver's share of the time that 1000 pins take, and how many rests lie between them.
    fn pace(mut pacing: Pacing, began: Instant) -> (f64, usize) {
        let mut now = began;
        let mut rests = 0;
        for _ in 0..1000 {
            // The pinner has as much to do outside the driver as in it.
            now += 2 * DRIVER_TIME;
            if let Some(rest) = pacing.rest_for(DRIVER_TIME, now) {
                now += rest;
                rests += 1;
            }
        }
        ((1000 * DRIVER_TIME).div_duration_f64(now - began), rests)
    }

    #[test]
    fn pins_come_in_bursts_that_keep_to_their_share_and_idleness_earns_no_credit() {
        let after_an_idle_hour = Instant::now() + Duration::from_secs(3600);
        let (share, rests) = pace(Pacing::new(), after_an_idle_hour);
        assert!((share / FIRST_SHARE - 1.0).abs() < 0.05, "{share}");
        assert!((10..200).contains(&rests), "{rests}");
        let (share, _) = pace(Pacing { pinned_share: 0.5, ..Pacing::new() }, Instant::now());
        assert!((share / (FIRST_SHARE + EARNED_SHARE / 2.0) - 1.0).abs() < 0.05, "{share}");
    }

    #[test]
    fn one_slow_pin_is_paid_for_with_one_bounded_rest() {
        let mut pacing = Pacing::new();
        let now = Instant::now() + Duration::from_secs(5);
        assert_eq!(pacing.rest_for(Duration::from_secs(5), now), Some(LONGEST_REST));
        assert_eq!(pacing.rest_for(DRIVER_TIME, now + LONGEST_REST + DRIVER_TIME), None);
    }
}
