//! A connection as records in the parent, so that the next serving process can resume it.
//!
//! The parent holds the socket, so the front end sees no hang-up when this process ends. A message
//! takes several records and may need a reply, which cannot all be done in one step. So the record
//! [`IN_MESSAGE`] exists while a message is handled, and a process that finds it hangs up.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::vring::VringState;
use super::worker::EventRole;
use crate::disk::{Fingerprint, Process};
use crate::records::{Record, RecordStore, Records};
use crate::sys::sync::EventFd;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::RegionSpec;

const FOLDER: &str = "connection";
pub const REGIONS: &str = "memory";
pub const EVENTS: &str = "events";
pub const CHANNEL: &str = "channel";
pub const LOG: &str = "log";
pub const IN_MESSAGE: &str = "in-message";
/// How many processes in a row have crashed while resuming this connection.
const CRASHES: &str = "crashes";
/// This record exists while a process is resuming the connection.
const RESUMING: &str = "resuming";
const MAX_CRASHES: u32 = 2;

/// The record that carries the socket's descriptor.
#[derive(Serialize, Deserialize)]
struct PeerRecord {
    process: Option<Process>,
}

impl Record for PeerRecord {
    const KEY: &str = "socket";
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StateRecord {
    #[serde(flatten)]
    pub session: SessionState,
    /// The vrings that the front end has touched, by index.
    pub rings: Vec<(usize, VringState)>,
}

impl Record for StateRecord {
    const KEY: &str = "state";
}

/// What has been negotiated with the front end, and decided about its guest.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SessionState {
    pub protocol_features: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_logging: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_flush: bool,
    /// The disk's size as the front end last read it.
    pub known_size: u64,
    pub admission: Admission,
    /// The guest is the disk's, even while its rings are stopped. So its hang-up is a departure.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_joined: bool,
    /// How a refused guest's rings stood before our errors changed them. A mirror may yet bring the
    /// contents that it saw then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub came_with: Option<Fingerprint>,
    /// Where a refused guest's rings have stopped. If they start there again, it is the same guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_at: Option<Fingerprint>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Admission {
    /// No ring is live, or the guest's requests wait until the disk can decide.
    #[default]
    Unjudged,
    /// The guest is being admitted for what its rings show. The disk knows it from then on, so
    /// after a kill it would otherwise count as `Returned`.
    #[serde(rename = "waiting")]
    Admitting,
    /// The guest is served for what its rings show. A ring that starts later may disprove that.
    Admitted,
    /// The guest is served since the disk knows its process or its memory.
    Returned,
    /// The guest's requests fail until it resets the device, or its data comes after all.
    Refused,
}

impl Admission {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Admitted | Self::Returned)
    }
}

/// The record that carries an eventfd.
#[derive(Serialize, Deserialize)]
pub struct EventRecord {
    pub ring: usize,
    pub role: EventRole,
}

/// How the last serving process ended.
#[derive(Clone, Copy, PartialEq)]
pub enum LastProcess {
    /// Someone sent it SIGKILL, which says nothing against what it was doing.
    Killed,
    Ended,
}

/// Writes a connection's records. If the parent cannot take one, the connection is served all the
/// same, but is not persisted.
pub struct Recorder {
    /// The disk's folder, while the connection is persisted.
    disk: Option<RecordStore>,
    /// The front end's process.
    pub process: Option<Process>,
    pub recorded: StateRecord,
    /// A crash now would count against this connection.
    is_resuming: bool,
}

impl Recorder {
    fn over(disk: &RecordStore, process: Option<Process>, recorded: StateRecord) -> Self {
        let disk = disk.is_persistent().then(|| disk.clone());
        Self { disk, process, recorded, is_resuming: false }
    }

    /// Persists a connection from which nothing has been read.
    pub fn new(disk: &RecordStore, stream: &UnixStream) -> Self {
        let process = Process::with_id(crate::sys::socket::peer_pid(stream));
        let mut recorder = Self::over(disk, process, StateRecord::default());
        recorder.write(|folder| folder.persist(&PeerRecord { process }, Some(stream.as_fd())));
        recorder
    }

    /// Carries on with the records of an earlier process, and takes the socket out of them.
    pub fn resume(disk: &RecordStore, records: &mut Records) -> Result<(Self, UnixStream)> {
        let (PeerRecord { process }, fd) = records.take_record()?.context("it has no socket")?;
        let state = records.take_record()?.map(|(state, _)| state).unwrap_or_default();
        Ok((Self::over(disk, process, state), fd.context("it has no socket")?.into()))
    }

    /// Notes that this process is resuming the connection, unless too many have crashed in that.
    pub fn begin_resuming(&mut self, records: &mut Records, last: LastProcess) -> Result<()> {
        let has_crashed = records.0.contains_key(RESUMING) && last == LastProcess::Ended;
        let crashes = records.take_value(CRASHES)?.unwrap_or(0) + u32::from(has_crashed);
        ensure!(crashes < MAX_CRASHES, "the last {crashes} processes crashed while resuming it");
        self.is_resuming = true;
        self.put(CRASHES, &crashes, None);
        self.put(RESUMING, &(), None);
        Ok(())
    }

    pub fn end_resuming(&mut self) {
        if std::mem::take(&mut self.is_resuming) {
            self.delete(CRASHES);
            self.delete(RESUMING);
        }
    }

    pub fn is_persisted(&self) -> bool {
        self.disk.is_some()
    }

    fn write(&mut self, write: impl FnOnce(&RecordStore) -> Result<()>) {
        if let Some(Err(error)) = self.disk.as_ref().map(|disk| write(&disk.folder(FOLDER))) {
            warn_throttled!("a crash or a restart will hang up on a front end: {error:#}");
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.disk.take().inspect(PersistedConnection::discard);
    }

    pub fn put(&mut self, key: &str, value: &impl Serialize, fd: Option<BorrowedFd<'_>>) {
        self.write(|folder| folder.put(key, value, fd));
    }

    pub fn delete(&mut self, key: &str) {
        self.write(|folder| folder.delete(key));
    }

    pub fn state(&mut self, state: StateRecord) {
        if state != self.recorded {
            self.write(|folder| folder.persist(&state, None));
            self.recorded = state;
        }
    }

    pub fn add_region(&mut self, spec: RegionSpec, file: &File) {
        self.put(&format!("{REGIONS}/{:x}", spec.guest_address), &spec, Some(file.as_fd()));
    }

    pub fn remove_region(&mut self, spec: RegionSpec) {
        self.delete(&format!("{REGIONS}/{:x}", spec.guest_address));
    }

    pub fn event(&mut self, ring: usize, role: EventRole, event: Option<&EventFd>) {
        let key = format!("{EVENTS}/{ring}-{role:?}");
        match event {
            Some(event) => self.put(&key, &EventRecord { ring, role }, Some(event.as_fd())),
            None => self.delete(&key),
        }
    }
}

/// The records of a connection that an earlier process served.
pub struct PersistedConnection(pub(super) Records);

impl PersistedConnection {
    /// Takes the connection out of a disk's records, if it had one.
    pub fn take(disk: &mut Records) -> Option<Self> {
        let records = disk.take_folder(FOLDER);
        (!records.0.is_empty()).then_some(Self(records))
    }

    /// If `key` is that of a connection's socket, the folder that holds its guest's memory.
    pub fn memory_of(key: &str) -> Option<String> {
        let disk = key.strip_suffix(&format!("/{FOLDER}/{}", PeerRecord::KEY))?;
        // A disk may itself be called "connection", and its listening socket has the same key.
        disk.contains('/').then(|| format!("{disk}/{FOLDER}/{REGIONS}"))
    }

    /// Whether `key` is that of a connection, or of a part of one.
    pub fn has_record(key: &str) -> bool {
        key.split('/').nth(2) == Some(FOLDER)
    }

    /// Has the parent close the socket and the guest's memory, in one step.
    pub(super) fn discard(disk: &RecordStore) {
        // This fails only if the parent has gone, and its records with it.
        let _ = disk.delete(FOLDER);
    }
}

/// Reads a folder of records that each come with a descriptor.
pub fn with_descriptors<T: DeserializeOwned>(folder: Records) -> Result<Vec<(T, OwnedFd)>> {
    let read = |(key, (value, fd)): (String, (_, Option<_>))| {
        let fd = fd.with_context(|| format!("the record '{key}' has no descriptor"))?;
        Ok((serde_json::from_value(value)?, fd))
    };
    folder.0.into_iter().map(read).collect()
}
