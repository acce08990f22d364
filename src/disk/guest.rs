//! How one guest is told from another: by its process, its memory and its fingerprint.
//!
//! Process ids and inode numbers are reused, so each is kept with its time of creation.
//!
//! Every request that the disk completes leaves a trace in one of the guest's rings. When a ring
//! stops, its first free entry also gets a random nonce. So rings with the same entries at the same
//! addresses are those of the same guest at the same moment, and no other guest can guess them. A
//! *fingerprint* is a hash of those rings. It outlasts the guest's process, memory and host.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::sys::broker::{BrokerCall, BrokerSession};
use crate::sys::folders;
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

    /// Compares the ids alone if either start time could not be read.
    pub fn is(self, other: Self) -> bool {
        self.pid == other.pid && self.started.zip(other.started).is_none_or(|(a, b)| a == b)
    }

    /// False in any doubt.
    pub fn has_ended(self) -> bool {
        self.started.is_some_and(|then| match start_time(self.pid) {
            Ok(now) => then != now,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        })
    }
}

/// A file of guest memory. Holding it open would identify it for certain, but would also keep the
/// memory of a guest that has gone.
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
        let since_1970 = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let born = metadata.created().ok().map(|time| since_1970(time).as_nanos() as u64);
        Ok(Self { device: metadata.dev(), inode: metadata.ino(), born })
    }
}

/// Where in a guest's memory one of its rings lies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RingPlace {
    pub file: FileIdentity,
    pub offset: u64,
}

/// A digest of one ring's place and completions. Images and other hosts store digests, so their
/// computation may never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingDigest(u64);

impl RingDigest {
    /// The digest of every ring on which nothing has been completed, wherever it lies.
    pub const UNUSED: Self = Self(0);

    /// `completions` are the used ring's index and all of its entries.
    pub fn new(guest_address: u64, completions: &[u8]) -> Self {
        if completions.iter().all(|&byte| byte == 0) {
            return Self::UNUSED;
        }
        Self(hash(&[&guest_address.to_le_bytes(), completions]))
    }
}

/// All of a guest's rings, as they stand while none is being served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// A front end starts its rings one by one, so their number tells when it has shown them all.
    rings: u16,
    /// Covers the rings that show use, and is 0 if none does.
    pub(super) digest: u64,
}

impl Fingerprint {
    /// `rings` come with their indexes, in order.
    pub fn of(rings: impl IntoIterator<Item = (usize, RingDigest)>) -> Self {
        let mut all = Self::default();
        for (index, ring) in rings {
            all.rings += 1;
            if ring != RingDigest::UNUSED {
                let words = [all.digest, index as u64, ring.0].map(u64::to_le_bytes);
                all.digest = hash(&[words.as_flattened()]);
            }
        }
        all
    }

    /// Whether a device has completed requests on these rings since they were last reset.
    pub fn shows_use(self) -> bool {
        self.digest != 0
    }
}

/// FNV-1a, which unlike the standard library's hashers is the same in every release. It is never 0.
fn hash(parts: &[&[u8]]) -> u64 {
    let add = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    parts.iter().copied().flatten().fold(0xcbf2_9ce4_8422_2325, add).max(1)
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
pub struct ObservedGuest {
    /// What the log calls the guest.
    pub name: String,
    /// The kernel reports this, so the guest cannot forge it.
    pub process: Option<Process>,
    /// All of the guest's memory. This comes from the front end, and not from the guest.
    pub files: Vec<FileIdentity>,
    /// Where the guest has put its first ring.
    pub ring: RingPlace,
    /// Covers the rings that have been started so far. The guest can forge this.
    pub fingerprint: Fingerprint,
    /// The front end has started all the rings that it is going to.
    pub is_complete: bool,
}

impl ObservedGuest {
    pub fn guest(&self) -> Guest {
        Guest { process: self.process, ring: self.ring }
    }

    /// Whether this is the very guest that was `known`, whatever it has done to its rings.
    pub(super) fn is(&self, known: &Guest) -> bool {
        match (known.process, self.process) {
            (Some(then), Some(now)) => then.is(now) && self.files.contains(&known.ring.file),
            // Across process namespaces, the file is all that there is to go by.
            (None, None) => self.ring.file == known.ring.file,
            _ => false,
        }
    }

    /// Whether this process has taken over the `known` guest's memory, as in cloud-hypervisor's
    /// local migration. A guest chooses where its rings lie, so this is no proof.
    pub(super) fn has_memory_of(&self, known: &Guest) -> bool {
        self.ring == known.ring
    }

    /// Whether the front end has started all the rings that `remembered` could cover.
    pub(super) fn has_shown_all(&self, remembered: Fingerprint) -> bool {
        self.is_complete || self.fingerprint.rings >= remembered.rings
    }

    pub(super) fn matches(&self, remembered: Option<Fingerprint>) -> bool {
        remembered.is_some_and(|it| it.digest == self.fingerprint.digest && self.has_shown_all(it))
    }
}

/// The guests of a disk from record format 1, which knew them by device and inode numbers alone.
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
    pub fn has(&self, seen: &ObservedGuest, wipes_on_disconnect: bool) -> bool {
        let file = seen.ring.file;
        let has_the_rings = self.files.contains(&(file.device, file.inode))
            && file.born.is_none_or(|born| born <= self.born_before);
        // Only with `--wipe-on-disconnect` is the list known to be one guest's, main memory first.
        // Any other file may be shared with another guest, which could put its rings there.
        let is_main = |file: &FileIdentity| self.files.first() == Some(&(file.device, file.inode));
        let started = seen.process.and_then(|process| process.started);
        let is_old = started.is_none_or(|started| started <= self.started_before);
        has_the_rings && (!wipes_on_disconnect || (seen.files.iter().any(is_main) && is_old))
    }
}

/// The guest that depends on the disk at a socket. A *guest file* tells the next daemon of it.
///
/// A guest that wakes from a sleep in RAM resets the device, just as one that boots. If its data
/// has gone meanwhile, only this file stops it from reading zeros. Guest files lie in the runtime
/// folder, so they outlast any daemon, but no boot of the host. Every later release must read them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DependentGuest {
    pub guest: Guest,
    /// `None` unless its rings are stopped.
    pub stopped_at: Option<Fingerprint>,
}

const FILE_PREFIX: &str = "guest-";

fn guest_file(folder: &Path, socket: &Path) -> PathBuf {
    folder.join(format!("{FILE_PREFIX}{:08x}", crc32fast::hash(socket.as_os_str().as_bytes())))
}

impl DependentGuest {
    fn from_file(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    fn has_ended(&self) -> bool {
        self.guest.process.is_some_and(Process::has_ended)
    }

    /// Reads the guest file for `socket`, if its guest may still be running.
    pub fn read(socket: &Path) -> Result<Option<Self>> {
        if let Some(broker) = BrokerSession::open()? {
            return Ok(broker.ask(&BrokerCall::ReadGuestFile(socket.into()))?);
        }
        let folder = Some(folders::runtime()).filter(|it| folders::is_ours_alone(it));
        let guest = folder.and_then(|folder| Self::from_file(&guest_file(&folder, socket)));
        Ok(guest.filter(|guest| !guest.has_ended()))
    }

    /// Replaces or deletes the guest file for `socket`.
    pub fn write(socket: &Path, guest: Option<Self>) -> Result<()> {
        if let Some(broker) = BrokerSession::open()? {
            return Ok(broker
                .ask(&BrokerCall::WriteGuestFile(socket.into(), serde_json::to_value(guest)?))?);
        }
        let folder = folders::create_runtime()?;
        let Some(guest) = guest else {
            let _ = fs::remove_file(guest_file(&folder, socket));
            return Ok(());
        };
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(&serde_json::to_vec(&guest)?)?;
        Ok(file.persist(guest_file(&folder, socket)).map(drop)?)
    }

    /// Deletes the files of all guests whose processes have ended.
    pub fn delete_ended() {
        let folder = Some(folders::runtime()).filter(|it| folders::is_ours_alone(it));
        for entry in folder.into_iter().flat_map(fs::read_dir).flatten().flatten() {
            let is_guest_file = entry.file_name().as_bytes().starts_with(FILE_PREFIX.as_bytes());
            if is_guest_file && Self::from_file(&entry.path()).is_some_and(|it| it.has_ended()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
