//! What the parent holds: records, exported memory and listening sockets.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::Value;

use crate::daemon::link::{Answer, CONFIG_KEY, Call, GRANTS_KEY, LEASE_KEY, News};
use crate::ledger::keys_under;
use crate::sys::mapping::Mapping;
use crate::sys::packet::Packets;
use crate::sys::socket::{self, SocketFile};
use crate::vhost::KeptConnection;

struct Record {
    value: Value,
    fd: Option<OwnedFd>,
    _file: Option<SocketFile>,
    _locked: Option<Mapping>,
}

#[derive(Default)]
pub struct Store {
    /// The lock is never held while a child is waited for, or while memory is freed.
    records: Mutex<BTreeMap<String, Arc<Record>>>,
    /// Sockets that we were started with: systemd's by their paths, and that of `--fd` with none.
    inherited: Mutex<Vec<(Option<PathBuf>, OwnedFd)>>,
    /// The host may swap to the disks. Memory files must then stay locked between two serving
    /// processes, or a part of a disk could be swapped to that very disk.
    maps_memory_files: bool,
}

/// `None` if it is no memory file.
fn map_memory_file(fd: &OwnedFd) -> Option<Mapping> {
    rustix::fs::fcntl_get_seals(fd).ok()?;
    Mapping::read_only(fd, 0, rustix::fs::fstat(fd).ok()?.st_size as usize).ok()
}

impl Store {
    pub fn new(inherited: Vec<(Option<PathBuf>, OwnedFd)>, maps_memory_files: bool) -> Self {
        Self { inherited: Mutex::new(inherited), maps_memory_files, ..Self::default() }
    }

    pub fn put(&self, key: &str, value: Value, fd: Option<OwnedFd>) {
        let locked = fd.as_ref().filter(|_| self.maps_memory_files).and_then(map_memory_file);
        self.insert(key.into(), Record { value, fd, _file: None, _locked: locked });
    }

    fn insert(&self, key: String, record: Record) {
        let _freed_after_unlocking = self.records.lock().insert(key, Arc::new(record));
    }

    /// Deletes `key` and everything under it.
    fn delete(&self, key: &str) {
        let mut records = self.records.lock();
        let own = records.remove(key);
        let under: Vec<_> = records.extract_if(keys_under(key), |_, _| true).collect();
        drop(records);
        drop((own, under));
    }

    fn snapshot(&self) -> BTreeMap<String, Arc<Record>> {
        self.records.lock().clone()
    }

    /// Lets go of the memory of guests that have gone. A serving process does that by itself, so
    /// this is for times when none can start.
    pub fn release_departed_guests(&self) {
        for (key, record) in self.snapshot() {
            if let Some(memory) = KeptConnection::memory_of(&key)
                && record.fd.as_ref().is_some_and(socket::has_hung_up)
            {
                self.delete(&memory);
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<Value> {
        Some(self.records.lock().get(key)?.value.clone())
    }

    /// Frees all memory and removes the sockets' files.
    pub fn clear(&self) {
        self.records.lock().clear();
    }

    /// Uses an inherited socket for `path`, or else makes one.
    pub fn listen(&self, key: String, path: Option<&Path>, group: Option<&str>) -> Result<OwnedFd> {
        let mut inherited = self.inherited.lock();
        let (fd, file) = match (inherited.iter().position(|(at, _)| at.as_deref() == path), path) {
            (Some(index), None) => (inherited.remove(index).1, None),
            (Some(index), Some(_)) => (inherited[index].1.try_clone()?, None),
            (None, _) => {
                let (fd, file) =
                    socket::listen(path.context("the disk has no socket-path")?, group)?;
                (fd, Some(file))
            }
        };
        let record =
            Record { value: Value::Null, fd: Some(fd.try_clone()?), _file: file, _locked: None };
        self.insert(key, record);
        Ok(fd)
    }

    /// Answers a child until it has gone.
    pub fn serve(&self, child: &Packets, mut news: impl FnMut(News)) {
        // A child's first call comes before it has heard from any guest, so only then is it trusted.
        let mut is_trusted = true;
        while let Some(message) = child.receive().transpose() {
            let outcome = message
                .map_err(Into::into)
                .and_then(|(call, fd)| self.answer(child, call, fd, is_trusted, &mut news));
            is_trusted = false;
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
        is_trusted: bool,
        news: &mut impl FnMut(News),
    ) -> Result<Option<OwnedFd>> {
        // These decide how the next child is confined, so no child may have a say in them.
        if let Call::Put { key, .. } | Call::Delete { key } | Call::Listen { key, .. } = &call {
            ensure!(
                ![CONFIG_KEY, GRANTS_KEY, LEASE_KEY].contains(&key.as_str()),
                "the record '{key}' is the parent's own"
            );
        }
        match call {
            Call::Records => {
                for (key, record) in self.snapshot() {
                    if key == GRANTS_KEY && !is_trusted {
                        continue;
                    }
                    let answer = Answer::Record { key, value: record.value.clone() };
                    child.send(&answer, record.fd.as_ref().map(AsFd::as_fd))?;
                }
            }
            Call::Put { key, value } => self.put(&key, value, fd),
            Call::Delete { key } => self.delete(&key),
            Call::Listen { key, path, group } => {
                return self.listen(key, path.as_deref(), group.as_deref()).map(Some);
            }
            Call::Tell(told) => news(told),
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_gets_the_brokers_grants_only_once() {
        let store = Store::default();
        store.put(GRANTS_KEY, Value::Null, None);
        let (ours, theirs) = Packets::pair().unwrap();
        std::thread::spawn(move || store.serve(&ours, |_| ()));
        let parent = crate::daemon::link::Parent::new(theirs);
        assert_eq!(parent.records().unwrap().names(), [GRANTS_KEY]);
        assert!(parent.records().unwrap().names().is_empty());
    }

    #[test]
    fn a_child_cannot_change_how_the_next_is_confined() {
        let store = Store::default();
        store.put(CONFIG_KEY, true.into(), None);
        let (child, _parent) = Packets::pair().unwrap();
        let is_refused = |call| store.answer(&child, call, None, true, &mut |_| ()).is_err();
        for key in [CONFIG_KEY, GRANTS_KEY, LEASE_KEY] {
            assert!(is_refused(Call::Put { key: key.into(), value: Value::Null }));
            assert!(is_refused(Call::Delete { key: key.into() }));
        }
        assert!(!is_refused(Call::Put { key: "disk/a/config".into(), value: Value::Null }));
        assert_eq!((store.get(CONFIG_KEY), store.get(LEASE_KEY)), (Some(true.into()), None));
    }
}
