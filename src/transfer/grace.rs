//! Read-copy-update for memory that devices may still be copying.
//!
//! Queue threads read tables with no lock. Whoever replaces an entry waits, before freeing the old
//! one, until every queue has finished the jobs that it began before the change.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, fence};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

const ASLEEP: u64 = u64::MAX;

#[repr(align(128))]
struct Epoch(AtomicU64);

/// The readers of one disk's tables.
pub struct Grace {
    epoch: Epoch,
    readers: Mutex<Vec<Weak<Epoch>>>,
}

impl Grace {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { epoch: Epoch(AtomicU64::new(0)), readers: Mutex::default() })
    }

    pub fn reader(self: &Arc<Self>) -> Reader {
        let seen = Arc::new(Epoch(AtomicU64::new(ASLEEP)));
        let mut readers = self.readers.lock();
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&seen));
        let mut reader = Reader { grace: self.clone(), seen };
        reader.while_asleep(|| ());
        reader
    }

    /// Returns once no job that began before the call is running. A reader must not call it.
    pub fn synchronize(&self) {
        let epoch = self.epoch.0.fetch_add(1, SeqCst) + 1;
        let readers = self.readers.lock().clone();
        let began = crate::sys::now_ns();
        for reader in readers {
            while reader.upgrade().is_some_and(|seen| seen.0.load(SeqCst) < epoch) {
                super::back_off(crate::sys::now_ns() - began);
            }
        }
    }

    /// Hands back replaced entries once no reader can be using them.
    pub fn reclaim<T>(&self, retired: impl IntoIterator<Item = Retired<T>>) -> Vec<Arc<T>> {
        let retired: Vec<_> = retired.into_iter().filter(|old| old.0.is_some()).collect();
        if !retired.is_empty() {
            self.synchronize();
        }
        retired.into_iter().filter_map(|old| ManuallyDrop::into_inner(old.0)).collect()
    }
}

/// One queue thread's right to read the tables.
pub struct Reader {
    grace: Arc<Grace>,
    seen: Arc<Epoch>,
}

impl Reader {
    /// The epoch that a writer is waiting for this reader to reach, if any.
    #[inline]
    pub(super) fn behind(&mut self) -> Option<u64> {
        let epoch = self.grace.epoch.0.load(Acquire);
        (epoch != self.seen.0.load(Acquire)).then_some(epoch)
    }

    /// Declares finished every job that began before `behind` returned `epoch`.
    pub(super) fn reach(&mut self, epoch: u64) {
        self.seen.0.store(epoch, Release);
    }

    /// Keeps no writer waiting during `sleep`. No job may be running.
    pub(super) fn while_asleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.seen.0.store(ASLEEP, Release);
        let result = sleep();
        self.seen.0.store(self.grace.epoch.0.load(SeqCst), SeqCst);
        // A writer that still saw us asleep made its change before this.
        fence(SeqCst);
        result
    }
}

/// A table entry. Its readers and its writers must all use the same [`Grace`].
pub struct Rcu<T> {
    current: AtomicPtr<T>,
    owner: Mutex<Option<Arc<T>>>,
}

/// A replaced entry. Unless it is given to [`Grace::reclaim`], it is leaked.
#[must_use]
pub struct Retired<T>(ManuallyDrop<Option<Arc<T>>>);

impl<T> Default for Rcu<T> {
    fn default() -> Self {
        Self { current: AtomicPtr::default(), owner: Mutex::new(None) }
    }
}

impl<T> Rcu<T> {
    #[inline]
    pub fn get<'a>(&'a self, _: &'a Reader) -> Option<&'a T> {
        // SAFETY: a replaced entry lives until this reader moves on, which the borrow prevents.
        unsafe { self.current.load(Acquire).as_ref() }
    }

    /// The entry, for threads that are no readers.
    pub fn snapshot(&self) -> Option<Arc<T>> {
        self.owner.lock().clone()
    }

    pub fn replace(&self, new: Option<Arc<T>>) -> Retired<T> {
        let mut owner = self.owner.lock();
        self.current.store(new.as_ref().map_or(std::ptr::null(), Arc::as_ptr).cast_mut(), SeqCst);
        Retired(ManuallyDrop::new(std::mem::replace(&mut *owner, new)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_writer_waits_for_a_busy_reader_and_not_for_a_sleeping_one() {
        let grace = Grace::new();
        let mut reader = grace.reader();
        reader.while_asleep(|| grace.synchronize());
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| grace.synchronize());
            let epoch = std::iter::repeat_with(|| reader.behind()).flatten().next().unwrap();
            std::thread::sleep(Duration::from_millis(50));
            assert!(!writer.is_finished());
            reader.reach(epoch);
        });
    }
}
