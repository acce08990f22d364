//! Survives a front end that truncates its memory file, and reports a tripped `tripwire`.
//!
//! Both raise SIGBUS. For a mapping registered here, the handler raises a flag, which tells its
//! users to stop, and only then puts blank memory in its place.

pub mod tripwire;

use std::ffi::c_void;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::mapping::Mapping;

/// Well below the kernel's default of 65530 mappings, at which `malloc` would start to fail.
const CAPACITY: usize = 40960;

struct Entry {
    /// Odd while the entry is live. The handler reads it twice, to be sure of what lies between.
    version: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
    flag: AtomicPtr<AtomicBool>,
    replaced: AtomicBool,
}

static ENTRIES: [Entry; CAPACITY] = [const {
    Entry {
        version: AtomicUsize::new(0),
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        flag: AtomicPtr::new(std::ptr::null_mut()),
        replaced: AtomicBool::new(false),
    }
}; CAPACITY];
/// The entries that were given back.
static FREE: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// How many entries have ever been used. It changes only while `FREE` is locked.
static USED: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// A mapping that may raise SIGBUS at any time.
pub struct Untrusted {
    mapping: Mapping,
    entry: usize,
    _flag: Arc<AtomicBool>,
}

impl Untrusted {
    /// `flag` is set if it does.
    pub fn new(mapping: Mapping, flag: &Arc<AtomicBool>) -> io::Result<Self> {
        PREVIOUS.get_or_init(install);
        let mut free = FREE.lock();
        if free.is_empty() && USED.load(SeqCst) < CAPACITY {
            free.push(USED.fetch_add(1, SeqCst));
        }
        let index = free.pop().ok_or_else(|| io::Error::other("too many memory mappings"))?;
        let entry = &ENTRIES[index];
        entry.start.store(mapping.as_ptr() as usize, SeqCst);
        entry.len.store(mapping.len(), SeqCst);
        entry.flag.store(Arc::as_ptr(flag).cast_mut(), SeqCst);
        entry.replaced.store(false, SeqCst);
        entry.version.fetch_add(1, SeqCst);
        Ok(Self { mapping, entry: index, _flag: flag.clone() })
    }

    /// Whether it has raised SIGBUS, and so no longer shows its file.
    pub fn was_replaced(&self) -> bool {
        ENTRIES[self.entry].replaced.load(SeqCst)
    }
}

impl std::ops::Deref for Untrusted {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}

impl Drop for Untrusted {
    fn drop(&mut self) {
        ENTRIES[self.entry].version.fetch_add(1, SeqCst);
        FREE.lock().push(self.entry);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid sigaction, and the handler is async-signal-safe.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// Puts the handler back in place. LLVM, which some drivers load, installs one of its own.
pub fn reclaim() {
    if PREVIOUS.get().is_some() {
        install();
    }
}

extern "C" fn handle(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid siginfo, which for SIGBUS holds an address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    // A signal that was sent, or that only warns of bad memory, has no access to run again. Giving
    // way to the earlier handler would leave the process alive, and the next tripwire deadly.
    if code <= 0 || code == libc::BUS_MCEERR_AO {
        return;
    }
    for entry in &ENTRIES[..USED.load(SeqCst)] {
        let version = entry.version.load(SeqCst);
        let (start, len) = (entry.start.load(SeqCst), entry.len.load(SeqCst));
        if version % 2 == 0 || address.wrapping_sub(start) >= len {
            continue;
        }
        if entry.version.load(SeqCst) != version {
            continue;
        }
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: this thread is using the mapping, so it and its flag are alive. Its contents
        // are only ever accessed as volatile, so they may change.
        unsafe {
            (*entry.flag.load(SeqCst)).store(true, SeqCst);
            entry.replaced.store(true, SeqCst);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            if libc::mmap(start as *mut c_void, len, access, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
    }
    // Not ours: the access runs again and meets the handler that was there before.
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: `previous` came from the kernel.
        unsafe { libc::sigaction(libc::SIGBUS, previous, std::ptr::null_mut()) };
    }
}
