//! Doing something else while a row runs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

/// Does `work` while another thread runs `background`, which is told whether to go on.
pub fn alongside<W, B: Send>(
    background: impl FnOnce(&dyn Fn() -> bool) -> Result<B> + Send,
    work: impl FnOnce() -> Result<W>,
) -> Result<(W, B)> {
    let working = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| background(&|| working.load(Relaxed)));
        let result = work();
        working.store(false, Relaxed);
        Ok((result?, thread.join().ok().context("a thread failed")??))
    })
}
