//! What a serving process writes down, so that the next one can carry on.
//!
//! A release must read the records of every earlier one. So the keys stay as they are, even where
//! the code has since changed its words:
//!
//! - `version`, `config`, `history`, `metrics`: the format, the settings at start, restart counts,
//!   the metrics socket.
//! - `parent/...`: the parent's own state: its binary, child, settings and control socket.
//! - `start`, `first-disks`: the disks that a start asks for.
//! - `stow`, `stow-failure`, `restored-from`, `deferred-stop`: the disks that are to be stowed; why
//!   that failed; the stow that has been read; a stop that waits for guests.
//! - `reloaded`, `holds`: settings that `reload` or `limit` has changed; the park requests.
//! - `most-room`: the most that other programs have ever left of each card.
//! - `grants`: the files that `vram-files` may open. Each serving process gets it once, before it
//!   hears from any guest.
//! - `file-key`: the key of the `file:` devices, in a socket's buffer.
//! - `cards`: the PCI address of each device's name.
//! - `needs`, `faults`, `scratch/DEVICE`: the devices that a new binary must open; those that are
//!   out of use; memory for proofs.
//! - `lease`: only in a daemon of host disks: its lock on the ublk driver.
//! - `disk/NAME/config`, `socket`: a disk's settings and socket. A disk without `config` is wiped
//!   and dropped.
//! - `disk/NAME/volume`, `piece/N`, `tails`: the layout; each piece's device, reset marker and
//!   memory; the pages that the markers have displaced.
//! - `disk/NAME/tier/N`, `reservation/N`, `copy/N/...`: the sections that `resize` has appended,
//!   past the 100th; the file that is preallocated for a piece; both copies of a piece that is
//!   moving.
//! - `disk/NAME/packed`, `heap/...`: in place of those, a compressed disk's table, and the pieces
//!   of its heap.
//! - `disk/NAME/journal`: the block that the CPU was writing, so that a kill tears no sector.
//! - `disk/NAME/guests`: whose data is on the disk: guests and their fingerprints, whether it is
//!   reserved for a guest, and what a mirror has sent or brought.
//! - `disk/NAME/written`: the blocks that a mirror's destination has not confirmed.
//! - `disk/NAME/ublk`: a host disk's device, and whether a recovery is under way.
//! - `disk/NAME/connection/...`: the socket, what was negotiated, and the guest's memory files,
//!   events and dirty log.
//! - `disk/NAME/claim/N`, `exit-image`: the locks on the file of `--save-on-exit`, and the versions
//!   of it that the disk may replace.
//! - `disk/NAME/unpark`: pieces were parked for a restart, and should go back.
//! - `disk/NAME/file/N`, `cache`, `failed-flush`: the files of `--backing` or `--base`; how the
//!   cache is laid out; that a flush has failed.
//! - `disk/NAME/in-flight`: the in-flight region, for a front end that brings none.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The format of the records that this release writes.
pub const FORMAT: u64 = 3;

/// A record that is stored with the number of its format.
///
/// Each record states its format, because a kill during a migration leaves a mix of formats.
pub trait Record: Serialize + DeserializeOwned {
    const KEY: &str;
}

/// For leaving a field out of a record or a message, so that an older release can still read it.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Holds records, and their descriptors, beyond the life of this process.
pub trait Persistence: Send + Sync {
    /// Once this returns, the record survives a kill.
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()>;

    /// Deletes `key` and every key under `key/`.
    fn delete(&self, key: String) -> Result<()>;
}

/// Writes the records of one folder. The default one, for a disk with no parent, stores nothing.
#[derive(Clone, Default)]
pub struct RecordStore {
    persistence: Option<Arc<dyn Persistence>>,
    prefix: String,
}

impl RecordStore {
    pub fn new(persistence: Arc<dyn Persistence>) -> Self {
        Self { persistence: Some(persistence), prefix: String::new() }
    }

    pub fn is_persistent(&self) -> bool {
        self.persistence.is_some()
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn folder(&self, name: &str) -> Self {
        Self { persistence: self.persistence.clone(), prefix: self.key(name) + "/" }
    }

    pub fn put(
        &self,
        name: &str,
        value: &impl Serialize,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let Some(persistence) = &self.persistence else { return Ok(()) };
        persistence.put(self.key(name), serde_json::to_value(value)?, fd)
    }

    pub fn persist<R: Record>(&self, record: &R, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.put(R::KEY, &with_format(serde_json::to_value(record)?), fd)
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        let Some(persistence) = &self.persistence else { return Ok(()) };
        persistence.delete(self.key(name))
    }
}

/// A value, and the descriptor that goes with it if there is one.
pub type WithFd<T> = (T, Option<OwnedFd>);

/// The records that an earlier process left, by key.
#[derive(Default)]
pub struct Records(pub BTreeMap<String, WithFd<Value>>);

impl Records {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<WithFd<T>>> {
        let Some((value, fd)) = self.0.remove(name) else { return Ok(None) };
        let value = serde_json::from_value(value);
        Ok(Some((value.with_context(|| format!("cannot read the record '{name}'"))?, fd)))
    }

    pub fn take_value<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        Ok(self.take(name)?.map(|(value, _)| value))
    }

    /// The descriptor of a record that has no value.
    pub fn take_fd(&mut self, name: &str) -> Result<Option<OwnedFd>> {
        Ok(self.take(name)?.and_then(|((), fd)| fd))
    }

    pub fn take_record<R: Record>(&mut self) -> Result<Option<WithFd<R>>> {
        let Some((value, fd)) = self.0.remove(R::KEY) else { return Ok(None) };
        Ok(Some((read_record(value)?, fd)))
    }

    pub fn take_folder(&mut self, name: &str) -> Records {
        let prefix = format!("{name}/");
        let inside = self.0.extract_if(keys_under(name), |_, _| true);
        Records(inside.map(|(key, record)| (key[prefix.len()..].into(), record)).collect())
    }

    /// The records and folders at the top level.
    pub fn names(&self) -> Vec<String> {
        let tops = self.0.keys().filter_map(|key| key.split('/').next());
        tops.sorted().dedup().map(String::from).collect()
    }
}

/// A [`Record`] as it is stored.
pub fn with_format(record: Value) -> Value {
    json!({ "format": FORMAT, "record": record })
}

/// The reverse of [`with_format`]. `upgrade` has already converted earlier formats.
pub fn read_record<R: Record>(mut value: Value) -> Result<R> {
    let failed = || format!("cannot read the record '{}'", R::KEY);
    ensure!(value["format"] == FORMAT, "{}: its format is {}", failed(), value["format"]);
    serde_json::from_value(value["record"].take()).with_context(failed)
}

/// The range of the keys that start with `folder/`.
pub fn keys_under(folder: &str) -> std::ops::Range<String> {
    // The digit zero is the character after the slash.
    format!("{folder}/")..format!("{folder}0")
}
