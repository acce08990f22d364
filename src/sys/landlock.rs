//! Giving up access to all files but those that GPU drivers need.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, DirEntryExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
    path_beneath_rules,
};

/// The newest version whose rights were considered here. An older kernel enforces what it knows.
const VERSION: ABI = ABI::V9;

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
        paths.extend(
            text.lines().map(|line| line.trim().into()).filter(|it: &PathBuf| it.has_root()),
        );
    }
    paths
}

/// Each with its inode.
fn devices() -> Vec<(PathBuf, u64)> {
    let made_up = paths_in("VRAM_TEST_HOST").into_iter().filter(|_| cfg!(feature = "test-hooks"));
    let is_needed = |name: &str| DEVICES.iter().any(|start| name.starts_with(start));
    made_up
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
pub unsafe fn confine() -> Result<bool> {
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
        .handle_access(AccessFs::from_all(VERSION))?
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
