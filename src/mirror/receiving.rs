//! The destination's end of one stream. It trusts nothing in the stream: a frame changes the disk
//! only once all of it has been checked.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::copy::{self, CheckAbort};
use super::pipe::{LONGEST_SILENCE, Pipe};
use super::protocol::{Answer, Frame, MirrorMessage, Offer, REVISION, parse_table};
use crate::disk::{Disk, Force, IncomingMirror, Receiving};
use crate::text::size::Size;

/// A disk that has accepted an offer.
pub struct DestinationEnd<'a> {
    disk: &'a Disk,
    offer: Offer,
    pub answer: Answer,
    /// `None` if the guest runs here already.
    receiving: Option<Receiving<'a>>,
}

/// The bytes that were lost with a device or with the last process, and now give I/O errors.
fn lost_bytes(disk: &Disk) -> u64 {
    disk.store.usage().iter().map(|usage| usage.lost_bytes).sum()
}

impl<'a> DestinationEnd<'a> {
    /// A refusal leaves the disk as it was. A guest that comes before its data waits for `timeout`.
    pub fn accept(disk: &'a Disk, offer: Offer, timeout: Duration, force: Force) -> Result<Self> {
        let (name, size, block_size) = (disk.name(), disk.store.size(), disk.settings.block_size);
        let (here, there) = (Size(size), Size(offer.size));
        ensure!(
            offer.size == size,
            "'{name}' has {size} bytes ({here}), and the source's disk {} ({there}): \
             `resize` the smaller one",
            offer.size
        );
        ensure!(
            offer.block_size == block_size,
            "'{name}' has a --block-size of {block_size}, and the source's disk one of {}: \
             make it anew with that",
            offer.block_size
        );
        let is_private = offer.is_private;
        let begin = |id| Receiving::begin(disk, IncomingMirror { id, timeout, is_private }, force);
        let accepted = |answer, receiving| Ok(Self { disk, offer, answer, receiving });
        if let Some(earlier) = offer.earlier {
            // If the disk is unavailable, the attempt at a new mirror below reports why.
            if let Ok(receiving) = begin(earlier)
                && receiving.has_begun
                && lost_bytes(disk) == 0
            {
                return accepted(Answer::Continues, Some(receiving));
            }
            if offer.stopped_at.is_some_and(|guest| disk.has_served(guest)) {
                return accepted(Answer::HasTheGuest, None);
            }
        }
        // Until it is blank, the disk has an id that no source knows, so none can continue with it.
        let mut receiving = begin(fastrand::u64(..))?;
        // A second `mirror`, from a source that the first has wiped, would overwrite the only copy.
        ensure!(
            !(offer.is_vacant && disk.ownership_status().awaits_guest) || force == Force::Yes,
            "'{name}' holds the data of a guest that has yet to run here, and the source has no \
             guest. To overwrite the data, give `receive` the flag --force"
        );
        receiving.open()?;
        // Whatever the stream leaves out, its guest must not find another's data there.
        disk.store.wipe()?;
        drop(receiving);
        let mut receiving = begin(offer.new)?;
        receiving.open()?;
        accepted(Answer::Blank, Some(receiving))
    }

    /// Answers the offer, and follows the stream to its end.
    pub fn run(mut self, pipe: &mut Pipe, check: CheckAbort) -> Result<()> {
        let has_revision = self.offer.revision > 0;
        if has_revision {
            answer(pipe, &Answer::Revision(REVISION), check)?;
        }
        answer(pipe, &self.answer, check)?;
        while with_next_frame(pipe, check, |frame| self.apply(frame, check))? {
            answer(pipe, &Answer::Done, check)?;
        }
        if has_revision {
            // If this is lost, the source keeps its copy too, until its next stream is confirmed.
            pipe.send_last(&Answer::Done);
        }
        Ok(())
    }

    /// Does what a frame says. False if it is the last.
    pub fn apply(&mut self, frame: Frame<'_, MirrorMessage>, check: CheckAbort) -> Result<bool> {
        let Self { disk, offer, .. } = *self;
        let receiving = self.receiving.as_mut().context("the guest runs here already");
        match frame {
            Frame::Blocks(body) => {
                let runs = parse_table(body, offer.size, offer.block_size.into());
                let runs = runs.context("the stream has a bad frame")?;
                receiving?.open()?;
                copy::write(disk, &runs, body, check)?;
            }
            Frame::Message(MirrorMessage::Commit(fingerprint)) => {
                let name = disk.name();
                ensure!(disk.store.size() == offer.size, "'{name}' has grown meanwhile");
                // The source wipes its copy once we have confirmed.
                let lost = lost_bytes(disk);
                ensure!(lost == 0, "{} of '{name}' has been lost with its device", Size(lost));
                receiving?.commit(fingerprint)?;
            }
            Frame::Message(MirrorMessage::Reopen) => receiving?.open()?,
            Frame::Message(MirrorMessage::Ping) => {}
            Frame::Message(MirrorMessage::End) => {
                self.receiving.as_ref().map_or(Ok(()), |it| it.finish(offer.is_reserved))?;
                return Ok(false);
            }
            Frame::Message(MirrorMessage::Offer(_)) => bail!("the stream has a second offer"),
        }
        Ok(true)
    }
}

pub fn read_offer(pipe: &mut Pipe, check: CheckAbort) -> Result<Offer> {
    with_next_frame(pipe, check, |frame| match frame {
        Frame::Message(MirrorMessage::Offer(offer)) => Ok(offer),
        _ => bail!("the stream does not begin with an offer"),
    })
}

fn with_next_frame<T>(
    pipe: &mut Pipe,
    check: CheckAbort,
    handle: impl FnOnce(Frame<'_, MirrorMessage>) -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        check()?;
        if let Some(frame) = pipe.read()? {
            return handle(frame);
        }
        check_silence(began)?;
        pipe.wait_for_input();
    }
}

fn answer(pipe: &mut Pipe, answer: &Answer, check: CheckAbort) -> Result<()> {
    let began = Instant::now();
    while !pipe.has_room()? {
        check()?;
        check_silence(began)?;
        pipe.wait_for_room();
    }
    pipe.send(answer)
}

fn check_silence(since: Instant) -> Result<()> {
    let seconds = LONGEST_SILENCE.as_secs();
    ensure!(since.elapsed() < LONGEST_SILENCE, "the pipe has stood still for {seconds} s");
    Ok(())
}
