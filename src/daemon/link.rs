//! The messages between the two processes.
//!
//! An upgrade replaces only the child, so every later child must speak this to an old parent.
//! That is why the parent only keeps records and passes commands on, without reading either.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ledger::{Keeper, Records};
use crate::sys::packet::Packets;

/// The hidden subcommand that runs the child.
pub const SUBCOMMAND: &str = "serving-process";
/// What that subcommand prints with `--can-take VERSION` if it can.
pub const CAN_TAKE: &str = "vhost-user-vram can take this state";
/// A second line that it prints, in a release that can serve host disks.
pub const KNOWS_HOST_DISKS: &str = "vhost-user-vram can serve host disks";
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
            RESTART_ASKED | DISKS_PARKED => Reason::Requested,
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
    /// The status of a disk that it has made. Only the first child says this, and its parent is
    /// of the same release.
    Introducing(Value),
    /// It serves, and these are its `version` and `pid`.
    Ready(Value),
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
    Shutdown,
}

/// The child's end.
pub struct Parent(Mutex<Packets>);

impl Parent {
    pub fn new(socket: Packets) -> Self {
        Self(Mutex::new(socket))
    }

    fn call(
        &self,
        call: &Call,
        fd: Option<BorrowedFd<'_>>,
        records: &mut Records,
    ) -> Result<Option<OwnedFd>> {
        let socket = self.0.lock();
        socket.send(call, fd).context("the parent process has gone")?;
        loop {
            match socket.receive()?.context("the parent process has gone")? {
                (Answer::Record { key, value }, fd) => drop(records.0.insert(key, (value, fd))),
                (Answer::Done, fd) => return Ok(fd),
                (Answer::Failed(why), _) => bail!(why),
            }
        }
    }

    pub fn records(&self) -> Result<Records> {
        let mut records = Records::default();
        self.call(&Call::Records, None, &mut records)?;
        Ok(records)
    }

    pub fn listen(
        &self,
        key: String,
        path: Option<PathBuf>,
        group: Option<String>,
    ) -> Result<OwnedFd> {
        self.call(&Call::Listen { key, path, group }, None, &mut Records::default())?
            .context("no socket came")
    }

    pub fn tell(&self, news: News) {
        let _ = self.call(&Call::Tell(news), None, &mut Records::default());
    }
}

impl Keeper for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.call(&Call::Put { key, value }, fd, &mut Records::default()).map(drop)
    }

    fn delete(&self, key: String) -> Result<()> {
        self.call(&Call::Delete { key }, None, &mut Records::default()).map(drop)
    }
}
