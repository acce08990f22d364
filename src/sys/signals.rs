//! Keeping signals from ending a process.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::*;

/// A program's own mistakes raise these, so it cannot ignore them. Blocking them holds back only
/// those that another process sends.
const FAULTS: [c_int; 7] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGABRT];
/// A closed terminal is no request to stop, and a failed write is reported where it happens.
const INCIDENTAL: [c_int; 4] = [SIGHUP, SIGPIPE, SIGXFSZ, SIGTTOU];

/// The signals that would end a process, and that somebody sends for that purpose.
fn requests_to_end() -> impl Iterator<Item = c_int> {
    [SIGTERM, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGIO, SIGPWR]
        .into_iter()
        .chain([SIGSTKFLT, SIGXCPU])
        .chain(SIGRTMIN()..=SIGRTMAX())
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: `sigemptyset` initialises the set, and `sigaddset` only changes it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn set_mask(mask: &libc::sigset_t) {
    // SAFETY: the set is initialised, and no old mask is asked for.
    unsafe { libc::pthread_sigmask(SIG_SETMASK, mask, std::ptr::null_mut()) };
}

/// Holds back every signal that would end the process, from this thread and those that it starts.
/// They stay pending through an `exec`.
pub fn block() {
    set_mask(&set_of(requests_to_end().chain(FAULTS).chain(INCIDENTAL)));
}

/// Undoes [`block`] and ignores the signals instead, for a process that only its parent may end.
pub fn ignore() {
    for signal in requests_to_end().chain(INCIDENTAL) {
        // SAFETY: ignoring a signal runs no code of ours.
        unsafe { libc::signal(signal, SIG_IGN) };
    }
    set_mask(&set_of([]));
}

/// Has `command` start with no signal blocked.
pub fn unblock_in(command: &mut Command) {
    let none = set_of([]);
    let unblock = move || {
        set_mask(&none);
        Ok(())
    };
    // SAFETY: the closure only calls `pthread_sigmask`, which is safe between fork and exec.
    unsafe { command.pre_exec(unblock) };
}

/// Shows the signals that [`block`] has held back, and that ask the process to end.
pub struct EndRequests(File);

impl EndRequests {
    pub fn new() -> io::Result<Self> {
        let set = set_of(requests_to_end().chain(FAULTS));
        // SAFETY: the set is initialised.
        match unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and has no other owner.
            fd => Ok(Self(unsafe { File::from_raw_fd(fd) })),
        }
    }

    /// Consumes one pending signal. False if there is none.
    pub fn take(&self) -> bool {
        (&self.0).read(&mut [0; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }
}

impl AsFd for EndRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid sigaction, and with no new action the call only reads.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == SIG_IGN
    }
}
