//! The parent's records, with the backup from which the next parent carries on.
//!
//! A [`Holder`] has a copy of each descriptor, under a number. One more descriptor is a memory file
//! with the *log*: a line for each change of the records. A descriptor reaches the holder before
//! the line that names it, and leaves after the line that drops it. So a kill at any instant leaves
//! a whole state. Every later release must read this format.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::Result;
use itertools::Itertools;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::binary::{self, ExecCause};
use super::holder::{Holder, HolderMessage, STANDBY};
use super::intake::ParentEvent;
use crate::records::keys_under;
use crate::sys::mapping::Mapping;
use crate::sys::process::is_same_open_file;
use crate::sys::socket::{Packets, SocketFile};
use crate::sys::{memory_file, systemd};

/// systemd passes all names in one variable, of at most 128 KiB, so they are short.
const DESCRIPTOR_PREFIX: &str = "fd";
const LOG_PREFIX: &str = "log";
/// The log is rewritten once it has doubled in length, and grown by this much more.
const LOG_SLACK: usize = 1 << 20;

/// Whether a descriptor that systemd passes under this name is part of a backup.
pub fn is_held_descriptor(name: &str) -> bool {
    number_in(name, DESCRIPTOR_PREFIX).or(number_in(name, LOG_PREFIX)).is_some()
}

fn number_in(name: &str, prefix: &str) -> Option<u64> {
    name.strip_prefix(prefix)?.parse().ok()
}

/// A file's device and inode.
type FileId = (u64, u64);

fn file_id(fd: &OwnedFd) -> FileId {
    rustix::fs::fstat(fd).map_or((0, 0), |file| (file.st_dev, file.st_ino))
}

/// A descriptor that the holder has a copy of.
pub struct Descriptor {
    number: u64,
    pub fd: OwnedFd,
}

impl Descriptor {
    fn name(&self) -> String {
        format!("{DESCRIPTOR_PREFIX}{}", self.number)
    }

    /// Maps the whole file. `None` if it is not a memory file.
    fn map(&self) -> Option<Arc<Mapping>> {
        rustix::fs::fcntl_get_seals(&self.fd).ok()?;
        let len = rustix::fs::fstat(&self.fd).ok()?.st_size as usize;
        Mapping::read_only(&self.fd, 0, len).ok().map(Arc::new)
    }
}

/// One record. Dropping it may free much memory, so that is done with no lock held.
#[derive(Clone)]
pub struct StoredRecord {
    pub value: Value,
    pub descriptor: Option<Arc<Descriptor>>,
    /// For a socket that the parent has made.
    pub file: Option<SocketFile>,
    /// See [`Backup::map_memory_files`].
    mapping: Option<Arc<Mapping>>,
}

/// By key.
pub type Entries = BTreeMap<String, StoredRecord>;

/// A line of the log. `Delete` covers the key and every key under it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Change {
    Put { key: String, value: Value, descriptor: Option<u64>, file: Option<SocketFile> },
    Delete { key: String },
}

impl Change {
    fn put(key: &str, entry: &StoredRecord) -> Self {
        let StoredRecord { value, descriptor, file, .. } = entry.clone();
        Self::Put { key: key.into(), value, descriptor: descriptor.map(|it| it.number), file }
    }

    fn line(&self) -> String {
        // Only a path that is not UTF-8 could fail, and such a path never comes in a message.
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}

struct Log {
    name: String,
    file: File,
    len: usize,
    first_len: usize,
}

pub struct Backup {
    entries: Entries,
    /// Each descriptor and how many entries use it, keyed by file and number. systemd takes only
    /// one copy of an open file, so entries share a descriptor where they can.
    descriptors: BTreeMap<(FileId, u64), (Arc<Descriptor>, usize)>,
    log: Option<Log>,
    next_number: u64,
    maps_memory_files: bool,
    pub holder: Holder,
}

impl Backup {
    /// Reads what an earlier parent has left in `held`, which is empty for a new daemon.
    pub fn read(held: Vec<(String, OwnedFd)>, holder: Holder) -> Result<Self> {
        let mut unused: HashSet<_> = held.iter().map(|(name, _)| name.clone()).collect();
        let (mut logs, mut by_number) = (BTreeMap::new(), BTreeMap::new());
        for (name, fd) in held {
            if let Some(number) = number_in(&name, LOG_PREFIX) {
                logs.insert(number, File::from(fd));
            } else if let Some(number) = number_in(&name, DESCRIPTOR_PREFIX) {
                by_number.insert(number, Arc::new(Descriptor { number, fd }));
            }
        }
        let next_number = logs.keys().chain(by_number.keys()).max().map_or(0, |last| last + 1);
        let entries = match logs.last_key_value() {
            Some((_, log)) => replay(log, &by_number)?,
            None => BTreeMap::new(),
        };
        let mut descriptors = BTreeMap::new();
        for (number, descriptor) in by_number {
            let users = Arc::strong_count(&descriptor) - 1;
            if users > 0 {
                unused.remove(&descriptor.name());
                descriptors.insert((file_id(&descriptor.fd), number), (descriptor, users));
            }
        }
        let mut backup =
            Self { entries, descriptors, log: None, next_number, maps_memory_files: false, holder };
        // The old log may end in half a line.
        backup.write_new_log()?;
        unused.into_iter().for_each(|name| backup.holder.send(HolderMessage::Remove(name), None));
        Ok(backup)
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// All that the holder has, by name. The log comes last.
    fn held(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let log = self.log.iter().map(|log| (log.name.clone(), log.file.as_fd()));
        self.descriptors.values().map(|(it, _)| (it.name(), it.fd.as_fd())).chain(log).collect()
    }

    /// Maps every memory file from now on, so that locking this process's memory locks them too.
    /// The host may swap to the disks. If the files were unlocked between two serving processes, a
    /// part of a disk could be swapped to that very disk.
    pub fn map_memory_files(&mut self) {
        self.maps_memory_files = true;
        for entry in self.entries.values_mut() {
            entry.mapping = entry.descriptor.as_ref().and_then(|it| it.map());
        }
    }

    /// Returns the entry that it replaces, if any.
    pub fn put(
        &mut self,
        key: &str,
        value: Value,
        fd: Option<OwnedFd>,
        file: Option<SocketFile>,
    ) -> Vec<StoredRecord> {
        let descriptor = fd.map(|fd| self.share(fd));
        let mapping =
            descriptor.as_ref().filter(|_| self.maps_memory_files).and_then(|it| it.map());
        let entry = StoredRecord { value, descriptor, file, mapping };
        let change = Change::put(key, &entry);
        let old = Vec::from_iter(self.entries.insert(key.into(), entry));
        self.commit(&change, &old);
        old
    }

    /// Takes out `key` and everything under it.
    pub fn delete(&mut self, key: &str) -> Vec<StoredRecord> {
        let old = remove_under(&mut self.entries, key);
        if !old.is_empty() {
            self.commit(&Change::Delete { key: key.into() }, &old);
        }
        old
    }

    /// Ends the backup. From then on, the parent's death is the daemon's end.
    pub fn abandon(&mut self) {
        // The log goes first, since the rest is of no use without it.
        let names = self.held().into_iter().rev().map(|(name, _)| name).collect();
        std::mem::replace(&mut self.holder, Holder::Nobody).dismiss(names);
    }

    pub fn clear(&mut self) -> Vec<StoredRecord> {
        self.abandon();
        self.descriptors.clear();
        std::mem::take(&mut self.entries).into_values().collect()
    }

    /// Whether systemd has every descriptor. It drops those for which it has no room.
    pub fn is_all_in_systemd(&self) -> bool {
        // One place must be spare, since a new log is stored before the old log is removed.
        matches!(self.holder, Holder::Systemd)
            && self.held().len() < systemd::descriptor_store_size()
    }

    /// Starts a standby. If the previous standby still runs, `earlier` is the socket to it.
    pub fn start_standby(
        &mut self,
        earlier: Option<Packets>,
        events: Sender<ParentEvent>,
    ) -> Result<()> {
        self.holder = Holder::Nobody;
        let standby = Holder::standby(&self.held(), earlier.as_ref(), events);
        // If the new standby fails, the earlier one must not take a closed socket for our death.
        let _ = earlier.map(|earlier| earlier.send(&HolderMessage::Dismiss, None));
        self.holder = standby?;
        Ok(())
    }

    /// Runs `binary` in this process, as the next parent.
    pub fn exec(&self, binary: &Path) -> Result<Infallible> {
        let mut held = self.held();
        if let Holder::Standby { socket, .. } = &self.holder {
            held.push((STANDBY.into(), socket.0.as_fd()));
        }
        let cause = ExecCause::Upgrade { standby: self.holder.standby_pid() };
        binary::exec(binary, &Vec::from_iter(std::env::args_os()), &held, cause)
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    /// Finds a descriptor of the same open file as `fd`, or else gives `fd` to the holder.
    fn share(&mut self, fd: OwnedFd) -> Arc<Descriptor> {
        let id = file_id(&fd);
        for (_, (descriptor, users)) in self.descriptors.range_mut((id, 0)..=(id, u64::MAX)) {
            if is_same_open_file(descriptor.fd.as_fd(), fd.as_fd()) {
                *users += 1;
                return descriptor.clone();
            }
        }
        let descriptor = Arc::new(Descriptor { number: self.take_number(), fd });
        self.holder.send(HolderMessage::Store(descriptor.name()), Some(descriptor.fd.as_fd()));
        self.descriptors.insert((id, descriptor.number), (descriptor.clone(), 1));
        descriptor
    }

    /// Logs a change that is in `entries` already, and then has the holder close the descriptors
    /// that only the `removed` entries used.
    fn commit(&mut self, change: &Change, removed: &[StoredRecord]) {
        if let Err(error) = self.append(&change.line()) {
            log::error!("the disks will not outlive the parent process: {error:#}");
            self.abandon();
            self.log = None;
        }
        for descriptor in removed.iter().filter_map(|entry| entry.descriptor.as_ref()) {
            let key = (file_id(&descriptor.fd), descriptor.number);
            let Some((_, users)) = self.descriptors.get_mut(&key) else { continue };
            *users -= 1;
            if *users == 0 {
                self.descriptors.remove(&key);
                self.holder.send(HolderMessage::Remove(descriptor.name()), None);
            }
        }
    }

    fn append(&mut self, line: &str) -> Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        log.len += line.len();
        if log.file.write_all(line.as_bytes()).is_err() {
            return self.write_new_log();
        }
        if log.len >= 2 * log.first_len + LOG_SLACK {
            // If this fails, the long log is still whole.
            let _ = self.write_new_log();
        }
        Ok(())
    }

    fn write_new_log(&mut self) -> Result<()> {
        let text = self.entries.iter().map(|(key, it)| Change::put(key, it).line()).join("");
        let mut file = memory_file::create("vram-records", 0)?;
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        file.write_all(text.as_bytes())?;
        let name = format!("{LOG_PREFIX}{}", self.take_number());
        self.holder.send(HolderMessage::Store(name.clone()), Some(file.as_fd()));
        let log = Log { name, file, len: text.len(), first_len: text.len() };
        if let Some(old) = self.log.replace(log) {
            self.holder.send(HolderMessage::Remove(old.name), None);
        }
        Ok(())
    }
}

fn remove_under(entries: &mut Entries, key: &str) -> Vec<StoredRecord> {
    let own = entries.remove(key);
    own.into_iter().chain(entries.extract_if(keys_under(key), |_, _| true).map(|it| it.1)).collect()
}

fn replay(log: &File, descriptors: &BTreeMap<u64, Arc<Descriptor>>) -> Result<Entries> {
    let mut text = vec![0; log.metadata()?.len() as usize];
    log.read_exact_at(&mut text, 0)?;
    let mut entries = BTreeMap::new();
    // A change whose line a kill has cut short was never acknowledged.
    let lines = text.split(|&byte| byte == b'\n');
    for change in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
        match change {
            Change::Put { key, value, descriptor, file } => {
                let descriptor = descriptor.and_then(|number| descriptors.get(&number).cloned());
                entries.insert(key, StoredRecord { value, descriptor, file, mapping: None });
            }
            Change::Delete { key } => drop(remove_under(&mut entries, &key)),
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(backup: &Backup) -> Vec<(String, Value, Option<FileId>)> {
        let file_of = |entry: &StoredRecord| entry.descriptor.as_ref().map(|it| file_id(&it.fd));
        let entries = backup.entries.iter();
        entries.map(|(key, it)| (key.clone(), it.value.clone(), file_of(it))).collect()
    }

    #[test]
    #[ignore = "needs kcmp, which containers forbid"]
    fn the_next_parent_finds_every_record_and_no_descriptor_that_none_has() {
        let mut rng = fastrand::Rng::with_seed(1);
        let files: Vec<_> = (0..4).map(|_| tempfile::tempfile().unwrap()).collect();
        let mut backup = Backup::read(Vec::new(), Holder::Nobody).unwrap();
        let mut longest_log = 0;
        for round in 0..600 {
            let key = ["a", "a/b", "a/c", "ab", "b/c"][rng.usize(..5)];
            if rng.u8(..4) == 0 {
                backup.delete(key);
            } else {
                let fd = files.get(rng.usize(..6)).map(|file| file.try_clone().unwrap().into());
                backup.put(key, "x".repeat(rng.usize(..20_000)).into(), fd, None);
            }
            longest_log = longest_log.max(backup.log.as_ref().unwrap().len);
            if round % 300 == 299 {
                backup.log.as_mut().unwrap().file.write_all(b"{\"delete\": {\"key\": \"a").unwrap();
                let held = backup.held().into_iter();
                let copies = held.map(|(name, fd)| (name, fd.try_clone_to_owned().unwrap()));
                let next = Backup::read(copies.collect(), Holder::Nobody).unwrap();
                assert_eq!(contents(&next), contents(&backup));
                backup = next;
            }
            let in_use: HashSet<_> = contents(&backup).into_iter().filter_map(|it| it.2).collect();
            assert_eq!(backup.held().len(), in_use.len() + 1);
        }
        assert!((LOG_SLACK..2 * LOG_SLACK).contains(&(longest_log + 20_000)));
    }
}
