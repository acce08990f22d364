//! Surviving SIGBUS, from a memory file that a front end has truncated or from a tripwire.
//!
//! For a mapping registered here, the handler raises a flag, which tells the mapping's users to
//! stop, and only then puts blank memory in its place.
//!
//! A *tripwire* makes a mapping raise SIGBUS wherever it would take a page fault. Reading a byte
//! then tells, with no system call, whether its page table entry is still there, and never puts one
//! back. This is `userfaultfd` with `UFFD_FEATURE_SIGBUS`, for missing pages and for minor faults.
//! It needs Linux 5.14, and no privilege.

use std::ffi::c_void;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::mapping::Mapping;
use super::memory_file;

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
    /// `flag` is set if the mapping raises SIGBUS.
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
    // A signal that was sent, or that only warns of bad memory, has no faulting access to run
    // again. Restoring the earlier handler would leave the process alive, and the next tripwire
    // would kill it.
    if code <= 0 || code == libc::BUS_MCEERR_AO {
        return;
    }
    for entry in &ENTRIES[..USED.load(SeqCst)] {
        let version = entry.version.load(SeqCst);
        let (start, len) = (entry.start.load(SeqCst), entry.len.load(SeqCst));
        let is_hit = version % 2 == 1 && address.wrapping_sub(start) < len;
        if !is_hit || entry.version.load(SeqCst) != version {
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

// From linux/userfaultfd.h.
const UFFD_USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_SIGBUS: u64 = 1 << 7;
const UFFDIO_REGISTER_MODE_MISSING: u64 = 1 << 0;
const UFFDIO_REGISTER_MODE_MINOR: u64 = 1 << 2;
const UFFDIO_API: Opcode = opcode::read_write::<Api>(0xaa, 0x3f);
const UFFDIO_REGISTER: Opcode = opcode::read_write::<Register>(0xaa, 0x00);

#[repr(C)]
struct Api {
    api: u64,
    features: u64,
    ioctls: u64,
}

#[repr(C)]
struct Register {
    start: u64,
    len: u64,
    mode: u64,
    ioctls: u64,
}

/// Closing it would silently disarm every tripwire, so it stays open for the process's life.
static USERFAULTFD: OnceLock<OwnedFd> = OnceLock::new();

/// Lets [`set_tripwire`] work from now on, if a trial shows that this kernel does what is needed.
pub fn enable_tripwires() -> io::Result<()> {
    let mut api = Api { api: UFFD_API, features: UFFD_FEATURE_SIGBUS, ioctls: 0 };
    // SAFETY: the descriptor only ever raises signals, and the ioctl takes a live `uffdio_api`.
    let descriptor = unsafe {
        let descriptor = userfaultfd(UserfaultfdFlags::CLOEXEC | UFFD_USER_MODE_ONLY)?;
        ioctl(&descriptor, Updater::<UFFDIO_API, _>::new(&mut api))?;
        descriptor
    };
    for refilled in [false, true] {
        if !trips(&descriptor, refilled)? {
            return Err(io::Error::other("it does not report a punched page"));
        }
    }
    let _ = USERFAULTFD.set(descriptor);
    Ok(())
}

/// Sets a tripwire on a shared mapping of tmpfs or hugetlbfs. It ends with the mapping.
pub fn set_tripwire(mapping: &Untrusted) -> io::Result<()> {
    let descriptor = USERFAULTFD.get().ok_or(io::ErrorKind::Unsupported)?;
    // A driver may have compiled something since the device was opened.
    reclaim();
    register(descriptor, mapping)
}

fn register(descriptor: &OwnedFd, mapping: &Untrusted) -> io::Result<()> {
    let mut register = Register {
        start: mapping.as_ptr() as u64,
        len: mapping.len() as u64,
        mode: UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR,
        ioctls: 0,
    };
    // SAFETY: the argument is a live `uffdio_register`, and an `Untrusted` survives `SIGBUS`.
    Ok(unsafe { ioctl(descriptor, Updater::<UFFDIO_REGISTER, _>::new(&mut register)) }?)
}

/// Whether a scratch page can be read before it is punched, and trips the wire afterwards.
fn trips(descriptor: &OwnedFd, refilled: bool) -> io::Result<bool> {
    let page = rustix::param::page_size();
    let file = memory_file::create("tripwire", 0)?;
    file.write_all_at(&vec![1; page], 0)?;
    let flag = Arc::new(AtomicBool::new(false));
    let mapping = Untrusted::new(Mapping::foreign(&file, 0, page)?, &flag)?;
    mapping.populate()?;
    mapping.set_apart()?;
    register(descriptor, &mapping)?;
    let read_trips = || {
        // SAFETY: the page is mapped, and an `Untrusted` survives `SIGBUS`.
        unsafe { mapping.as_ptr().read_volatile() };
        mapping.was_replaced()
    };
    let too_early = read_trips();
    memory_file::punch_hole(&file, 0, page as u64)?;
    if refilled {
        file.write_all_at(&[2], 0)?;
    }
    Ok(!too_early && read_trips())
}
