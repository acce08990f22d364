//! The messages between the two processes.
//!
//! An upgrade replaces the child (the serving process) first, and never replaces a parent of
//! version 0.1 or 0.2. So every later child must speak this protocol to an old parent. For that
//! reason the parent stores records and passes commands on without interpreting either.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::DiskSpec;
use crate::records::{Persistence, Records, WithFd};
use crate::sys::socket::Packets;
use crate::sys::{spawn, systemd};

/// The hidden subcommand that runs the child.
pub const SUBCOMMAND: &str = "serving-process";
/// What that subcommand prints with `--can-take VERSION` if it can.
pub const CAN_TAKE: &str = "vhost-user-vram can take this state";
/// A second line that it prints, in a release that can serve host disks.
pub const KNOWS_HOST_DISKS: &str = "vhost-user-vram can serve host disks";
/// A third, in a release that can take the parent's place.
pub const CAN_BE_PARENT: &str = "vhost-user-vram can be the parent";
/// Only a daemon that serves host disks has this record: its lease on the ublk driver.
pub const LEASE_KEY: &str = "lease";
/// The record that holds the newest format of any record. A child that finds none is the first.
pub const VERSION_KEY: &str = "version";
/// Words that the parent passes to `--can-take` after the version: the devices in use.
pub const NEEDS_KEY: &str = "needs";
/// The daemon's own settings. A parent of version 0.1 lists the first disks in it too.
pub const CONFIG_KEY: &str = "config";
/// The disks that the first child is to make, a record each, since a message's size is limited.
pub const FIRST_DISKS_KEY: &str = "first-disks";
/// The file broker's lasting grants. A child is sent this record only the first time that it asks.
pub const GRANTS_KEY: &str = "grants";
/// The `control` setting. It exists from a start until a child has made the first disks.
pub const START_KEY: &str = "start";
/// The socket on which each later parent sends a new socket for calls. It is sent with the grants.
pub const LIFELINE_KEY: &str = "lifeline";
/// A signal has come, and the daemon is to end once no guest needs it.
pub const DEFERRED_STOP_KEY: &str = "deferred-stop";
/// All data is in files, and the next child is to stow the records too.
pub const STOW_KEY: &str = "stow";
/// The folder of records that has a folder for each disk.
pub const DISKS_KEY: &str = "disk";
pub const METRICS_KEY: &str = "metrics";
/// The parent's count of children that have ended, and why the last one did.
pub const HISTORY_KEY: &str = "history";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct History {
    pub restarts: u64,
    /// Why the last child ended, in words.
    pub last_restart: Option<String>,
    /// The same for programs. A parent of an earlier release records only the words.
    pub last_reason: Option<ExitReason>,
}

// What a child says when it leaves on purpose. Old parents know these words, so they cannot change.
pub const RESTART_ASKED: &str = "a restart was asked for";
pub const DISKS_PARKED: &str = "the disks are parked, so the GPU's driver is unloaded";
pub const SETTINGS_CHANGED: &str = "the settings of a disk have changed";
pub const DISKS_STOWED: &str = "the disks are being put away for their guests";

/// What a stop does with a disk that a guest needs, and that has no `--save-on-exit`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Manner {
    /// The daemon serves on until that guest has gone.
    Wait,
    /// The disk goes to files that the next start finds, since a SIGKILL may follow.
    Stow,
    /// Every disk waits in systemd's descriptor store, for the start that follows at once.
    Detach,
    /// The disk is wiped.
    Discard,
}

impl Manner {
    /// For a signal to the parent `pid`, which is this process or has started it.
    pub fn of_a_signal_to(pid: u32) -> Self {
        let is_under_systemd =
            systemd::has_started(pid) || std::env::var_os("NOTIFY_SOCKET").is_some();
        let is_a_containers_first_process = pid == 1;
        if is_under_systemd || is_a_containers_first_process { Self::Stow } else { Self::Wait }
    }
}

/// Why a serving process ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExitReason {
    /// An upgrade, or another `restart`.
    Requested,
    /// By an operator, or for lack of memory.
    Killed,
    /// It crashed, could not start, or left because of a device.
    Failed,
}

impl ExitReason {
    /// `given` is what the child has said as it left, or the parent as it killed the child.
    pub fn of(given: Option<&str>, is_killed: bool) -> Self {
        match given {
            Some(RESTART_ASKED | SETTINGS_CHANGED | DISKS_PARKED | DISKS_STOWED) => Self::Requested,
            None if is_killed => Self::Killed,
            _ => Self::Failed,
        }
    }
}

/// The result of `restart`. The child fills in the first two fields, and the parent the others.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Restarted {
    pub version: String,
    pub pid: u32,
    /// `None` if the parent is too old to be replaced.
    pub parent_pid: Option<u32>,
    pub control: Option<PathBuf>,
    /// Why the parent has kept its old settings.
    pub not_applied: Option<String>,
}

/// From the child. Each is answered before the next is sent.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkCall {
    /// Answered by every record, and then `Done`.
    Records,
    /// May come with a descriptor, which becomes part of the record.
    Put { key: String, value: Value },
    /// Covers `key` and every key under it.
    Delete { key: String },
    /// Answered with a socket, which is kept under `key`. Without a path it is that of `--fd`.
    Listen { key: String, path: Option<PathBuf>, group: Option<String> },
    /// Answered once the parent has acted on the news.
    Tell(News),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum News {
    /// The status of a new disk. Only a start's first child sends it, to a parent of its release.
    Introducing(Value),
    /// The child serves.
    Ready(Restarted),
    /// The child is about to exit for this reason.
    Leaving(String),
    /// The child cannot detach, and serves on.
    Staying(String),
    /// The child cannot shut down without losing data, and serves on.
    NotStopped,
    /// Everything is wiped and the daemon may exit, perhaps with this error.
    Finished(Option<String>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkAnswer {
    Record { key: String, value: Value },
    Done,
    Failed(String),
}

/// From the parent, on a second socket. The first two come with the control connection.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Command(Value),
    /// Exit, and leave the disks and connections to the next child.
    #[serde(rename = "retire")]
    Detach,
    /// A parent of version 0.1 or 0.2 has had a signal. It takes no command from then on.
    Shutdown,
    Stop(Manner),
}

/// The child's end of the link.
pub struct ParentLink(Mutex<Sockets>);

struct Sockets {
    /// `None` once the parent has gone for good.
    calls: Option<Packets>,
    /// The sockets of later parents, as they come over the lifeline.
    successors: Option<Receiver<Packets>>,
}

/// The parent may or may not have carried the call out.
#[derive(Debug, thiserror::Error)]
#[error("the parent process has gone")]
struct Gone;

impl ParentLink {
    pub fn new(socket: Packets) -> Self {
        Self(Mutex::new(Sockets { calls: Some(socket), successors: None }))
    }

    /// After this, a call whose parent dies waits for the next parent, and is made again. The wait
    /// ends once nobody holds the other end of `lifeline`.
    pub fn hold_lifeline(&self, lifeline: Packets) -> Result<()> {
        let (sender, successors) = mpsc::channel();
        self.0.lock().successors = Some(successors);
        spawn("lifeline", move || {
            while let Some(packet) = lifeline.receive_packet::<()>() {
                if packet.lost_fd {
                    // No call could ever reach the new parent, which starts another process.
                    crate::sys::process::exit_now(1);
                }
                let _ = packet.fd.map(|fd| sender.send(Packets(fd)));
            }
        })?;
        Ok(())
    }

    /// False once a call has found the parent gone for good.
    pub fn is_there(&self) -> bool {
        self.0.lock().calls.is_some()
    }

    /// Returns the records and the descriptor that came with the answer.
    fn call(&self, call: &LinkCall, fd: Option<BorrowedFd<'_>>) -> Result<WithFd<Records>> {
        let Sockets { calls, successors } = &mut *self.0.lock();
        loop {
            match exchange(calls.as_ref().ok_or(Gone)?, call, fd) {
                Err(error) if error.is::<Gone>() => {}
                outcome => return outcome,
            }
            let newest = |it: &Receiver<_>| it.try_iter().last().or_else(|| it.recv().ok());
            *calls = successors.as_ref().and_then(newest);
        }
    }

    /// With no parent no process comes after this one, so there is nothing to record.
    fn record(&self, call: &LinkCall, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        match self.call(call, fd) {
            Err(error) if !error.is::<Gone>() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn records(&self) -> Result<Records> {
        Ok(self.call(&LinkCall::Records, None)?.0)
    }

    /// Has the parent make the socket of the disk `spec`, and keep it under `key`.
    pub fn listen(&self, key: String, spec: &DiskSpec) -> Result<OwnedFd> {
        let (path, group) = (spec.socket_path.clone(), spec.socket_group.clone());
        self.call(&LinkCall::Listen { key, path, group }, None)?.1.context("no socket came")
    }

    pub fn tell(&self, news: News) {
        let _ = self.record(&LinkCall::Tell(news), None);
    }
}

fn exchange(
    socket: &Packets,
    call: &LinkCall,
    fd: Option<BorrowedFd<'_>>,
) -> Result<WithFd<Records>> {
    match socket.send(call, fd) {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => bail!(Gone),
        sent => sent?,
    }
    let mut records = Records::default();
    loop {
        match socket.receive()?.ok_or(Gone)? {
            (LinkAnswer::Record { key, value }, fd) => drop(records.0.insert(key, (value, fd))),
            (LinkAnswer::Done, fd) => return Ok((records, fd)),
            (LinkAnswer::Failed(why), _) => bail!(why),
        }
    }
}

impl Persistence for ParentLink {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.record(&LinkCall::Put { key, value }, fd)
    }

    fn delete(&self, key: String) -> Result<()> {
        self.record(&LinkCall::Delete { key }, None)
    }
}
