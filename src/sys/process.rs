//! Settings of the whole process, and descriptors that cross `exec`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mm::MlockAllFlags;
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;

/// Lifts a soft limit to the hard one, and returns that (`None` for no limit).
pub fn raise_limit(resource: Resource) -> Option<u64> {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    maximum
}

/// Rules out core dumps, debuggers of the same user, and gaining privileges.
pub fn harden() -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    if !super::test_switch::on("dumpable") {
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Whom a daemon serves.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Guests,
    Host,
}

/// Keeps every page that this process touches from being swapped.
///
/// The host may swap to a daemon that serves it. So all of such a daemon's memory is brought in as
/// soon as it is mapped, and when the kernel needs memory on its behalf, it starts no I/O for it.
pub fn lock_memory(role: Role) -> Result<()> {
    let mut flags = MlockAllFlags::CURRENT | MlockAllFlags::FUTURE;
    if role == Role::Host {
        // Threads that start later inherit it.
        rustix::process::configure_io_flusher_behavior(true).context(
            "--lock-memory for host disks needs CAP_SYS_RESOURCE, to set PR_SET_IO_FLUSHER: use \
             sudo, or the service vhost-user-vram-host",
        )?;
        ensure!(rustix::process::is_io_flusher()?, "the kernel has ignored PR_SET_IO_FLUSHER");
    } else {
        flags |= MlockAllFlags::ONFAULT;
    }
    // Drivers reserve vast address ranges, which count against any finite limit.
    let privileged = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    ensure!(
        raise_limit(Resource::Memlock).is_none() || privileged,
        "--lock-memory needs an unlimited memlock limit (ulimit -l, or LimitMEMLOCK=infinity)"
    );
    rustix::mm::mlockall(flags).context("cannot lock memory")
}

/// Whether two descriptors are copies of one. False if the kernel cannot tell.
pub fn is_same_open_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    const KCMP_FILE: libc::c_int = 0;
    let pid = std::process::id();
    // SAFETY: the call only compares, and takes no pointer.
    unsafe {
        libc::syscall(libc::SYS_kcmp, pid, pid, KCMP_FILE, one.as_raw_fd(), other.as_raw_fd()) == 0
    }
}

/// Takes a descriptor that the process was started with. Call it before anything opens a file.
pub fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: reading a descriptor's flags is harmless for any number.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    // What we opened or took before is close-on-exec, so nothing is ever taken twice.
    if flags < 0 || flags & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::other(format!("descriptor {fd} was not passed to this process")));
    }
    // SAFETY: the descriptor is open and, as shown above, has no owner.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
    Ok(fd)
}

/// Lets `command` inherit `fds`, which must stay open until it has been spawned.
pub fn pass_descriptors(command: &mut Command, fds: [RawFd; 2]) {
    let keep_open = move || {
        for fd in fds {
            // SAFETY: the caller keeps the descriptor open.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the closure only calls fcntl, which is safe between fork and exec.
    unsafe { command.pre_exec(keep_open) };
}

/// Returns the new process's id, or `None` in the new process.
///
/// # Safety
/// The process has only one thread.
pub unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with no other thread, no lock can be held while the process is copied.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Ends the process without running exit handlers, which could hang in a broken driver.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Makes a panic on any thread end the process, which is called `name` in the message. That goes
/// through the log, which never blocks.
pub fn exit_on_panic(name: &'static str) {
    std::panic::set_hook(Box::new(move |panic| {
        log::error!("{name} {}", panic.to_string().replace('\n', " "));
        exit_now(101)
    }));
}

/// Has `command` sent SIGTERM when the calling thread ends, however that happens.
pub fn end_with_this_thread(command: &mut Command) {
    let arrange = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
    // SAFETY: the closure only calls prctl, which is safe between fork and exec.
    unsafe { command.pre_exec(arrange) };
}

/// The CPU time that all threads of a process have used.
pub fn cpu_time_ns(pid: u32) -> Option<u64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both pointers are to live values.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// When a process started, in clock ticks since the host booted. One that has exited is not found,
/// even if its parent has yet to collect it.
pub fn start_time(pid: u32) -> io::Result<u64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat"))?;
    // The second field is the program's name in brackets, which may hold anything.
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let fields = String::from_utf8_lossy(after_name);
    let fields: Vec<_> = fields.split_whitespace().collect();
    // A process whose first thread has exited shows as a zombie too, but has other threads.
    if fields.first() == Some(&"Z") && fields.get(17) == Some(&"1") {
        return Err(io::ErrorKind::NotFound.into());
    }
    fields.get(19).and_then(|it| it.parse().ok()).ok_or(io::ErrorKind::InvalidData.into())
}

/// The [`start_time`] that a process would have if it started now.
pub fn ticks_since_boot() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let rate = rustix::param::clock_ticks_per_second();
    now.tv_sec as u64 * rate + now.tv_nsec as u64 * rate / 1_000_000_000
}

pub fn exists(pid: u32) -> bool {
    let pid = Pid::from_raw(pid as i32);
    pid.is_some_and(|pid| rustix::process::test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}

/// Opens a program, to be run later. The file is not really opened, so a FIFO or a device cannot
/// block the call.
pub fn open_without_reading(path: &std::path::Path) -> io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().read(true).custom_flags(libc::O_PATH).open(path)
}
