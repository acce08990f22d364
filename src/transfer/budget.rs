//! How much all disks together may hold on each card, and where the rest is parked. `sharing` sets
//! the figures, and whoever allocates for a disk obeys them.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::device::Spec;

/// Device memory that holds only copies, and so goes to any data that needs the room.
pub trait Reclaimable: Send + Sync {
    fn bytes_on(&self, device: &Spec) -> u64;

    /// The caller must be no reader of any grace period.
    fn reclaim(&self, device: &Spec);
}

#[derive(Default)]
pub struct Budget {
    /// The most on any card.
    pub vram_limit: Mutex<Option<u64>>,
    /// The most that leaves other programs their headroom, for the cards that they want.
    pub allowances: Mutex<HashMap<String, u64>>,
    /// The daemon's `--park-to`.
    pub park_to: Mutex<Option<Spec>>,
    pub caches: Mutex<Vec<Weak<dyn Reclaimable>>>,
    /// The state folder, once it has been made.
    pub(super) state_folder: OnceLock<Spec>,
    pub(super) vram_claims: Claims,
    pub(super) ram_claims: Claims,
}

impl Budget {
    pub fn caches_on(&self, device: &Spec) -> Vec<Arc<dyn Reclaimable>> {
        let all: Vec<_> = self.caches.lock().iter().filter_map(Weak::upgrade).collect();
        all.into_iter().filter(|cache| cache.bytes_on(device) > 0).collect()
    }

    /// `None` if the card may be filled.
    pub(super) fn most_on(&self, card: &str) -> Option<u64> {
        let allowance = self.allowances.lock().get(card).copied();
        allowance.into_iter().chain(*self.vram_limit.lock()).min()
    }
}

/// The bytes that threads are about to allocate. With these counted, two threads do not both take
/// the last room.
#[derive(Default)]
pub(super) struct Claims(AtomicU64);

/// The right to allocate `granted` bytes. Drop it once they are allocated.
pub struct Claim<'a> {
    pub granted: u64,
    wanted: u64,
    claims: &'a Claims,
}

impl Claims {
    pub fn claim(&self, wanted: u64, room: impl FnOnce() -> u64) -> Claim<'_> {
        let by_others = self.0.fetch_add(wanted, SeqCst);
        Claim { granted: room().saturating_sub(by_others).min(wanted), wanted, claims: self }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.claims.0.fetch_sub(self.wanted, SeqCst);
    }
}
