//! Keeps threads that have called the driver from exiting while a device is being destroyed.
//!
//! NVIDIA's driver 580 deadlocks otherwise, and with it every device of the process.
//! `vkDestroyDevice` holds the driver's global lock while it joins a thread of the driver's. That
//! thread's destructors need a second lock. One of our threads, as it exits, runs the driver's
//! destructors too: they take the second lock, and then wait for the global one.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::without_provenance;
use std::sync::LazyLock;

use parking_lot::{RwLock, RwLockWriteGuard};

/// A thread holds this for reading while it runs the driver's destructors.
static EXITS: RwLock<()> = RwLock::new(());

/// Waits for the threads that are exiting. No other begins to exit while the result lives.
pub fn block_exits() -> RwLockWriteGuard<'static, ()> {
    EXITS.write()
}

/// A table of the driver's functions. A thread that uses it is subject to [`block_exits`].
pub struct Tracked<T>(T);

impl<T> Tracked<T> {
    pub fn new(functions: T) -> Self {
        Self(functions)
    }
}

impl<T> Deref for Tracked<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // It is gone only if this thread is exiting already.
        let _ = LOCK_AT_EXIT.try_with(|_| ());
        &self.0
    }
}

thread_local! {
    static LOCK_AT_EXIT: LockAtExit = const { LockAtExit };
}

/// glibc drops a thread's Rust values first. It then calls the destructors of the thread's pthread
/// keys, the driver's among them, in this many rounds at most (`PTHREAD_DESTRUCTOR_ITERATIONS`).
const LAST_ROUND: usize = 4;

/// Its value is the number of the coming round. `None` if the process has used up its keys.
static ROUND: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
    let mut key = 0;
    // SAFETY: the key is written to a live variable, and the destructor is a plain function.
    (unsafe { libc::pthread_key_create(&mut key, Some(unlock_in_last_round)) } == 0).then_some(key)
});

/// Has [`unlock_in_last_round`] called in that round. False if it will not be.
fn ask_for_round(round: usize) -> bool {
    // SAFETY: the key is never deleted, and its value is never read as an address.
    ROUND.is_some_and(
        |key| unsafe { libc::pthread_setspecific(key, without_provenance(round)) } == 0,
    )
}

struct LockAtExit;

impl Drop for LockAtExit {
    fn drop(&mut self) {
        if ask_for_round(1) {
            std::mem::forget(EXITS.read());
        }
    }
}

extern "C" fn unlock_in_last_round(round: *mut c_void) {
    if round.addr() == LAST_ROUND || !ask_for_round(round.addr() + 1) {
        // SAFETY: the key has a value only in a thread that has forgotten its guard.
        unsafe { EXITS.force_unlock_read() };
    }
}

#[test]
fn a_tracked_thread_holds_the_lock_while_a_drivers_destructor_runs_and_then_lets_go() {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    static WAS_LOCKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn destructor(_: *mut c_void) {
        WAS_LOCKED.store(EXITS.try_write().is_none(), Relaxed);
    }
    // In each round, the destructor of a later key comes after ours.
    ROUND.unwrap();
    let mut key = 0;
    // SAFETY: as for `ROUND`.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(destructor)) }, 0);
    let key = Tracked::new(key);
    // SAFETY: as in `ask_for_round`.
    let call_driver = move || unsafe { libc::pthread_setspecific(*key, without_provenance(1)) };
    assert_eq!(std::thread::spawn(call_driver).join().unwrap(), 0);
    assert!(WAS_LOCKED.load(Relaxed));
    assert!(EXITS.try_write_for(std::time::Duration::from_secs(60)).is_some());
}
