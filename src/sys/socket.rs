//! Unix sockets: listening at a path, asking about a peer, and passing messages and descriptors.

use std::fs::{self, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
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

/// Connects to a socket that should be stale. If it answers it gets a second try, since the standby
/// of a daemon that was killed takes a moment to end.
fn probe(address: &SocketAddrUnix) -> rustix::io::Result<()> {
    rustix::net::connect(stream_socket()?, address)?;
    std::thread::sleep(Duration::from_millis(250));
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
            match probe(&address) {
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
    let id = uzers::get_group_by_name(name).map(|group| group.gid());
    id.or_else(|| name.parse().ok()).with_context(|| format!("there is no group '{name}'"))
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
    super::is_ready(socket, PollFlags::RDHUP, Some(Duration::ZERO))
}

const MAX_MESSAGE: usize = 128 << 10;

pub const TOO_MANY_FILES: &str = "too many open files: raise the limit (ulimit -Hn)";

pub struct Packet<T> {
    pub message: serde_json::Result<T>,
    pub fd: Option<OwnedFd>,
    /// A descriptor came with it, and this process had no room for another.
    pub lost_fd: bool,
}

/// One end of a pair of packet sockets. Each message is JSON, with at most one descriptor.
pub struct Packets(pub OwnedFd);

impl Packets {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        send_with(&self.0, &serde_json::to_vec(message)?, fd, SendFlags::empty()).map(drop)
    }

    /// Waits until this socket or `other` is readable. True if this socket is.
    pub fn is_readable_before(&self, other: impl AsFd) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
        while fds.iter().all(|fd| fd.revents().is_empty()) {
            super::poll(&mut fds, None);
        }
        !fds[0].revents().is_empty()
    }

    /// The next message, or `None` once the other end has gone. An error spoils one message only.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let Some(packet) = self.receive_packet() else { return Ok(None) };
        if packet.lost_fd {
            return Err(io::Error::other(TOO_MANY_FILES));
        }
        Ok(Some((packet.message?, packet.fd)))
    }

    /// Whatever can be had of the next message. `None` once the other end has gone.
    pub fn receive_packet<T: DeserializeOwned>(&self) -> Option<Packet<T>> {
        self.receive_with(RecvFlags::empty())
    }

    /// The message that is waiting, if there is one.
    pub fn try_receive<T: DeserializeOwned>(&self) -> Option<Packet<T>> {
        self.receive_with(RecvFlags::DONTWAIT)
    }

    /// A copy of the message that is waiting, if there is one.
    pub fn peek<T: DeserializeOwned>(&self) -> Option<Packet<T>> {
        self.receive_with(RecvFlags::PEEK | RecvFlags::DONTWAIT)
    }

    fn receive_with<T: DeserializeOwned>(&self, flags: RecvFlags) -> Option<Packet<T>> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let (received, fd) = receive_bytes(&self.0, &mut bytes, flags).ok()?;
        (received.bytes > 0).then(|| Packet {
            message: serde_json::from_slice(&bytes[..received.bytes]),
            fd,
            lost_fd: received.flags.contains(ReturnFlags::CTRUNC),
        })
    }
}

/// Returns how many of the bytes were sent.
pub fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    fd: Option<BorrowedFd<'_>>,
    flags: SendFlags,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let data = [IoSlice::new(bytes)];
    let flags = flags | SendFlags::NOSIGNAL;
    Ok(retry_on_intr(|| rustix::net::sendmsg(&socket, &data, &mut control, flags))?)
}

fn receive_bytes(
    socket: impl AsFd,
    bytes: &mut [u8],
    flags: RecvFlags,
) -> io::Result<(RecvMsg, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        let data = &mut [IoSliceMut::new(bytes)];
        match rustix::net::recvmsg(&socket, data, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
            // To take a passing error for the other end's death would destroy the disks.
            Err(Errno::INTR | Errno::NOMEM | Errno::NOBUFS) => std::thread::yield_now(),
            outcome => break outcome?,
        }
    };
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((received, fd))
}

/// Sends a descriptor over a stream, with the one byte that it needs to travel on.
pub fn send_descriptor(stream: impl AsFd, fd: BorrowedFd<'_>) -> io::Result<()> {
    send_with(stream, b"\n", Some(fd), SendFlags::empty()).map(drop)
}

pub fn receive_descriptor(stream: impl AsFd) -> io::Result<OwnedFd> {
    let (received, fd) = receive_bytes(stream, &mut [0], RecvFlags::empty())?;
    let is_lost = received.flags.contains(ReturnFlags::CTRUNC);
    fd.ok_or_else(|| io::Error::other(if is_lost { TOO_MANY_FILES } else { "no descriptor came" }))
}
