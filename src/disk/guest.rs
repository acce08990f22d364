//! How one guest is told from another.
//!
//! Process ids, inode numbers and paths are all given out again. So each is kept together with the
//! moment at which its bearer came to be.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use crate::sys::process::start_time;

/// The process that runs a guest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since the host booted, unless `/proc` hides it.
    pub started: Option<u64>,
}

impl Process {
    /// `None` for the id 0, which the kernel gives for a process in another namespace.
    pub fn with_id(pid: u32) -> Option<Self> {
        (pid != 0).then(|| Self { pid, started: start_time(pid).ok() })
    }

    /// Where either start time could not be read, the id has to do.
    pub fn is(self, other: Self) -> bool {
        let times_differ =
            self.started.zip(other.started).is_some_and(|(ours, theirs)| ours != theirs);
        self.pid == other.pid && !times_differ
    }

    /// False in any doubt.
    pub fn has_ended(self) -> bool {
        match (self.started, start_time(self.pid)) {
            (None, _) => false,
            (Some(then), Ok(now)) => then != now,
            (Some(_), Err(error)) => error.kind() == io::ErrorKind::NotFound,
        }
    }
}

/// A file of guest memory. Holding it open would name it for good, but would also keep the memory
/// of a guest that has gone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
    /// In nanoseconds since 1970, where the file system keeps it.
    pub born: Option<u64>,
}

impl FileIdentity {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let born = metadata.created().ok().map(nanoseconds_since_1970);
        Ok(Self { device: metadata.dev(), inode: metadata.ino(), born })
    }
}

pub fn nanoseconds_since_1970(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

/// Where in a guest's memory one of its rings lies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RingPlace {
    pub file: FileIdentity,
    pub offset: u64,
}

/// What a disk remembers of a guest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    pub process: Option<Process>,
    /// Only the memory that holds the rings counts, since guests may share any other.
    pub ring: RingPlace,
}

/// What a front end has shown of its guest.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    /// What the log calls the guest.
    pub name: String,
    /// This comes from the kernel, so the guest cannot forge it.
    pub process: Option<Process>,
    /// All of the guest's memory. This comes from the front end, and not from the guest.
    pub files: Vec<FileIdentity>,
    /// Where the guest has put its first ring.
    pub ring: RingPlace,
    /// Of the rings that have been started so far. The guest can forge this.
    pub fingerprint: Fingerprint,
    /// The front end has started all the rings that it is going to.
    pub is_complete: bool,
}

impl Evidence {
    pub fn guest(&self) -> Guest {
        Guest { process: self.process, ring: self.ring }
    }
}
