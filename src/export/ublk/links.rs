//! Where a device is in `/dev` and `/sys`, and the link that gives it its disk's name.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::text::quote::shown;

const FOLDER: &str = "/dev/vram";
const ALL_DEVICES: &str = "/sys/class/ublk-char";

pub fn block_node(id: u32) -> PathBuf {
    format!("/dev/ublkb{id}").into()
}

/// The node through which the device is served.
pub fn character_node(id: u32) -> PathBuf {
    format!("/dev/ublkc{id}").into()
}

pub fn link_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// The devices of every ublk server on this host.
pub fn all_devices() -> Vec<u32> {
    let entries = fs::read_dir(ALL_DEVICES).into_iter().flatten().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok()).collect()
}

fn device_behind(link: &Path) -> Option<u32> {
    fs::read_link(link).ok()?.to_str()?.strip_prefix("../ublkb")?.parse().ok()
}

/// Names a device that has just been added.
pub fn create(name: &str, id: u32) -> Result<()> {
    // The kernel gives numbers out again, and a link to an earlier bearer would mislead.
    remove_all_to(id);
    let link = link_of(name);
    match device_behind(&link) {
        Some(other) if all_devices().contains(&other) => bail!(
            "{} is another daemon's disk, {}: give this one another --name",
            shown(&link),
            shown(&block_node(other))
        ),
        Some(gone) => remove_all_to(gone),
        None => {}
    }
    let folder = fs::DirBuilder::new().recursive(true).mode(0o755).create(FOLDER);
    folder
        .and_then(|()| symlink(format!("../ublkb{id}"), &link))
        .with_context(|| format!("cannot make the link {}", shown(&link)))
}

pub fn remove_all_to(id: u32) {
    let links = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    for link in links.filter(|link| device_behind(link) == Some(id)) {
        let _ = fs::remove_file(link);
    }
}
