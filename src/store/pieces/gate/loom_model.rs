//! A piece is moved under a queue's writes, in every interleaving that loom can find.

#[path = "write_gate.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the models use a part of the same file")]
mod write_gate;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::sync::{AtomicU64, Grace};
use self::write_gate::WriteGate;
use crate::transfer::loom_model::Rcu;

mod sync {
    pub use crate::transfer::loom_model::Grace;
    pub use crate::transfer::loom_model::sync::{AtomicBool, AtomicU64};
}

/// Its memory is one word. All access to that is relaxed, so loom shows old values to whoever is
/// not ordered after a write by other means.
#[derive(Default)]
struct Piece {
    gate: WriteGate,
    memory: Rcu<AtomicU64>,
}

/// A step of the move that a control leaves out.
#[derive(Clone, Copy, PartialEq)]
enum Omitted {
    Nothing,
    WaitAfterTracking,
    WaitAfterFreezing,
    SecondCopy,
}

/// Tries two writes as a queue does, and returns the last value that the gate let through.
fn write_twice(piece: &Piece, grace: &Arc<Grace>) -> u64 {
    let mut reader = grace.reader();
    let mut acknowledged = 0;
    for value in [1, 2] {
        if let Some(epoch) = reader.behind() {
            reader.reach(epoch);
        }
        if piece.gate.admits(|| 1) {
            piece.memory.get(&reader).unwrap().store(value, Relaxed);
            acknowledged = value;
        }
    }
    acknowledged
}

/// The steps of `copying::move_piece`.
fn move_piece(piece: &Piece, grace: &Grace, omitted: Omitted) {
    // A grace period among no readers waits for nothing.
    let nobody = Grace::new();
    let unless = |step| if omitted == step { &*nobody } else { grace };
    let old = piece.memory.snapshot().unwrap();
    let tracked = piece.gate.track(unless(Omitted::WaitAfterTracking));
    let new = AtomicU64::new(old.load(Relaxed));
    let (frozen, written) = tracked.freeze(unless(Omitted::WaitAfterFreezing));
    if written != 0 && omitted != Omitted::SecondCopy {
        new.store(old.load(Relaxed), Relaxed);
    }
    let retired = piece.memory.replace(Some(Arc::new(new)));
    drop(frozen);
    grace.reclaim([retired]);
}

/// In how many interleavings the move loses an acknowledged write.
fn lost_writes(omitted: Omitted) -> usize {
    let lost = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = lost.clone();
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let grace = Grace::new();
        let piece = Arc::new(Piece::default());
        grace.reclaim([piece.memory.replace(Some(Arc::default()))]);
        let queue = loom::thread::spawn({
            let (piece, grace) = (piece.clone(), grace.clone());
            move || write_twice(&piece, &grace)
        });
        move_piece(&piece, &grace, omitted);
        let acknowledged = queue.join().unwrap();
        if piece.memory.snapshot().unwrap().load(Relaxed) != acknowledged {
            counter.fetch_add(1, Relaxed);
        }
    });
    lost.load(Relaxed)
}

#[test]
fn a_move_loses_no_write() {
    assert_eq!(lost_writes(Omitted::Nothing), 0);
}

#[test]
fn control_a_move_that_omits_any_step_loses_writes() {
    assert!(lost_writes(Omitted::WaitAfterTracking) > 0);
    assert!(lost_writes(Omitted::WaitAfterFreezing) > 0);
    assert!(lost_writes(Omitted::SecondCopy) > 0);
}
