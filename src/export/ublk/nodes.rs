//! A device in `/dev` and `/sys`: its nodes, the link that has its disk's name, and its users.

use std::fs::{self, DirEntry, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, makedev, statx};

use crate::text::quote::{quoted, shown};

pub const LINKS: &str = "/dev/vram";
/// udev opens a device for a moment after each change to it.
const UDEV_TIMEOUT: Duration = Duration::from_secs(2);

pub fn block_node(id: u32) -> PathBuf {
    format!("/dev/ublkb{id}").into()
}

/// The node through which the device is served.
pub fn character_node(id: u32) -> PathBuf {
    format!("/dev/ublkc{id}").into()
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The devices of every ublk server on this host.
pub fn all_devices() -> Vec<u32> {
    let id = |entry: DirEntry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok();
    entries("/sys/class/ublk-char").filter_map(id).collect()
}

fn device_behind(link: &Path) -> Option<u32> {
    fs::read_link(link).ok()?.to_str()?.strip_prefix("../ublkb")?.parse().ok()
}

/// Names a device that has just been added.
pub fn create_link(name: &str, id: u32) -> Result<()> {
    // The kernel gives numbers out again, and a link to an earlier device would mislead.
    remove_links(id);
    let link = Path::new(LINKS).join(name);
    match device_behind(&link) {
        Some(other) if all_devices().contains(&other) => bail!(
            "{} is another daemon's disk, {}: give this one another --name",
            shown(&link),
            shown(&block_node(other))
        ),
        Some(gone) => remove_links(gone),
        None => {}
    }
    let folder = fs::DirBuilder::new().recursive(true).mode(0o755).create(LINKS);
    folder
        .and_then(|()| symlink(format!("../ublkb{id}"), &link))
        .with_context(|| format!("cannot make the link {}", shown(&link)))
}

pub fn remove_links(id: u32) {
    for link in entries(LINKS).filter(|link| device_behind(&link.path()) == Some(id)) {
        let _ = fs::remove_file(link.path());
    }
}

/// Opens a block device that nobody uses, so that it cannot be mounted or swapped to while the file
/// is open. The error says who is using it.
pub fn claim(id: u32) -> Result<File> {
    let began = Instant::now();
    loop {
        match try_to_claim(id) {
            Err(_) if began.elapsed() < UDEV_TIMEOUT => sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

fn try_to_claim(id: u32) -> Result<File> {
    let path = block_node(id);
    let node = shown(&path);
    let claim = match File::options().read(true).custom_flags(libc::O_EXCL).open(&path) {
        Ok(claim) => claim,
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            bail!("{node} is mounted, swapped to or part of another device")
        }
        Err(error) => bail!("cannot tell whether {node} is in use: {error}"),
    };
    // Neither a program that only opens the device, as QEMU does, nor a loop device makes a claim.
    let partitions = entries(format!("/sys/block/ublkb{id}")).filter_map(device_number);
    let numbers: Vec<_> = partitions.chain([claim.metadata()?.rdev()]).collect();
    let uses = |pid| entries(format!("/proc/{pid}/fd")).any(|fd| is_one_of(fd.path(), &numbers));
    let mut pids = entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    if let Some(pid) = pids.find(|&pid: &u32| pid != std::process::id() && uses(pid)) {
        let program = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        bail!("{node} is open in process {pid}, {}", quoted(program.trim()));
    }
    for device in entries("/sys/block") {
        let backing = fs::read_to_string(device.path().join("loop/backing_file"));
        if backing.is_ok_and(|path| is_one_of(path.trim_end().into(), &numbers)) {
            bail!("{node} is behind the loop device {}", device.file_name().display());
        }
    }
    // Only the last to close a device writes its cache out, and a writer may have left that to us.
    claim.sync_all().with_context(|| format!("cannot write out the cache of {node}"))?;
    Ok(claim)
}

fn device_number(in_sysfs: DirEntry) -> Option<u64> {
    let text = fs::read_to_string(in_sysfs.path().join("dev")).ok()?;
    let (major, minor) = text.trim().split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// Compares device numbers, since a container has its own node for the same device.
fn is_one_of(path: PathBuf, numbers: &[u64]) -> bool {
    // Without this flag, a file on a dead file server would block the call.
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|file| {
        FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice
            && numbers.contains(&makedev(file.stx_rdev_major, file.stx_rdev_minor))
    })
}
