//! The messages between the two processes.
//!
//! An upgrade replaces the child first, and the parents of formats 1 and 2 never. So every later
//! child must speak this to an old parent. That is why the parent only keeps records and passes commands on, without reading either.

use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::replies::Restarted;
use crate::records::{Persistence, Records};
use crate::sys::packet::Packets;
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
/// The daemon's own settings. A parent of format 1 lists the first disks in it too.
pub const CONFIG_KEY: &str = "config";
/// The disks that the first child is to make, a record each, since a message's size is limited.
pub const FIRST_DISKS_KEY: &str = "first-disks";
/// The file broker's lasting grants. A child is sent this record only the first time that it asks.
pub const GRANTS_KEY: &str = "grants";
/// It stands from a start until a child has made the first disks, and has the `control` setting.
pub const START_KEY: &str = "start";
/// The socket on which each later parent sends a new socket for calls. It comes with the grants.
pub const LIFELINE_KEY: &str = "lifeline";
/// A signal has come, and the daemon is to end once no guest needs it.
pub const DEFERRED_STOP_KEY: &str = "deferred-stop";
/// All data is in files, and the next child is to stow the records too.
pub const STOW_KEY: &str = "stow";
pub const METRICS_KEY: &str = "metrics";
/// The parent's count of children that have ended, and why the last one did.
pub const HISTORY_KEY: &str = "history";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct History {
    pub restarts: u64,
    pub last_restart: Option<String>,
}

/// What a child says as it makes way for a `restart`.
pub const RESTART_ASKED: &str = "a restart was asked for";
/// What a child says as it makes way after a `park`.
pub const DISKS_PARKED: &str = "the disks are parked, so the GPU's driver is unloaded";

/// What a child says as it makes way after a `reload`.
pub const SETTINGS_CHANGED: &str = "the settings of a disk have changed";
/// What a child says as it leaves the records to be stowed.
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
#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// An upgrade, or another `restart`.
    Requested,
    /// By an operator, or for lack of memory.
    Killed,
    /// It crashed, could not start, or left because of a device.
    Failed,
}

impl History {
    /// This reads the text, since that is all that a parent of format 1 keeps. A parent that kills
    /// a child itself gives its own reason, which is a failure.
    pub fn last_reason(&self) -> Option<Reason> {
        Some(match self.last_restart.as_deref()? {
            RESTART_ASKED | DISKS_PARKED | DISKS_STOWED | SETTINGS_CHANGED => Reason::Requested,
            why if why.contains("(SIGKILL)") => Reason::Killed,
            _ => Reason::Failed,
        })
    }
}

/// From the child. Each is answered before the next is sent.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Answered by every record, and then `Done`.
    Records,
    Put {
        key: String,
        value: Value,
    },
    Delete {
        key: String,
    },
    /// Answered with a socket, which is kept under `key`. Without a path it is that of `--fd`.
    Listen {
        key: String,
        path: Option<PathBuf>,
        group: Option<String>,
    },
    Tell(News),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum News {
    /// The status of a disk that it has made. Only the first child of a start says this, and its parent is
    /// of the same release.
    Introducing(Value),
    /// It serves.
    Ready(Restarted),
    /// It is about to exit for this reason.
    Leaving(String),
    /// It cannot retire, and serves on.
    Staying(String),
    /// It cannot shut down without losing data, and serves on.
    NotStopped,
    /// Everything is wiped and the daemon may exit, perhaps with this error.
    Finished(Option<String>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Record { key: String, value: Value },
    Done,
    Failed(String),
}

/// From the parent, on a second socket. The first two come with the control connection.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Command(Value),
    Retire,
    /// A parent of format 1 or 2 has had a signal. It takes no command from then on.
    Shutdown,
    Stop(Manner),
}

/// What has come over the lifeline.
#[derive(Default)]
struct Successor {
    /// The socket for calls to the newest parent.
    calls: Option<Packets>,
    /// Somebody holds the lifeline's other end, so another parent may come.
    may_come: bool,
}

/// The child's end.
pub struct Parent {
    /// `None` once the parent has gone for good.
    calls: Mutex<Option<Packets>>,
    successor: Arc<(Mutex<Successor>, Condvar)>,
}

/// The parent has gone, and may or may not have carried the call out.
struct Gone;

impl Parent {
    pub fn new(socket: Packets) -> Self {
        Self { calls: Mutex::new(Some(socket)), successor: Arc::default() }
    }

    /// From now on a call whose parent dies waits for the next parent, and is made again.
    pub fn hold_lifeline(&self, lifeline: Packets) -> Result<()> {
        let successor = self.successor.clone();
        successor.0.lock().may_come = true;
        spawn("lifeline", move || {
            let (state, changed) = &*successor;
            while let Some(packet) = lifeline.receive_packet::<()>() {
                if packet.lost_fd {
                    // No call could ever reach the new parent, which starts another process.
                    crate::sys::process::exit_now(1);
                }
                state.lock().calls = packet.fd.map(Packets);
                changed.notify_all();
            }
            state.lock().may_come = false;
            changed.notify_all();
        })?;
        Ok(())
    }

    /// False once a call has found the parent gone for good.
    pub fn is_there(&self) -> bool {
        self.calls.lock().is_some()
    }

    fn await_successor(&self) -> Option<Packets> {
        let (state, changed) = &*self.successor;
        let mut state = state.lock();
        changed.wait_while(&mut state, |it| it.calls.is_none() && it.may_come);
        state.calls.take()
    }

    fn call(
        &self,
        call: &Call,
        fd: Option<BorrowedFd<'_>>,
        records: &mut Records,
    ) -> Result<Result<Option<OwnedFd>>, Gone> {
        let mut calls = self.calls.lock();
        loop {
            match exchange(calls.as_ref().ok_or(Gone)?, call, fd, records) {
                Ok(outcome) => return Ok(outcome),
                Err(Gone) => *calls = self.await_successor(),
            }
        }
    }

    /// For a call that is of no use without its answer.
    fn ask(&self, call: &Call, records: &mut Records) -> Result<Option<OwnedFd>> {
        self.call(call, None, records).ok().context("the parent process has gone")?
    }

    /// With no parent no process comes after this one, so there is nothing to record.
    fn record(&self, call: &Call, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.call(call, fd, &mut Records::default()).unwrap_or(Ok(None)).map(drop)
    }

    pub fn records(&self) -> Result<Records> {
        let mut records = Records::default();
        self.ask(&Call::Records, &mut records)?;
        Ok(records)
    }

    pub fn listen(
        &self,
        key: String,
        path: Option<PathBuf>,
        group: Option<String>,
    ) -> Result<OwnedFd> {
        self.ask(&Call::Listen { key, path, group }, &mut Records::default())?
            .context("no socket came")
    }

    pub fn tell(&self, news: News) {
        let _ = self.record(&Call::Tell(news), None);
    }
}

fn exchange(
    socket: &Packets,
    call: &Call,
    fd: Option<BorrowedFd<'_>>,
    records: &mut Records,
) -> Result<Result<Option<OwnedFd>>, Gone> {
    match socket.send(call, fd) {
        Ok(()) => {}
        Err(error)
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            return Err(Gone);
        }
        Err(error) => return Ok(Err(error.into())),
    }
    loop {
        match socket.receive() {
            Ok(Some((Answer::Record { key, value }, fd))) => {
                drop(records.0.insert(key, (value, fd)))
            }
            Ok(Some((Answer::Done, fd))) => return Ok(Ok(fd)),
            Ok(Some((Answer::Failed(why), _))) => return Ok(Err(anyhow!(why))),
            Ok(None) => return Err(Gone),
            Err(error) => return Ok(Err(error.into())),
        }
    }
}

impl Persistence for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.record(&Call::Put { key, value }, fd)
    }

    fn delete(&self, key: String) -> Result<()> {
        self.record(&Call::Delete { key }, None)
    }
}
