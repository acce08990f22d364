//! The two descriptors that lead to the other end, and the frames on their way through them.
//!
//! Putting frames into the pipe takes as long as reading them from a GPU, so a thread does it.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Answer, Decoder, Encoder, Frame, HEADER, Kind, MAX_BODY, write_message};
use crate::sys::sync::EventFd;
use crate::sys::{poll, spawn};

/// An end that has heard nothing for this long gives up.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// How often a thread that waits for the pipe checks whether it should end.
pub const TICK: Duration = Duration::from_millis(20);
/// The most that an unprivileged process may ask for by default. In the usual 64 KiB, the two ends
/// would take turns in place of working at once.
const PIPE_SIZE: usize = 1 << 20;
/// How long a last message may take to get into the pipe.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// One buffer is being filled, one is being written, and one waits in between.
const BUFFERS: usize = 3;

/// Both directions of a stream. Reading and sending never block.
pub struct Pipe {
    input: File,
    decoder: Decoder,
    encoder: Encoder,
    free_buffers: Vec<Vec<u8>>,
    /// Takes a buffer and the length of its frame to the thread.
    to_write: Sender<(Vec<u8>, usize)>,
    written: Receiver<io::Result<Vec<u8>>>,
    output: Arc<Output>,
    thread: Option<JoinHandle<()>>,
}

struct Output {
    file: File,
    has_returned_buffer: EventFd,
    is_ending: AtomicBool,
}

impl Output {
    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() && !self.is_ending.load(Relaxed) {
            match (&self.file).write(bytes) {
                Ok(len) => bytes = &bytes[len..],
                Err(it) if matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], Some(TICK));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Pipe {
    pub fn new(input: File, output: File) -> Result<Self> {
        for file in [&input, &output] {
            // A file or a terminal could block for good, and a confined daemon has no network.
            let is_unix_socket = sockopt::socket_domain(file) == Ok(AddressFamily::UNIX);
            ensure!(
                file.metadata()?.file_type().is_fifo() || is_unix_socket,
                "the stream must come and go through pipes or Unix sockets: let `mirror` start \
                 `receive`, or put `cat` on both sides of it"
            );
            rustix::io::ioctl_fionbio(file, true)?;
            // A socket has no such size, and a smaller pipe only costs speed.
            let _ = rustix::pipe::fcntl_setpipe_size(file, PIPE_SIZE);
        }
        let (has_returned_buffer, is_ending) = (EventFd::new()?, AtomicBool::new(false));
        let output = Arc::new(Output { file: output, has_returned_buffer, is_ending });
        let (to_write, frames) = channel::<(Vec<u8>, usize)>();
        let (give_back, written) = channel();
        let shared = output.clone();
        let work = move || {
            for (buffer, len) in frames {
                let _ = give_back.send(shared.write_all(&buffer[..len]).map(|()| buffer));
                shared.has_returned_buffer.signal();
            }
        };
        let thread = Some(spawn("pipe", work).context("cannot start a thread for the pipe")?);
        let free_buffers = (0..BUFFERS).map(|_| vec![0; HEADER + MAX_BODY]).collect();
        let (decoder, encoder) = (Decoder::new(), Encoder::default());
        Ok(Self { input, decoder, encoder, free_buffers, to_write, written, output, thread })
    }

    /// Tells the source why its stream ends.
    pub fn refuse(mut self, error: &anyhow::Error) {
        self.send_last(&Answer::Error(format!("{error:#}")));
    }

    pub(super) fn read<M: DeserializeOwned>(&mut self) -> Result<Option<Frame<'_, M>>> {
        self.decoder.read(&self.input)
    }

    /// Takes back what the thread has written, and returns the number of free buffers.
    fn reclaim(&mut self) -> Result<usize> {
        for buffer in self.written.try_iter() {
            self.free_buffers.push(buffer.context("the pipe has broken")?);
        }
        Ok(self.free_buffers.len())
    }

    /// Whether a frame may be sent. A new pipe has room. A failed write is reported here.
    pub(super) fn has_room(&mut self) -> Result<bool> {
        if self.reclaim()? > 0 {
            return Ok(true);
        }
        // A buffer that comes back after the second check leaves the event set.
        self.output.has_returned_buffer.clear();
        Ok(self.reclaim()? > 0)
    }

    /// Has `fill` write a body in place and return its length. Returns the frame's length.
    pub(super) fn send_with(
        &mut self,
        kind: Kind,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        let free = self.free_buffers.last_mut().context("the pipe has no room")?;
        let len = HEADER + fill(&mut free[HEADER..])?;
        self.encoder.write_header(&mut free[..len], kind);
        let buffer = self.free_buffers.remove(self.free_buffers.len() - 1);
        ensure!(self.to_write.send((buffer, len)).is_ok(), "the pipe's thread has ended");
        Ok(len)
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_with(Kind::Message, |body| write_message(message, body)).map(drop)
    }

    /// Sends a last message, if the pipe takes it within a moment.
    pub(super) fn send_last(&mut self, message: &impl Serialize) {
        let deadline = Instant::now() + LAST_MESSAGE_TIMEOUT;
        if self.flush(deadline) && self.send(message).is_ok() {
            self.flush(deadline);
        }
    }

    fn flush(&mut self, deadline: Instant) -> bool {
        while self.reclaim().is_ok_and(|free| free < BUFFERS) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
        self.free_buffers.len() == BUFFERS
    }

    /// Waits for input or, if [`Self::has_room`] has said no, for room.
    pub(super) fn wait(&self, timeout: Duration) {
        let room = PollFd::new(&self.output.has_returned_buffer, PollFlags::IN);
        let count = if self.free_buffers.is_empty() { 2 } else { 1 };
        poll(&mut [PollFd::new(&self.input, PollFlags::IN), room][..count], Some(timeout));
    }

    pub(super) fn wait_for_input(&self) {
        poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(TICK));
    }

    /// For an end that will not read before it has answered, once [`Self::has_room`] has said no.
    pub(super) fn wait_for_room(&self) {
        poll(&mut [PollFd::new(&self.output.has_returned_buffer, PollFlags::IN)], Some(TICK));
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.output.is_ending.store(true, Relaxed);
        // Closing its channel ends the thread.
        self.to_write = channel().0;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
