//! How many more descriptors the parent can hold, which limits how many pieces there can be.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use rustix::process::{Pid, Resource};

/// How many descriptors the parent holds for all stores.
static PERSISTED: AtomicU64 = AtomicU64::new(0);

/// Counts one descriptor that the parent holds, for as long as it lives.
///
/// A new serving process receives them all at once, and then opens all that this one has open. A
/// disk that grew past that point could never be taken over, so it stops growing before.
pub struct PersistedDescriptor(());

impl PersistedDescriptor {
    pub fn new() -> Self {
        PERSISTED.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for PersistedDescriptor {
    fn drop(&mut self) {
        PERSISTED.fetch_sub(1, Relaxed);
    }
}

/// The lower of our own limit and the parent's, which the next serving process will inherit.
fn descriptor_limit() -> u64 {
    let parent = Pid::as_raw(rustix::process::getppid());
    let limits = std::fs::read_to_string(format!("/proc/{parent}/limits")).unwrap_or_default();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files"));
    let parents = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
    let own = rustix::process::getrlimit(Resource::Nofile).current;
    own.into_iter().chain(parents).min().unwrap_or(u64::MAX)
}

/// How many more descriptors may be taken for good.
pub fn spare_descriptors() -> u64 {
    // Listing them takes a descriptor too, so this fails when none is free.
    let Ok(open) = std::fs::read_dir("/proc/self/fd") else { return 0 };
    let limit = descriptor_limit();
    // For front ends and commands that come later, and for starting a process.
    let headroom = (limit / 4).clamp(32, 1024);
    limit.saturating_sub(open.count() as u64 + PERSISTED.load(Relaxed) + headroom)
}

/// Fails unless the parent can hold the descriptors of that many more `pieces`.
pub fn check_descriptors(pieces: usize) -> Result<()> {
    let spare = if pieces == 0 { 0 } else { spare_descriptors() };
    ensure!(
        pieces as u64 <= spare,
        "the limit of {} open files leaves room for {spare} more pieces of memory, and {pieces} \
         would be needed: raise it (ulimit -Hn, or LimitNOFILE=)",
        descriptor_limit()
    );
    Ok(())
}
