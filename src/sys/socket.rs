//! Listening Unix sockets and their files.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::text::quote::shown;

/// `sun_path` has 108 bytes, and most clients need the last for a terminator.
const LONGEST_PATH: usize = 107;

/// The file of a socket that we made.
#[derive(Clone, Serialize, Deserialize)]
pub struct SocketFile {
    pub path: PathBuf,
    inode: u64,
}

impl SocketFile {
    /// False if it has been deleted or replaced.
    pub fn exists(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }

    /// Call it while the socket is open, or another file may have got its inode.
    pub fn remove(&self) {
        if self.exists() {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// Lets the owner connect, and `group` if there is one.
    pub fn open_to(&self, group: Option<&str>) -> Result<()> {
        let id = group.map(group_id).transpose()?;
        std::os::unix::fs::chown(&self.path, None, id).context("cannot give it to the group")?;
        let mode = if group.is_some() { 0o660 } else { 0o600 };
        Ok(fs::set_permissions(&self.path, Permissions::from_mode(mode))?)
    }
}

fn stream_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

/// Connects to a socket that should be stale. One that answers gets a second try, since the standby of
/// a daemon that was killed takes a moment to end.
fn knock(address: &SocketAddrUnix) -> rustix::io::Result<()> {
    rustix::net::connect(stream_socket()?, address)?;
    std::thread::sleep(std::time::Duration::from_millis(250));
    rustix::net::connect(stream_socket()?, address)
}

/// Fails if no socket can have this path.
pub fn check_path(path: &Path) -> Result<()> {
    let len = path.as_os_str().len();
    ensure!(
        len <= LONGEST_PATH,
        "a socket's path has at most {LONGEST_PATH} bytes, and {} has {len}: choose a shorter one",
        shown(path)
    );
    Ok(())
}

/// Listens at `path`, for the owner alone or also for `group`. Only a stale socket is replaced.
pub fn listen(path: &Path, group: Option<&str>) -> Result<(OwnedFd, SocketFile)> {
    check_path(path)?;
    let listen = || {
        let address = SocketAddrUnix::new(path)?;
        if let Ok(old) = fs::symlink_metadata(path) {
            ensure!(old.file_type().is_socket(), "it exists and is not a socket");
            match knock(&address) {
                Err(Errno::CONNREFUSED) => fs::remove_file(path)?,
                Err(Errno::NOENT) => {}
                Ok(()) | Err(Errno::AGAIN) => bail!("it is in use by another process"),
                Err(error) => bail!("cannot tell whether it is in use: {error}"),
            }
        }
        let socket = stream_socket()?;
        rustix::net::bind(&socket, &address)?;
        let file =
            SocketFile { path: std::path::absolute(path)?, inode: fs::metadata(path)?.ino() };
        // Nobody can connect before `listen`, so the mode is in time.
        let listening = file.open_to(group).and_then(|()| Ok(rustix::net::listen(&socket, 16)?));
        listening.inspect_err(|_| file.remove())?;
        Ok((socket, file))
    };
    listen().with_context(|| format!("cannot listen at {}", path.display()))
}

pub fn group_id(name: &str) -> Result<u32> {
    let text = CString::new(name)?;
    let mut buffer = vec![0; 1 << 16];
    let mut found = std::ptr::null_mut();
    // SAFETY: all zeros is a valid group, and each pointer is to a live value of the size given.
    let group = unsafe {
        let mut group: libc::group = std::mem::zeroed();
        libc::getgrnam_r(text.as_ptr(), &mut group, buffer.as_mut_ptr(), buffer.len(), &mut found);
        group
    };
    if found.is_null() {
        return name.parse().ok().with_context(|| format!("there is no group '{name}'"));
    }
    Ok(group.gr_gid)
}

/// Whether a Unix stream socket is listening, as opposed to connected. Other files are refused.
pub fn is_listening(socket: impl AsFd) -> Result<bool> {
    use rustix::net::sockopt::{socket_acceptconn, socket_domain, socket_type};
    ensure!(
        socket_domain(&socket) == Ok(AddressFamily::UNIX)
            && socket_type(&socket) == Ok(SocketType::STREAM),
        "the descriptor is not a Unix stream socket"
    );
    Ok(socket_acceptconn(&socket)?)
}

/// The path that a Unix socket is bound to.
pub fn bound_path(socket: impl AsFd) -> Option<PathBuf> {
    let address = SocketAddrUnix::try_from(rustix::net::getsockname(socket).ok()?).ok()?;
    Some(std::str::from_utf8(address.path_bytes()?).ok()?.into())
}

/// The process at the other end, or 0 if it is in another namespace.
pub fn peer_pid(socket: impl AsFd) -> u32 {
    peer(socket).pid as u32
}

/// The user at the other end.
pub fn peer_uid(socket: impl AsFd) -> u32 {
    peer(socket).uid
}

fn peer(socket: impl AsFd) -> libc::ucred {
    use std::os::fd::AsRawFd;
    // Should the call fail, the peer is nobody rather than root.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: `peer` is a live value of the length given. rustix cannot return a pid of 0.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer
}

/// Whether the other end has closed a connected socket.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    let mut fds = [PollFd::new(&socket, PollFlags::RDHUP)];
    super::poll(&mut fds, Some(std::time::Duration::ZERO));
    !fds[0].revents().is_empty()
}
