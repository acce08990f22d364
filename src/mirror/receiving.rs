//! The destination's end of one stream. It trusts nothing in it: a frame changes the disk only once
//! all of it has been checked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::blocks;
use super::copy::{self, Patience};
use super::frames::Frame;
use super::messages::{Answer, Message, Offer, REVISION};
use super::pipe::{LONGEST_SILENCE, Pipe};
use crate::disk::{Disk, Fingerprint, Force, Receiving, Transfer};
use crate::text::size::Size;

const TICK: Duration = Duration::from_millis(20);

/// A disk that has taken an offer.
pub struct Destination {
    disk: Arc<Disk>,
    offer: Offer,
    /// `None` if the guest runs here already.
    receiving: Option<Receiving>,
    is_sealed: bool,
    pub transfer: u64,
}

fn check_fit(disk: &Disk, offer: &Offer) -> Result<()> {
    let name = disk.name();
    let size = disk.store.size();
    ensure!(
        offer.size == size,
        "'{name}' has {size} bytes ({}), and the source's disk {} ({}): \
         `resize` the smaller one",
        Size(size),
        offer.size,
        Size(offer.size)
    );
    ensure!(
        offer.block_size == disk.settings.block_size,
        "'{name}' has a --block-size of {}, and the source's disk one of {}: \
         make it anew with that, which for --compress must be 4096",
        disk.settings.block_size,
        offer.block_size
    );
    Ok(())
}

/// What has gone with a device, or with the last process, and gives I/O errors.
fn lost_bytes(disk: &Disk) -> u64 {
    disk.store.usage().iter().map(|usage| usage.lost_bytes).sum()
}

/// Whether that guest has arrived with its data. Rings that were never used tell no guest apart.
fn has_served(disk: &Disk, guest: Fingerprint) -> bool {
    guest.shows_use() && disk.has_received(guest) && !disk.claims().is_received
}

impl Destination {
    /// A refusal leaves the disk as it was. A guest that comes before its data waits for `wait`.
    pub fn accept(
        disk: &Arc<Disk>,
        offer: &Offer,
        wait: Duration,
        force: Force,
    ) -> Result<(Self, Answer)> {
        check_fit(disk, offer)?;
        let begin = |id| {
            disk.begin_receiving(
                Transfer { id, patience: wait, is_private: offer.is_private },
                force,
            )
        };
        let destination = |transfer, receiving: Option<Receiving>| Self {
            disk: disk.clone(),
            offer: *offer,
            is_sealed: receiving.is_none(),
            receiving,
            transfer,
        };
        if let Some(earlier) = offer.earlier {
            // If the disk cannot be had at all, the try for a new transfer says why.
            if let Ok(receiving) = begin(earlier)
                && receiving.continues()
                && lost_bytes(disk) == 0
            {
                return Ok((destination(earlier, Some(receiving)), Answer::Continues));
            }
            if offer.stopped_at.is_some_and(|guest| has_served(disk, guest)) {
                return Ok((destination(earlier, None), Answer::HasTheGuest));
            }
        }
        // Until it is blank, the disk has a number that no source knows, so none can carry on with
        // it.
        let receiving = begin(fastrand::u64(..))?;
        // This is what a second `mirror` would do after the first has had the source wiped.
        ensure!(
            !(offer.is_vacant && disk.claims().awaits_guest) || force == Force::Yes,
            "'{}' holds the data of a guest that has yet to run here, and the source has no guest. \
             To overwrite the data, give `receive` the flag --force",
            disk.name()
        );
        receiving.open()?;
        // Whatever the stream leaves out, its guest must not find another's data there.
        disk.store.wipe()?;
        drop(receiving);
        let receiving = begin(offer.new)?;
        receiving.open()?;
        Ok((destination(offer.new, Some(receiving)), Answer::Blank))
    }

    fn receiving(&self) -> Result<&Receiving> {
        self.receiving.as_ref().context("the guest runs here already")
    }

    fn open(&mut self) -> Result<()> {
        self.receiving()?.open()?;
        self.is_sealed = false;
        Ok(())
    }

    /// Does what a frame says. False if it is the last.
    pub fn apply(&mut self, frame: Frame<'_, Message>, patience: Patience<'_>) -> Result<bool> {
        match frame {
            Frame::Blocks(body) => {
                let runs =
                    blocks::parse(body, self.offer.size, self.disk.settings.block_size.into())
                        .context("the stream has a bad frame")?;
                self.open()?;
                copy::write(&self.disk, &runs, body, patience)?;
            }
            Frame::Message(Message::Seal(fingerprint)) => {
                let name = self.disk.name();
                ensure!(self.disk.store.size() == self.offer.size, "'{name}' has grown meanwhile");
                // The source lets go of its copy on our word.
                let lost = lost_bytes(&self.disk);
                ensure!(lost == 0, "{} of '{name}' has been lost with its device", Size(lost));
                self.receiving()?.seal(fingerprint)?;
                self.is_sealed = true;
            }
            Frame::Message(Message::Unseal) => self.open()?,
            Frame::Message(Message::Ping) => {}
            Frame::Message(Message::End) => {
                ensure!(self.is_sealed, "the stream has ended without a seal");
                if let Some(receiving) = &self.receiving {
                    receiving.finish(self.offer.is_reserved)?;
                }
                return Ok(false);
            }
            Frame::Message(Message::Offer(_)) => bail!("the stream has a second offer"),
        }
        Ok(true)
    }
}

/// Waits for the next frame, and gives it to `handle`.
fn on_next_frame<T>(
    pipe: &mut Pipe,
    patience: Patience<'_>,
    handle: impl FnOnce(Frame<'_, Message>) -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        patience()?;
        if let Some(frame) = pipe.read()? {
            return handle(frame);
        }
        check_silence(began)?;
        pipe.wait_for_input(TICK);
    }
}

fn check_silence(since: Instant) -> Result<()> {
    let seconds = LONGEST_SILENCE.as_secs();
    ensure!(since.elapsed() < LONGEST_SILENCE, "the pipe has stood still for {seconds} s");
    Ok(())
}

fn answer(pipe: &mut Pipe, answer: &Answer, patience: Patience<'_>) -> Result<()> {
    let began = Instant::now();
    while !pipe.has_room()? {
        patience()?;
        check_silence(began)?;
        pipe.wait_for_room(TICK);
    }
    pipe.say(answer)
}

pub fn read_offer(pipe: &mut Pipe, patience: Patience<'_>) -> Result<Offer> {
    on_next_frame(pipe, patience, |frame| match frame {
        Frame::Message(Message::Offer(offer)) => Ok(offer),
        _ => bail!("the stream does not begin with an offer"),
    })
}

/// Gives the offer its `first` answer, and follows the stream to its end.
pub fn follow(
    mut destination: Destination,
    first: &Answer,
    pipe: &mut Pipe,
    patience: Patience<'_>,
) -> Result<()> {
    let has_revision = destination.offer.revision > 0;
    if has_revision {
        answer(pipe, &Answer::Revision(REVISION), patience)?;
    }
    answer(pipe, first, patience)?;
    while on_next_frame(pipe, patience, |frame| destination.apply(frame, patience))? {
        answer(pipe, &Answer::Done, patience)?;
    }
    if has_revision {
        // If this is lost, the source keeps its copy too, and its next stream ends the matter.
        pipe.say_last(&Answer::Done);
    }
    Ok(())
}
