//! The mark by which the next daemon on a socket knows the guest that depended on this one.
//!
//! A guest that wakes from a sleep in RAM resets the device, just as one that boots. If its data has
//! gone meanwhile, only the mark keeps it from reading zeros. Marks lie in the runtime folder, so
//! they outlast any daemon, and no boot of the host. Every later release must read them.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::guest::{Guest, Process};
use crate::sys::broker::{Call, Session};
use crate::sys::runtime_folder;

const PREFIX: &str = "guest-";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Mark {
    pub guest: Guest,
    /// `None` unless its rings are stopped.
    pub stopped_at: Option<Fingerprint>,
}

fn name_for(socket: &Path) -> PathBuf {
    format!("{PREFIX}{:08x}", crc32fast::hash(socket.as_os_str().as_bytes())).into()
}

fn read_file(path: &Path) -> Option<Mark> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

impl Mark {
    fn has_ended(&self) -> bool {
        self.guest.process.is_some_and(Process::has_ended)
    }

    /// The mark of a guest that may still be running.
    pub fn read(socket: &Path) -> Result<Option<Self>> {
        if let Some(broker) = Session::open()? {
            return Ok(broker.ask(&Call::ReadMark(socket.into()))?);
        }
        let folder = Some(runtime_folder::path()).filter(|it| runtime_folder::is_ours_alone(it));
        let mark = folder.and_then(|folder| read_file(&folder.join(name_for(socket))));
        Ok(mark.filter(|mark| !mark.has_ended()))
    }

    /// Replaces or deletes the mark for `socket`.
    pub fn write(socket: &Path, mark: Option<Self>) -> Result<()> {
        if let Some(broker) = Session::open()? {
            return Ok(broker.ask(&Call::WriteMark(socket.into(), serde_json::to_value(mark)?))?);
        }
        let folder = runtime_folder::create()?;
        let path = folder.join(name_for(socket));
        let Some(mark) = mark else {
            let _ = fs::remove_file(path);
            return Ok(());
        };
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(&mark)?)?;
        Ok(file.persist(path).map(drop)?)
    }
}

pub fn delete_marks_of_ended_guests() {
    let folder = Some(runtime_folder::path()).filter(|it| runtime_folder::is_ours_alone(it));
    for entry in folder.into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let is_a_mark = entry.file_name().as_bytes().starts_with(PREFIX.as_bytes());
        if is_a_mark && read_file(&entry.path()).is_some_and(|mark| mark.has_ended()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
