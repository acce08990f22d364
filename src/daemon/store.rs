//! What the parent holds: records, exported memory and listening sockets.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::Value;

use super::link::{Answer, Call, News};
use crate::sys::packet::Packets;
use crate::sys::socket::{self, SocketFile};

struct Record {
    value: Value,
    fd: Option<OwnedFd>,
    _file: Option<SocketFile>,
}

#[derive(Default)]
pub struct Store {
    records: Mutex<BTreeMap<String, Record>>,
    /// Sockets that we were started with: systemd's by their paths, and that of `--fd` with none.
    inherited: Mutex<Vec<(Option<PathBuf>, OwnedFd)>>,
}

impl Store {
    pub fn new(inherited: Vec<(Option<PathBuf>, OwnedFd)>) -> Self {
        Self { inherited: Mutex::new(inherited), ..Self::default() }
    }

    pub fn put(&self, key: &str, value: Value, fd: Option<OwnedFd>) {
        self.records.lock().insert(key.into(), Record { value, fd, _file: None });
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
        let record = Record { value: Value::Null, fd: Some(fd.try_clone()?), _file: file };
        self.records.lock().insert(key, record);
        Ok(fd)
    }

    /// Answers a child until it has gone.
    pub fn serve(&self, child: &Packets, mut news: impl FnMut(News)) {
        while let Some(message) = child.receive().transpose() {
            let outcome = message
                .map_err(Into::into)
                .and_then(|(call, fd)| self.answer(child, call, fd, &mut news));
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
        news: &mut impl FnMut(News),
    ) -> Result<Option<OwnedFd>> {
        match call {
            Call::Records => {
                for (key, record) in &*self.records.lock() {
                    let answer = Answer::Record { key: key.clone(), value: record.value.clone() };
                    child.send(&answer, record.fd.as_ref().map(AsFd::as_fd))?;
                }
            }
            Call::Put { key, value } => self.put(&key, value, fd),
            Call::Delete { key } => {
                let folder = format!("{key}/");
                self.records.lock().retain(|other, _| *other != key && !other.starts_with(&folder));
            }
            Call::Listen { key, path, group } => {
                return self.listen(key, path.as_deref(), group.as_deref()).map(Some);
            }
            Call::Tell(told) => news(told),
        }
        Ok(None)
    }
}
