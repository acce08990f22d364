//! The *holder* keeps a copy of each of the parent's descriptors, for the next parent.
//!
//! It is systemd's descriptor store, or else the *standby*: a process of ours that does the same
//! job, and that becomes the parent if the parent dies.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use rustix::event::PollFlags;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal};
use sd_notify::NotifyState::{Custom, FdName, FdStore, FdStoreRemove};
use serde::{Deserialize, Serialize};

use super::binary::{self, BackupDescriptors, ExecCause};
use super::intake::ParentEvent;
use crate::sys::signals::EndRequests;
use crate::sys::socket::Packets;
use crate::sys::{is_ready, process, spawn, systemd};
use crate::text::throttled_log::warn_throttled;

/// In an upgrade, the name under which the next parent inherits the socket to the standby.
pub const STANDBY: &str = "standby";
/// A standby that is slower than this to take a message or to exit is replaced.
const STANDBY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a holder may take to catch up with its messages.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(1);

/// From the parent to a holder. The standby of an earlier release must understand `Dismiss`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HolderMessage {
    Store(String),
    Remove(String),
    /// Comes with a descriptor, which the holder closes to show that it has handled all earlier
    /// messages.
    Barrier,
    /// The standby has everything, and is to take over with these arguments. The socket of the
    /// standby that it replaces comes with it, so that exactly one of the two ever takes over.
    Ready(Vec<OsString>),
    Dismiss,
}

pub enum Holder {
    /// Its descriptor store lasts through a restart of the service, and through a kill.
    Systemd,
    /// When `socket` closes, the standby takes the parent for dead.
    Standby { pid: u32, pidfd: OwnedFd, socket: Packets },
    /// The parent's death is the daemon's end.
    Nobody,
}

impl Holder {
    pub fn at_start() -> Self {
        if systemd::descriptor_store_size() > 0 { Self::Systemd } else { Self::Nobody }
    }

    /// Starts a standby that holds `held`, in the place of the standby behind `earlier`.
    pub fn standby(
        held: &BackupDescriptors,
        earlier: Option<&Packets>,
        events: Sender<ParentEvent>,
    ) -> Result<Self> {
        let (socket, theirs) = Packets::pair()?;
        set_socket_timeout(&socket.0, Timeout::Send, Some(STANDBY_TIMEOUT))?;
        let mut command = Command::new("/proc/self/exe");
        // In its own process group, it outlives a kill of the shell's job.
        command.arg0("vram-standby").arg("standby").stdin(theirs.0).process_group(0);
        let mut child = command.spawn()?;
        drop(command);
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let standby = Self::Standby { pid: child.id(), pidfd, socket };
        spawn("standby", move || {
            let _ = child.wait();
            let _ = events.send(ParentEvent::StandbyExited(child.id()));
        })?;
        for (name, fd) in held {
            standby.send(HolderMessage::Store(name.clone()), Some(*fd));
        }
        standby.send(
            HolderMessage::Ready(std::env::args_os().collect()),
            earlier.map(|it| it.0.as_fd()),
        );
        Ok(standby)
    }

    pub fn standby_pid(&self) -> Option<u32> {
        if let Self::Standby { pid, .. } = self { Some(*pid) } else { None }
    }

    pub fn send(&self, message: HolderMessage, fd: Option<BorrowedFd<'_>>) {
        match self {
            Self::Systemd => {
                let states: &[_] = match &message {
                    // systemd would otherwise drop a socket whose other end has hung up.
                    HolderMessage::Store(name) => &[FdStore, FdName(name), Custom("FDPOLL=0")],
                    HolderMessage::Remove(name) => &[FdStoreRemove, FdName(name)],
                    HolderMessage::Barrier => &[Custom("BARRIER=1")],
                    HolderMessage::Ready(_) | HolderMessage::Dismiss => return,
                };
                if let Err(error) = sd_notify::notify_with_fds(false, states, fd.as_slice()) {
                    warn_throttled!("cannot reach systemd's descriptor store: {error}");
                }
            }
            Self::Standby { pidfd, socket, .. } => {
                // A standby that has missed a message must not take over.
                if socket.send(&message, fd).is_err() {
                    let _ = pidfd_send_signal(pidfd, Signal::KILL);
                }
            }
            Self::Nobody => {}
        }
    }

    /// Waits until the holder has closed what was removed, which may be memory or a lock.
    pub fn catch_up(&self) {
        let Ok((reader, writer)) = std::io::pipe() else { return };
        self.send(HolderMessage::Barrier, Some(writer.as_fd()));
        drop(writer);
        is_ready(reader, PollFlags::HUP, Some(BARRIER_TIMEOUT));
    }

    /// Returns once the holder has closed all its descriptors, whose names are `names`.
    pub fn dismiss(self, names: Vec<String>) {
        if let Self::Standby { pidfd, .. } = &self {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
            is_ready(pidfd, PollFlags::IN, Some(STANDBY_TIMEOUT));
        } else {
            names.into_iter().for_each(|name| self.send(HolderMessage::Remove(name), None));
            self.catch_up();
        }
    }
}

/// Reaps the standby that this process had before an `exec`, once that standby has exited.
pub fn reap_standby(pid: u32) {
    let Some(pid) = Pid::from_raw(pid as i32) else { return };
    let _ = spawn("standby", move || rustix::process::waitpid(Some(pid), WaitOptions::empty()));
}

/// Runs the standby, whose socket is its standard input. Signals are blocked, as in the parent.
pub fn run_standby() -> Result<()> {
    let _ = rustix::thread::set_name(c"vram-standby");
    process::harden()?;
    let socket = Packets(std::io::stdin().as_fd().try_clone_to_owned()?);
    let signals = EndRequests::new()?;
    let mut held = BTreeMap::new();
    let mut arguments = None;
    loop {
        if !socket.is_readable_before(&signals) {
            // The parent is alive, and has had the signal too if it was meant for the daemon.
            signals.take();
            continue;
        }
        match socket.receive()? {
            Some((HolderMessage::Store(name), fd)) => held.extend(fd.map(|fd| (name, fd))),
            Some((HolderMessage::Remove(name), _)) => drop(held.remove(&name)),
            Some((HolderMessage::Barrier, _)) => {}
            Some((HolderMessage::Ready(parents_arguments), earlier)) => {
                arguments = Some(parents_arguments);
                let _ = earlier.map(|earlier| Packets(earlier).send(&HolderMessage::Dismiss, None));
            }
            Some((HolderMessage::Dismiss, _)) => return Ok(()),
            None => break,
        }
    }
    let Some(arguments) = arguments else { return Ok(()) };
    let held: Vec<_> = held.iter().map(|(name, fd)| (name.clone(), fd.as_fd())).collect();
    binary::exec(Path::new("/proc/self/exe"), &arguments, &held, ExecCause::Death).map(drop)
}
