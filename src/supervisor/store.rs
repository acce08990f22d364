//! What the parent holds: records, exported memory and listening sockets.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::backup::{Backup, Entry, Removed};
use super::event::Event;
use super::holder::Holder;
use super::standby::{Message, Standby};
use super::succession::{self, Occasion};
use crate::api::link::{Answer, CONFIG_KEY, Call, GRANTS_KEY, LEASE_KEY, LIFELINE_KEY, News};
use crate::export::vhost::PersistedConnection;
use crate::sys::mapping::Mapping;
use crate::sys::packet::Packets;
use crate::sys::{poll, socket, systemd};

/// The folder of the records that are for the next parent, and that no child sees.
const OWN: &str = "parent";
/// The sockets that the daemon was started with, each with its path. That of `--fd` has none.
const INHERITED: &str = "parent/inherited";

fn is_own(key: &str) -> bool {
    key.split('/').next() == Some(OWN)
}

pub struct RecordTable {
    /// The lock is never held while a child is waited for, or while memory is freed.
    records: Mutex<Backup>,
    /// The host may swap to the disks. Memory files must then stay locked between two serving
    /// processes, or a part of a disk could be swapped to that very disk.
    locked: Mutex<Option<BTreeMap<String, Mapping>>>,
}

/// `None` if it is no memory file.
fn map_memory_file(entry: &Entry) -> Option<Mapping> {
    let fd = &entry.descriptor.as_ref()?.fd;
    rustix::fs::fcntl_get_seals(fd).ok()?;
    Mapping::read_only(fd, 0, rustix::fs::fstat(fd).ok()?.st_size as usize).ok()
}

impl RecordTable {
    /// `held` is what an earlier parent has left, and is empty for a new daemon.
    pub fn new(held: Vec<(String, OwnedFd)>, holder: Holder) -> Result<Self> {
        Ok(Self { records: Mutex::new(Backup::read(held, holder)?), locked: Mutex::default() })
    }

    /// Maps every memory file from now on, so that locking this process's memory locks those too.
    pub fn map_memory_files(&self) {
        let records = self.records.lock();
        let mapped = |(key, entry): (&String, _)| Some((key.clone(), map_memory_file(entry)?));
        *self.locked.lock() = Some(records.entries().iter().filter_map(mapped).collect());
    }

    pub fn put(&self, key: &str, value: impl Serialize, fd: Option<OwnedFd>) -> Result<()> {
        let value = serde_json::to_value(value)?;
        self.change(key, |records| records.put(key, value, fd, None));
        Ok(())
    }

    /// Deletes `key` and everything under it.
    pub fn delete(&self, key: &str) {
        self.change(key, |records| records.delete(key));
    }

    fn change(&self, key: &str, change: impl FnOnce(&mut Backup) -> Removed) {
        let mut records = self.records.lock();
        let removed = change(&mut records);
        let mut unmapped = Vec::new();
        if let Some(locked) = &mut *self.locked.lock() {
            let is_stale = |it: &String| it == key || !records.entries().contains_key(it);
            unmapped.extend(locked.extract_if(.., |it, _| is_stale(it)));
            locked.extend(
                records.entries().get(key).and_then(map_memory_file).map(|it| (key.into(), it)),
            );
        }
        // A connection's descriptors change at every pause of its guest, and nobody waits for them.
        let has_freed = removed.iter().any(|entry| entry.descriptor.is_some());
        if has_freed && !PersistedConnection::has_record(key) {
            records.holder().catch_up();
        }
        drop(records);
        close(removed);
    }

    fn snapshot(&self) -> BTreeMap<String, Entry> {
        self.records.lock().entries().clone()
    }

    /// Lets go of the memory of guests that have gone. A serving process does that by itself, so
    /// this is for times when none can start. True if some front end is still connected.
    pub fn release_departed_guests(&self) -> bool {
        let mut has_front_end = false;
        for (key, entry) in self.snapshot() {
            let Some((memory, connection)) =
                PersistedConnection::memory_of(&key).zip(entry.descriptor)
            else {
                continue;
            };
            if socket::has_hung_up(&connection.fd) {
                self.delete(&memory);
            } else {
                has_front_end = true;
            }
        }
        has_front_end
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_value(self.records.lock().entries().get(key)?.value.clone()).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.records.lock().entries().is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.records.lock().entries().contains_key(key)
    }

    /// A copy of a record's descriptor.
    pub fn descriptor(&self, key: &str) -> Result<OwnedFd> {
        let descriptor =
            self.records.lock().entries().get(key).and_then(|it| it.descriptor.clone());
        Ok(descriptor.with_context(|| format!("the record '{key}' is missing"))?.fd.try_clone()?)
    }

    /// Frees all memory and removes the sockets' files.
    pub fn clear(&self) {
        let removed = self.records.lock().clear();
        *self.locked.lock() = None;
        close(removed);
    }

    /// From now on, no other parent comes after this one.
    pub fn abandon_backup(&self) {
        self.records.lock().abandon();
    }

    pub fn is_held_by_systemd(&self) -> bool {
        matches!(self.records.lock().holder(), Holder::Systemd)
    }

    /// Whether systemd has every descriptor. It drops those for which it has no room.
    pub fn is_all_in_systemd(&self) -> bool {
        // A new log is stored before the old one is removed.
        self.is_held_by_systemd()
            && self.records.lock().held().len() < systemd::descriptor_store_size()
    }

    pub fn standby(&self) -> Option<u32> {
        match self.records.lock().holder() {
            Holder::Standby(standby) => Some(standby.pid),
            _ => None,
        }
    }

    /// Starts a standby, in the place of one that has ended or is behind the socket `earlier`.
    pub fn start_standby(&self, earlier: Option<OwnedFd>, events: &Sender<Event>) -> Result<()> {
        let mut records = self.records.lock();
        *records.holder() = Holder::Nobody;
        let earlier = earlier.map(Packets);
        let standby = Standby::start(&records.held(), earlier.as_ref(), events);
        // If the new standby fails, the earlier one must not take a closed socket for our death.
        if let Some(earlier) = earlier {
            let _ = earlier.send(&Message::Dismiss, None);
        }
        *records.holder() = Holder::Standby(standby?);
        Ok(())
    }

    /// Runs `binary` in this process, as the next parent. It returns only if that fails.
    pub fn exec(&self, binary: &Path) -> Result<std::convert::Infallible> {
        let mut records = self.records.lock();
        let (standby, socket) = match records.holder() {
            Holder::Standby(standby) => (Some(standby.pid), Some(standby.socket.0.try_clone()?)),
            _ => (None, None),
        };
        let mut held = records.held();
        held.extend(socket.as_ref().map(|socket| (succession::STANDBY.into(), socket.as_fd())));
        let arguments: Vec<_> = std::env::args_os().collect();
        Err(succession::exec(binary, &arguments, &held, Occasion::Upgrade { standby }))
    }

    /// Replaces the sockets that the daemon was started with.
    pub fn inherit(&self, sockets: Vec<(Option<PathBuf>, OwnedFd)>) -> Result<()> {
        self.delete(INHERITED);
        let mut sockets = sockets.into_iter().enumerate();
        sockets.try_for_each(|(index, (path, fd))| {
            self.put(&format!("{INHERITED}/{index}"), path, Some(fd))
        })
    }

    /// The key of the inherited socket at `path`.
    fn find_inherited(&self, path: Option<&Path>) -> Option<String> {
        let path = serde_json::to_value(path).ok()?;
        let records = self.records.lock();
        let mut inherited = records.entries().range(crate::records::keys_under(INHERITED));
        inherited.find(|(_, entry)| entry.value == path).map(|(key, _)| key.clone())
    }

    /// Uses an inherited socket for `path`, or the one that `key` has there, or else makes one.
    pub fn listen(&self, key: &str, path: Option<&Path>, group: Option<&str>) -> Result<OwnedFd> {
        if let Some(inherited) = self.find_inherited(path) {
            let fd = self.descriptor(&inherited)?;
            self.put(key, (), Some(fd.try_clone()?))?;
            if path.is_none() {
                self.delete(&inherited);
            }
            return Ok(fd);
        }
        let path = path.context("the disk has no socket-path")?;
        let old_file = self.records.lock().entries().get(key).and_then(|it| it.file.clone());
        if let Some(file) = old_file.filter(|file| file.path == path && file.exists()) {
            file.open_to(group)?;
            return self.descriptor(key);
        }
        let (fd, file) = socket::listen(path, group)?;
        let copy = fd.try_clone().inspect_err(|_| file.remove())?;
        self.change(key, |records| records.put(key, Value::Null, Some(copy), Some(file)));
        Ok(fd)
    }

    /// Answers a child until its `process` has ended. A new child gets its `lifeline` and the grants
    /// with the answer to its first call, which comes before it has heard from any guest.
    pub fn serve(
        &self,
        child: &Packets,
        process: BorrowedFd<'_>,
        mut lifeline: Option<OwnedFd>,
        mut news: impl FnMut(News),
    ) {
        loop {
            let mut fds =
                [PollFd::new(&child.0, PollFlags::IN), PollFd::new(&process, PollFlags::IN)];
            poll(&mut fds, None);
            match fds.map(|fd| !fd.revents().is_empty()) {
                [false, false] => continue,
                [false, true] => return,
                [true, _] => {}
            }
            let Some(message) = child.receive().transpose() else { return };
            let lifeline = lifeline.take();
            let outcome = message
                .map_err(Into::into)
                .and_then(|(call, fd)| self.answer(child, call, fd, lifeline, &mut news));
            let _ = match outcome {
                Ok(fd) => child.send(&Answer::Done, fd.as_ref().map(AsFd::as_fd)),
                Err(error) => child.send(&Answer::Failed(format!("{error:#}")), None),
            };
        }
    }

    fn answer(
        &self,
        child: &Packets,
        call: Call,
        fd: Option<OwnedFd>,
        lifeline: Option<OwnedFd>,
        news: &mut impl FnMut(News),
    ) -> Result<Option<OwnedFd>> {
        // These decide how the next child is confined, so no child may have a say in them.
        if let Call::Put { key, .. } | Call::Delete { key } | Call::Listen { key, .. } = &call {
            ensure!(
                !is_own(key) && ![CONFIG_KEY, GRANTS_KEY, LEASE_KEY].contains(&key.as_str()),
                "the record '{key}' is the parent's own"
            );
        }
        match call {
            Call::Records => self.send_records(child, lifeline)?,
            Call::Put { key, value } => self.put(&key, value, fd)?,
            Call::Delete { key } => self.delete(&key),
            Call::Listen { key, path, group } => {
                return self.listen(&key, path.as_deref(), group.as_deref()).map(Some);
            }
            Call::Tell(told) => news(told),
        }
        Ok(None)
    }

    fn send_records(&self, child: &Packets, lifeline: Option<OwnedFd>) -> Result<()> {
        for (key, Entry { value, descriptor, .. }) in self.snapshot() {
            if !is_own(&key) && (key != GRANTS_KEY || lifeline.is_some()) {
                child.send(
                    &Answer::Record { key, value },
                    descriptor.as_ref().map(|it| it.fd.as_fd()),
                )?;
            }
        }
        if let Some(lifeline) = lifeline {
            let record = Answer::Record { key: LIFELINE_KEY.into(), value: Value::Null };
            child.send(&record, Some(lifeline.as_fd()))?;
        }
        Ok(())
    }
}

fn close(removed: Removed) {
    removed.iter().filter_map(|entry| entry.file.as_ref()).for_each(socket::SocketFile::remove);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::link::Parent;
    use crate::records::Persistence;

    /// A store with each kind of record that is the parent's own, and a child's end of it.
    fn store_and_child() -> (&'static RecordTable, Parent) {
        let store = &*Box::leak(Box::new(RecordTable::new(Vec::new(), Holder::Nobody).unwrap()));
        for key in [CONFIG_KEY, GRANTS_KEY, "parent/binary"] {
            store.put(key, true, None).unwrap();
        }
        let (ours, theirs) = Packets::pair().unwrap();
        std::thread::spawn(move || {
            let (never_ready, lifeline) = std::io::pipe().unwrap();
            let copy = lifeline.try_clone().unwrap();
            store.serve(&ours, never_ready.as_fd(), Some(copy.into()), |_| ());
        });
        (store, Parent::new(theirs))
    }

    #[test]
    fn a_child_gets_the_brokers_grants_only_once_and_the_parents_records_never() {
        let (_, parent) = store_and_child();
        assert_eq!(parent.records().unwrap().names(), [CONFIG_KEY, GRANTS_KEY, LIFELINE_KEY]);
        assert_eq!(parent.records().unwrap().names(), [CONFIG_KEY]);
    }

    #[test]
    fn a_child_cannot_change_how_the_next_is_confined() {
        let (store, parent) = store_and_child();
        for key in [CONFIG_KEY, GRANTS_KEY, LEASE_KEY, OWN, "parent/binary"] {
            assert!(parent.put(key.into(), Value::Null, None).is_err());
            assert!(parent.delete(key.into()).is_err());
        }
        parent.put("disk/parent/config".into(), Value::Null, None).unwrap();
        assert!(store.get(CONFIG_KEY) == Some(true) && !store.has(LEASE_KEY));
    }
}
