//! JSON messages, each with at most one descriptor, over a packet socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE: usize = 128 << 10;

pub const TOO_MANY_FILES: &str = "too many open files: raise the limit (ulimit -Hn)";

pub struct Packet<T> {
    pub message: serde_json::Result<T>,
    pub fd: Option<OwnedFd>,
    /// A descriptor came with it, and this process had no room for another.
    pub lost_fd: bool,
}

/// One end of a pair of packet sockets.
pub struct Packets(pub OwnedFd);

impl Packets {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        send_bytes(&self.0, &serde_json::to_vec(message)?, fd)
    }

    /// The next message, or `None` once the other end has gone. An error spoils one message only.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let Some(packet) = self.receive_packet() else { return Ok(None) };
        if packet.lost_fd {
            return Err(io::Error::other(TOO_MANY_FILES));
        }
        Ok(Some((packet.message?, packet.fd)))
    }

    /// Whatever can be had of the next message. `None` once the other end has gone or, on a socket
    /// that does not block, if there is no message.
    pub fn receive_packet<T: DeserializeOwned>(&self) -> Option<Packet<T>> {
        self.receive_with(RecvFlags::empty())
    }

    /// A copy of the message that is waiting, if there is one.
    pub fn peek<T: DeserializeOwned>(&self) -> Option<Packet<T>> {
        self.receive_with(RecvFlags::PEEK | RecvFlags::DONTWAIT)
    }

    fn receive_with<T: DeserializeOwned>(&self, flags: RecvFlags) -> Option<Packet<T>> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let (received, fd) = receive_bytes(&self.0, &mut bytes, flags).ok()?;
        if received.bytes == 0 {
            return None;
        }
        Some(Packet {
            message: serde_json::from_slice(&bytes[..received.bytes]),
            fd,
            lost_fd: received.flags.contains(ReturnFlags::CTRUNC),
        })
    }
}

fn send_bytes(socket: impl AsFd, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let data = [IoSlice::new(bytes)];
    retry_on_intr(|| rustix::net::sendmsg(&socket, &data, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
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
    send_bytes(stream, b"\n", Some(fd))
}

pub fn receive_descriptor(stream: impl AsFd) -> io::Result<OwnedFd> {
    match receive_bytes(stream, &mut [0], RecvFlags::empty())? {
        (_, Some(fd)) => Ok(fd),
        (received, None) if received.flags.contains(ReturnFlags::CTRUNC) => {
            Err(io::Error::other(TOO_MANY_FILES))
        }
        _ => Err(io::Error::other("no descriptor came")),
    }
}
