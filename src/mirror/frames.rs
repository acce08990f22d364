//! Cutting a stream into checked frames. Both directions have the same form.
//!
//! | Bytes | Holds, in little-endian order |
//! |---|---|
//! | 4 | `VRAM` |
//! | 2 | The stream's version. No version may move these first six bytes |
//! | 2 | The kind of body: 1 for a message, 2 for blocks |
//! | 4 | The body's length |
//! | 4 | The body's CRC-32 |
//! | 4 | The CRC-32 of the above, continued from that of the last header |
//!
//! The header has a checksum of its own so that a damaged length is not waited for. Since each
//! continues the last, a frame that is missing, repeated or out of order fails it too.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::text::quote::quoted;

const MAGIC: &[u8; 4] = b"VRAM";
const VERSION: u16 = 1;
const HEADER: usize = 20;
/// The part of a header that its own checksum covers.
const CHECKED: usize = 16;
pub const MAX_BODY: usize = 2 << 20;
const MAX_MESSAGE: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Message = 1,
    Blocks = 2,
}

pub enum Frame<'a, M> {
    Message(M),
    Blocks(&'a mut [u8]),
}

fn continued_checksum(last: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(last);
    hasher.update(bytes);
    hasher.finalize()
}

/// The `N` bytes at `offset`, which the caller knows to be there.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// Room for one frame, which is used again and again.
pub struct Parcel {
    buffer: Box<[u8]>,
    len: usize,
}

impl Parcel {
    pub fn new() -> Self {
        Self { buffer: vec![0; HEADER + MAX_BODY].into(), len: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

/// Makes the frames of one direction. They must be sent in that order.
#[derive(Default)]
pub struct Framer {
    last_checksum: u32,
}

impl Framer {
    /// Has `fill` write a body in place, and return its length.
    pub fn pack(
        &mut self,
        parcel: &mut Parcel,
        kind: Kind,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        let (header, body) = parcel.buffer.split_at_mut(HEADER);
        let len = fill(body)?;
        header[..4].copy_from_slice(MAGIC);
        header[4..6].copy_from_slice(&VERSION.to_le_bytes());
        header[6..8].copy_from_slice(&(kind as u16).to_le_bytes());
        header[8..12].copy_from_slice(&(len as u32).to_le_bytes());
        header[12..CHECKED].copy_from_slice(&crc32fast::hash(&body[..len]).to_le_bytes());
        self.last_checksum = continued_checksum(self.last_checksum, &header[..CHECKED]);
        header[CHECKED..].copy_from_slice(&self.last_checksum.to_le_bytes());
        parcel.len = HEADER + len;
        Ok(())
    }
}

/// Writes the body of a message, and returns its length.
pub fn write_message(message: &impl Serialize, body: &mut [u8]) -> Result<usize> {
    let mut room = &mut body[..MAX_MESSAGE];
    serde_json::to_writer(&mut room, message)?;
    Ok(MAX_MESSAGE - room.len())
}

#[derive(Clone, Copy)]
struct Header {
    kind: Kind,
    len: usize,
    body_checksum: u32,
}

/// The frame that is on its way in. After an error it is of no further use.
pub struct Inbox {
    buffer: Box<[u8]>,
    /// How much has come of the header or, once there is one, of its body.
    filled: usize,
    header: Option<Header>,
    last_checksum: u32,
}

impl Inbox {
    pub fn new() -> Self {
        Self { buffer: vec![0; MAX_BODY].into(), filled: 0, header: None, last_checksum: 0 }
    }

    /// The next frame, or `None` if `input` has no more of it for now.
    pub fn read_from<M: DeserializeOwned>(
        &mut self,
        mut input: impl Read,
    ) -> Result<Option<Frame<'_, M>>> {
        let header = match self.header {
            Some(header) => header,
            None => {
                if !self.fill(&mut input, HEADER)? {
                    return Ok(None);
                }
                self.check_header()?
            }
        };
        self.header = Some(header);
        if !self.fill(&mut input, header.len)? {
            return Ok(None);
        }
        self.header = None;
        let body = &mut self.buffer[..header.len];
        ensure!(
            crc32fast::hash(body) == header.body_checksum,
            "the stream is damaged: a frame fails its checksum"
        );
        Ok(Some(match header.kind {
            Kind::Blocks => Frame::Blocks(body),
            // The parser's own words would quote the message, which could be anything.
            Kind::Message => Frame::Message(serde_json::from_slice(body).ok().context(
                "the other end has sent a message that is not understood here: \
                 one end must be `mirror`, and the other `receive`",
            )?),
        }))
    }

    /// Reads towards `len` bytes. Once it has them it returns true, and the next call starts anew.
    fn fill(&mut self, input: &mut impl Read, len: usize) -> Result<bool> {
        while self.filled < len {
            match input.read(&mut self.buffer[self.filled..len]) {
                Ok(0) => bail!("the other end has closed the pipe"),
                Ok(more) => self.filled += more,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error).context("the pipe has broken"),
            }
        }
        self.filled = 0;
        Ok(true)
    }

    fn check_header(&mut self) -> Result<Header> {
        let bytes = &self.buffer[..HEADER];
        ensure!(
            bytes.starts_with(MAGIC),
            "the pipe has brought {} in place of a frame: nothing else may write to it, \
             such as a login script",
            quoted(&String::from_utf8_lossy(bytes))
        );
        let version = u16::from_le_bytes(field(bytes, 4));
        ensure!(
            version == VERSION,
            "the other end speaks version {version} of the stream, and this one version \
             {VERSION}: upgrade the older daemon"
        );
        self.last_checksum = continued_checksum(self.last_checksum, &bytes[..CHECKED]);
        ensure!(
            self.last_checksum == u32::from_le_bytes(field(bytes, CHECKED)),
            "the stream is damaged: a frame is missing, or its header fails its checksum"
        );
        let (kind, longest) = match u16::from_le_bytes(field(bytes, 6)) {
            1 => (Kind::Message, MAX_MESSAGE),
            2 => (Kind::Blocks, MAX_BODY),
            other => bail!("the stream has a frame of the unknown kind {other}"),
        };
        let len = u32::from_le_bytes(field(bytes, 8)) as usize;
        ensure!(len <= longest, "the stream has a frame of {len} bytes, and {longest} is the most");
        Ok(Header { kind, len, body_checksum: u32::from_le_bytes(field(bytes, 12)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(messages: &[&str]) -> Vec<Vec<u8>> {
        let mut framer = Framer::default();
        let mut parcel = Parcel::new();
        let encode = |message: &&str| {
            framer.pack(&mut parcel, Kind::Message, |body| write_message(message, body)).unwrap();
            parcel.bytes().to_vec()
        };
        messages.iter().map(encode).collect()
    }

    /// The messages that are let through, and the error that ends them.
    fn read_all(mut stream: &[u8]) -> (Vec<String>, String) {
        let mut inbox = Inbox::new();
        let mut messages = Vec::new();
        loop {
            match inbox.read_from(&mut stream) {
                Ok(Some(Frame::Message(message))) => messages.push(message),
                Ok(_) => panic!("only messages were sent"),
                Err(error) => return (messages, error.to_string()),
            }
        }
    }

    #[test]
    fn the_bytes_of_version_1_stay_as_they_are() {
        let frame = &frames(&["a"])[0];
        assert_eq!(frame[..12], *b"VRAM\x01\0\x01\0\x03\0\0\0");
        assert_eq!(frame[12..16], crc32fast::hash(b"\"a\"").to_le_bytes());
        assert_eq!(frame[16..20], crc32fast::hash(&frame[..16]).to_le_bytes());
        assert_eq!(frame[20..], *b"\"a\"");
    }

    #[test]
    fn no_frame_with_a_wrong_bit_is_let_through() {
        let frames = frames(&["one", "two"]);
        let whole = frames.concat();
        assert_eq!(read_all(&whole).0, ["one", "two"]);
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let (messages, error) = read_all(&damaged);
            assert_eq!(messages.len(), usize::from(bit / 8 >= frames[0].len()), "bit {bit}");
            assert!(!error.contains("closed"), "bit {bit} is waited for");
        }
    }

    #[test]
    fn a_frame_that_is_missing_or_repeated_is_noticed() {
        let frames = frames(&["one", "two", "three"]);
        for order in [[0, 2], [0, 0]] {
            let (messages, error) = read_all(&order.map(|index| &frames[index][..]).concat());
            assert_eq!(messages, ["one"]);
            assert!(error.contains("a frame is missing"), "{error}");
        }
    }

    #[test]
    fn another_version_is_named() {
        let mut frame = frames(&["one"]).remove(0);
        frame[4] = 7;
        assert!(read_all(&frame).1.contains("speaks version 7"));
    }
}
