//! The guests of a disk from format 1, which knew them by device and inode numbers alone.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::verdict::Privacy;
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

impl InodeList {
    /// `None` if there are no files.
    pub fn as_of_now(files: Vec<(u64, u64)>) -> Option<Self> {
        let born_before = nanoseconds_since_1970(SystemTime::now());
        (!files.is_empty()).then(|| Self { files, born_before, started_before: ticks_since_boot() })
    }

    pub fn contains(&self, evidence: &Evidence, privacy: Privacy) -> bool {
        let file = evidence.ring.file;
        let has_the_rings = self.files.contains(&(file.device, file.inode))
            && file.born.is_none_or(|born| born <= self.born_before);
        if privacy == Privacy::Shared {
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
