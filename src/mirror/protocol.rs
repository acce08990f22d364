//! The stream between the two ends of a mirror: checked frames, which hold messages or blocks.
//!
//! The source begins with an offer. The destination answers every frame once, in order, and only
//! when what the frame asked for would survive a kill. Frames in both directions have this header:
//!
//! | Bytes | Holds, in little-endian order |
//! |---|---|
//! | 4 | `VRAM` |
//! | 2 | The stream's version. No version may move these first six bytes |
//! | 2 | The kind of body: 1 for a message in JSON, 2 for blocks |
//! | 4 | The body's length |
//! | 4 | The body's CRC-32 |
//! | 4 | The CRC-32 of the above, continued from that of the last header |
//!
//! The header has a checksum of its own so that a damaged length is not waited for. Since each
//! continues the last, a frame that is missing, repeated or out of order fails it too.
//!
//! A body of blocks has their data end to end, a table of runs, and the number of runs in 4 bytes.
//! The table comes last so that the data can be read from the disk straight into the frame. Each
//! run has an offset of 8 bytes, a length of 4, and 4 that hold 1 for data or 0 for zeros. Runs are
//! in the order of their offsets.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::Fingerprint;
use crate::store::Range;
use crate::text::quote::quoted;

const MAGIC: &[u8; 4] = b"VRAM";
const VERSION: u16 = 1;
/// What both ends may count on within one version of the stream. From revision 1, the destination
/// keeps private data private, and answers [`MirrorMessage::End`].
pub const REVISION: u32 = 1;
pub const HEADER: usize = 20;
/// The part of a header that its own checksum covers.
const CHECKED: usize = 16;
pub const MAX_BODY: usize = 2 << 20;
const MAX_MESSAGE: usize = 16 << 10;
pub const RUN_LEN: usize = 16;
/// The most of a disk that one frame may change, which bounds the time that it takes.
pub const MAX_COVERED: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Offer {
    pub size: u64,
    pub block_size: u32,
    /// The id of the mirror that the source could continue.
    pub earlier: Option<u64>,
    /// The id for a new mirror, if the destination does not hold the earlier one. An id is never
    /// given to two destinations, since the source knows what is missing from one only.
    pub new: u64,
    /// The source has no guest, and remembers none.
    pub is_vacant: bool,
    /// The fingerprint of a guest that has stopped or left.
    pub stopped_at: Option<Fingerprint>,
    /// The source's [`REVISION`], which is 0 if it has none.
    #[serde(default)]
    pub revision: u32,
    /// The data is for its guest alone, whatever the destination's settings are.
    #[serde(default)]
    pub is_private: bool,
    /// The data is kept for a guest that was saved or has a reservation.
    #[serde(default)]
    pub is_reserved: bool,
}

/// From the source.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MirrorMessage {
    Offer(Offer),
    /// The blocks so far are the whole disk, as the guest with this fingerprint last saw it.
    #[serde(rename = "seal")]
    Commit(Option<Fingerprint>),
    /// The guest runs again at the source, so the last commit is void.
    #[serde(rename = "unseal")]
    Reopen,
    /// Shows that an idle pipe still works.
    Ping,
    /// The guest has left the source, so the last commit is final.
    End,
}

/// From the destination.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// The destination's [`REVISION`]. It comes first, and only if the offer has one.
    Revision(u32),
    /// To an offer: the disk is as the earlier mirror left it.
    Continues,
    /// To an offer: the disk is blank, and belongs to the new mirror.
    Blank,
    /// To an offer: the guest that stopped at the source runs here already.
    HasTheGuest,
    Done,
    /// Ends the stream.
    Error(String),
}

#[derive(Clone, Copy)]
pub enum Kind {
    Message = 1,
    Blocks = 2,
}

pub enum Frame<'a, M> {
    Message(M),
    Blocks(&'a mut [u8]),
}

fn continued_checksum(last: u32, header: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(last);
    hasher.update(&header[..CHECKED]);
    hasher.finalize()
}

/// Reads a little-endian number of up to 8 bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Makes the frames of one direction. They must be sent in that order.
#[derive(Default)]
pub struct Encoder {
    last_checksum: u32,
}

impl Encoder {
    /// Completes a `frame` whose body is in place.
    pub fn write_header(&mut self, frame: &mut [u8], kind: Kind) {
        let (header, body) = frame.split_at_mut(HEADER);
        header[..4].copy_from_slice(MAGIC);
        header[4..6].copy_from_slice(&VERSION.to_le_bytes());
        header[6..8].copy_from_slice(&(kind as u16).to_le_bytes());
        header[8..12].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[12..CHECKED].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        self.last_checksum = continued_checksum(self.last_checksum, header);
        header[CHECKED..].copy_from_slice(&self.last_checksum.to_le_bytes());
    }

    /// Returns a frame with a copy of `body`.
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn frame(&mut self, kind: Kind, body: &[u8]) -> Vec<u8> {
        let mut frame = [&[0; HEADER], body].concat();
        self.write_header(&mut frame, kind);
        frame
    }
}

/// Writes the body of a message, and returns its length.
pub fn write_message(message: &impl Serialize, body: &mut [u8]) -> Result<usize> {
    let mut room = &mut body[..MAX_MESSAGE];
    serde_json::to_writer(&mut room, message)?;
    Ok(MAX_MESSAGE - room.len())
}

/// Collects and checks the frames of one direction. After an error it is of no further use.
pub struct Decoder {
    frame: Box<[u8]>,
    filled: usize,
    last_checksum: u32,
}

impl Decoder {
    pub fn new() -> Self {
        Self { frame: vec![0; HEADER + MAX_BODY].into(), filled: 0, last_checksum: 0 }
    }

    /// The next frame, or `None` if `input` has no more of it yet.
    pub fn read<M: DeserializeOwned>(
        &mut self,
        mut input: impl Read,
    ) -> Result<Option<Frame<'_, M>>> {
        while self.filled < self.wanted() {
            let missing = self.filled..self.wanted();
            match input.read(&mut self.frame[missing]) {
                Ok(0) => bail!("the other end has closed the pipe"),
                Ok(more) => self.filled += more,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error).context("the pipe has broken"),
            }
            if self.filled == HEADER {
                self.check_header()?;
            }
        }
        let (header, body) = self.frame[..std::mem::take(&mut self.filled)].split_at_mut(HEADER);
        let is_intact = header[12..CHECKED] == crc32fast::hash(body).to_le_bytes();
        ensure!(is_intact, "the stream is damaged: a frame fails its checksum");
        if number(&header[6..8]) == Kind::Blocks as u64 {
            return Ok(Some(Frame::Blocks(body)));
        }
        // The parser's own words would quote the message, which could be anything.
        let message = serde_json::from_slice(body).ok().context(
            "the other end has sent a message that is not understood here: \
             one end must be `mirror`, and the other `receive`",
        )?;
        Ok(Some(Frame::Message(message)))
    }

    /// The length of the frame, or of its header until that has come and passed its check.
    fn wanted(&self) -> usize {
        if self.filled < HEADER { HEADER } else { HEADER + number(&self.frame[8..12]) as usize }
    }

    fn check_header(&mut self) -> Result<()> {
        let header = &self.frame[..HEADER];
        ensure!(
            header.starts_with(MAGIC),
            "the pipe has brought {} in place of a frame: nothing else may write to it, \
             such as a login script",
            quoted(&String::from_utf8_lossy(header))
        );
        let version = number(&header[4..6]);
        ensure!(
            version == u64::from(VERSION),
            "the other end speaks version {version} of the stream, and this one version \
             {VERSION}: upgrade the older daemon"
        );
        self.last_checksum = continued_checksum(self.last_checksum, header);
        ensure!(
            header[CHECKED..] == self.last_checksum.to_le_bytes(),
            "the stream is damaged: a frame is missing, or its header fails its checksum"
        );
        let longest = match number(&header[6..8]) {
            1 => MAX_MESSAGE,
            2 => MAX_BODY,
            other => bail!("the stream has a frame of the unknown kind {other}"),
        };
        let len = number(&header[8..12]) as usize;
        ensure!(len <= longest, "the stream has a frame of {len} bytes, and {longest} is the most");
        Ok(())
    }
}

/// Neighbouring blocks that either all have data in the frame, or are all zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockRun {
    pub range: Range,
    pub has_data: bool,
}

impl BlockRun {
    pub fn new(offset: u64, len: u64, has_data: bool) -> Self {
        Self { range: Range { offset, len }, has_data }
    }
}

pub fn data_len(runs: &[BlockRun]) -> usize {
    runs.iter().filter(|run| run.has_data).map(|run| run.range.len as usize).sum()
}

/// Puts the table behind the runs' data, which begins `body`. Returns the body's length.
pub fn append_table(body: &mut [u8], runs: &[BlockRun]) -> usize {
    let mut end = data_len(runs);
    let mut append = |bytes: &[u8]| {
        body[end..][..bytes.len()].copy_from_slice(bytes);
        end += bytes.len();
    };
    for run in runs {
        append(&run.range.offset.to_le_bytes());
        append(&(run.range.len as u32).to_le_bytes());
        append(&u32::from(run.has_data).to_le_bytes());
    }
    append(&(runs.len() as u32).to_le_bytes());
    end
}

/// Checks all of a body of blocks against a disk of this `size` and `block_size`.
pub fn parse_table(body: &[u8], size: u64, block_size: u64) -> Result<Vec<BlockRun>> {
    let (rest, count) = body.split_last_chunk::<4>().context("it has no table")?;
    let table_len = (number(count) as usize).saturating_mul(RUN_LEN);
    let data_end = rest.len().checked_sub(table_len).context("its table is longer than itself")?;
    let mut runs = Vec::new();
    let (mut last_end, mut covered) = (0, 0);
    for entry in rest[data_end..].chunks_exact(RUN_LEN) {
        let [offset, len, kind] = [&entry[..8], &entry[8..12], &entry[12..]].map(number);
        ensure!(kind <= 1, "a run is of the unknown kind {kind}");
        ensure!(offset >= last_end, "its runs are out of order");
        ensure!(
            len > 0 && offset.is_multiple_of(block_size) && len.is_multiple_of(block_size),
            "{len} bytes at {offset} are not whole blocks of {block_size} bytes"
        );
        last_end = offset.saturating_add(len);
        ensure!(last_end <= size, "{len} bytes at {offset} lie beyond the disk's {size}");
        covered += len;
        ensure!(covered <= MAX_COVERED, "it covers more than {MAX_COVERED} bytes");
        runs.push(BlockRun::new(offset, len, kind == 1));
    }
    let wanted = data_len(&runs);
    ensure!(wanted == data_end, "it has {data_end} bytes of data for runs of {wanted}");
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(messages: &[&str]) -> Vec<Vec<u8>> {
        let mut encoder = Encoder::default();
        let frame = |text: &&str| encoder.frame(Kind::Message, format!("{text:?}").as_bytes());
        messages.iter().map(frame).collect()
    }

    /// The messages that are let through, and the error that ends them.
    fn read_all(mut stream: &[u8]) -> (Vec<String>, String) {
        let mut decoder = Decoder::new();
        let mut messages = Vec::new();
        loop {
            match decoder.read(&mut stream) {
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
    fn a_frame_that_is_missing_repeated_or_of_another_version_is_named() {
        let mut frames = frames(&["one", "two", "three"]);
        frames[1][4] = 7;
        for (next, reason) in [(2, "is missing"), (0, "is missing"), (1, "speaks version 7")] {
            let (messages, error) = read_all(&[&frames[0][..], &frames[next]].concat());
            assert_eq!(messages, ["one"]);
            assert!(error.contains(reason), "{error}");
        }
    }

    fn parsed(runs: &[BlockRun], cut: usize) -> Result<Vec<BlockRun>> {
        let mut body = vec![0; 1 << 16];
        let len = append_table(&mut body, runs);
        parse_table(&body[cut..len], 1 << 30, 4096)
    }

    #[test]
    fn a_table_comes_back_as_it_was_written() {
        let last = BlockRun::new((1 << 30) - 8192, 8192, true);
        let runs = [BlockRun::new(0, 4096, true), BlockRun::new(4096, 1 << 20, false), last];
        assert_eq!(parsed(&runs, 0).unwrap(), runs);
        assert_eq!(parsed(&[], 0).unwrap(), []);
    }

    #[test]
    fn each_kind_of_bad_table_is_refused_with_its_reason() {
        let run = BlockRun::new;
        for (runs, cut, reason) in [
            (vec![], 1, "no table"),
            (vec![run(0, 4096, false)], 1, "longer than itself"),
            (vec![run(0, 4096, true)], 1, "4095 bytes of data"),
            (vec![run(0, 8192, false), run(4096, 4096, false)], 0, "out of order"),
            (vec![run(512, 4096, false)], 0, "not whole blocks"),
            (vec![run(0, 512, false)], 0, "not whole blocks"),
            (vec![run(0, 0, false)], 0, "not whole blocks"),
            (vec![run(1 << 30, 4096, false)], 0, "beyond the disk"),
            (vec![run(u64::MAX - 4095, 8192, false)], 0, "beyond the disk"),
            (vec![run(0, 1 << 29, false)], 0, "covers more"),
        ] {
            let error = parsed(&runs, cut).unwrap_err().to_string();
            assert!(error.contains(reason), "{runs:?}: {error}");
        }
    }
}
