//! Through a piece's gate, a move learns which parts of the piece were written, and whatever needs
//! the piece to stand still makes writes wait.
//!
//! Queues only look at two flags. Whoever sets one waits for a grace period, after which every
//! write that missed the change has ended. [`Tracked`] and [`Frozen`] exist only from then on.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::sync::{AtomicBool, AtomicU64, Grace};

/// Only one thread at a time may track a gate. A move may freeze one that a save has frozen.
#[derive(Default)]
pub struct WriteGate {
    /// The number of [`Frozen`]s.
    freezes: AtomicU64,
    tracked: AtomicBool,
    /// While the gate is tracked, a bit for each part of the piece that has been written.
    written: AtomicU64,
}

/// No write to the piece is running, and none starts until this is dropped.
pub struct Frozen<'a>(&'a WriteGate);

/// Every write to the piece that is running, or starts before this is dropped, is noted.
pub struct Tracked<'a>(&'a WriteGate);

impl WriteGate {
    /// Whether a write may start now. `parts` gives a bit for each part that it touches.
    #[inline]
    pub fn admits(&self, parts: impl FnOnce() -> u64) -> bool {
        if self.freezes.load(Acquire) != 0 {
            return false;
        }
        if self.tracked.load(Acquire) {
            self.written.fetch_or(parts(), Relaxed);
        }
        true
    }

    pub fn track(&self, grace: &Grace) -> Tracked<'_> {
        self.written.store(0, SeqCst);
        self.tracked.store(true, SeqCst);
        grace.synchronize();
        Tracked(self)
    }

    pub fn freeze(&self, grace: &Grace) -> Frozen<'_> {
        self.freezes.fetch_add(1, SeqCst);
        grace.synchronize();
        Frozen(self)
    }

    /// Freezes several gates with one grace period, so that their pieces show one moment.
    pub fn freeze_all<'a>(gates: impl Iterator<Item = &'a Self>, grace: &Grace) -> Vec<Frozen<'a>> {
        let mut frozen = Vec::new();
        for gate in gates {
            gate.freezes.fetch_add(1, SeqCst);
            frozen.push(Frozen(gate));
        }
        grace.synchronize();
        frozen
    }
}

impl<'a> Tracked<'a> {
    /// Freezes the piece, and returns a bit for each part that was written while it was tracked.
    pub fn freeze(self, grace: &Grace) -> (Frozen<'a>, u64) {
        let frozen = self.0.freeze(grace);
        (frozen, self.0.written.load(SeqCst))
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        self.0.tracked.store(false, SeqCst);
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.freezes.fetch_sub(1, SeqCst);
    }
}
