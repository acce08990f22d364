//! The parent's table of records, which holds exported memory and listening sockets too, and its
//! answers to a serving process's calls.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::backup::{Backup, Entries, StoredRecord};
use super::holder::Holder;
use crate::api::link::{
    CONFIG_KEY, GRANTS_KEY, LEASE_KEY, LIFELINE_KEY, LinkAnswer, LinkCall, News,
};
use crate::export::vhost::PersistedConnection;
use crate::records::keys_under;
use crate::sys::process::Role;
use crate::sys::socket::{self, Packets, SocketFile};

/// The folder of the records that are for the next parent, and that no serving process sees.
const OWN: &str = "parent";
/// The sockets that the daemon was started with, each with its path. `--fd` has none.
const INHERITED: &str = "parent/inherited";

fn is_own(key: &str) -> bool {
    key.split('/').next() == Some(OWN)
}

/// Some records decide how the next serving process is confined, so no call may touch them.
fn check_allowed(call: &LinkCall) -> Result<()> {
    if let LinkCall::Put { key, .. } | LinkCall::Delete { key } | LinkCall::Listen { key, .. } =
        call
    {
        let confines = [CONFIG_KEY, GRANTS_KEY, LEASE_KEY].contains(&key.as_str());
        ensure!(!is_own(key) && !confines, "the record '{key}' is the parent's own");
    }
    Ok(())
}

pub struct RecordTable(Mutex<Backup>);

impl RecordTable {
    /// `held` is what an earlier parent has left, and is empty for a new daemon.
    pub fn new(held: Vec<(String, OwnedFd)>, holder: Holder) -> Result<Self> {
        Ok(Self(Mutex::new(Backup::read(held, holder)?)))
    }

    /// Never hold the lock while waiting for a serving process, or while memory is freed.
    pub fn lock(&self) -> MutexGuard<'_, Backup> {
        self.0.lock()
    }

    pub fn has(&self, key: &str) -> bool {
        self.lock().entries().contains_key(key)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(&self.lock().entries().get(key)?.value).ok()
    }

    /// A copy of a record's descriptor.
    pub fn descriptor(&self, key: &str) -> Result<OwnedFd> {
        let descriptor = self.lock().entries().get(key).and_then(|it| it.descriptor.clone());
        Ok(descriptor.with_context(|| format!("the record '{key}' is missing"))?.fd.try_clone()?)
    }

    pub fn role(&self) -> Role {
        if self.has(LEASE_KEY) { Role::Host } else { Role::Guests }
    }

    fn snapshot(&self) -> Entries {
        self.lock().entries().clone()
    }

    pub fn put(&self, key: &str, value: impl Serialize, fd: Option<OwnedFd>) -> Result<()> {
        let value = serde_json::to_value(value)?;
        self.change(key, |backup| backup.put(key, value, fd, None));
        Ok(())
    }

    /// Deletes `key` and everything under it.
    pub fn delete(&self, key: &str) {
        self.change(key, |backup| backup.delete(key));
    }

    /// Frees all memory and removes the sockets' files.
    pub fn clear(&self) {
        self.change("", Backup::clear);
    }

    /// `change` returns the entries that it has removed, which are closed here.
    fn change(&self, key: &str, change: impl FnOnce(&mut Backup) -> Vec<StoredRecord>) {
        let mut backup = self.lock();
        let removed = change(&mut backup);
        // A connection's descriptors change at every pause of its guest, and nobody waits for them.
        let has_freed = removed.iter().any(|entry| entry.descriptor.is_some());
        if has_freed && !PersistedConnection::has_record(key) {
            backup.holder.catch_up();
        }
        drop(backup);
        removed.iter().filter_map(|entry| entry.file.as_ref()).for_each(SocketFile::remove);
    }

    /// Releases the memory of guests that have disconnected, for times when no serving process is
    /// running to do so. True if some front end is still connected.
    pub fn release_departed_guests(&self) -> bool {
        let mut has_front_end = false;
        for (key, entry) in self.snapshot() {
            match PersistedConnection::memory_of(&key).zip(entry.descriptor) {
                Some((memory, client)) if socket::has_hung_up(&client.fd) => self.delete(&memory),
                Some(_) => has_front_end = true,
                None => {}
            }
        }
        has_front_end
    }

    pub fn set_inherited_sockets(&self, sockets: Vec<(Option<PathBuf>, OwnedFd)>) -> Result<()> {
        self.delete(INHERITED);
        for (index, (path, fd)) in sockets.into_iter().enumerate() {
            self.put(&format!("{INHERITED}/{index}"), path, Some(fd))?;
        }
        Ok(())
    }

    /// The key of the inherited socket at `path`.
    fn find_inherited(&self, path: Option<&Path>) -> Option<String> {
        let (path, backup) = (serde_json::to_value(path).ok()?, self.lock());
        let mut inherited = backup.entries().range(keys_under(INHERITED));
        inherited.find(|(_, entry)| entry.value == path).map(|(key, _)| key.clone())
    }

    /// Uses an inherited socket for `path`, or the socket that `key` has there, or else makes one.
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
        let old_file = self.lock().entries().get(key).and_then(|it| it.file.clone());
        if let Some(file) = old_file.filter(|file| file.path == path && file.exists()) {
            file.open_to(group)?;
            return self.descriptor(key);
        }
        let (fd, file) = socket::listen(path, group)?;
        let copy = fd.try_clone().inspect_err(|_| file.remove())?;
        self.change(key, |backup| backup.put(key, Value::Null, Some(copy), Some(file)));
        Ok(fd)
    }

    /// Answers a serving process until it has exited. A new process gets its `lifeline` and the
    /// grants with the answer to its first call, which comes before it has heard from any guest.
    pub fn serve(
        &self,
        calls: &Packets,
        pidfd: BorrowedFd<'_>,
        mut lifeline: Option<OwnedFd>,
        on_news: impl Fn(News),
    ) {
        while calls.is_readable_before(pidfd) {
            let Some(message) = calls.receive().transpose() else { return };
            let lifeline = lifeline.take();
            let answer = |(call, fd)| {
                check_allowed(&call)?;
                match call {
                    LinkCall::Records => self.send_records(calls, lifeline)?,
                    LinkCall::Put { key, value } => self.put(&key, value, fd)?,
                    LinkCall::Delete { key } => self.delete(&key),
                    LinkCall::Listen { key, path, group } => {
                        return self.listen(&key, path.as_deref(), group.as_deref()).map(Some);
                    }
                    LinkCall::Tell(news) => on_news(news),
                }
                Ok(None)
            };
            let _ = match message.map_err(Into::into).and_then(answer) {
                Ok(fd) => calls.send(&LinkAnswer::Done, fd.as_ref().map(AsFd::as_fd)),
                Err(error) => calls.send(&LinkAnswer::Failed(format!("{error:#}")), None),
            };
        }
    }

    fn send_records(&self, calls: &Packets, lifeline: Option<OwnedFd>) -> Result<()> {
        for (key, StoredRecord { value, descriptor, .. }) in self.snapshot() {
            if !is_own(&key) && (key != GRANTS_KEY || lifeline.is_some()) {
                let fd = descriptor.as_ref().map(|it| it.fd.as_fd());
                calls.send(&LinkAnswer::Record { key, value }, fd)?;
            }
        }
        if let Some(lifeline) = lifeline {
            let record = LinkAnswer::Record { key: LIFELINE_KEY.into(), value: Value::Null };
            calls.send(&record, Some(lifeline.as_fd()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::link::ParentLink;
    use crate::records::Persistence;

    /// A table with each kind of record that is the parent's own, and a serving process's link.
    fn table_and_link() -> (&'static RecordTable, ParentLink) {
        let table = &*Box::leak(Box::new(RecordTable::new(Vec::new(), Holder::Nobody).unwrap()));
        for key in [CONFIG_KEY, GRANTS_KEY, "parent/binary"] {
            table.put(key, true, None).unwrap();
        }
        let (ours, theirs) = Packets::pair().unwrap();
        std::thread::spawn(move || {
            let (never_ready, lifeline) = std::io::pipe().unwrap();
            let copy = lifeline.try_clone().unwrap();
            table.serve(&ours, never_ready.as_fd(), Some(copy.into()), |_| ());
        });
        (table, ParentLink::new(theirs))
    }

    #[test]
    fn a_serving_process_gets_the_brokers_grants_only_once_and_the_parents_records_never() {
        let (_, parent) = table_and_link();
        assert_eq!(parent.records().unwrap().names(), [CONFIG_KEY, GRANTS_KEY, LIFELINE_KEY]);
        assert_eq!(parent.records().unwrap().names(), [CONFIG_KEY]);
    }

    #[test]
    fn a_serving_process_cannot_change_how_the_next_is_confined() {
        let (table, parent) = table_and_link();
        for key in [CONFIG_KEY, GRANTS_KEY, LEASE_KEY, OWN, "parent/binary"] {
            assert!(parent.put(key.into(), Value::Null, None).is_err());
            assert!(parent.delete(key.into()).is_err());
        }
        parent.put("disk/parent/config".into(), Value::Null, None).unwrap();
        assert!(table.get(CONFIG_KEY) == Some(true) && !table.has(LEASE_KEY));
    }
}
