//! Where a daemon's control socket is, when nobody says.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::process::geteuid;

use crate::quote::shown;

pub const VARIABLE: &str = "VHOST_USER_VRAM_CONTROL";
const SERVICE: &str = "/run/vhost-user-vram/control.sock";
const HOST_SERVICE: &str = "/run/vhost-user-vram-host/control.sock";
const FILE: &str = "control.sock";

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn is_ours_alone(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|metadata| {
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0
    })
}

/// Where the user's own daemon may have its socket, the best place first.
fn own_folders() -> Vec<PathBuf> {
    // After `su`, the variable may still name another user's folder.
    let runtime = variable("XDG_RUNTIME_DIR").filter(|folder| is_ours_alone(folder));
    let fallback = PathBuf::from(format!("/tmp/vhost-user-vram-{}", geteuid().as_raw()));
    runtime.map(|folder| folder.join("vhost-user-vram")).into_iter().chain([fallback]).collect()
}

/// The paths that a daemon with no `--control` tries in turn. The second is for when another
/// daemon has the first.
pub fn default_sockets() -> Result<[PathBuf; 2]> {
    let usual = match variable(VARIABLE) {
        Some(path) => std::path::absolute(path)?,
        None => {
            let folder = own_folders().remove(0);
            let _ = DirBuilder::new().mode(0o700).create(&folder);
            // In /tmp, someone else may have made it first, to pose as the daemon.
            ensure!(is_ours_alone(&folder), "{} is not a folder of this user's", shown(&folder));
            folder.join(FILE)
        }
    };
    let second = usual.with_file_name(format!("control-{}.sock", std::process::id()));
    Ok([usual, second])
}

/// The socket that a command should use: that of the flag, of the variable, of the user's own
/// daemon or of the service. Root tries the service before a daemon of its own, and that of the
/// host disks last.
pub fn control_socket(flag: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(path) = flag.or_else(|| variable(VARIABLE)) {
        return Ok(path);
    }
    let own = own_folders();
    let trusted = own.iter().filter(|folder| is_ours_alone(folder));
    let mut candidates: Vec<_> = trusted.map(|folder| folder.join(FILE)).collect();
    let service = if geteuid().is_root() { 0 } else { candidates.len() };
    candidates.insert(service, SERVICE.into());
    if geteuid().is_root() {
        candidates.push(HOST_SERVICE.into());
    }
    let mut forbidden = false;
    for path in candidates {
        match UnixStream::connect(&path) {
            Ok(_) => return Ok(path),
            Err(error) => forbidden |= error.kind() == std::io::ErrorKind::PermissionDenied,
        }
    }
    if forbidden {
        bail!(
            "you may not use the service's socket, {SERVICE}: use sudo, or join its control-group"
        );
    }
    if let Some(other) = second_daemon(&own[0]) {
        bail!(
            "no daemon has the usual socket. For the one that runs, add --control {}",
            shown(&other)
        );
    }
    bail!(
        "no daemon is running at {} or at {SERVICE}: start one, or name its socket with --control",
        shown(&own[0].join(FILE))
    )
}

/// The socket of a daemon that started while another had the usual one. It is never chosen
/// unasked, since the command may have been meant for that other daemon.
fn second_daemon(folder: &Path) -> Option<PathBuf> {
    let entries = std::fs::read_dir(folder).ok().filter(|_| is_ours_alone(folder))?;
    let seconds =
        entries.flatten().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"control-"));
    seconds.map(|entry| entry.path()).find(|path| UnixStream::connect(path).is_ok())
}
