//! Keeps threads that have called the driver from exiting while a device is being destroyed.
//!
//! NVIDIA's driver 580 deadlocks otherwise, and with it every device of the process.
//! `vkDestroyDevice` holds the driver's global lock while it joins a thread of the driver's. That
//! thread's destructors need a second lock. One of our threads, as it exits, runs the driver's
//! destructors too: they take the second lock, and then wait for the global one.
//!
//! So a thread that has called the driver holds [`EXITS`] for reading around those destructors, and
//! destroying a device takes it for writing. Joining such a thread may wait for a device to close.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::without_provenance;
use std::sync::LazyLock;

use parking_lot::{RwLock, RwLockWriteGuard};

static EXITS: RwLock<()> = RwLock::new(());

/// Holds back the exits of the threads that have called the driver, and waits for those under way.
/// `None` on a thread that is exiting itself, which would wait for its own lock.
pub fn block_exits() -> Option<RwLockWriteGuard<'static, ()>> {
    // SAFETY: the key is never deleted.
    let is_exiting = |key| !unsafe { libc::pthread_getspecific(key) }.is_null();
    (!ROUND_KEY.is_some_and(is_exiting)).then(|| EXITS.write())
}

/// A table of the driver's functions. A thread that uses it is subject to [`block_exits`].
pub struct ExitAware<T>(T);

impl<T> ExitAware<T> {
    pub fn new(functions: T) -> Self {
        Self(functions)
    }
}

impl<T> Deref for ExitAware<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // The first access registers the value's destructor. It fails only once that has run.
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

/// A key whose value in an exiting thread is the number of the coming round. `None` if the process
/// has used up its keys, or lacks glibc, without which NVIDIA's driver does not load.
static ROUND_KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
    if cfg!(not(target_env = "gnu")) {
        return None;
    }
    let mut key = 0;
    // SAFETY: the key is written to a live variable, and the destructor is a plain function.
    (unsafe { libc::pthread_key_create(&mut key, Some(unlock_in_last_round)) } == 0).then_some(key)
});

/// Has [`unlock_in_last_round`] called in `round`, the next one. False if it will not be.
fn rearm(round: usize) -> bool {
    // SAFETY: the key is never deleted, and its value is never read as an address.
    ROUND_KEY.is_some_and(
        |key| unsafe { libc::pthread_setspecific(key, without_provenance(round)) } == 0,
    )
}

struct LockAtExit;

impl Drop for LockAtExit {
    fn drop(&mut self) {
        if rearm(1) {
            std::mem::forget(EXITS.read());
        }
    }
}

extern "C" fn unlock_in_last_round(round: *mut c_void) {
    if round.addr() == LAST_ROUND || !rearm(round.addr() + 1) {
        // SAFETY: the key has a value only in a thread that has forgotten its guard.
        unsafe { EXITS.force_unlock_read() };
    }
}

#[test]
fn a_thread_holds_the_lock_while_a_drivers_destructor_runs_and_then_lets_go() {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    static WAS_LOCKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn destructor(_: *mut c_void) {
        WAS_LOCKED.store(EXITS.try_write().is_none(), Relaxed);
    }
    // In each round, the destructor of a later key comes after ours.
    ROUND_KEY.unwrap();
    let mut key = 0;
    // SAFETY: as for `ROUND_KEY`.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(destructor)) }, 0);
    let key = ExitAware::new(key);
    // SAFETY: as in `rearm`.
    let call_driver = move || unsafe { libc::pthread_setspecific(*key, without_provenance(1)) };
    assert_eq!(std::thread::spawn(call_driver).join().unwrap(), 0);
    assert!(WAS_LOCKED.load(Relaxed));
    assert!(EXITS.try_write_for(std::time::Duration::from_secs(60)).is_some());
}

#[test]
fn a_thread_that_is_exiting_can_still_destroy_a_device() {
    use std::cell::Cell;
    struct Owner(std::sync::mpsc::Sender<bool>);
    impl Drop for Owner {
        fn drop(&mut self) {
            let _ = self.0.send(block_exits().is_none());
        }
    }
    thread_local!(static OWNER: Cell<Option<Owner>> = const { Cell::new(None) });
    let (sender, skipped_the_lock) = std::sync::mpsc::channel();
    std::thread::spawn(|| {
        // A thread's values are dropped in the reverse order of their first use.
        OWNER.set(Some(Owner(sender)));
        *ExitAware::new(())
    });
    assert_eq!(skipped_the_lock.recv_timeout(std::time::Duration::from_secs(60)), Ok(true));
}
