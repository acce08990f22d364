//! A connection as records in the parent, so that the next serving process can carry it on.
//!
//! The parent holds the socket, so the front end sees no hang-up when this process ends. A message
//! takes several records to write down and may need a reply, which cannot all be done in one step.
//! So a mark stands for as long as a message is in hand, and a process that finds it hangs up.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::admission::Judgement;
use super::dirty_log::LogSpec;
use super::vring::{EventRole, VringState};
use crate::disk::Process;
use crate::records::{Record, RecordStore, Records};
use crate::sys::event::Event;
use crate::sys::socket;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::RegionSpec;

const FOLDER: &str = "connection";
const REGIONS: &str = "memory";
const EVENTS: &str = "events";
const CHANNEL: &str = "channel";
const LOG: &str = "log";
const IN_MESSAGE: &str = "in-message";
/// How many processes in a row have crashed while resuming this connection.
const CRASHES: &str = "crashes";
/// It stands while a process is resuming the connection.
const RESUMING: &str = "resuming";
const MOST_CRASHES: u32 = 2;

/// It comes with the socket.
#[derive(Serialize, Deserialize)]
struct PeerRecord {
    process: Option<Process>,
}

impl Record for PeerRecord {
    const KEY: &str = "socket";
}

/// What has been negotiated and decided.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct StateRecord {
    pub protocol_features: u64,
    #[serde(flatten)]
    pub judgement: Judgement,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_logging: bool,
    /// The disk's size as the front end last read it.
    pub known_size: u64,
    /// Those that the front end has touched, by index.
    pub rings: Vec<(usize, VringState)>,
}

impl Record for StateRecord {
    const KEY: &str = "state";
}

/// It comes with the region's file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct RegionRecord {
    guest_address: u64,
    size: u64,
    user_address: u64,
    file_offset: u64,
}

/// It comes with the event.
#[derive(Serialize, Deserialize)]
struct EventRecord {
    ring: usize,
    role: EventRole,
}

/// Writes a connection down. If the parent cannot take a record, the connection is served all the
/// same, and is no longer kept.
pub struct Recorder {
    /// The disk's folder.
    disk: RecordStore,
    /// The connection's folder, while it is kept.
    folder: Option<RecordStore>,
    recorded: StateRecord,
    /// A crash now would count against this connection.
    resuming: bool,
}

impl Recorder {
    fn over(disk: &RecordStore, recorded: StateRecord) -> Self {
        let folder = disk.is_persistent().then(|| disk.folder(FOLDER));
        Self { disk: disk.clone(), folder, recorded, resuming: false }
    }

    /// Starts keeping a connection from which nothing has been read.
    pub fn new(disk: &RecordStore, stream: &UnixStream, process: Option<Process>) -> Self {
        let mut recorder = Self::over(disk, StateRecord::default());
        recorder.write(|folder| folder.persist(&PeerRecord { process }, Some(stream.as_fd())));
        recorder
    }

    pub fn is_kept(&self) -> bool {
        self.folder.is_some()
    }

    fn write(&mut self, write: impl FnOnce(&RecordStore) -> Result<()>) {
        let Some(folder) = &self.folder else { return };
        if let Err(error) = write(folder) {
            warn_throttled!("a crash or a restart will hang up on a front end: {error:#}");
            self.forget();
        }
    }

    /// Has the parent let go of the socket and of the guest's memory, in one step.
    pub fn forget(&mut self) {
        if self.folder.take().is_some() {
            // This fails only if the parent has gone, and its records with it.
            let _ = self.disk.delete(FOLDER);
        }
    }

    pub fn begin_message(&mut self) {
        self.write(|folder| folder.put(IN_MESSAGE, &(), None));
    }

    /// The message has been answered, and has left this `state`.
    pub fn end_message(&mut self, state: StateRecord) {
        self.state(state);
        self.write(|folder| folder.delete(IN_MESSAGE));
    }

    pub fn state(&mut self, state: StateRecord) {
        if state != self.recorded {
            self.write(|folder| folder.persist(&state, None));
            self.recorded = state;
        }
    }

    pub fn add_region(&mut self, spec: RegionSpec, file: &File) {
        let RegionSpec { guest_address, size, user_address, file_offset } = spec;
        let record = RegionRecord { guest_address, size, user_address, file_offset };
        self.write(|folder| folder.put(&region_key(spec), &record, Some(file.as_fd())));
    }

    pub fn remove_region(&mut self, spec: RegionSpec) {
        self.write(|folder| folder.delete(&region_key(spec)));
    }

    pub fn remove_all_regions(&mut self) {
        self.write(|folder| folder.delete(REGIONS));
    }

    pub fn event(&mut self, ring: usize, role: EventRole, event: Option<&Event>) {
        let key = format!("{EVENTS}/{ring}-{role:?}");
        self.write(|folder| match event {
            Some(event) => folder.put(&key, &EventRecord { ring, role }, Some(event.as_fd())),
            None => folder.delete(&key),
        });
    }

    pub fn channel(&mut self, channel: &UnixStream) {
        self.write(|folder| folder.put(CHANNEL, &(), Some(channel.as_fd())));
    }

    pub fn log(&mut self, log: Option<(LogSpec, &File)>) {
        self.write(|folder| match log {
            Some((spec, file)) => folder.put(LOG, &spec, Some(file.as_fd())),
            None => folder.delete(LOG),
        });
    }

    /// This process has resumed the connection and lived.
    pub fn resumed(&mut self) {
        if !std::mem::take(&mut self.resuming) {
            return;
        }
        self.write(|folder| {
            folder.delete(CRASHES)?;
            folder.delete(RESUMING)
        });
    }
}

fn region_key(spec: RegionSpec) -> String {
    format!("{REGIONS}/{:x}", spec.guest_address)
}

/// How the last serving process ended.
#[derive(Clone, Copy, PartialEq)]
pub enum LastProcess {
    /// Someone sent it SIGKILL, which says nothing against what it was doing.
    Killed,
    Ended,
}

/// The records of a connection that an earlier process served.
pub struct PersistedConnection(Records);

/// A kept connection, read back.
pub struct Resumed {
    pub stream: UnixStream,
    pub process: Option<Process>,
    pub state: StateRecord,
    pub regions: Vec<(RegionSpec, File)>,
    pub events: Vec<(usize, EventRole, Event)>,
    pub channel: Option<UnixStream>,
    pub log: Option<(LogSpec, File)>,
    /// The last process ended inside a message, so the connection can only be closed.
    pub is_in_message: bool,
    pub recorder: Recorder,
}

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

    /// Hangs up on a connection that [`Self::read`] refused, or that could not be served.
    pub(super) fn discard(disk: &RecordStore) {
        Recorder::over(disk, StateRecord::default()).forget();
    }

    /// Fails if the connection cannot be carried on. Otherwise it notes that this process is
    /// trying to, until [`Recorder::resumed`] says that it has.
    pub(super) fn read(self, disk: &RecordStore, last: LastProcess) -> Result<Resumed> {
        let mut records = self.0;
        let (peer, fd): (PeerRecord, _) = records.take_record()?.context("it has no socket")?;
        let state: StateRecord = records.take_record()?.map(|(state, _)| state).unwrap_or_default();
        let mut resumed = Resumed {
            stream: fd.context("it has no socket")?.into(),
            process: peer.process,
            recorder: Recorder::over(disk, state.clone()),
            state,
            regions: Vec::new(),
            events: Vec::new(),
            channel: records.take(CHANNEL)?.and_then(|((), fd)| fd).map(UnixStream::from),
            log: records.take(LOG)?.and_then(|(spec, fd)| Some((spec, fd?.into()))),
            is_in_message: false,
        };
        // All that is left to do for a front end that has gone is to notice that.
        if socket::has_hung_up(&resumed.stream) {
            resumed.state.rings.clear();
            return Ok(resumed);
        }
        resumed.is_in_message = records.0.contains_key(IN_MESSAGE);
        let mut crashes = records.take_value(CRASHES)?.unwrap_or(0);
        if records.0.contains_key(RESUMING) && last == LastProcess::Ended {
            crashes += 1;
        }
        ensure!(crashes < MOST_CRASHES, "the last {crashes} processes crashed while resuming it");
        resumed.recorder.resuming = true;
        resumed.recorder.write(|folder| {
            folder.put(CRASHES, &crashes, None)?;
            folder.put(RESUMING, &(), None)
        });
        for (record, fd) in with_descriptors(records.take_folder(REGIONS))? {
            let RegionRecord { guest_address, size, user_address, file_offset } = record;
            let spec = RegionSpec { guest_address, size, user_address, file_offset };
            resumed.regions.push((spec, fd.into()));
        }
        for (EventRecord { ring, role }, fd) in with_descriptors(records.take_folder(EVENTS))? {
            resumed.events.push((ring, role, Event::adopt(fd)?));
        }
        Ok(resumed)
    }
}

fn with_descriptors<T: serde::de::DeserializeOwned>(folder: Records) -> Result<Vec<(T, OwnedFd)>> {
    let mut all = Vec::new();
    for (key, (value, fd)) in folder.0 {
        let fd = fd.with_context(|| format!("the record '{key}' has no descriptor"))?;
        all.push((serde_json::from_value(value)?, fd));
    }
    Ok(all)
}
