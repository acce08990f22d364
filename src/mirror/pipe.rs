//! The two descriptors that lead to the other end, and the frames on their way through them.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::net::AddressFamily;
use serde::de::DeserializeOwned;

use super::frames::{Frame, Inbox, Outbox};
use crate::sys::poll;

/// An end that has heard nothing for this long gives up.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// The most that an unprivileged process may ask for by default. In the usual 64 KiB, the two ends
/// would take turns in place of working at once.
const PIPE_SIZE: usize = 1 << 20;

/// Nothing here waits, except [`Self::wait`].
pub struct Pipe {
    input: File,
    output: File,
    inbox: Inbox,
    pub(super) outbox: Outbox,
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
        Ok(Self { input, output, inbox: Inbox::new(), outbox: Outbox::new() })
    }

    pub(super) fn read<M: DeserializeOwned>(&mut self) -> Result<Option<Frame<'_, M>>> {
        self.inbox.read_from(&self.input)
    }

    /// Sends what it can of the outbox, and says whether that is empty now.
    pub(super) fn flush(&mut self) -> Result<bool> {
        self.outbox.write_to(&self.output)?;
        Ok(self.outbox.is_empty())
    }

    /// Waits until there is something to read, or room for what the outbox holds.
    pub(super) fn wait(&self, longest: Duration) {
        let mut fds =
            [PollFd::new(&self.input, PollFlags::IN), PollFd::new(&self.output, PollFlags::OUT)];
        let watched = if self.outbox.is_empty() { 1 } else { 2 };
        poll(&mut fds[..watched], Some(longest));
    }

    /// Waits only for room, for an end that will not read before it has written.
    pub(super) fn wait_for_room(&self, longest: Duration) {
        poll(&mut [PollFd::new(&self.output, PollFlags::OUT)], Some(longest));
    }

    /// Sends a last message, if the pipe takes it within a moment.
    pub(super) fn say_last(&mut self, message: &impl serde::Serialize) {
        if self.outbox.put_message(message).is_ok() {
            self.wait_for_room(Duration::from_secs(1));
            let _ = self.flush();
        }
    }
}
