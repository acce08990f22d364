//! Which devices are not to be asked for a pin, so that none is asked in vain again and again.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::device::{Error, ErrorKind};
use crate::transfer::open_device::OpenDevice;
use crate::transfer::region::Region;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(256);

/// What one device has refused during this connection.
struct Record {
    device: Weak<OpenDevice>,
    banned: bool,
    /// The regions that it can never pin.
    regions: Vec<Weak<Region>>,
    /// After a failure that may pass, there is a pause, which doubles until a pin succeeds.
    pause: Duration,
    not_before: Instant,
}

#[derive(Default)]
pub struct Refusals(Vec<Record>);

impl Refusals {
    fn of(&mut self, device: &Arc<OpenDevice>) -> &mut Record {
        self.0.retain(|record| record.device.strong_count() > 0);
        match self.0.iter().position(|record| record.device.as_ptr() == Arc::as_ptr(device)) {
            Some(index) => &mut self.0[index],
            None => self.0.push_mut(Record {
                device: Arc::downgrade(device),
                banned: false,
                regions: Vec::new(),
                pause: Duration::ZERO,
                not_before: Instant::now(),
            }),
        }
    }

    pub fn may_ask(&mut self, device: &Arc<OpenDevice>, region: &Arc<Region>) -> bool {
        let record = self.of(device);
        !record.banned
            && Instant::now() >= record.not_before
            && record.regions.iter().all(|refused| refused.as_ptr() != Arc::as_ptr(region))
    }

    pub fn succeeded(&mut self, device: &Arc<OpenDevice>) {
        self.of(device).pause = Duration::ZERO;
    }

    pub fn failed(&mut self, device: &Arc<OpenDevice>, region: &Arc<Region>, error: &Error) {
        let record = self.of(device);
        if error.kind == ErrorKind::Unsupported {
            record.regions.retain(|refused| refused.strong_count() > 0);
            record.regions.push(Arc::downgrade(region));
        } else {
            record.pause = (record.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            record.not_before = Instant::now() + record.pause;
        }
    }

    /// The device gets no more pins during this connection.
    pub fn ban(&mut self, device: &Arc<OpenDevice>) {
        self.of(device).banned = true;
    }

    pub fn is_banned(&mut self, device: &Arc<OpenDevice>) -> bool {
        self.of(device).banned
    }
}
