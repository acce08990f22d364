//! Keeps a daemon of host disks from putting its files on one of its own disks.
//!
//! A save or a move would wait for a write that only the daemon itself can complete, and whatever
//! was stored there would end with the daemon.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{major, minor};

use super::server::Server;
use crate::api::Request;
use crate::device::Spec;
use crate::text::quote::shown;

impl Server {
    /// Fails if `request` would write to a file system that lies on a disk of this daemon.
    pub(super) fn check_not_on_own_disk(&self, request: &Request) -> Result<()> {
        for served in self.all() {
            let Some(node) = served.backend.block_device().and_then(|it| it.node) else { continue };
            for path in self.paths_written_by(request) {
                ensure!(
                    !is_on(&path, &node),
                    "{} is on '{}', a disk of this daemon, which would wait for itself: choose a \
                     folder on other storage",
                    shown(&path),
                    served.disk.name()
                );
            }
        }
        Ok(())
    }

    fn paths_written_by(&self, request: &Request) -> Vec<PathBuf> {
        let folder = |device: &Spec| match device {
            Spec::File(folder) => Some(folder.clone()),
            _ => None,
        };
        match request {
            Request::Save { file, .. } => vec![file.clone()],
            Request::Move { to, .. } => folder(to).into_iter().collect(),
            Request::Park { to, .. } => {
                let place = to.clone().unwrap_or_else(|| self.usual_parking_place());
                folder(&place).into_iter().collect()
            }
            Request::Add { disk, .. } => {
                let devices = disk.device.iter().map(|share| &share.device).chain(&disk.spill);
                devices.filter_map(folder).chain(disk.save_on_exit.clone()).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// `path` need not exist yet.
fn is_on(path: &Path, node: &Path) -> bool {
    let file = path.ancestors().find_map(|path| path.metadata().ok());
    file.zip(node.file_name()).is_some_and(|(file, disk)| {
        let device = format!("/sys/dev/block/{}:{}", major(file.dev()), minor(file.dev()));
        is_built_on(Path::new(&device), disk)
    })
}

/// Whether the block device at this path in sysfs is `disk`, a partition of it, or a mapped or RAID
/// device over those.
fn is_built_on(device: &Path, disk: &OsStr) -> bool {
    let Ok(device) = device.canonicalize() else { return false };
    let mut lower = fs::read_dir(device.join("slaves")).into_iter().flatten().flatten();
    device.iter().any(|name| name == disk) || lower.any(|lower| is_built_on(&lower.path(), disk))
}
