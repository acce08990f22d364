//! Who is using a block device.

use std::fs::{self, DirEntry, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, makedev, statx};

use super::links::block_node;
use crate::text::quote::{quoted, shown};

/// udev opens a device for a moment after each change to it.
const PATIENCE: Duration = Duration::from_secs(2);

/// While it lives, the device cannot be mounted or swapped to.
pub struct Unused {
    _claim: File,
}

/// The error says who is using the device.
pub fn ensure_unused(id: u32) -> Result<Unused> {
    let began = Instant::now();
    loop {
        match look(id) {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

fn look(id: u32) -> Result<Unused> {
    let node = block_node(id);
    let claim = match File::options().read(true).custom_flags(libc::O_EXCL).open(&node) {
        Ok(claim) => claim,
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            bail!("{} is mounted, swapped to or part of another device", shown(&node))
        }
        Err(error) => bail!("cannot tell whether {} is in use: {error}", shown(&node)),
    };
    // Neither a program that only opens the device, as QEMU does, nor a loop device makes a claim.
    let numbers = with_partitions(id, claim.metadata()?.rdev());
    if let Some(pid) = process_with(&numbers) {
        let program = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        bail!("{} is open in process {pid}, {}", shown(&node), quoted(program.trim()));
    }
    if let Some(name) = loop_device_on(&numbers) {
        bail!("{} is behind the loop device {name}", shown(&node));
    }
    // Only the last to close a device writes its cache out, and a writer may just have left that to us.
    claim.sync_all().with_context(|| format!("cannot write out the cache of {}", shown(&node)))?;
    Ok(Unused { _claim: claim })
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The numbers of a device and of its partitions.
fn with_partitions(id: u32, number: u64) -> Vec<u64> {
    let number_of = |entry: DirEntry| {
        let text = fs::read_to_string(entry.path().join("dev")).ok()?;
        let (major, minor) = text.trim().split_once(':')?;
        Some(makedev(major.parse().ok()?, minor.parse().ok()?))
    };
    entries(format!("/sys/block/ublkb{id}")).filter_map(number_of).chain([number]).collect()
}

fn process_with(numbers: &[u64]) -> Option<u32> {
    let pids = entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| pid != std::process::id())
        .find(|pid| entries(format!("/proc/{pid}/fd")).any(|fd| is_one_of(&fd.path(), numbers)))
}

fn loop_device_on(numbers: &[u64]) -> Option<String> {
    let is_on_them = |device: &DirEntry| {
        let backing = fs::read_to_string(device.path().join("loop/backing_file"));
        backing.is_ok_and(|path| is_one_of(Path::new(path.trim_end()), numbers))
    };
    Some(entries("/sys/block").find(is_on_them)?.file_name().to_string_lossy().into())
}

/// It goes by a device's number, since a container has a node of its own for it.
fn is_one_of(path: &Path, numbers: &[u64]) -> bool {
    // Without this flag, a file on a dead file server would block the call.
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|file| {
        FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice
            && numbers.contains(&makedev(file.stx_rdev_major, file.stx_rdev_minor))
    })
}
