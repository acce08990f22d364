//! The fuzz target for all that `receive` does with a stream, on a real disk.
//!
//! The input is tried as it is, and also as a recipe for frames whose checksums are right, since no
//! fuzzer would get past those. The disk must end up with just what the accepted frames said.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;

use super::blocks::{self, Run};
use super::copy;
use super::frames::{Frame, Framer, Inbox, Kind, Parcel, write_message};
use super::messages::{Answer, Message, Offer};
use super::receiving::Destination;
use crate::disk::{Disk, Force};
use crate::store::Range;

const SIZE: u64 = 64 << 10;
const SECTOR: u64 = 512;

fn new_disk() -> anyhow::Result<Arc<Disk>> {
    let folder = tempfile::tempdir()?;
    let builder = crate::Disk::builder(folder.path().join("socket")).size(SIZE);
    let disk = builder.device("ram=20K").device("sim:0=8K").device("ram").start()?;
    Ok(Box::leak(Box::new(disk)).served.disk.clone())
}

struct Recipe<'a>(&'a [u8]);

impl Recipe<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte()).map(|_| self.byte()).collect()
    }

    /// Blocks that are mostly within the disk, and then perhaps with a byte of the table changed.
    fn blocks(&mut self, body: &mut [u8]) -> usize {
        let mut runs = Vec::new();
        let mut end = 0;
        for _ in 0..self.byte() % 5 {
            let offset = end + u64::from(self.byte() % 24) * SECTOR;
            let len = u64::from(self.byte() % 24 + 1) * SECTOR;
            runs.push(Run { range: Range { offset, len }, has_data: self.byte() >= 64 });
            end = offset + len;
        }
        let data_len = blocks::data_len(&runs);
        fastrand::Rng::with_seed(self.byte().into()).fill(&mut body[..data_len]);
        let len = blocks::append_table(body, &runs);
        if self.byte() >= 224 {
            body[data_len + usize::from(self.byte()) % (len - data_len)] = self.byte();
        }
        len
    }

    /// Returns the kind of a frame, and the length of its body.
    fn frame(&mut self, body: &mut [u8]) -> anyhow::Result<(Kind, usize)> {
        let message = match self.byte() % 32 {
            choice @ (0 | 1) => {
                let bytes = self.bytes();
                body[..bytes.len()].copy_from_slice(&bytes);
                return Ok((if choice == 0 { Kind::Message } else { Kind::Blocks }, bytes.len()));
            }
            2 => json!("end"),
            3 => json!("ping"),
            4 | 5 => json!("unseal"),
            6..10 => json!({ "seal": { "rings": self.byte(), "digest": self.byte() } }),
            _ => return Ok((Kind::Blocks, self.blocks(body))),
        };
        Ok((Kind::Message, write_message(&message, body)?))
    }

    fn stream(mut self) -> anyhow::Result<Vec<u8>> {
        let mut framer = Framer::default();
        let mut parcel = Parcel::new();
        let mut body = vec![0; SIZE as usize];
        let mut stream = Vec::new();
        while !self.0.is_empty() {
            let (kind, len) = self.frame(&mut body)?;
            framer.pack(&mut parcel, kind, |room| {
                room[..len].copy_from_slice(&body[..len]);
                Ok(len)
            })?;
            stream.extend(parcel.bytes());
        }
        Ok(stream)
    }
}

/// What an accepted body means, worked out without the parser.
fn apply_to_model(body: &[u8], model: &mut [u8]) {
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte));
    let (rest, count) = body.split_at(body.len() - 4);
    let (mut data, table) = rest.split_at(rest.len() - 16 * number(count));
    for run in table.chunks(16) {
        let place = &mut model[number(&run[..8])..][..number(&run[8..12])];
        match number(&run[12..]) {
            0 => place.fill(0),
            _ => place.copy_from_slice(data.split_off(..place.len()).expect("the run's data")),
        }
    }
    assert!(data.is_empty(), "a frame with stray data was accepted");
}

fn contents(disk: &Disk) -> Vec<u8> {
    let whole = Run { range: Range { offset: 0, len: SIZE }, has_data: true };
    let mut body = vec![0; 2 * SIZE as usize];
    let runs = copy::read(disk, &[whole], &mut body, &|| Ok(())).expect("a readable disk");
    let len = blocks::append_table(&mut body, &runs);
    let mut contents = vec![0; SIZE as usize];
    apply_to_model(&body[..len], &mut contents);
    contents
}

/// Returns how many frames were accepted.
fn receive(disk: &Arc<Disk>, mut stream: &[u8]) -> usize {
    let offer = Offer {
        size: SIZE,
        block_size: SECTOR as u32,
        earlier: None,
        new: 1,
        is_vacant: false,
        stopped_at: None,
        revision: 0,
        is_private: false,
        is_reserved: false,
    };
    let (mut destination, answer) =
        Destination::accept(disk, &offer, Duration::ZERO, Force::Yes).expect("a vacant disk");
    assert_eq!(answer, Answer::Blank);
    let mut model = vec![0; SIZE as usize];
    let mut is_sealed = false;
    let mut accepted = 0;
    let mut inbox = Inbox::new();
    while let Ok(Some(frame)) = inbox.read_from(&mut stream) {
        let body = if let Frame::Blocks(body) = &frame { Some(body.to_vec()) } else { None };
        let sealed_after = match &frame {
            Frame::Message(Message::Seal(_)) => true,
            Frame::Message(Message::Unseal) | Frame::Blocks(_) => false,
            Frame::Message(_) => is_sealed,
        };
        if !matches!(destination.apply(frame, &|| Ok(())), Ok(true)) {
            break;
        }
        if let Some(body) = body {
            apply_to_model(&body, &mut model);
        }
        is_sealed = sealed_after;
        accepted += 1;
    }
    assert!(contents(disk) == model, "the disk is not what the accepted frames made it");
    assert_eq!(disk.claims().is_incomplete, !is_sealed);
    accepted
}

/// Returns how many frames of the recipe were accepted.
pub fn stream(input: &[u8]) -> usize {
    static DISK: LazyLock<Mutex<Arc<Disk>>> =
        LazyLock::new(|| Mutex::new(new_disk().expect("a disk in RAM")));
    let disk = DISK.lock();
    receive(&disk, input);
    receive(&disk, &Recipe(input).stream().expect("frames that fit"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn seeded_inputs_pass_the_stream_target() {
        let run = |seed| {
            let mut input = [0; 120];
            fastrand::Rng::with_seed(seed).fill(&mut input);
            super::stream(&input)
        };
        let accepted: usize = (0..1000).map(run).sum();
        assert!(accepted > 2000, "only {accepted} frames got through, so little was tried");
    }
}
