//! Warnings that a guest can trigger at will, kept from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

/// The allowance of one call site: when its period began, and the calls since.
pub struct LogAllowance(Mutex<Option<(Instant, u32)>>);

impl LogAllowance {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// What to append to the message, or `None` to drop it.
    pub fn take(&self) -> Option<&'static str> {
        let mut state = self.0.try_lock()?;
        state.take_if(|(since, _)| since.elapsed() > PERIOD);
        let (_, calls) = state.get_or_insert((Instant::now(), 0));
        *calls = calls.saturating_add(1);
        match *calls {
            ..BURST => Some(""),
            BURST => Some(" (more like this are dropped for up to 10 s)"),
            _ => None,
        }
    }
}

/// Like `log::warn!`, at most five times in ten seconds from each place.
macro_rules! warn_throttled {
    ($($message:tt)*) => {{
        static ALLOWANCE: $crate::text::throttled_log::LogAllowance =
            $crate::text::throttled_log::LogAllowance::new();
        if let Some(suffix) = ALLOWANCE.take() {
            log::warn!("{}{suffix}", format_args!($($message)*));
        }
    }};
}
pub(crate) use warn_throttled;
