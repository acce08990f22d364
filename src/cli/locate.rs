//! Where a daemon's control socket is, when nobody says.

use std::fmt;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::process::geteuid;

use crate::sys::runtime_folder::{self, is_ours_alone};
use crate::text::quote::shown;

pub const VARIABLE: &str = "VHOST_USER_VRAM_CONTROL";
const SERVICE: &str = "/run/vhost-user-vram/control.sock";
const HOST_SERVICE: &str = "/run/vhost-user-vram-host/control.sock";
const FILE: &str = "control.sock";

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where the user's own daemon may have its socket, the best place first.
fn own_folders() -> Vec<PathBuf> {
    runtime_folder::of_the_user().into_iter().chain([runtime_folder::last_resort()]).collect()
}

/// Whether this is the socket of one of the package's services.
pub fn is_of_a_service(socket: &Path) -> bool {
    [SERVICE, HOST_SERVICE].map(Path::new).contains(&socket)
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

/// No socket was named, and no daemon has one in a usual place.
#[derive(Debug)]
pub struct NoDaemon(PathBuf);

impl fmt::Display for NoDaemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "no daemon is running at {} or at {SERVICE}: start one, or name its socket with --control",
            shown(&self.0)
        )
    }
}

impl std::error::Error for NoDaemon {}

fn trusted_folders() -> Vec<PathBuf> {
    own_folders().into_iter().filter(|folder| is_ours_alone(folder)).collect()
}

/// The user's own daemon comes first, and then the service. Root tries the service before a daemon
/// of its own, and that of the host disks last.
fn usual_sockets() -> Vec<PathBuf> {
    let mut sockets: Vec<_> = trusted_folders().iter().map(|folder| folder.join(FILE)).collect();
    let service = if geteuid().is_root() { 0 } else { sockets.len() };
    sockets.insert(service, SERVICE.into());
    if geteuid().is_root() {
        sockets.push(HOST_SERVICE.into());
    }
    sockets
}

/// The sockets of the running daemons that started while another had the usual one.
fn second_sockets() -> Vec<PathBuf> {
    let entries = trusted_folders().into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let seconds = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"control-"));
    seconds.map(|entry| entry.path()).filter(|path| UnixStream::connect(path).is_ok()).collect()
}

/// The socket that a command should use: that of the flag, of the variable, or the first of the
/// usual ones that answers.
pub fn control_socket(flag: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(path) = flag.or_else(|| variable(VARIABLE)) {
        return Ok(path);
    }
    let mut forbidden = false;
    for path in usual_sockets() {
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
    // It is never chosen unasked, since the command may have been meant for a daemon that has gone.
    if let Some(other) = second_sockets().first() {
        bail!(
            "no daemon has the usual socket. For the one that runs, add --control {}",
            shown(other)
        );
    }
    Err(NoDaemon(own_folders()[0].join(FILE)).into())
}

/// The sockets of the running daemons that a command could have meant besides `chosen`, unless its
/// `flag` or the variable has named that one.
pub fn other_sockets(flag: Option<&Path>, chosen: &Path) -> Vec<PathBuf> {
    if flag.is_some() || variable(VARIABLE).is_some() {
        return Vec::new();
    }
    let mut others = usual_sockets();
    // A user who is not root can destroy none of the service's disks.
    others.retain(|path| geteuid().is_root() || path != Path::new(SERVICE));
    others.retain(|path| path != chosen && UnixStream::connect(path).is_ok());
    others.extend(second_sockets());
    others
}
