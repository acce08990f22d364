//! Messages on the socket: a header, a body and file descriptors.
//!
//! Nothing here blocks, and a message is taken off the socket only once all of it has arrived. So a
//! process can be replaced between any two messages.

use std::fmt::Display;
use std::fs::File;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, ensure};
use rustix::event::PollFlags;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use vhost::vhost_user::message::*;

use crate::sys::socket;
use crate::transfer::RegionSpec;

const HEADER_LEN: usize = 12;
// The bits of a header's flags.
pub const VERSION: u32 = 1;
pub const IS_REPLY: u32 = 1 << 2;
pub const NEEDS_REPLY: u32 = 1 << 3;

/// A message from the front end. Descriptors that nobody takes are closed with it.
pub struct Message {
    pub code: u32,
    pub flags: u32,
    /// What is still unread.
    body: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

impl Message {
    /// Whether a whole message is waiting, and there is room for its reply.
    pub fn is_ready(stream: &UnixStream) -> Result<bool> {
        let mut header = [0; HEADER_LEN];
        let peeked = rustix::net::recv(stream, &mut header, RecvFlags::PEEK | RecvFlags::DONTWAIT);
        if !peeked.is_ok_and(|(len, _)| len == HEADER_LEN) {
            return Ok(false);
        }
        let [_, _, len] = parse_header(header)?;
        let is_whole = rustix::io::ioctl_fionread(stream)? >= HEADER_LEN as u64 + u64::from(len);
        Ok(is_whole && crate::sys::is_ready(stream, PollFlags::OUT, Some(Duration::ZERO)))
    }

    /// Takes the message that [`Self::is_ready`] has found.
    pub fn receive(stream: &UnixStream) -> Result<Self> {
        let (mut header, mut fds) = ([0; HEADER_LEN], Vec::new());
        receive_exact(stream, &mut header, &mut fds)?;
        let [code, flags, len] = parse_header(header)?;
        let mut body = vec![0; len as usize];
        receive_exact(stream, &mut body, &mut fds)?;
        Ok(Self { code, flags, body, fds })
    }

    pub fn request(&self) -> Result<FrontendReq> {
        self.code.try_into().map_err(|_| anyhow!("it sent the unknown message {}", self.code))
    }

    pub fn malformed(&self, why: impl Display) -> Error {
        self.request().map_or_else(|unknown| unknown, |it| anyhow!("it sent a bad {it:?}: {why}"))
    }

    pub fn check(&self, holds: bool, why: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.malformed(why)) }
    }

    /// Reads a structure off the front of the body.
    fn next<T: VhostUserMsgValidator>(&mut self) -> Result<T> {
        self.check(self.body.len() >= size_of::<T>(), "it is too short")?;
        let mut value = T::zeroed();
        value.as_mut_slice().copy_from_slice(self.body.drain(..size_of::<T>()).as_slice());
        self.check(value.is_valid(), "a field is out of range").map(|()| value)
    }

    /// Reads a structure that is all of the body.
    pub fn body<T: VhostUserMsgValidator>(&mut self) -> Result<T> {
        let value = self.next()?;
        self.check(self.body.is_empty(), "it is too long").map(|()| value)
    }

    pub fn no_body(&mut self) -> Result<()> {
        self.body::<VhostUserEmpty>().map(drop)
    }

    pub fn only_fd(&mut self) -> Result<OwnedFd> {
        match self.fds.len() {
            1 => Ok(self.fds.remove(0)),
            count => Err(self.malformed(format!("it has {count} descriptors, and needs one"))),
        }
    }

    pub fn config(&mut self) -> Result<VhostUserConfig> {
        let config: VhostUserConfig = self.next()?;
        self.check(self.body.len() == config.size as usize, "its payload has the wrong length")?;
        Ok(config)
    }

    pub fn region(&mut self) -> Result<RegionSpec> {
        self.body::<VhostUserSingleMemoryRegion>().map(|region| region_spec(&region))
    }

    pub fn memory_table(&mut self) -> Result<Vec<(RegionSpec, File)>> {
        let count = self.next::<VhostUserMemory>()?.num_regions as usize;
        self.check(self.fds.len() == count, "it needs a descriptor for each region")?;
        let mut regions = Vec::new();
        for fd in std::mem::take(&mut self.fds) {
            regions.push((region_spec(&self.next()?), fd.into()));
        }
        self.no_body().map(|()| regions)
    }
}

fn region_spec(region: &VhostUserMemoryRegion) -> RegionSpec {
    RegionSpec {
        guest_address: region.guest_phys_addr,
        size: region.memory_size,
        user_address: region.user_addr,
        file_offset: region.mmap_offset,
    }
}

/// Returns the code, the flags and the length of the body.
fn parse_header(bytes: [u8; HEADER_LEN]) -> Result<[u32; 3]> {
    let [code, flags, len] = [0, 1, 2].map(|at| u32::from_ne_bytes(bytes.as_chunks().0[at]));
    ensure!(len as usize <= MAX_MSG_SIZE, "it sent a message of {len} bytes");
    ensure!(flags & !NEEDS_REPLY == VERSION, "it sent a message with the flags {flags:#x}");
    Ok([code, flags, len])
}

fn receive_exact(stream: &UnixStream, mut buffer: &mut [u8], fds: &mut Vec<OwnedFd>) -> Result<()> {
    const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    while !buffer.is_empty() {
        let mut space = [MaybeUninit::uninit(); SPACE];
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

pub fn encode(code: u32, flags: u32, body: &[u8]) -> Vec<u8> {
    [[code, flags, body.len() as u32].map(u32::to_ne_bytes).as_flattened(), body].concat()
}

pub fn send(
    stream: &UnixStream,
    code: u32,
    flags: u32,
    body: &[u8],
    fd: Option<BorrowedFd<'_>>,
) -> Result<()> {
    let bytes = encode(code, flags, body);
    let sent = socket::send_with(stream, &bytes, fd, SendFlags::DONTWAIT)?;
    ensure!(sent == bytes.len(), "it does not read replies");
    Ok(())
}
