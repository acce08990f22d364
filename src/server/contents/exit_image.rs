//! The file of `--save-on-exit`, which a disk holds for all its life.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::files::{self, NewImage, PathLock, cannot_save, is_same_file};
use super::note::Description;
use super::{check_lasts, save_to};
use crate::disk::Disk;
use crate::image::Mark;
use crate::records::{Record, RecordStore, Records};
use crate::store::Report;
use crate::sys::new_file::{folder_of, follow_links};
use crate::text::quote::shown;

/// The folder of the records that keep a claim's descriptors.
const CLAIM: &str = "claim";

/// What `status` says of the saved image that a disk has started from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct StartedFrom {
    pub path: PathBuf,
    /// In seconds since 1970.
    pub saved_at: u64,
    /// The daemon that last had the disk was killed, so later writes are missing.
    pub is_stale: bool,
}

impl std::fmt::Display for StartedFrom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let age = match now.saturating_sub(self.saved_at) {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} minutes", seconds / 60),
            seconds @ ..172_800 => format!("{} hours", seconds / 3600),
            seconds => format!("{} days", seconds / 86_400),
        };
        write!(f, "{}, saved {age} ago", shown(&self.path))?;
        if self.is_stale {
            write!(
                f,
                ". It is STALE: the last daemon ended without saving, so later writes are lost"
            )?;
        }
        Ok(())
    }
}

/// Changes whenever a file is replaced or written to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Version {
    inode: u64,
    len: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Version {
    fn from(file: Metadata) -> Self {
        Self { inode: file.ino(), len: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

/// It is kept with the locked file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ExitRecord {
    own: Vec<Version>,
    started_from: Option<StartedFrom>,
}

impl Record for ExitRecord {
    const KEY: &str = "exit-image";
}

#[derive(Default)]
struct Held {
    claim: Vec<OwnedFd>,
    lock: PathLock,
    /// The images that the disk started from or saved, and so may replace. There are two during a
    /// save. `None` until the file has been looked at.
    own: Option<Vec<Version>>,
}

/// The file that a disk is saved to when it ends. Without `--save-on-exit` it does nothing.
///
/// The name is claimed, since a disk that shared it would come back with the other's data. The file
/// is locked, since it is out of date while the disk runs. The parent holds both too, so they
/// outlast the serving process.
pub struct ExitImage {
    disk: String,
    path: Option<PathBuf>,
    started_from: Option<StartedFrom>,
    held: Mutex<Held>,
    record_store: RecordStore,
}

impl ExitImage {
    /// Takes over what an earlier process recorded, and writes no record.
    pub fn resume(
        disk: &str,
        path: Option<PathBuf>,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Self> {
        let mut held = Held::default();
        let mut kept = records.take_folder(CLAIM);
        for name in kept.names() {
            held.claim.extend(kept.take(&name)?.and_then(|((), fd)| fd));
        }
        let mut started_from = None;
        if let Some((record, file)) = records.take_record::<ExitRecord>()? {
            (held.own, started_from) = (Some(record.own), record.started_from);
            held.lock = PathLock(file.map(File::from));
        }
        Ok(Self { disk: disk.into(), path, started_from, held: Mutex::new(held), record_store })
    }

    /// For a new disk. Fails unless the file can be replaced, and is this disk's alone.
    pub(super) fn take(
        disk: &str,
        path: Option<PathBuf>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let image = Self::resume(disk, path, &mut Records::default(), record_store)?;
        if let Some(path) = &image.path {
            check_lasts(path)?;
            image.hold(&mut image.held.lock(), path).with_context(|| cannot_save(path))?;
            NewImage::create(path, false).with_context(|| cannot_save(path))?;
        }
        Ok(image)
    }

    /// The file, if it exists. This descriptor is the one that has the lock.
    pub(super) fn file(&self) -> Result<Option<File>> {
        Ok(self.held.lock().lock.0.as_ref().map(File::try_clone).transpose()?)
    }

    /// The new disk has been filled from `file`, which is this image.
    pub(super) fn note_loaded(&mut self, file: &File) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let saved_at = file.metadata()?.mtime().max(0) as u64;
        let from = StartedFrom { path: path.clone(), saved_at, is_stale: Mark::InUse.is_on(file) };
        let level = if from.is_stale { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{}: loaded from {from}", self.disk);
        self.started_from = Some(from);
        self.record(&self.held.lock())?;
        let _ = files::mark_in_use(path, true);
        Ok(())
    }

    pub fn started_from(&self) -> Option<StartedFrom> {
        self.started_from.clone()
    }

    /// Takes the claim and the lock, if the earlier process was of a release that did not, or was
    /// killed during a save.
    pub fn finish_takeover(&self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        self.hold(&mut self.held.lock(), path).with_context(|| cannot_save(path))?;
        check_lasts(path)
    }

    fn hold(&self, held: &mut Held, path: &Path) -> Result<()> {
        held.own.get_or_insert_with(|| Vec::from_iter(path.metadata().map(Version::from)));
        if held.claim.is_empty() {
            let claim = files::claim(path)?;
            self.record_store.folder(CLAIM).put("0", &(), Some(claim.as_fd()))?;
            held.claim.push(claim.into());
        }
        let locked = held.lock.renew(path);
        self.record(held)?;
        Ok(locked?)
    }

    fn record(&self, held: &Held) -> Result<()> {
        let own = held.own.clone().unwrap_or_default();
        let record = ExitRecord { own, started_from: self.started_from() };
        self.record_store.persist(&record, held.lock.0.as_ref().map(File::as_fd))
    }

    /// Whether `path` names this file, which need not exist.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        let place = |path: &Path| {
            let file = follow_links(path).ok()?;
            Some((folder_of(&file).metadata().ok()?, file.file_name()?.to_owned()))
        };
        let places = self.path.as_deref().and_then(place).zip(place(path));
        places.is_some_and(|(ours, theirs)| is_same_file(&ours.0, &theirs.0) && ours.1 == theirs.1)
    }

    /// Saves a disk that is ending. After an error the disk and the file are as they were, and it
    /// may be called again.
    pub fn save(&self, disk: &Disk) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let name = &self.disk;
        if disk.claims().is_incomplete {
            log::warn!(
                "{name}: holds only part of a mirror's copy, so {} stays as it was",
                shown(path)
            );
            return Ok(());
        }
        self.replace(disk, Occasion::Exit, &|_, _| true)?;
        log::info!("{name}: saved to {}", shown(path));
        Ok(())
    }

    pub(super) fn replace(
        &self,
        disk: &Disk,
        occasion: Occasion,
        report: Report<'_>,
    ) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        check_lasts(path)?;
        let failed = || cannot_save(path);
        let held = &mut *self.held.lock();
        self.make_ready(held, path, occasion).with_context(failed)?;
        let image = NewImage::create(path, occasion == Occasion::Exit).with_context(failed)?;
        let guest = save_to(disk, image.file(), path, report)?;
        let commit = || {
            let block_size = Some(disk.settings.block_size.into());
            let description = Description::of(image.file(), guest, block_size)?;
            // A file server sets the time of a write when the data arrives.
            image.file().sync_all()?;
            self.make_ready(held, path, occasion)?;
            let present = path.metadata().ok().map(Version::from);
            let own = held.own.get_or_insert_default();
            own.retain(|&version| Some(version) == present);
            own.push(image.file().metadata()?.into());
            // The disk must be saved even if the parent has gone, so no record is insisted on.
            let _ = self.record(held);
            image.commit(description)
        };
        commit().with_context(failed)?;
        let _ = self.hold(held, path);
        let _ = files::mark_in_use(path, true);
        Ok(())
    }

    /// Fails unless the file that is at `path` now may be replaced.
    fn make_ready(&self, held: &mut Held, path: &Path, occasion: Occasion) -> Result<()> {
        ensure!(
            occasion == Occasion::Command || !held.has_stranger_at(path),
            "the file was written or replaced while the disk ran, so it is not the image that \
             '{}' started from: move it away, or replace it with `save`",
            self.disk
        );
        let locked = held.lock.renew(path);
        // This makes the parent close a file that the user has deleted to make room.
        let _ = self.record(held);
        Ok(locked?)
    }

    /// Lets go of this process's share of the claim and the lock. The parent's goes with the disk's
    /// records.
    pub fn release(&self) {
        let held = std::mem::take(&mut *self.held.lock());
        if let Some(path) = self.path.as_ref().filter(|_| held.lock.0.is_some()) {
            let _ = files::mark_in_use(path, false);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Exit,
    /// The user has named the file in a `save`, and so wants it replaced whatever it holds.
    Command,
}

impl Held {
    fn has_stranger_at(&self, path: &Path) -> bool {
        let present = path.metadata().ok().filter(|file| file.is_file() && file.len() > 0);
        present.is_some_and(|file| !self.own.as_deref().unwrap_or_default().contains(&file.into()))
    }
}
