//! The thread that returns a compressed disk's spare memory, and writes to the disk when it is full.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::compaction::Compaction;
use super::slot::SLAB;
use super::space::RESERVED_SLABS;
use super::store::Store;
use super::tight::Tight;
use crate::device::block::PAGE;
use crate::store::linear::Area;

const ROUND: Duration = Duration::from_millis(500);
/// Slabs for it to land in and to be compressed into, so that it need not wait for a new piece.
const FOR_A_LONE_WRITE: usize = 2;
/// How often a disk that is idle looks whether another program has freed memory for it.
const ROUNDS_BETWEEN_LOOKS: u64 = 10;

pub fn run(store: &Store, mut tight: Tight) {
    let mut seen_activity = store.backlog.activity();
    let mut has_more_to_do = true;
    let mut rounds = 0u64;
    let mut next_round = Instant::now();
    loop {
        if Instant::now() >= next_round {
            let activity = store.backlog.activity();
            let recent = activity - std::mem::replace(&mut seen_activity, activity);
            rounds += 1;
            let looks_for_room = rounds.is_multiple_of(ROUNDS_BETWEEN_LOOKS) && wants_room(store);
            if recent > 0 || has_more_to_do || looks_for_room {
                // A busy round leaves room for more writes, so a quiet one has to follow it.
                has_more_to_do = tidy(store, &mut tight, recent as usize) || recent > 0;
            }
            next_round = Instant::now() + ROUND;
        }
        let mut errands = store.errands.lock();
        if errands.stop {
            for write in errands.writes.drain(..) {
                let _ = write.succeeded.set(false);
            }
            return;
        }
        store.is_tight.store(!errands.writes.is_empty(), SeqCst);
        match errands.writes.pop_front() {
            Some(write) => {
                drop(errands);
                let _ = write.succeeded.set(tight.write(store, &write));
            }
            None => {
                store.wake_keeper.wait_until(&mut errands, next_round);
            }
        }
    }
}

fn wants_room(store: &Store) -> bool {
    let heap = &store.space.heap;
    heap.untaken(Area::Home) > 0 && (heap.taken(Area::Spill) > 0 || store.backlog.has_stuck_pages())
}

/// Returns the memory that is not needed after `recent` changes in a round. True if another round
/// might return more.
fn tidy(store: &Store, tight: &mut Tight, recent: usize) -> bool {
    if !tight.held.is_empty() {
        tight.place_held(store);
    }
    // A disk that starts with held pages keeps writes from taking their slots until here.
    store.is_tight.store(false, SeqCst);
    let space = &store.space;
    let _working = store.work_in_background();
    space.notice_losses();
    store.free_retired_slots();
    let keep = slabs_to_keep(store, recent);
    let moved = Compaction { store, excess: &mut tight.excess, gives_way: true }.empty_pieces(keep);
    if store.backlog.has_stuck_pages() && space.areas().iter().any(|&area| space.finds_room(area)) {
        store.backlog.retry_stuck();
    }
    let Some(maintenance) = space.heap.try_maintain() else { return true };
    space.return_empty_pieces(&maintenance, keep);
    store.table.drop_blank_leaves(&store.grace);
    moved
}

/// Under load, holes fill up by themselves, and a piece that is returned would soon be taken again.
fn slabs_to_keep(store: &Store, recent: usize) -> usize {
    if recent == 0 && store.space.slabs.lock().is_empty() {
        return 0;
    }
    let in_use = store.space.heap.taken(Area::Home) as usize;
    let for_writes = (recent * PAGE).min(2 * store.most_waiting_pages() * PAGE + in_use / 8);
    RESERVED_SLABS + FOR_A_LONE_WRITE + for_writes / SLAB
}
