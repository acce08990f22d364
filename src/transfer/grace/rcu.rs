//! Tables that queue threads read with no lock.
//!
//! Whoever replaces an entry waits, before freeing the old one, until every queue has finished the
//! jobs that it began before the change. That wait is a *grace period*. The writer starts a new
//! *epoch*, and each queue reports the newest epoch before which all its jobs have ended.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicPtr, AtomicU64, Mutex, fence, wait_until};

/// Later than any epoch, so nobody waits for a reader that reports it.
const ASLEEP: u64 = u64::MAX;
/// The identity of no [`Grace`].
const UNCLAIMED: u64 = 0;

#[repr(align(128))]
struct Epoch(AtomicU64);

/// The readers of one disk's tables.
pub struct Grace {
    identity: u64,
    epoch: Epoch,
    readers: Mutex<Vec<Arc<Epoch>>>,
}

impl Grace {
    pub fn new() -> Arc<Self> {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        Arc::new(Self {
            identity: NEXT.fetch_add(1, Relaxed),
            epoch: Epoch(AtomicU64::new(0)),
            readers: Mutex::new(Vec::new()),
        })
    }

    pub fn reader(self: &Arc<Self>) -> Reader {
        let reached = Arc::new(Epoch(AtomicU64::new(ASLEEP)));
        self.readers.lock().push(reached.clone());
        let mut reader = Reader { grace: self.clone(), identity: self.identity, reached };
        reader.wake();
        reader
    }

    /// Starts a grace period, and returns its epoch.
    pub fn begin(&self) -> u64 {
        let epoch = self.epoch.0.fetch_add(1, SeqCst) + 1;
        // With the fence in `wake`: either we see a reader awake, or it sees our changes.
        fence(SeqCst);
        epoch
    }

    /// Whether the period that [`Self::begin`] started is over. This never waits.
    pub fn has_ended(&self, epoch: u64) -> bool {
        self.readers.lock().iter().all(|reached| reached.0.load(Acquire) >= epoch)
    }

    /// Returns once no job that began before the call is running. Every job that begins later sees
    /// what this thread did before the call. A reader must not call it.
    pub fn synchronize(&self) {
        let epoch = self.begin();
        let readers = self.readers.lock().clone();
        for reached in readers {
            wait_until(|| reached.0.load(Acquire) >= epoch);
        }
    }

    /// Returns replaced entries once no reader can be using them.
    pub fn reclaim<T>(&self, retired: impl IntoIterator<Item = Retired<T>>) -> Vec<Arc<T>> {
        let retired: Vec<_> = retired.into_iter().filter(|old| old.entry.is_some()).collect();
        let is_ours = |old: &Retired<T>| [UNCLAIMED, self.identity].contains(&old.read_under);
        assert!(retired.iter().all(is_ours), "an entry was read under another disk's grace");
        if !retired.is_empty() {
            self.synchronize();
        }
        retired.into_iter().filter_map(|old| ManuallyDrop::into_inner(old.entry)).collect()
    }
}

/// One queue thread's right to read the tables.
pub struct Reader {
    grace: Arc<Grace>,
    /// A copy of the grace's identity, which saves the hot path a pointer.
    identity: u64,
    reached: Arc<Epoch>,
}

impl Reader {
    /// The epoch that a writer is waiting for this reader to reach, if any.
    #[inline]
    pub(crate) fn behind(&mut self) -> Option<u64> {
        let epoch = self.grace.epoch.0.load(Acquire);
        (epoch != self.reached.0.load(Relaxed)).then_some(epoch)
    }

    /// Declares finished every job that began before `behind` returned `epoch`.
    pub(crate) fn reach(&mut self, epoch: u64) {
        self.reached.0.store(epoch, Release);
    }

    /// Keeps no writer waiting during `sleep`. No job may be running.
    pub(crate) fn while_asleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.reached.0.store(ASLEEP, Release);
        let result = sleep();
        self.wake();
        result
    }

    fn wake(&mut self) {
        self.reached.0.store(self.grace.epoch.0.load(Acquire), Release);
        // A writer that still saw us asleep made its change before this fence, so we see it.
        fence(SeqCst);
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.reached.0.store(ASLEEP, Release);
        self.grace.readers.lock().retain(|other| !Arc::ptr_eq(other, &self.reached));
    }
}

/// A table entry.
///
/// It belongs to the [`Grace`] of its first reader. A grace period of any other would not wait for
/// that reader, so using another is a bug, and panics rather than free memory that is in use.
pub struct Rcu<T> {
    current: AtomicPtr<T>,
    read_under: AtomicU64,
    owner: Mutex<Option<Arc<T>>>,
}

/// A replaced entry. Unless it is given to [`Grace::reclaim`], it is leaked.
#[must_use]
pub struct Retired<T> {
    entry: ManuallyDrop<Option<Arc<T>>>,
    read_under: u64,
}

impl<T> Default for Rcu<T> {
    fn default() -> Self {
        Self {
            current: AtomicPtr::new(std::ptr::null_mut()),
            read_under: AtomicU64::new(UNCLAIMED),
            owner: Mutex::new(None),
        }
    }
}

impl<T> Rcu<T> {
    #[inline]
    pub fn get<'a>(&'a self, reader: &'a Reader) -> Option<&'a T> {
        if self.read_under.load(Acquire) != reader.identity {
            self.claim(reader);
        }
        // SAFETY: only this reader's grace can reclaim a replaced entry, and it waits until the
        // reader moves on, which the borrow prevents.
        unsafe { self.current.load(Acquire).as_ref() }
    }

    #[cold]
    fn claim(&self, reader: &Reader) {
        // Under the lock, so that `replace` either sees the claim or comes before our read.
        let _owner = self.owner.lock();
        let claimed = self.read_under.load(Relaxed);
        assert!([UNCLAIMED, reader.identity].contains(&claimed), "a table is read by two disks");
        self.read_under.store(reader.identity, Release);
    }

    /// Where the entry was a moment ago. That is good for a prefetch, and for nothing else.
    #[inline]
    pub fn address(&self) -> usize {
        self.current.load(Relaxed) as usize
    }

    /// The entry, for threads that are not readers.
    pub fn snapshot(&self) -> Option<Arc<T>> {
        self.owner.lock().clone()
    }

    pub fn replace(&self, new: Option<Arc<T>>) -> Retired<T> {
        let mut owner = self.owner.lock();
        self.current.store(new.as_ref().map_or(std::ptr::null(), Arc::as_ptr).cast_mut(), Release);
        let entry = ManuallyDrop::new(std::mem::replace(&mut *owner, new));
        Retired { entry, read_under: self.read_under.load(Relaxed) }
    }
}
