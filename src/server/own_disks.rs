//! Keeps a daemon of host disks from writing to a file system that lies on one of them.
//!
//! A save or a move would wait for a write that only the daemon itself can complete, and whatever
//! was stored there would end with the daemon.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rustix::fs::{major, minor};

use super::state::Server;
use crate::api::{Request, invalid};
use crate::device::Spec;
use crate::sys::folders;
use crate::text::quote::shown;

fn folder_behind(device: &Spec) -> Option<PathBuf> {
    if let Spec::File(path) = device { Some(path.clone()) } else { None }
}

pub fn check_request(server: &Server, request: &Request) -> Result<()> {
    match request {
        Request::Save { file, .. } => check(server, [file.clone()]),
        Request::Move { to, .. } | Request::Park { to: Some(to), .. } => {
            check(server, folder_behind(to))
        }
        Request::Park { .. } => check_parking_place(server),
        Request::Add { disk, .. } => {
            check(server, disk.devices().filter_map(folder_behind).chain(disk.save_on_exit.clone()))
        }
        _ => Ok(()),
    }
}

pub fn check_parking_place(server: &Server) -> Result<()> {
    match server.park_to() {
        None => check(server, folders::state().ok()),
        Some(place) => check(server, folder_behind(&place)),
    }
}

fn check(server: &Server, written: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let written = Vec::from_iter(written);
    for served in server.all() {
        let Some(node) = served.export.block_device().and_then(|it| it.node) else { continue };
        if let Some(path) = written.iter().find(|path| is_on(path, &node)) {
            let (path, name) = (shown(path), served.name());
            bail!(invalid(format!(
                "{path} is on '{name}', a disk of this daemon, which would wait for itself: choose \
                 a folder on other storage"
            )));
        }
    }
    Ok(())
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
    let mut lower = device.join("slaves").read_dir().into_iter().flatten().flatten();
    device.iter().any(|name| name == disk) || lower.any(|lower| is_built_on(&lower.path(), disk))
}
