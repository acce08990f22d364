//! Who is using a block device.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, makedev, statx};

use super::links::block_node;
use crate::quote::{quoted, shown};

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
        match look(&block_node(id)) {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

fn look(node: &Path) -> Result<Unused> {
    let claim = match File::options().read(true).custom_flags(libc::O_EXCL).open(node) {
        Ok(claim) => claim,
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            bail!("{} is mounted, swapped to or part of another device", shown(node))
        }
        Err(error) => bail!("cannot tell whether {} is in use: {error}", shown(node)),
    };
    // A program that only opens the device, as QEMU does, makes no claim to it.
    let device = claim.metadata()?.rdev();
    let processes = fs::read_dir("/proc")?.flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    if let Some(pid) =
        pids.filter(|&pid| pid != std::process::id()).find(|&pid| has_open(pid, device))
    {
        let program = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        bail!("{} is open in process {pid}, {}", shown(node), quoted(program.trim()));
    }
    Ok(Unused { _claim: claim })
}

/// It goes by the device's number, since a container has a node of its own for it.
fn has_open(pid: u32, device: u64) -> bool {
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|descriptor| {
        // Without this flag, a file on a dead file server would block the call.
        statx(CWD, descriptor.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|it| {
            FileType::from_raw_mode(it.stx_mode.into()) == FileType::BlockDevice
                && makedev(it.stx_rdev_major, it.stx_rdev_minor) == device
        })
    })
}
