//! The source's end of one stream. It never waits for the pipe alone, so it always notices a stall.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::backlog::Backlog;
use super::frames::{Frame, Kind};
use super::messages::{Answer, Message, Offer, REVISION};
use super::pace::{Link, STALL_NS};
use super::pipe::{LONGEST_SILENCE, Pipe};
use super::standing::{Stage, Standing, Watcher};
use super::tracker::Tracker;
use crate::disk::{Disk, Fingerprint, GuestState, Sending};
use crate::sys::now_ns;
use crate::text::quote::abridged;

/// How often the guest is looked at. It adds to the guest's pause, and spares the queues a wake-up
/// call for each write.
const TICK: Duration = Duration::from_millis(1);
const SLOW_TICK: Duration = Duration::from_millis(20);
const PING_EVERY_NS: u64 = 250_000_000;
/// A mirror that is in step counts as such until its backlog is this many times the allowed one.
const OUT_OF_STEP: u64 = 8;
const LONGEST_COMPLAINT: usize = 600;

fn next_answer(pipe: &mut Pipe) -> Result<Option<Answer>> {
    match pipe.read()? {
        None => Ok(None),
        Some(Frame::Message(Answer::Error(why))) => {
            bail!("the destination says: {}", abridged(&why, LONGEST_COMPLAINT))
        }
        Some(Frame::Message(answer)) => Ok(Some(answer)),
        Some(Frame::Blocks(_)) => bail!("the destination has sent blocks"),
    }
}

/// A destination that has closed the pipe may have said why, which is then the better error.
fn has_room(pipe: &mut Pipe) -> Result<bool> {
    pipe.has_room().or_else(|broken| {
        while next_answer(pipe)?.is_some() {}
        Err(broken)
    })
}

/// A source that has yet to hear from its destination.
pub struct Source<'a> {
    pub disk: &'a Disk,
    pub sending: &'a Sending,
    pub tracker: &'a Tracker,
    pub pipe: Pipe,
    pub watcher: Watcher<'a>,
    /// The number by which the client knows this mirror, through all of its streams.
    pub run: Option<NonZeroU64>,
    /// The destination's [`REVISION`], once it has said so.
    pub peer_revision: u32,
}

/// What the two ends have agreed on.
pub struct Agreement {
    offer: Offer,
    answer: Answer,
}

impl Source<'_> {
    /// It waits without a limit, since the transport may be asking for a password.
    pub fn offer(&mut self) -> Result<Agreement> {
        let guest = self.sending.presence().guest;
        let offer = Offer {
            size: self.disk.store.size(),
            block_size: self.disk.settings.block_size,
            earlier: self.tracker.written.transfer(),
            new: fastrand::u64(1..),
            is_vacant: guest == GuestState::Left(None),
            stopped_at: guest.stopped_at(),
            revision: REVISION,
            is_private: self.disk.is_private(),
            is_reserved: self.disk.is_reserved(),
        };
        self.pipe.say(&Message::Offer(offer))?;
        loop {
            (self.watcher)(Stage::Connecting.into())?;
            match next_answer(&mut self.pipe)? {
                None => self.pipe.wait_for_input(SLOW_TICK),
                Some(Answer::Revision(revision)) => self.peer_revision = revision,
                Some(answer) => {
                    ensure!(
                        self.peer_revision > 0 || !offer.is_private,
                        "'{}' is private, and the destination's daemon is too old to keep it so: \
                         upgrade that one, with `restart`",
                        self.disk.name()
                    );
                    return Ok(Agreement { offer, answer });
                }
            }
        }
    }

    /// Returns once the guest has left, and the destination has confirmed all that it wrote.
    pub fn send(self, Agreement { offer, answer }: Agreement) -> Result<()> {
        match answer {
            Answer::Blank => self.tracker.start(offer.new, offer.size),
            Answer::Continues if offer.earlier.is_some() => {}
            Answer::HasTheGuest if offer.stopped_at.is_some() => return self.see_off(offer),
            _ => bail!("the destination's answer does not fit the offer"),
        }
        self.tracker.written.put_back_unconfirmed();
        let is_blank = answer == Answer::Blank;
        let stream = Stream {
            backlog: Backlog::new(self.disk, &self.tracker.written, offer.size, is_blank),
            size: offer.size,
            source: self,
            link: Link::default(),
            unanswered: VecDeque::new(),
            bytes_on_the_way: 0,
            last_sent: now_ns(),
            destination: if is_blank { Destination::Open } else { Destination::PerhapsSealed },
            stage: Stage::Copying,
        };
        stream.run()
    }

    /// Tells the destination that the last seal stands, and waits until that is on its record.
    /// `pings` are still unanswered.
    fn end_stream(&mut self, mut pings: usize) -> Result<()> {
        self.pipe.say_last(&Message::End);
        let began = Instant::now();
        while self.peer_revision > 0 {
            match next_answer(&mut self.pipe)? {
                Some(Answer::Done) if pings == 0 => break,
                Some(Answer::Done) => pings -= 1,
                Some(_) => bail!("the destination has answered something that was not asked"),
                None => {
                    ensure!(
                        began.elapsed() < LONGEST_SILENCE,
                        "the destination has not confirmed the end"
                    );
                    (self.watcher)(Stage::InStep.into())?;
                    self.pipe.wait_for_input(SLOW_TICK);
                }
            }
        }
        Ok(())
    }

    /// Comes just before the contents are let go. The wipe that may follow is long enough for a
    /// kill to fall into, and the client's next stream must then learn that nothing is left to do.
    fn note_finished(&self) {
        if let Some(run) = self.run {
            self.tracker.written.set_finished_run(run);
        }
    }

    /// Only the confirmation was lost. So nothing is left to do but wait for the front end to go.
    fn see_off(mut self, offer: Offer) -> Result<()> {
        self.end_stream(0)?;
        loop {
            let presence = self.sending.presence();
            ensure!(
                presence.guest.stopped_at() == offer.stopped_at,
                "the guest runs both here and at the destination: stop one of the two"
            );
            if matches!(presence.guest, GuestState::Left(_)) {
                self.note_finished();
                return self.sending.delivered(presence);
            }
            (self.watcher)(Stage::InStep.into())?;
            std::thread::sleep(SLOW_TICK);
        }
    }
}

/// What the destination will be once it has all that was sent.
#[derive(Clone, Copy, PartialEq)]
enum Destination {
    Open,
    Sealed(Option<Fingerprint>),
    /// It is as an earlier stream left it.
    PerhapsSealed,
}

/// A frame that has not been answered.
#[derive(Default)]
struct Sent {
    began: u64,
    is_ping: bool,
    groups: u64,
    /// How much of the disk it stands for, and its own length.
    covered: u64,
    len: u64,
}

enum Step {
    Sent,
    NothingToSend,
    Delivered,
}

struct Stream<'a> {
    source: Source<'a>,
    size: u64,
    backlog: Backlog<'a>,
    link: Link,
    unanswered: VecDeque<Sent>,
    bytes_on_the_way: u64,
    last_sent: u64,
    destination: Destination,
    stage: Stage,
}

impl Stream<'_> {
    fn run(mut self) -> Result<()> {
        loop {
            self.read_answers()?;
            self.take_stock()?;
            let may_send = has_room(&mut self.source.pipe)? && self.backlog.may_take();
            match if may_send { self.step()? } else { Step::NothingToSend } {
                Step::Sent => {}
                Step::NothingToSend => self.source.pipe.wait(TICK),
                Step::Delivered => return Ok(()),
            }
        }
    }

    fn read_answers(&mut self) -> Result<()> {
        while let Some(answer) = next_answer(&mut self.source.pipe)? {
            let (Answer::Done, Some(sent)) = (answer, self.unanswered.pop_front()) else {
                bail!("the destination has answered something that was not asked");
            };
            self.source.tracker.written.confirm(sent.groups);
            self.bytes_on_the_way -= sent.covered;
            self.link.note_answer(sent.len, sent.began, now_ns());
        }
        Ok(())
    }

    fn standing(&self) -> Standing {
        let bytes_left = self.source.tracker.written.marked_bytes() + self.bytes_on_the_way;
        Standing { stage: self.stage, bytes_left: bytes_left.min(self.size) }
    }

    /// Sets the brake, and tells the watcher.
    fn take_stock(&mut self) -> Result<()> {
        let now = now_ns();
        let oldest = self.unanswered.front();
        let silent_for = oldest.map_or(0, |oldest| self.link.silent_for(oldest.began, now));
        ensure!(
            Duration::from_nanos(silent_for) < LONGEST_SILENCE,
            "the destination has not answered for {} s",
            LONGEST_SILENCE.as_secs()
        );
        // The first sweep ends however fast the guest writes, so it is left alone until then.
        if !self.backlog.is_first_sweep() {
            self.source.tracker.brake.adjust(&self.link, self.bytes_on_the_way, silent_for, now);
        }
        self.stage = if silent_for >= STALL_NS { Stage::Stalled } else { self.working_stage() };
        (self.source.watcher)(self.standing())
    }

    fn working_stage(&self) -> Stage {
        let has_left = matches!(self.source.sending.presence().guest, GuestState::Left(_));
        let allowed = self.link.allowed_backlog();
        let tolerated = if self.stage == Stage::InStep { OUT_OF_STEP * allowed } else { allowed };
        let is_in_step = self.standing().bytes_left <= tolerated;
        // What holds up the end of the first sweep may be only its own last frames.
        let little_is_marked = self.source.tracker.written.marked_bytes() <= allowed;
        match self.stage {
            _ if self.backlog.is_first_sweep() => Stage::Copying,
            Stage::Copying if has_left || (little_is_marked && !is_in_step) => Stage::Copying,
            _ if is_in_step => Stage::InStep,
            _ => Stage::CatchingUp,
        }
    }

    /// Sends the next frame, if one is due.
    fn step(&mut self) -> Result<Step> {
        let before = self.source.sending.presence();
        ensure!(
            self.source.disk.store.size() == self.size,
            "the disk has grown: `resize` the destination's too"
        );
        if self.send_blocks()? {
            return Ok(Step::Sent);
        }
        if before.guest == GuestState::Running {
            if self.destination != Destination::Open {
                self.destination = Destination::Open;
                return self.say(&Message::Unseal);
            }
        } else if self.source.sending.presence() == before {
            // The guest has stood still while no mark was found, so all that it wrote is sent.
            let fingerprint = before.guest.stopped_at();
            if self.destination != Destination::Sealed(fingerprint) {
                self.destination = Destination::Sealed(fingerprint);
                return self.say(&Message::Seal(fingerprint));
            }
            let is_confirmed = self.unanswered.iter().all(|sent| sent.is_ping);
            if is_confirmed && matches!(before.guest, GuestState::Left(_)) {
                self.source.end_stream(self.unanswered.len())?;
                self.source.note_finished();
                self.source.sending.delivered(before)?;
                return Ok(Step::Delivered);
            }
        }
        if self.unanswered.is_empty() && now_ns() - self.last_sent >= PING_EVERY_NS {
            return self.say(&Message::Ping);
        }
        Ok(Step::NothingToSend)
    }

    /// False if no block is marked.
    fn send_blocks(&mut self) -> Result<bool> {
        let began = now_ns();
        let Some(taken) = self.backlog.take() else { return Ok(false) };
        self.bytes_on_the_way += taken.bytes;
        let standing = self.standing();
        let patience = || (self.source.watcher)(standing);
        let fill = |body: &mut [u8]| self.backlog.read(&taken, body, &patience);
        let len = self.source.pipe.send(Kind::Blocks, fill)? as u64;
        self.destination = Destination::Open;
        self.note_sent(Sent {
            began,
            is_ping: false,
            groups: taken.groups,
            covered: taken.bytes,
            len,
        });
        Ok(true)
    }

    fn say(&mut self, message: &Message) -> Result<Step> {
        self.source.pipe.say(message)?;
        let is_ping = matches!(message, Message::Ping);
        self.note_sent(Sent { began: now_ns(), is_ping, ..Sent::default() });
        Ok(Step::Sent)
    }

    fn note_sent(&mut self, sent: Sent) {
        self.last_sent = sent.began;
        self.unanswered.push_back(sent);
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.source.tracker.brake.release();
    }
}
