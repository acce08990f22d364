//! Messages on the socket: a header, a body and descriptors.
//!
//! Nothing here blocks, and a message is taken off the socket only once all of it has arrived. So a
//! process can be replaced between any two messages.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

const HEADER_LEN: usize = 12;
// The bits of a header's flags.
const VERSION: u32 = 1;
const IS_REPLY: u32 = 1 << 2;
const NEEDS_REPLY: u32 = 1 << 3;

/// A message that has not been interpreted.
pub struct Frame {
    pub code: u32,
    /// The front end asks to be told the outcome, though the message has no reply of its own.
    pub wants_ack: bool,
    pub body: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

struct Header {
    code: u32,
    flags: u32,
    body_len: usize,
}

impl Header {
    fn parse(bytes: [u8; HEADER_LEN]) -> Result<Self> {
        let (words, _) = bytes.as_chunks();
        let [code, flags, body_len] = [0, 1, 2].map(|at| u32::from_ne_bytes(words[at]));
        ensure!(body_len as usize <= MAX_MSG_SIZE, "it sent a message of {body_len} bytes");
        ensure!(flags & !NEEDS_REPLY == VERSION, "it sent a message with the flags {flags:#x}");
        Ok(Self { code, flags, body_len: body_len as usize })
    }
}

fn is_ready_to_write(stream: &UnixStream) -> bool {
    let mut fds = [PollFd::new(stream, PollFlags::OUT)];
    crate::sys::poll(&mut fds, Some(Duration::ZERO));
    fds[0].revents().contains(PollFlags::OUT)
}

/// Whether a whole message is waiting, and there is room for its reply.
pub fn has_message(stream: &UnixStream) -> Result<bool> {
    let mut header = [0; HEADER_LEN];
    let peeked = rustix::net::recv(stream, &mut header, RecvFlags::PEEK | RecvFlags::DONTWAIT);
    if !peeked.is_ok_and(|(len, _)| len == HEADER_LEN) {
        return Ok(false);
    }
    let len = HEADER_LEN + Header::parse(header)?.body_len;
    Ok(rustix::io::ioctl_fionread(stream)? >= len as u64 && is_ready_to_write(stream))
}

/// Takes the message that [`has_message`] has found.
pub fn receive(stream: &UnixStream) -> Result<Frame> {
    let mut fds = Vec::new();
    let mut header = [0; HEADER_LEN];
    receive_exactly(stream, &mut header, &mut fds)?;
    let header = Header::parse(header)?;
    let mut body = vec![0; header.body_len];
    receive_exactly(stream, &mut body, &mut fds)?;
    Ok(Frame { code: header.code, wants_ack: header.flags & NEEDS_REPLY != 0, body, fds })
}

fn receive_exactly(
    stream: &UnixStream,
    mut buffer: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> Result<()> {
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    while !buffer.is_empty() {
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(buffer)];
        let received = rustix::net::recvmsg(stream, data, &mut control, flags)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(arrived) = message {
                fds.extend(arrived);
            }
        }
        ensure!(
            !received.flags.contains(ReturnFlags::CTRUNC) && fds.len() <= MAX_ATTACHED_FD_ENTRIES,
            "it sent too many descriptors, or this process has too many open files"
        );
        ensure!(received.bytes > 0, "it sent half a message");
        buffer = &mut buffer[received.bytes..];
    }
    Ok(())
}

/// Answers the message with this `code`.
pub fn reply(stream: &UnixStream, code: u32, body: &[u8]) -> Result<()> {
    send(stream, code, VERSION | IS_REPLY, body)
}

/// Sends a message of our own, which has no body and gets no reply.
pub fn notify(stream: &UnixStream, code: u32) -> Result<()> {
    send(stream, code, VERSION, &[])
}

fn send(stream: &UnixStream, code: u32, flags: u32, body: &[u8]) -> Result<()> {
    let header = [code, flags, body.len() as u32].map(u32::to_ne_bytes);
    let bytes = [header.as_flattened(), body].concat();
    let sent = rustix::net::send(stream, &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    ensure!(sent == bytes.len(), "it does not read replies");
    Ok(())
}
