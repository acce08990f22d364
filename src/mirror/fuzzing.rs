//! The fuzz target for all that `receive` does with a stream, on a real disk.
//!
//! The input is tried as it is, and also as a recipe for frames whose checksums are right, since no
//! fuzzer would get past those. The disk must end up with just what the accepted frames said.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;

use super::copy;
use super::protocol::{
    Answer, BlockRun, Decoder, Encoder, Frame, Kind, MirrorMessage, Offer, append_table, data_len,
};
use super::receiving::DestinationEnd;
use crate::disk::{Disk, Force};
use crate::export::vhost::fuzzing::{DISK_SIZE as SIZE, Input, start_disk};

const SECTOR: u64 = 512;

/// Blocks that are mostly within the disk, and then perhaps with a byte of the table changed.
fn blocks(recipe: &mut Input<'_>) -> Vec<u8> {
    let (mut runs, mut end) = (Vec::new(), 0);
    for _ in 0..recipe.below(5) {
        let offset = end + recipe.below(24) * SECTOR;
        let len = (recipe.below(24) + 1) * SECTOR;
        runs.push(BlockRun::new(offset, len, recipe.byte() >= 64));
        end = offset + len;
    }
    let (mut body, data_len) = (vec![0; SIZE as usize], data_len(&runs));
    fastrand::Rng::with_seed(recipe.byte().into()).fill(&mut body[..data_len]);
    let len = append_table(&mut body, &runs);
    if recipe.byte() >= 224 {
        body[data_len + usize::from(recipe.byte()) % (len - data_len)] = recipe.byte();
    }
    body[..len].to_vec()
}

fn frame(recipe: &mut Input<'_>, encoder: &mut Encoder) -> Vec<u8> {
    let message = match recipe.below(32) {
        choice @ (0 | 1) => {
            let bytes = Vec::from_iter((0..recipe.byte()).map(|_| recipe.byte()));
            return encoder.frame([Kind::Message, Kind::Blocks][choice as usize], &bytes);
        }
        2 => json!("end"),
        3 => json!("ping"),
        4 | 5 => json!("unseal"),
        6..10 => json!({ "seal": { "rings": recipe.byte(), "digest": recipe.byte() } }),
        _ => return encoder.frame(Kind::Blocks, &blocks(recipe)),
    };
    encoder.frame(Kind::Message, message.to_string().as_bytes())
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
    let whole = BlockRun::new(0, SIZE, true);
    let mut body = vec![0; 2 * SIZE as usize];
    let runs = copy::read(disk, &[whole], &mut body, &|| Ok(())).expect("a readable disk");
    let len = append_table(&mut body, &runs);
    let mut contents = vec![0; SIZE as usize];
    apply_to_model(&body[..len], &mut contents);
    contents
}

/// Returns how many frames were accepted.
fn receive(disk: &Disk, mut stream: &[u8]) -> usize {
    let offer = Offer { size: SIZE, block_size: SECTOR as u32, new: 1, ..Offer::default() };
    let mut destination =
        DestinationEnd::accept(disk, offer, Duration::ZERO, Force::Yes).expect("a vacant disk");
    assert_eq!(destination.answer, Answer::Blank);
    let mut model = vec![0; SIZE as usize];
    let (mut is_committed, mut accepted) = (false, 0);
    let mut decoder = Decoder::new();
    while let Ok(Some(frame)) = decoder.read(&mut stream) {
        let body = if let Frame::Blocks(body) = &frame { Some(body.to_vec()) } else { None };
        let committed_after = match &frame {
            Frame::Message(MirrorMessage::Commit(_)) => true,
            Frame::Message(MirrorMessage::Reopen) | Frame::Blocks(_) => false,
            Frame::Message(_) => is_committed,
        };
        if !matches!(destination.apply(frame, &|| Ok(())), Ok(true)) {
            break;
        }
        if let Some(body) = body {
            apply_to_model(&body, &mut model);
        }
        is_committed = committed_after;
        accepted += 1;
    }
    assert!(contents(disk) == model, "the disk is not what the accepted frames made it");
    assert_eq!(disk.ownership_status().is_incomplete, !is_committed);
    accepted
}

/// Returns how many frames of the recipe were accepted.
pub fn stream(input: &[u8]) -> usize {
    static DISK: LazyLock<Mutex<Arc<Disk>>> =
        LazyLock::new(|| Mutex::new(start_disk(&["ram=20K", "sim:0=8K", "ram"])));
    let disk = DISK.lock();
    receive(&disk, input);
    let (mut recipe, mut encoder, mut stream) = (Input(input), Encoder::default(), Vec::new());
    while !recipe.0.is_empty() {
        stream.extend(frame(&mut recipe, &mut encoder));
    }
    receive(&disk, &stream)
}

#[test]
fn seeded_inputs_pass_the_stream_target() {
    let run = |seed| {
        let mut input = [0; 120];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        stream(&input)
    };
    let accepted: usize = (0..1000).map(run).sum();
    assert!(accepted > 2000, "only {accepted} frames got through, so little was tried");
}
