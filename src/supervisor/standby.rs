//! The standby: a process that does the job of systemd's descriptor store where there is none. If
//! the parent dies, the standby becomes the parent.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::succession::{self, Occasion};
use crate::sys::packet::Packets;
use crate::sys::signals::EndRequests;
use crate::sys::{poll, process, spawn};

/// The hidden subcommand that runs it.
const SUBCOMMAND: &str = "standby";
/// A standby that is slower than this to take a message or to exit is replaced.
const PATIENCE: Duration = Duration::from_secs(5);

/// From the parent. The standby of an earlier release must understand `Dismiss`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    Store(String),
    Remove(String),
    /// Its descriptor is closed at once, which shows that all earlier messages are done.
    Barrier,
    /// The standby has everything, and is to take over with these arguments. The socket of the
    /// standby that it replaces comes with it, so that exactly one of the two ever takes over.
    Ready(Vec<OsString>),
    Dismiss,
}

/// The parent's end.
pub struct Standby {
    pub pid: u32,
    pub socket: Packets,
    process: OwnedFd,
}

impl Standby {
    /// Starts one that holds `held`, in the place of the standby behind `earlier`.
    pub fn start(
        held: &[(String, BorrowedFd<'_>)],
        earlier: Option<&Packets>,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let (socket, theirs) = Packets::pair()?;
        set_socket_timeout(&socket.0, Timeout::Send, Some(PATIENCE))?;
        let mut command = Command::new("/proc/self/exe");
        // In its own process group, it outlives a kill of the shell's job.
        command.arg0("vram-standby").arg(SUBCOMMAND).stdin(Stdio::from(theirs.0)).process_group(0);
        let mut child = command.spawn()?;
        drop(command);
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let standby = Self { pid: child.id(), socket, process };
        let events = events.clone();
        spawn("standby", move || {
            let _ = child.wait();
            let _ = events.send(Event::StandbyEnded(child.id()));
        })?;
        for (name, fd) in held {
            standby.send(&Message::Store(name.clone()), Some(*fd));
        }
        let arguments = std::env::args_os().collect();
        standby.send(&Message::Ready(arguments), earlier.map(|it| it.0.as_fd()));
        Ok(standby)
    }

    /// A standby that has missed a message must not take over, so it is killed.
    pub fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        if self.socket.send(message, fd).is_err() {
            let _ = pidfd_send_signal(&self.process, Signal::KILL);
        }
    }

    /// Returns once it has closed all that it held.
    pub fn dismiss(self) {
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
        poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(PATIENCE));
    }
}

/// Collects the standby that this process had before an `exec`, once that has been dismissed.
pub fn collect(pid: u32) {
    let pid = Pid::from_raw(pid as i32);
    let _ = spawn("standby", move || {
        pid.map(|pid| rustix::process::waitpid(Some(pid), WaitOptions::empty()))
    });
}

/// Runs the standby, whose socket is its standard input. Signals are blocked, as in the parent.
pub fn run() -> Result<()> {
    let _ = rustix::thread::set_name(c"vram-standby");
    process::harden()?;
    let socket = Packets(std::io::stdin().as_fd().try_clone_to_owned()?);
    let signals = EndRequests::new()?;
    let mut held = BTreeMap::new();
    let mut arguments = None;
    loop {
        let mut fds = [PollFd::new(&socket.0, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        poll(&mut fds, None);
        if fds[0].revents().is_empty() {
            // The parent lives, so it has had that signal too, or it was not meant for the daemon.
            signals.take();
            continue;
        }
        match socket.receive()? {
            Some((Message::Store(name), fd)) => held.extend(fd.map(|fd| (name, fd))),
            Some((Message::Remove(name), _)) => drop(held.remove(&name)),
            Some((Message::Barrier, _)) => {}
            Some((Message::Ready(theirs), earlier)) => {
                arguments = Some(theirs);
                if let Some(earlier) = earlier {
                    let _ = Packets(earlier).send(&Message::Dismiss, None);
                }
            }
            Some((Message::Dismiss, _)) => return Ok(()),
            None => break,
        }
    }
    let Some(arguments) = arguments else { return Ok(()) };
    let held: Vec<_> = held.iter().map(|(name, fd)| (name.clone(), fd.as_fd())).collect();
    Err(succession::exec(Path::new("/proc/self/exe"), &arguments, &held, Occasion::Death))
}
