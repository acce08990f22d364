//! The serving process's sandbox. Landlock takes away all files but those that GPU drivers need,
//! and a seccomp filter all system calls but those listed here.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, DirEntryExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
    path_beneath_rules,
};
use libc::*;
use rustix::thread::{SecureComputingMode, secure_computing_mode};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::process::Role;

/// The newest version whose rights were considered here. An older kernel enforces what it knows.
const LANDLOCK_VERSION: ABI = ABI::V9;

/// Libraries with their data, and what the kernel tells of the hardware.
#[rustfmt::skip]
const SYSTEM: &[&str] = &[
    "/usr", "/lib", "/lib64", "/opt", "/nix/store", "/gnu/store", "/snap", "/run/opengl-driver",
    "/run/nvidia", "/var/lib/snapd/lib", "/sys", "/proc",
];
/// Root gets only these parts of `/etc`, since it could read the secrets in the rest.
#[rustfmt::skip]
const DRIVER_SETTINGS: &[&str] = &[
    "/etc/ld.so.cache", "/etc/OpenCL", "/etc/vulkan", "/etc/xdg/vulkan", "/etc/glvnd", "/etc/egl",
    "/etc/nvidia", "/etc/amd", "/etc/drirc", "/etc/os-release", "/etc/localtime",
];
/// Variables that tell the loaders where else drivers are.
#[rustfmt::skip]
const DRIVER_PATHS: &[&str] = &[
    "LD_LIBRARY_PATH", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES",
    "VK_LAYER_PATH", "VK_ADD_LAYER_PATH", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES",
    "OPENCL_VENDOR_PATH", "OPENCL_DYLIB_PATH", "ROCM_PATH", "__EGL_VENDOR_LIBRARY_FILENAMES",
];
/// How the names in `/dev` begin. The rest has block devices, terminals and other VMs' memory.
const DEVICES: &[&str] =
    &["dri", "kfd", "nvidia", "dxg", "udmabuf", "null", "zero", "random", "urandom"];
/// Variables that tell drivers where to write.
#[rustfmt::skip]
const CACHE_PATHS: &[&str] = &[
    "XDG_CACHE_HOME", "TMPDIR", "CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR", "POCL_CACHE_DIR",
];
/// CUDA does not start unless it can name its threads here.
const OWN_THREADS: &str = "/proc/self/task";

static ALLOWED_DEVICES: OnceLock<Vec<(PathBuf, u64)>> = OnceLock::new();

fn paths_in(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).unwrap_or_default();
    std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

fn entries(folder: PathBuf) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn readable() -> Vec<PathBuf> {
    let settings = if rustix::process::geteuid().is_root() { DRIVER_SETTINGS } else { &["/etc"] };
    let mut paths: Vec<_> = SYSTEM.iter().chain(settings).map(PathBuf::from).collect();
    paths.extend(DRIVER_PATHS.iter().flat_map(|variable| paths_in(variable)));
    for list in entries("/etc/ld.so.conf.d".into()) {
        let text = fs::read_to_string(list.path()).unwrap_or_default();
        paths.extend(text.lines().map(|it| PathBuf::from(it.trim())).filter(|it| it.has_root()));
    }
    paths
}

/// The nodes in `/dev` that drivers need, each with its inode.
fn devices() -> Vec<(PathBuf, u64)> {
    let simulated = paths_in("VRAM_TEST_HOST").into_iter().filter(|_| cfg!(feature = "test-hooks"));
    let is_needed = |name: &str| DEVICES.iter().any(|start| name.starts_with(start));
    simulated
        .chain(["/".into()])
        .flat_map(|root| entries(root.join("dev")))
        .filter(|entry| is_needed(&entry.file_name().to_string_lossy()))
        .map(|entry| (entry.path(), entry.ino()))
        .collect()
}

/// Whether `/dev` has a GPU's node that was made after this process was confined, and so is denied.
pub fn has_new_devices() -> bool {
    ALLOWED_DEVICES.get().is_some_and(|old| devices().iter().any(|device| !old.contains(device)))
}

/// Drivers cache compiled code. In their usual folders, this process could plant code for the
/// user's other programs, so they get a folder of their own.
fn make_cache_folder() -> Option<PathBuf> {
    let first_of = |variable| paths_in(variable).into_iter().find(|path| path.is_absolute());
    let ours = first_of("CACHE_DIRECTORY").or_else(|| {
        let caches =
            first_of("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
        Some(caches.join("vhost-user-vram"))
    })?;
    let folder = ours.join("drivers");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    Some(folder)
}

/// Confines the process for good. False if the kernel has no Landlock.
///
/// # Safety
/// The process has only one thread, since this changes the environment. Landlock would leave other
/// threads unconfined too.
pub unsafe fn restrict_files() -> Result<bool> {
    use AccessFs::*;
    let read = ReadFile | ReadDir;
    let write = read | WriteFile | Truncate;
    // Without symbolic links, which could lead the file broker astray.
    let manage = write | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer;
    let cache = make_cache_folder();
    let mut managed = Vec::from_iter(cache.clone());
    if cfg!(feature = "test-hooks") {
        managed.extend(paths_in("VRAM_TEST_FAULTS"));
    }
    let nodes = ALLOWED_DEVICES.get_or_init(devices).iter().map(|(path, _)| path);
    // A rule is tied to an inode, and /proc makes a new inode for a folder that nobody has open.
    std::mem::forget(PathFd::new(OWN_THREADS));
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_VERSION))?
        .scope(Scope::AbstractUnixSocket)?
        .create()?
        .add_rules(path_beneath_rules(readable(), read))?
        .add_rules(path_beneath_rules([Path::new("/dev")], ReadDir))?
        .add_rules(path_beneath_rules(nodes, write | IoctlDev))?
        .add_rules(path_beneath_rules([OWN_THREADS], write))?
        .add_rules(path_beneath_rules(["/run/nvidia-persistenced"], read | ResolveUnix))?
        .add_rules(path_beneath_rules(managed, manage))?
        .restrict_self()?;
    if let Some(cache) = cache {
        for variable in CACHE_PATHS {
            // SAFETY: the caller has promised that no other thread reads the environment.
            unsafe { std::env::set_var(variable, &cache) };
        }
    }
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// What the daemon and the GPU drivers need. Absent above all: starting programs, tracing,
/// network sockets, mounts, namespaces and changes of identity.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_mincore, SYS_msync,
    SYS_mlock, SYS_munlock, SYS_memfd_create, SYS_membarrier, SYS_mbind, SYS_get_mempolicy,
    SYS_set_mempolicy,
    // Files.
    SYS_openat, SYS_close, SYS_read, SYS_readv, SYS_pread64, SYS_preadv2, SYS_write, SYS_writev,
    SYS_pwrite64, SYS_lseek, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs,
    SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_getdents64, SYS_getcwd, SYS_fcntl,
    SYS_flock, SYS_dup, SYS_dup3, SYS_pipe2, SYS_ftruncate, SYS_fallocate, SYS_fsync,
    SYS_fdatasync, SYS_linkat, SYS_renameat2, SYS_unlinkat, SYS_mkdirat, SYS_umask,
    SYS_fgetxattr, SYS_sync_file_range,
    // Waiting.
    SYS_futex, SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
    SYS_eventfd2, SYS_timerfd_create, SYS_timerfd_settime, SYS_nanosleep, SYS_clock_nanosleep,
    SYS_sched_yield, SYS_restart_syscall,
    // Sockets that exist already, or Unix ones.
    SYS_accept4, SYS_bind, SYS_listen, SYS_connect, SYS_shutdown, SYS_recvfrom, SYS_recvmsg,
    SYS_sendto, SYS_sendmsg, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,
    // Threads and signals.
    SYS_exit, SYS_exit_group, SYS_rseq, SYS_set_robust_list, SYS_prctl, SYS_sched_getaffinity,
    SYS_sched_setaffinity, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_setscheduler,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_getpriority, SYS_rt_sigaction,
    SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
    // Questions.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
    SYS_capget, SYS_getrandom, SYS_getrusage, SYS_getcpu, SYS_uname, SYS_sysinfo,
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_ON_ARCH: &[c_long] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_rename, SYS_renameat,
    SYS_unlink, SYS_mkdir, SYS_rmdir, SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_epoll_wait,
    SYS_time, SYS_getrlimit, SYS_fadvise64,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_ON_ARCH: &[c_long] = &[];

/// Only for a process that replaces images itself. Landlock does not govern these calls, so they
/// would let a confined process change any file that it can read.
const ALLOWED_WITHOUT_BROKER: &[c_long] =
    &[SYS_fchmod, SYS_fchown, SYS_flistxattr, SYS_fsetxattr, SYS_fremovexattr];

/// The simulated device pins pages through io_uring.
const ALLOWED_IN_TESTS: &[c_long] = if cfg!(feature = "test-hooks") {
    &[SYS_io_uring_setup, SYS_io_uring_register, SYS_io_uring_enter]
} else {
    &[]
};

/// Only for a daemon that serves host disks. It can use the rings that it has, and make no other.
const ALLOWED_FOR_HOST_DISKS: &[c_long] = &[
    SYS_io_uring_enter,
    SYS_capset,
    SYS_symlinkat,
    #[cfg(target_arch = "x86_64")]
    SYS_symlink,
];

/// Confines every thread. A refused call fails with `ENOSYS` rather than ending the process,
/// which would stall a disk; with `log_only` the kernel logs it and lets it through.
pub fn filter_system_calls(role: Role, has_broker: bool, log_only: bool) -> Result<()> {
    Ok(seccompiler::apply_filter_all_threads(&filter(role, has_broker, log_only)?)?)
}

fn filter(role: Role, has_broker: bool, log_only: bool) -> Result<BpfProgram> {
    let for_role = match role {
        Role::Guests => ALLOWED_IN_TESTS,
        Role::Host => ALLOWED_FOR_HOST_DISKS,
    };
    let for_images = if has_broker { &[] } else { ALLOWED_WITHOUT_BROKER };
    let allowed = [ALLOWED, ALLOWED_ON_ARCH, for_role, for_images].concat();
    let mut rules: BTreeMap<_, _> = allowed.into_iter().map(|call| (call, Vec::new())).collect();
    let thread = CLONE_THREAD as u64;
    for (call, argument, comparison, value) in [
        (SYS_clone, 0, SeccompCmpOp::MaskedEq(thread), thread),
        (SYS_socket, 0, SeccompCmpOp::Eq, AF_UNIX as u64),
        (SYS_socketpair, 0, SeccompCmpOp::Eq, AF_UNIX as u64),
        (SYS_tgkill, 0, SeccompCmpOp::Eq, std::process::id().into()),
        (SYS_prlimit64, 0, SeccompCmpOp::Eq, 0),
        (SYS_ioctl, 1, SeccompCmpOp::Ne, TIOCSTI),
    ] {
        let only = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
        rules.insert(call, vec![SeccompRule::new(vec![only])?]);
    }
    let refusal = if log_only { SeccompAction::Log } else { SeccompAction::Errno(ENOSYS as u32) };
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?;
    Ok(filter.try_into()?)
}

/// Whether this process may be unable to start other programs.
pub fn has_system_call_filter() -> bool {
    secure_computing_mode().is_ok_and(|mode| mode != SecureComputingMode::Disabled)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(role: Role, call: c_long) -> bool {
        let on_a_confined_thread = move || {
            seccompiler::apply_filter(&filter(role, false, false).unwrap()).unwrap();
            // SAFETY: each of the calls fails on these arguments, without an effect.
            unsafe { syscall(call, -1, 0, 0, 0, 0, 0) };
            std::io::Error::last_os_error().raw_os_error() != Some(ENOSYS)
        };
        std::thread::spawn(on_a_confined_thread).join().unwrap()
    }

    #[test]
    fn a_daemon_of_host_disks_can_use_its_rings_and_neither_make_nor_change_one() {
        assert!(is_allowed(Role::Host, SYS_io_uring_enter));
        assert!(!is_allowed(Role::Host, SYS_io_uring_setup));
        assert!(!is_allowed(Role::Host, SYS_io_uring_register));
    }

    #[test]
    fn a_daemon_of_guests_gets_nothing_that_host_disks_need() {
        for call in ALLOWED_FOR_HOST_DISKS {
            assert!(!ALLOWED.contains(call) && !ALLOWED_ON_ARCH.contains(call), "call {call}");
        }
        assert!(!is_allowed(Role::Guests, SYS_capset));
    }
}
