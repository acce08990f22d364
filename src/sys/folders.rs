//! The daemon's own folders. The *runtime folder* is gone at the next boot, and has what the next
//! start must find. The *state folder* is on the host's storage.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::broker::{BrokerCall, BrokerSession};
use crate::text::quote::shown;

const SERVICE_RUNTIME: &str = "/run/vhost-user-vram";

/// Whether `folder` is this user's, and nobody else may write to it.
pub fn is_ours_alone(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|metadata| {
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0
    })
}

/// After `su`, a variable may still name another user's folder.
fn own_folder_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|folder| is_ours_alone(folder))
}

/// The user's runtime folder, by the XDG convention.
pub fn user_runtime() -> Option<PathBuf> {
    Some(own_folder_in("XDG_RUNTIME_DIR")?.join("vhost-user-vram"))
}

/// For a user who has no other runtime folder. It may be on the host's storage.
pub fn fallback_runtime() -> PathBuf {
    format!("/tmp/vhost-user-vram-{}", geteuid().as_raw()).into()
}

pub fn runtime() -> PathBuf {
    let given = own_folder_in("RUNTIME_DIRECTORY").or_else(user_runtime);
    let service_folder = || is_ours_alone(SERVICE_RUNTIME.as_ref()).then(|| SERVICE_RUNTIME.into());
    given.or_else(service_folder).unwrap_or_else(fallback_runtime)
}

pub fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC)
}

/// Fails if the runtime folder may be on the host's storage, and so is no place for a key.
pub fn check_runtime_is_in_memory() -> Result<()> {
    ensure!(
        runtime() != fallback_runtime() || is_in_memory("/tmp".as_ref()),
        "there is no runtime folder for their key: set XDG_RUNTIME_DIR to a folder in memory"
    );
    Ok(())
}

/// Returns the runtime folder, which is made if it is missing.
pub fn create_runtime() -> Result<PathBuf> {
    create_private(runtime())
}

/// Returns the folder for the sockets of a user's own daemon, which is made if it is missing.
pub fn create_for_sockets() -> Result<PathBuf> {
    create_private(user_runtime().unwrap_or_else(fallback_runtime))
}

fn create_private(folder: PathBuf) -> Result<PathBuf> {
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    // In /tmp, someone else may have made it first, to pose as the daemon.
    ensure!(is_ours_alone(&folder), "{} is not a folder of this user's", shown(&folder));
    Ok(folder)
}

/// The state folder: systemd's for the service, or else the user's by the XDG convention.
pub fn state() -> Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    if let Some(folders) = absolute("STATE_DIRECTORY") {
        return std::env::split_paths(&folders).next().context("STATE_DIRECTORY is empty");
    }
    let states = absolute("XDG_STATE_HOME")
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .context("there is no state folder: set HOME or XDG_STATE_HOME")?;
    Ok(states.join("vhost-user-vram"))
}

/// Returns the state folder, which is made if it is missing.
pub fn create_state() -> Result<PathBuf> {
    if let Some(broker) = BrokerSession::open()? {
        return Ok(broker.ask(&BrokerCall::MakeStateFolder)?);
    }
    let folder = state()?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot make the state folder {}", shown(&folder)))?;
    Ok(folder)
}
