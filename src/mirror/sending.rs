//! The source's end of one stream, which sends dirty blocks in passes over the whole disk. It never
//! waits for the pipe alone, so it always notices a stall.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::copy::{self, push_run};
use super::pipe::{LONGEST_SILENCE, Pipe, TICK};
use super::protocol::{
    Answer, BlockRun, Frame, Kind, MAX_BODY, MAX_COVERED, MirrorMessage, Offer, REVISION, RUN_LEN,
    append_table,
};
use super::status::{MirrorStatus, Stage, Watcher};
use super::throttle::{LinkSpeed, STALL_NS};
use super::tracker::{GROUP, Tracker};
use crate::disk::{Disk, Presence, Sending};
use crate::sys::now_ns;
use crate::text::quote::abridged;

/// How often the guest's state is polled. The wait adds to the guest's pause, but saves the queues
/// a system call for each write.
const FAST_TICK: Duration = Duration::from_millis(1);
const PING_EVERY_NS: u64 = 250_000_000;
/// A mirror that is in step counts as such until its backlog is this many times the allowed one.
const OUT_OF_STEP: u64 = 8;
const LONGEST_ERROR: usize = 600;
const UNASKED: &str = "the destination has answered something that was not asked";
/// A frame is full once it has this much to read. The next is then made while the pipe carries it,
/// and it stays in the processor's cache from the disk to the pipe.
const FULL_FRAME: u64 = 256 << 10;
/// On a thin disk, many groups can come to nothing that has to be read.
const MAX_FRAME_GROUPS: u64 = MAX_COVERED / GROUP;
// The last group may overfill a frame, and at worst each block is a run of its own.
const MAX_TABLE: usize = MAX_FRAME_GROUPS as usize * 65 * RUN_LEN + size_of::<u32>();
const _: () = assert!((FULL_FRAME + GROUP) as usize + MAX_TABLE <= MAX_BODY);

pub struct SourceEnd<'a> {
    pub disk: &'a Disk,
    pub pipe: Pipe,
    pub sending: Sending<'a>,
    pub tracker: &'a Tracker,
    pub watcher: Watcher<'a>,
    /// The number by which the client knows its `mirror` command, through all of its streams.
    pub command_id: Option<NonZeroU64>,
    pub stream: StreamState,
}

/// How far a stream has come.
#[derive(Default)]
pub struct StreamState {
    stage: Stage,
    /// The disk's size, as it was offered.
    size: u64,
    /// The destination's [`REVISION`], once it has said so.
    peer_revision: u32,
    /// `Commit` or `Reopen`: the state of the destination once it has all that was sent, if known.
    destination: Option<MirrorMessage>,
    began_blank: bool,
    next_group: u64,
    has_done_a_pass: bool,
    link: LinkSpeed,
    unanswered: VecDeque<SentFrame>,
    bytes_in_flight: u64,
    last_sent: u64,
}

#[derive(Default)]
struct SentFrame {
    began: u64,
    is_ping: bool,
    groups: u64,
    /// How much of the disk the frame stands for, and its own length.
    covered: u64,
    len: u64,
}

impl SourceEnd<'_> {
    /// Returns once the guest has left, and the destination has confirmed all that it wrote.
    pub fn run(mut self) -> Result<()> {
        let (offer, answer) = match self.offer() {
            Ok(agreement) => agreement,
            Err(error) if self.sending.continues => return Err(error),
            Err(error) => return self.sending.give_up().and(Err(error)),
        };
        log::debug!("{}: the mirror's destination answers {answer:?}", self.disk.name());
        match answer {
            Answer::Blank => {
                self.tracker.start(offer.new, offer.size);
                self.stream.destination = Some(MirrorMessage::Reopen);
                self.stream.began_blank = true;
            }
            Answer::Continues if offer.earlier.is_some() => {}
            Answer::HasTheGuest if offer.stopped_at.is_some() => return self.await_leaving(&offer),
            _ => bail!("the destination's answer does not fit the offer"),
        }
        self.tracker.dirty.mark_unconfirmed();
        self.stream.last_sent = now_ns();
        let sent = self.send_until_guest_leaves();
        self.tracker.throttle.release();
        let presence = sent?;
        self.end_stream()?;
        self.deliver(presence)
    }

    /// Waits for the answer without a limit, since the transport may be asking for a password.
    fn offer(&mut self) -> Result<(Offer, Answer)> {
        let Presence { has_left, stopped_at, .. } = self.disk.presence();
        self.stream.size = self.disk.store.size();
        let offer = Offer {
            size: self.stream.size,
            block_size: self.disk.settings.block_size,
            earlier: self.tracker.dirty.mirror_id(),
            new: fastrand::u64(1..),
            is_vacant: has_left && stopped_at.is_none(),
            stopped_at,
            revision: REVISION,
            is_private: self.sending.is_private,
            is_reserved: self.sending.is_reserved,
        };
        self.pipe.send(&MirrorMessage::Offer(offer))?;
        let answer = loop {
            (self.watcher)(Stage::Connecting.into())?;
            match self.next_answer()? {
                None => self.pipe.wait_for_input(),
                Some(Answer::Revision(revision)) => self.stream.peer_revision = revision,
                Some(answer) => break answer,
            }
        };
        ensure!(
            self.stream.peer_revision > 0 || !offer.is_private,
            "'{}' is private, and the destination's daemon is too old to keep it so: \
             upgrade that one, with `restart`",
            self.disk.name()
        );
        Ok((offer, answer))
    }

    fn next_answer(&mut self) -> Result<Option<Answer>> {
        match self.pipe.read()? {
            None => Ok(None),
            Some(Frame::Message(Answer::Error(why))) => {
                bail!("the destination says: {}", abridged(&why, LONGEST_ERROR))
            }
            Some(Frame::Message(answer)) => Ok(Some(answer)),
            Some(Frame::Blocks(_)) => bail!("the destination has sent blocks"),
        }
    }

    /// Returns the moment whose contents the destination has confirmed.
    fn send_until_guest_leaves(&mut self) -> Result<Presence> {
        loop {
            self.read_answers()?;
            self.update_status()?;
            if !self.has_room()? || self.tracker.dirty.room() < MAX_FRAME_GROUPS {
                self.pipe.wait(FAST_TICK);
                continue;
            }
            let before = self.disk.presence();
            let has_grown = self.disk.store.size() != self.stream.size;
            ensure!(!has_grown, "the disk has grown: `resize` the destination's too");
            if self.send_blocks()? {
                continue;
            }
            let is_active = !before.has_left && before.stopped_at.is_none();
            // If the guest has stood still while no block was dirty, all its writes are sent.
            let stood_still = !is_active && self.disk.presence() == before;
            let state = if is_active {
                MirrorMessage::Reopen
            } else {
                MirrorMessage::Commit(before.stopped_at)
            };
            let StreamState { destination, unanswered, last_sent, .. } = &mut self.stream;
            if (is_active || stood_still) && *destination != Some(state) {
                *destination = Some(state);
                self.send_message(state)?;
            } else if stood_still && before.has_left && unanswered.iter().all(|it| it.is_ping) {
                return Ok(before);
            } else if unanswered.is_empty() && now_ns() - *last_sent >= PING_EVERY_NS {
                self.send_message(MirrorMessage::Ping)?;
            } else {
                self.pipe.wait(FAST_TICK);
            }
        }
    }

    /// A destination that has closed the pipe may have said why, which is then the better error.
    fn has_room(&mut self) -> Result<bool> {
        self.pipe.has_room().or_else(|broken| {
            while self.next_answer()?.is_some() {}
            Err(broken)
        })
    }

    fn read_answers(&mut self) -> Result<()> {
        while let Some(answer) = self.next_answer()? {
            let oldest = self.stream.unanswered.pop_front();
            let (Answer::Done, Some(sent)) = (answer, oldest) else { bail!(UNASKED) };
            self.tracker.dirty.confirm(sent.groups);
            self.stream.bytes_in_flight -= sent.covered;
            self.stream.link.note_answer(sent.len, sent.began, now_ns());
        }
        Ok(())
    }

    fn status(&self) -> MirrorStatus {
        let bytes_left = self.tracker.dirty.marked_bytes() + self.stream.bytes_in_flight;
        MirrorStatus { stage: self.stream.stage, bytes_left: bytes_left.min(self.stream.size) }
    }

    /// Sets the throttle and the stage, and tells the watcher.
    fn update_status(&mut self) -> Result<()> {
        let StreamState { stage, has_done_a_pass, ref link, ref unanswered, .. } = self.stream;
        let now = now_ns();
        let silent_for = unanswered.front().map_or(0, |oldest| link.silent_for(oldest.began, now));
        let is_alive = Duration::from_nanos(silent_for) < LONGEST_SILENCE;
        ensure!(is_alive, "the destination has not answered for {} s", LONGEST_SILENCE.as_secs());
        // The first pass ends however fast the guest writes, so it needs no throttle.
        if has_done_a_pass {
            self.tracker.throttle.adjust(link, self.stream.bytes_in_flight, silent_for, now);
        }
        let has_left = self.disk.presence().has_left;
        let allowed = link.allowed_backlog();
        let tolerated = if stage == Stage::InStep { OUT_OF_STEP * allowed } else { allowed };
        let is_in_step = self.status().bytes_left <= tolerated;
        // What holds up the end of the first pass may be only its own last frames.
        let little_is_dirty = self.tracker.dirty.marked_bytes() <= allowed;
        self.stream.stage = match stage {
            _ if silent_for >= STALL_NS => Stage::Stalled,
            _ if !has_done_a_pass => Stage::Copying,
            Stage::Copying if has_left || (little_is_dirty && !is_in_step) => Stage::Copying,
            _ if is_in_step => Stage::InStep,
            _ => Stage::CatchingUp,
        };
        (self.watcher)(self.status())
    }

    /// Sends a frame's worth of dirty blocks. False only if the whole disk has none.
    fn send_blocks(&mut self) -> Result<bool> {
        let (stream, dirty) = (&mut self.stream, &self.tracker.dirty);
        let mut sent = SentFrame { began: now_ns(), ..SentFrame::default() };
        let (mut runs, mut to_read) = (Vec::new(), 0);
        while to_read < FULL_FRAME
            && sent.groups < MAX_FRAME_GROUPS
            && let Some(group) = dirty.take(stream.next_group..stream.size.div_ceil(GROUP))
        {
            stream.next_group = group.number + 1;
            sent.groups += 1;
            sent.covered += group.bytes();
            for range in group.ranges(stream.size) {
                let blank = self.disk.store.blank_len(range);
                push_run(&mut runs, BlockRun::new(range.offset, blank, false));
                push_run(&mut runs, BlockRun::new(range.offset + blank, range.len - blank, true));
                to_read += range.len - blank;
            }
        }
        if sent.groups == 0 {
            stream.has_done_a_pass = true;
            let began_at = std::mem::take(&mut stream.next_group);
            return if began_at == 0 { Ok(false) } else { self.send_blocks() };
        }
        stream.bytes_in_flight += sent.covered;
        stream.destination = Some(MirrorMessage::Reopen);
        let needs_zeros = stream.has_done_a_pass || !stream.began_blank;
        let status = self.status();
        let len = self.pipe.send_with(Kind::Blocks, |body| {
            let mut runs = copy::read(self.disk, &runs, body, &|| (self.watcher)(status))?;
            runs.retain(|run| run.has_data || needs_zeros);
            Ok(append_table(body, &runs))
        })?;
        self.note_sent(SentFrame { len: len as u64, ..sent });
        Ok(true)
    }

    fn send_message(&mut self, message: MirrorMessage) -> Result<()> {
        self.pipe.send(&message)?;
        let is_ping = message == MirrorMessage::Ping;
        self.note_sent(SentFrame { began: now_ns(), is_ping, ..SentFrame::default() });
        Ok(())
    }

    fn note_sent(&mut self, sent: SentFrame) {
        self.stream.last_sent = sent.began;
        self.stream.unanswered.push_back(sent);
    }

    /// Tells the destination that the last commit is final, and waits until that is on its record.
    fn end_stream(&mut self) -> Result<()> {
        self.pipe.send_last(&MirrorMessage::End);
        let deadline = Instant::now() + LONGEST_SILENCE;
        // Any pings are answered first.
        let mut answers_due = self.stream.unanswered.len() + 1;
        while answers_due > 0 && self.stream.peer_revision > 0 {
            if let Some(answer) = self.next_answer()? {
                ensure!(answer == Answer::Done, UNASKED);
                answers_due -= 1;
            } else {
                ensure!(Instant::now() < deadline, "the destination has not confirmed the end");
                (self.watcher)(Stage::InStep.into())?;
                self.pipe.wait_for_input();
            }
        }
        Ok(())
    }

    /// The destination has the guest, and only its confirmation was lost. So nothing is left to do
    /// but wait for the front end to go.
    fn await_leaving(&mut self, offer: &Offer) -> Result<()> {
        self.end_stream()?;
        loop {
            let presence = self.disk.presence();
            ensure!(
                presence.stopped_at == offer.stopped_at,
                "the guest runs both here and at the destination: stop one of the two"
            );
            if presence.has_left {
                return self.deliver(presence);
            }
            (self.watcher)(Stage::InStep.into())?;
            std::thread::sleep(TICK);
        }
    }

    fn deliver(&self, sent: Presence) -> Result<()> {
        // The wipe that may follow is long enough for a kill to fall into, and the client's next
        // stream must then learn that nothing is left to do.
        if let Some(id) = self.command_id {
            self.tracker.dirty.set_finished_command(id);
        }
        self.sending.delivered(sent)
    }
}
