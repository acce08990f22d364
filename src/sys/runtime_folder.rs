//! The folder, gone at the next boot, in which a daemon leaves what its next start must find.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::process::geteuid;

use crate::text::quote::shown;

pub const OF_THE_SERVICE: &str = "/run/vhost-user-vram";

pub fn is_ours_alone(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|metadata| {
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0
    })
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The user's, by the XDG convention.
pub fn of_the_user() -> Option<PathBuf> {
    // After `su`, the variable may still name another user's folder.
    let folder = variable("XDG_RUNTIME_DIR").filter(|folder| is_ours_alone(folder))?;
    Some(folder.join("vhost-user-vram"))
}

/// For a user who has no other. It may be on the host's storage.
pub fn last_resort() -> PathBuf {
    format!("/tmp/vhost-user-vram-{}", geteuid().as_raw()).into()
}

pub fn path() -> PathBuf {
    let given = variable("RUNTIME_DIRECTORY").filter(|folder| is_ours_alone(folder));
    let of_the_service = || Some(OF_THE_SERVICE.into()).filter(|it: &PathBuf| is_ours_alone(it));
    given.or_else(of_the_user).or_else(of_the_service).unwrap_or_else(last_resort)
}

/// Fails if the folder may be on the host's storage, and so is no place for a key.
pub fn check_is_in_memory() -> Result<()> {
    let is_tmpfs = rustix::fs::statfs("/tmp").is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC);
    ensure!(
        path() != last_resort() || is_tmpfs,
        "there is no runtime folder for their key: set XDG_RUNTIME_DIR to a folder in memory"
    );
    Ok(())
}

/// Returns the folder, which is made if it is missing.
pub fn create() -> Result<PathBuf> {
    let folder = path();
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    // In /tmp, someone else may have made it first.
    ensure!(is_ours_alone(&folder), "{} is not a folder of this user's", shown(&folder));
    Ok(folder)
}
