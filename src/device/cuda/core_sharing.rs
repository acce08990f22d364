//! Decides who may keep a kernel resident on the GPU: not too many of our queues, and none beside a
//! *neighbour*, which is another program on the same GPU.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The longest that a kernel stays. Far below any display watchdog.
pub const LIFE_NS: u64 = 20_000_000;
/// Every GPU that the kernel supports runs at least this many kernels at once.
const MAX_RESIDENT: usize = 16;
/// Two preemptions this close together mean a neighbour. A single one may be a brief query.
const STRIKE_NS: u64 = 30_000_000;
const SHORTEST_BACKOFF_NS: u64 = 50_000_000;
const LONGEST_BACKOFF_NS: u64 = 800_000_000;

#[derive(Default)]
pub struct CoreSharing {
    /// When each [`KernelLease`] runs out. Leases lapse rather than being returned, since a queue
    /// may be asleep when its kernel exits.
    leases: Box<[AtomicU64]>,
    last_preemption: AtomicU64,
    backoff: AtomicU64,
    yield_cores_until: AtomicU64,
}

/// The right to keep one kernel resident.
#[derive(Clone, Copy)]
pub struct KernelLease {
    index: usize,
    until: u64,
}

impl CoreSharing {
    pub fn new(multiprocessors: usize) -> Self {
        // Half the card stays free for queues without a lease, whose kernels come and go.
        let leases = (multiprocessors / 2).clamp(1, MAX_RESIDENT);
        Self { leases: (0..leases).map(|_| AtomicU64::new(0)).collect(), ..Self::default() }
    }

    /// Renews `old` or takes a lapsed lease. A queue's `extra` kernels get only half of them.
    pub fn lease(&self, old: Option<KernelLease>, extra: bool, now: u64) -> Option<KernelLease> {
        let until = now + LIFE_NS + LIFE_NS / 4;
        let take = |index: usize, from: u64| {
            let taken = self.leases[index].compare_exchange(from, until, Relaxed, Relaxed);
            taken.is_ok().then_some(KernelLease { index, until })
        };
        let first = if extra { self.leases.len().div_ceil(2) } else { 0 };
        old.and_then(|old| take(old.index, old.until)).or_else(|| {
            (first..self.leases.len()).find_map(|index| {
                let end = self.leases[index].load(Relaxed);
                (end < now).then(|| take(index, end))?
            })
        })
    }

    #[inline]
    pub fn is_yielding(&self, now: u64) -> bool {
        now < self.yield_cores_until.load(Relaxed)
    }

    /// Notes that a kernel lost the GPU to another process, or waited for it. While that keeps
    /// happening, launches pause for longer and longer. The first kernel after a pause is a probe.
    pub fn preempted(&self, now: u64) {
        let since = now.saturating_sub(self.last_preemption.load(Relaxed));
        // All our kernels lose the GPU at once, which is one event.
        if self.is_yielding(now) || since < 1_000_000 {
            return;
        }
        self.last_preemption.store(now, Relaxed);
        let backoff = if now.saturating_sub(self.yield_cores_until.load(Relaxed)) < STRIKE_NS {
            (self.backoff.load(Relaxed) * 2).clamp(SHORTEST_BACKOFF_NS, LONGEST_BACKOFF_NS)
        } else if since < STRIKE_NS {
            SHORTEST_BACKOFF_NS
        } else {
            return;
        };
        self.backoff.store(backoff, Relaxed);
        self.yield_cores_until.store(now + backoff, Relaxed);
    }
}

/// Notices a neighbour by how long one channel's kernels wait to start.
///
/// A kernel that finishes its backlog within one time slice is never preempted, and so never sees
/// the neighbour, though each launch takes the GPU from it.
#[derive(Default)]
pub struct StartWatch {
    /// When the kernel that has not yet shown any progress was launched.
    pub launched: Option<u64>,
    /// It rises with each slow start, and falls more slowly with each quick one.
    suspicion: u8,
}

impl StartWatch {
    /// No idle GPU takes this long, and another program's time slice is longer.
    const SLOW_NS: u64 = 800_000;
    /// Three slow starts in a row. One or two may be our own doing, such as an unpinning.
    const CERTAIN: u8 = 6;

    /// Notes whether the kernel has made progress. The caller reads `now` before it looks, so that
    /// a delay of this thread is never blamed on the GPU. True if there must be a neighbour.
    pub fn look(&mut self, now: u64, made_progress: bool) -> bool {
        let Some(launched) = self.launched else { return false };
        if made_progress {
            self.launched = None;
            self.suspicion = self.suspicion.saturating_sub(1);
        } else if now - launched > Self::SLOW_NS {
            self.launched = None;
            self.suspicion = (self.suspicion + 2).min(Self::CERTAIN);
            return self.suspicion == Self::CERTAIN;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn a_small_card_keeps_half_its_multiprocessors_free() {
        let cores = CoreSharing::new(6);
        let leases: Vec<_> = (0..64).filter_map(|_| cores.lease(None, false, MS)).collect();
        assert_eq!(leases.len(), 3);
        assert!(cores.lease(Some(leases[1]), false, 2 * MS).is_some());
        assert!(cores.lease(Some(leases[1]), false, 3 * MS).is_none(), "the lease was renewed");
        assert!(cores.lease(None, false, 100 * MS).is_some());
    }

    #[test]
    fn only_a_run_of_slow_starts_means_a_neighbour() {
        let mut watch = StartWatch::default();
        let mut start = |slow: bool| {
            watch.launched = Some(MS);
            // Progress that is seen late says nothing of when the kernel started.
            watch.look(5 * MS, !slow)
        };
        let verdicts = [true, true, false, false, false, false, true, true, true].map(&mut start);
        assert_eq!(verdicts.iter().position(|&neighbour| neighbour), Some(8));
        assert!(!start(false) && start(true), "one quick start does not clear it");
    }

    #[test]
    fn repeated_preemption_gives_way_for_a_growing_but_bounded_time() {
        let cores = CoreSharing::new(6);
        cores.preempted(1000 * MS);
        assert!(!cores.is_yielding(1001 * MS));
        let mut now = 1004 * MS;
        for backoff in [50, 100, 200, 400, 800, 800] {
            cores.preempted(now);
            assert!(cores.is_yielding(now + (backoff - 1) * MS));
            assert!(!cores.is_yielding(now + backoff * MS));
            now += (backoff + 4) * MS;
        }
    }
}
