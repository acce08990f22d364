//! A copy of the store outside the parent, from which the next parent carries on.
//!
//! A [`Holder`] has a copy of each descriptor, under a number. One more descriptor is a memory file
//! with the *log*: a line for each change of the records. A descriptor reaches the holder before
//! the line that names it, and leaves after the line that drops it. So a kill at any instant leaves
//! a whole state. Every later release must read this format.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use rustix::fs::{MemfdFlags, OFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::holder::Holder;
use crate::records::keys_under;
use crate::sys::process::is_same_open_file;
use crate::sys::socket::SocketFile;

/// systemd passes all names in one variable, of at most 128 KiB, so they are short.
const DESCRIPTOR_PREFIX: &str = "fd";
const LOG_PREFIX: &str = "log";
/// The log is written anew once it has grown by its first length and this much.
const LOG_SLACK: usize = 1 << 20;

/// Whether a holder's descriptor of this name is ours.
pub fn is_ours(name: &str) -> bool {
    number_in(name, DESCRIPTOR_PREFIX).or(number_in(name, LOG_PREFIX)).is_some()
}

fn number_in(name: &str, prefix: &str) -> Option<u64> {
    name.strip_prefix(prefix)?.parse().ok()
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
}

#[derive(Clone)]
pub struct Entry {
    pub value: Value,
    pub descriptor: Option<Arc<Descriptor>>,
    /// For a socket that the parent has made.
    pub file: Option<SocketFile>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Change {
    Put {
        key: String,
        value: Value,
        descriptor: Option<u64>,
        file: Option<SocketFile>,
    },
    /// The key, and every key under it.
    Delete {
        key: String,
    },
}

impl Change {
    fn put(key: &str, entry: &Entry) -> Self {
        let descriptor = entry.descriptor.as_ref().map(|it| it.number);
        Self::Put {
            key: key.into(),
            value: entry.value.clone(),
            descriptor,
            file: entry.file.clone(),
        }
    }

    fn line(&self) -> Vec<u8> {
        // Only a path that is not UTF-8 could fail, and such a path never comes in a message.
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }
}

/// A file's device and inode.
type Identity = (u64, u64);

fn identity(fd: impl AsFd) -> Identity {
    rustix::fs::fstat(fd).map_or((0, 0), |file| (file.st_dev, file.st_ino))
}

struct Log {
    number: u64,
    file: File,
    len: usize,
    first_len: usize,
}

impl Log {
    fn name(&self) -> String {
        format!("{LOG_PREFIX}{}", self.number)
    }
}

/// The records that have left the store. Their descriptors close when this is dropped.
pub type Removed = Vec<Entry>;

pub struct Backup {
    entries: BTreeMap<String, Entry>,
    /// Each with the number of entries that have it. systemd takes one copy of an open file at most,
    /// so entries share a descriptor where they can.
    descriptors: HashMap<Identity, Vec<(Arc<Descriptor>, usize)>>,
    log: Option<Log>,
    next_number: u64,
    holder: Holder,
}

impl Backup {
    /// Reads what an earlier parent has left in `held`, which is empty for a new daemon.
    pub fn read(held: Vec<(String, OwnedFd)>, holder: Holder) -> Result<Self> {
        let mut names: HashSet<_> = held.iter().map(|(name, _)| name.clone()).collect();
        let mut logs = BTreeMap::new();
        let mut by_number = BTreeMap::new();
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
        let mut descriptors = HashMap::<_, Vec<_>>::new();
        for descriptor in by_number.into_values() {
            let users = Arc::strong_count(&descriptor) - 1;
            if users > 0 {
                names.remove(&descriptor.name());
                descriptors.entry(identity(&descriptor.fd)).or_default().push((descriptor, users));
            }
        }
        let mut backup = Self { entries, descriptors, log: None, next_number, holder };
        // The old log may end in half a line.
        backup.write_new_log()?;
        names.iter().for_each(|name| backup.holder.remove(name));
        Ok(backup)
    }

    pub fn entries(&self) -> &BTreeMap<String, Entry> {
        &self.entries
    }

    pub fn holder(&mut self) -> &mut Holder {
        &mut self.holder
    }

    /// All that the holder has, by name.
    pub fn held(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let descriptors = self.descriptors.values().flatten();
        let log = self.log.iter().map(|log| (log.name(), log.file.as_fd()));
        descriptors.map(|(it, _)| (it.name(), it.fd.as_fd())).chain(log).collect()
    }

    pub fn put(
        &mut self,
        key: &str,
        value: Value,
        fd: Option<OwnedFd>,
        file: Option<SocketFile>,
    ) -> Removed {
        let entry = Entry { value, descriptor: fd.map(|fd| self.share(fd)), file };
        let change = Change::put(key, &entry);
        let old = self.entries.insert(key.into(), entry);
        self.append(&change);
        self.release(Vec::from_iter(old))
    }

    /// Deletes `key` and everything under it.
    pub fn delete(&mut self, key: &str) -> Removed {
        let old = remove_under(&mut self.entries, key);
        if !old.is_empty() {
            self.append(&Change::Delete { key: key.into() });
        }
        self.release(old)
    }

    /// Ends the backup. From then on, the parent's death is the daemon's end.
    pub fn abandon(&mut self) {
        // The log comes first, since the rest is of no use without it.
        let names: Vec<_> = self.held().into_iter().rev().map(|(name, _)| name).collect();
        std::mem::replace(&mut self.holder, Holder::Nobody).dismiss(&names);
    }

    pub fn clear(&mut self) -> Removed {
        self.abandon();
        self.descriptors.clear();
        std::mem::take(&mut self.entries).into_values().collect()
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    fn share(&mut self, fd: OwnedFd) -> Arc<Descriptor> {
        let number = self.take_number();
        let alike = self.descriptors.entry(identity(&fd)).or_default();
        let same = alike.iter_mut().find(|(it, _)| is_same_open_file(it.fd.as_fd(), fd.as_fd()));
        if let Some((descriptor, users)) = same {
            *users += 1;
            return descriptor.clone();
        }
        let descriptor = Arc::new(Descriptor { number, fd });
        self.holder.store(&descriptor.name(), descriptor.fd.as_fd());
        alike.push((descriptor.clone(), 1));
        descriptor
    }

    fn release(&mut self, removed: Removed) -> Removed {
        for descriptor in removed.iter().filter_map(|entry| entry.descriptor.as_ref()) {
            let identity = identity(&descriptor.fd);
            let Some(alike) = self.descriptors.get_mut(&identity) else { continue };
            alike.retain_mut(|(it, users)| {
                *users -= usize::from(Arc::ptr_eq(it, descriptor));
                if *users == 0 {
                    self.holder.remove(&it.name());
                }
                *users > 0
            });
            if alike.is_empty() {
                self.descriptors.remove(&identity);
            }
        }
        removed
    }

    /// The change is in `entries` already.
    fn append(&mut self, change: &Change) {
        let line = change.line();
        let Some(log) = &mut self.log else { return };
        log.len += line.len();
        let appended = log.file.write_all(&line);
        if appended.is_ok() && log.len < 2 * log.first_len + LOG_SLACK {
            return;
        }
        if let (Err(error), Err(_)) = (self.write_new_log(), appended) {
            log::error!("the disks will not outlive the parent process: {error:#}");
            self.abandon();
            self.log = None;
        }
    }

    fn write_new_log(&mut self) -> Result<()> {
        let lines: Vec<_> =
            self.entries.iter().flat_map(|(key, entry)| Change::put(key, entry).line()).collect();
        let mut file = File::from(rustix::fs::memfd_create("vram-records", MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        file.write_all(&lines)?;
        let log =
            Log { number: self.take_number(), file, len: lines.len(), first_len: lines.len() };
        self.holder.store(&log.name(), log.file.as_fd());
        if let Some(old) = self.log.replace(log) {
            self.holder.remove(&old.name());
        }
        Ok(())
    }
}

fn remove_under(entries: &mut BTreeMap<String, Entry>, key: &str) -> Removed {
    let own = entries.remove(key);
    own.into_iter().chain(entries.extract_if(keys_under(key), |_, _| true).map(|it| it.1)).collect()
}

fn replay(
    log: &File,
    descriptors: &BTreeMap<u64, Arc<Descriptor>>,
) -> Result<BTreeMap<String, Entry>> {
    let mut text = vec![0; log.metadata()?.len() as usize];
    log.read_exact_at(&mut text, 0)?;
    let mut entries = BTreeMap::new();
    // A change whose line a kill has cut short was never acknowledged.
    let lines = text.split(|&byte| byte == b'\n');
    for change in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
        match change {
            Change::Put { key, value, descriptor, file } => {
                let descriptor = descriptor.and_then(|number| descriptors.get(&number).cloned());
                entries.insert(key, Entry { value, descriptor, file });
            }
            Change::Delete { key } => drop(remove_under(&mut entries, &key)),
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy_of(backup: &Backup) -> Backup {
        let copies =
            backup.held().into_iter().map(|(name, fd)| (name, fd.try_clone_to_owned().unwrap()));
        Backup::read(copies.collect(), Holder::Nobody).unwrap()
    }

    fn contents(backup: &Backup) -> Vec<(String, Value, Option<Identity>)> {
        let file_of = |entry: &Entry| entry.descriptor.as_ref().map(|it| identity(&it.fd));
        backup
            .entries
            .iter()
            .map(|(key, it)| (key.clone(), it.value.clone(), file_of(it)))
            .collect()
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
                let next = copy_of(&backup);
                assert_eq!(contents(&next), contents(&backup));
                backup = next;
            }
            let mut in_use: Vec<_> = contents(&backup).into_iter().filter_map(|it| it.2).collect();
            in_use.sort();
            in_use.dedup();
            assert_eq!(backup.held().len(), in_use.len() + 1);
        }
        assert!((LOG_SLACK..2 * LOG_SLACK).contains(&(longest_log + 20_000)));
    }
}
