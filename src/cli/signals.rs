//! The signals that end a command, caught so that it can tidy up first.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// From its making on, those signals no longer end the process. Programs that it starts get them as
/// usual.
pub struct Caught(Arc<AtomicUsize>);

impl Caught {
    pub fn new() -> std::io::Result<Self> {
        let last = Arc::new(AtomicUsize::new(0));
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            // Under `nohup`, a closed terminal must go on meaning nothing.
            if !crate::sys::process::is_ignored(signal) {
                signal_hook::flag::register_usize(signal, last.clone(), signal as usize)?;
            }
        }
        Ok(Self(last))
    }

    /// Whether there is one to take.
    pub fn has_come(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    /// The last signal that has come since this was last asked.
    pub fn take(&self) -> Option<i32> {
        Some(self.0.swap(0, SeqCst) as i32).filter(|&signal| signal != 0)
    }
}
