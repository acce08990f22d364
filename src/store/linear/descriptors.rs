//! Keeping enough descriptors free for a new serving process to start.
//!
//! The parent holds one for each piece that can outlive its process. A new process receives them
//! all at once, and then opens all that this one has open. A disk that grew past that point could
//! never be taken over, so it stops growing before.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use rustix::process::{Pid, Resource};

/// The pieces of all disks whose descriptors the parent holds.
static KEPT: AtomicU64 = AtomicU64::new(0);

/// Counts one of them for as long as it lives.
pub struct KeptDescriptor(());

impl KeptDescriptor {
    pub fn new() -> Self {
        KEPT.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for KeptDescriptor {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// The limit that the next serving process will inherit.
fn parents_limit() -> Option<u64> {
    let parent = Pid::as_raw(rustix::process::getppid());
    let limits = std::fs::read_to_string(format!("/proc/{parent}/limits")).ok()?;
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files"))?;
    line.split_whitespace().next()?.parse().ok()
}

fn limit() -> u64 {
    let own = rustix::process::getrlimit(Resource::Nofile).current;
    own.into_iter().chain(parents_limit()).min().unwrap_or(u64::MAX)
}

/// How many more descriptors may be taken for good.
pub fn spare() -> u64 {
    // Listing them takes a descriptor too, so this fails when none is free.
    let Ok(open) = std::fs::read_dir("/proc/self/fd") else { return 0 };
    let limit = limit();
    // For front ends and commands that come later, and for starting a process.
    let reserve = (limit / 4).clamp(32, 1024);
    limit.saturating_sub(open.count() as u64 + KEPT.load(Relaxed) + reserve)
}

/// Fails unless the parent can hold the descriptors of that many more `pieces`.
pub fn check_descriptors(pieces: u64) -> Result<()> {
    if pieces == 0 {
        return Ok(());
    }
    let spare = spare();
    ensure!(
        pieces <= spare,
        "the limit of {} open files leaves room for {spare} more pieces of memory, and {pieces} \
         would be needed: raise it (ulimit -Hn, or LimitNOFILE=)",
        limit()
    );
    Ok(())
}
