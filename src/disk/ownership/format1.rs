//! The guests of a disk from format 1, which knew them by device and inode numbers alone.

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Ownership;
use super::state::{Contents, Privacy};
use crate::disk::guest::{Evidence, FileIdentity, nanoseconds_since_1970};
use crate::sys::process::ticks_since_boot;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct InodeList {
    files: Vec<(u64, u64)>,
    /// The time of the upgrade. A younger file has only inherited its number.
    born_before: u64,
    /// The same moment, as the start times of processes are counted.
    started_before: u64,
}

pub(super) fn migrate(value: Value) -> Result<Ownership> {
    #[derive(Deserialize)]
    struct Old {
        files: Vec<(u64, u64)>,
        wiping: bool,
    }
    let Old { files, wiping } = serde_json::from_value(value)?;
    if wiping {
        return Ok(Ownership { contents: Contents::Wiping, ..Ownership::default() });
    }
    // An empty list is no proof of blank contents: format 1 also emptied it to refuse a guest.
    let from_format_1 = InodeList::as_of_now(files);
    Ok(Ownership { contents: Contents::Used(None), from_format_1, ..Ownership::default() })
}

impl InodeList {
    /// `None` if there are no files.
    fn as_of_now(files: Vec<(u64, u64)>) -> Option<Self> {
        let born_before = nanoseconds_since_1970(SystemTime::now());
        (!files.is_empty()).then(|| Self { files, born_before, started_before: ticks_since_boot() })
    }

    pub fn contains(&self, evidence: &Evidence, privacy: Privacy) -> bool {
        let file = evidence.ring.file;
        let has_the_rings = self.files.contains(&(file.device, file.inode))
            && file.born.is_none_or(|born| born <= self.born_before);
        // Only such a disk's list is known to start with the guest's main memory.
        if privacy != Privacy::WipedOnDisconnect {
            return has_the_rings;
        }
        // A private disk's list has the files of one guest, and the first is its main memory. Any
        // of the others may be shared with another guest, which could put its rings there.
        let is_main = |file: &FileIdentity| self.files.first() == Some(&(file.device, file.inode));
        let started = evidence.process.and_then(|process| process.started);
        has_the_rings
            && evidence.files.iter().any(is_main)
            && started.is_none_or(|started| started <= self.started_before)
    }
}
