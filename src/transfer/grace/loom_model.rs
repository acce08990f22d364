//! The grace periods once more, on loom's atomics, so that loom can try every interleaving.

#[path = "rcu.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the models use a part of the same file")]
mod rcu;

use std::sync::Arc;

use loom::cell::UnsafeCell;

pub use rcu::{Grace, Rcu, Reader};

pub mod sync {
    pub use loom::sync::atomic::*;

    /// loom's lock, called as `parking_lot`'s is.
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    pub fn wait_until(done: impl Fn() -> bool) {
        while !done() {
            loom::thread::yield_now();
        }
    }
}

/// Stands for memory on a device. loom fails the model if a job's use of it is not ordered with
/// its freeing, and the job fails it if it finds the memory freed.
struct Memory(UnsafeCell<bool>);

// SAFETY: loom checks every access.
unsafe impl Sync for Memory {}

impl Memory {
    fn new() -> Arc<Self> {
        Arc::new(Self(UnsafeCell::new(true)))
    }

    fn copy(&self) {
        // SAFETY: loom has checked that nothing writes meanwhile.
        assert!(self.0.with(|live| unsafe { *live }), "a job used freed memory");
    }

    fn free(&self) {
        // SAFETY: loom has checked that nothing reads meanwhile.
        self.0.with_mut(|live| unsafe { *live = false });
    }
}

/// Runs `queue` against a thread that replaces the table's entry and frees the old one.
fn against_a_replacement(queue: fn(&Rcu<Memory>, &mut Reader)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let grace = Grace::new();
        let table = Arc::new(Rcu::default());
        // The test holds on to the memory, so that a fault is a failure and no real use after free.
        let old = Memory::new();
        grace.reclaim([table.replace(Some(old.clone()))]);
        let thread = loom::thread::spawn({
            let (grace, table) = (grace.clone(), table.clone());
            move || queue(&table, &mut grace.reader())
        });
        for memory in grace.reclaim([table.replace(Some(Memory::new()))]) {
            memory.free();
        }
        thread.join().unwrap();
    });
}

fn start_job(table: &Rcu<Memory>, reader: &Reader) -> *const Memory {
    table.get(reader).unwrap()
}

fn finish_job(memory: *const Memory) {
    // SAFETY: the test keeps the old memory, and the table the new.
    unsafe { &*memory }.copy();
}

#[test]
fn memory_outlives_the_jobs_of_a_busy_queue() {
    against_a_replacement(|table, reader| {
        let old_job = start_job(table, reader);
        let epoch = reader.behind();
        let new_job = start_job(table, reader);
        finish_job(old_job);
        if let Some(epoch) = epoch {
            reader.reach(epoch);
        }
        finish_job(new_job);
    });
}

#[test]
fn memory_outlives_the_jobs_of_a_queue_that_sleeps_between_them() {
    against_a_replacement(|table, reader| {
        finish_job(start_job(table, reader));
        reader.while_asleep(|| ());
        finish_job(start_job(table, reader));
    });
}

#[test]
#[should_panic]
fn the_model_catches_a_queue_that_reports_before_its_job_has_ended() {
    against_a_replacement(|table, reader| {
        let job = start_job(table, reader);
        if let Some(epoch) = reader.behind() {
            reader.reach(epoch);
        }
        finish_job(job);
    });
}

#[test]
fn nobody_waits_for_a_sleeping_queue() {
    loom::model(|| {
        let grace = Grace::new();
        grace.reader().while_asleep(|| grace.synchronize());
    });
}
