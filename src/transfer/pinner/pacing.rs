//! Keeps pinning from costing more than it gains.
//!
//! Some drivers submit nothing while they make a pin. A guest would then be slower in its first
//! seconds than if nothing were ever pinned. So the pinner takes only a small share of the driver's
//! time at first, and more as the pins that it has made speed the queues up.

use std::time::{Duration, Instant};

use crate::transfer::open_device::OpenDevice;

/// The share of the driver's time that pinning may take before any pin has helped.
const FIRST_SHARE: f64 = 0.05;
/// This much more may be taken once all transfers are pinned, and in proportion before that. Pins
/// gain more, but the queues lose time in getting going again after each stall.
const EARNED_SHARE: f64 = 0.2;
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
/// A pin that was slow for another reason must not hold up the sweep or a disconnection.
const LONGEST_REST: Duration = Duration::from_millis(20);

pub struct Pacing {
    /// When the last rest ended. What the pinner has done since, outside the driver, is rest too.
    resumed: Instant,
    /// The device's counts at the last look, and when that was.
    looked: Instant,
    pinned_bytes: u64,
    staged_bytes: u64,
    /// The share of the bytes between the last two looks that went through pins.
    pinned_share: f64,
}

impl Pacing {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { resumed: now, looked: now, pinned_bytes: 0, staged_bytes: 0, pinned_share: 0.0 }
    }

    /// Sleeps for as long as a pin that kept `device`'s driver for `driver_time` calls for.
    pub fn rest_after_pin(&mut self, device: &OpenDevice, driver_time: Duration) {
        if !device.driver.pinning_stalls_lanes() {
            return;
        }
        if self.looked.elapsed() >= BETWEEN_LOOKS {
            self.look_at(device);
        }
        let period = driver_time.div_f64(FIRST_SHARE + EARNED_SHARE * self.pinned_share);
        let rest = period.saturating_sub(self.resumed.elapsed());
        std::thread::sleep(rest.min(LONGEST_REST));
        self.resumed = Instant::now();
    }

    /// On a disk with several such devices the counts mix, which only makes the pace less exact.
    fn look_at(&mut self, device: &OpenDevice) {
        let traffic = device.traffic();
        let pinned = traffic.pinned_bytes.saturating_sub(self.pinned_bytes);
        let staged = traffic.staged_bytes.saturating_sub(self.staged_bytes);
        // The first counts are those of earlier connections.
        if self.staged_bytes > 0 {
            self.pinned_share = pinned as f64 / (pinned + staged).max(1) as f64;
        }
        self.looked = Instant::now();
        self.pinned_bytes = traffic.pinned_bytes;
        self.staged_bytes = traffic.staged_bytes;
    }
}
