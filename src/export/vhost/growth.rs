//! Telling a front end that the disk has grown.
//!
//! It is told on a second socket, which it passes to us, and answers by reading the configuration
//! on the first. QEMU ignores the news while its guest is paused, so it is repeated until then.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use vhost::vhost_user::message::BackendReq;

use super::wire;

const REPEAT: Duration = Duration::from_millis(900);

#[derive(Default)]
pub struct Growth {
    pub channel: Option<UnixStream>,
    /// The size that the front end last read.
    pub known_size: u64,
    /// The size that it was last told of, and when.
    told: Option<(u64, Instant)>,
}

impl Growth {
    pub fn announce(&mut self, size: u64) {
        let Some(channel) = &self.channel else { return };
        let just_told = self.told.is_some_and(|(told, at)| told == size && at.elapsed() < REPEAT);
        if size != self.known_size && !just_told {
            // A front end that does not read its end misses nothing but repetitions.
            let _ = wire::notify(channel, BackendReq::CONFIG_CHANGE_MSG.into());
            self.told = Some((size, Instant::now()));
        }
    }
}
