//! The two descriptors that lead to the other end, and the frames on their way through them.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::net::AddressFamily;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frames::{Frame, Framer, Inbox, Kind, write_message};
use super::writer::Writer;
use crate::sys::poll;

/// An end that has heard nothing for this long gives up.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// The most that an unprivileged process may ask for by default. In the usual 64 KiB, the two ends
/// would take turns in place of working at once.
const PIPE_SIZE: usize = 1 << 20;
/// How long a last message may take to get into the pipe.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Reading and sending never wait.
pub struct Pipe {
    input: File,
    inbox: Inbox,
    framer: Framer,
    writer: Writer,
}

/// A file or a terminal could block for good, and a network socket is not for a confined daemon.
fn prepare(file: &File) -> Result<()> {
    let is_unix_socket = rustix::net::sockopt::socket_domain(file) == Ok(AddressFamily::UNIX);
    ensure!(
        file.metadata()?.file_type().is_fifo() || is_unix_socket,
        "the stream must come and go through pipes or Unix sockets: let `mirror` start `receive`, \
         or put `cat` on both sides of it"
    );
    Ok(rustix::io::ioctl_fionbio(file, true)?)
}

impl Pipe {
    pub fn new(input: File, output: File) -> Result<Self> {
        for file in [&input, &output] {
            prepare(file)?;
            // A socket has no such size, and a smaller pipe only costs speed.
            let _ = rustix::pipe::fcntl_setpipe_size(file, PIPE_SIZE);
        }
        let writer = Writer::start(output)?;
        Ok(Self { input, inbox: Inbox::new(), framer: Framer::default(), writer })
    }

    pub(super) fn read<M: DeserializeOwned>(&mut self) -> Result<Option<Frame<'_, M>>> {
        self.inbox.read_from(&self.input)
    }

    /// Whether a frame may be sent now. A new pipe has room.
    pub(super) fn has_room(&mut self) -> Result<bool> {
        self.writer.has_room()
    }

    /// Has `fill` write a body in place and return its length. Returns that of the frame.
    pub(super) fn send(
        &mut self,
        kind: Kind,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        self.writer.send(|parcel| self.framer.pack(parcel, kind, fill))
    }

    pub(super) fn say(&mut self, message: &impl Serialize) -> Result<()> {
        self.send(Kind::Message, |body| write_message(message, body)).map(drop)
    }

    /// Waits until there is something to read or, if [`Self::has_room`] has said no, until there is
    /// room.
    pub(super) fn wait(&self, longest: Duration) {
        let input = PollFd::new(&self.input, PollFlags::IN);
        match self.writer.awaited() {
            Some(room) => poll(&mut [input, PollFd::new(room, PollFlags::IN)], Some(longest)),
            None => poll(&mut [input], Some(longest)),
        }
    }

    pub(super) fn wait_for_input(&self, longest: Duration) {
        poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(longest));
    }

    /// Waits only for room, for an end that will not read before it has answered.
    pub(super) fn wait_for_room(&self, longest: Duration) {
        if let Some(room) = self.writer.awaited() {
            poll(&mut [PollFd::new(room, PollFlags::IN)], Some(longest));
        }
    }

    /// Sends a last message, if the pipe takes it within a moment.
    pub(super) fn say_last(&mut self, message: &impl Serialize) {
        let began = Instant::now();
        let mut is_said = false;
        while began.elapsed() < LAST_WORDS {
            match self.writer.has_written_all() {
                Ok(true) if !is_said && self.say(message).is_ok() => is_said = true,
                Ok(false) => std::thread::sleep(Duration::from_micros(200)),
                Ok(true) | Err(_) => return,
            }
        }
    }
}
