//! A disk's contents at both ends of its life: the image that it starts from, and the one that it
//! is saved to.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json, to_value};

use super::guest_note::GuestNote;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::{Disk, ImageGuest};
use crate::ledger::{Ledger, Records};
use crate::quote::shown;
use crate::size::Size;
use crate::sys::claim::claim;
use crate::sys::new_file::NewFile;
use crate::transfer::Pool;
use crate::volume::{Image, NewImage, Report, Volume};

/// The folder of the records that keep a claim's descriptors.
const CLAIM: &str = "claim";

static LOADS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// Makes every load fail from now on, or no longer. A slow pipe must not hold up a shutdown.
pub fn cancel_loads(are_cancelled: bool) {
    LOADS_CANCELLED.store(are_cancelled, Relaxed);
}

/// The file that a disk is saved to when it ends. Without `--save-on-exit` it does nothing.
///
/// The file is claimed, since a disk that shared it would come back with the other's data. The
/// parent holds the claim too, so it outlasts the serving process.
pub struct ExitImage {
    disk: String,
    path: Option<PathBuf>,
    claim: Mutex<Vec<OwnedFd>>,
    ledger: Ledger,
}

impl ExitImage {
    /// Takes over what an earlier process recorded, and writes no record.
    pub fn resume(
        disk: &str,
        path: Option<PathBuf>,
        records: &mut Records,
        ledger: Ledger,
    ) -> Result<Self> {
        let mut kept = records.take_folder(CLAIM);
        let mut claim = Vec::new();
        for name in kept.names() {
            claim.extend(kept.take(&name)?.and_then(|((), fd)| fd));
        }
        Ok(Self { disk: disk.into(), path, claim: Mutex::new(claim), ledger: ledger.folder(CLAIM) })
    }

    /// Claims the file, if the earlier process was of a release that did not.
    pub fn finish_takeover(&self) -> Result<()> {
        if self.claim.lock().is_empty() { self.claim() } else { Ok(()) }
    }

    /// Fails unless the file can be written, and is this disk's alone.
    fn claim(&self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let cannot = || format!("cannot save to {}", shown(path));
        NewFile::create(path).with_context(cannot)?;
        let fds = match claim(path) {
            Ok(Some(fds)) => fds,
            Ok(None) => {
                bail!("{}: another disk is saved to that file already, so choose another", cannot())
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOLCK | libc::EOPNOTSUPP)) => {
                log::warn!("{} cannot be locked, so see that no other disk uses it", shown(path));
                return Ok(());
            }
            Err(error) => return Err(error).with_context(cannot),
        };
        for (number, fd) in fds.iter().enumerate() {
            self.ledger.put(&number.to_string(), &(), Some(fd.as_fd()))?;
        }
        *self.claim.lock() = fds;
        Ok(())
    }

    pub fn save(&self, disk: &Disk) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        if disk.claims().is_incomplete {
            let name = &self.disk;
            log::warn!(
                "{name}: holds only part of a mirror's copy, so {} stays as it was",
                shown(path)
            );
            return Ok(());
        }
        save(disk, path, &|_, _| true)?;
        log::info!("{}: saved to {}", self.disk, shown(path));
        Ok(())
    }

    /// Lets go of this process's share of the claim. The parent's goes with the disk's records.
    pub fn release(&self) {
        self.claim.lock().clear();
    }
}

/// Replaces the file at `path` with an image of the disk, and notes beside it whose data that is.
fn save(disk: &Disk, path: &Path, report: Report<'_>) -> Result<()> {
    let image = NewImage::create(path)?;
    let guest = save_to(disk, image.file(), path, report)?;
    GuestNote::commit_with(image, path, guest)
}

/// Fills the new `file` that is meant for `path`. Returns the guest that may carry on with it.
fn save_to(
    disk: &Disk,
    file: &File,
    path: &Path,
    report: Report<'_>,
) -> Result<Option<ImageGuest>> {
    let began = disk.presence();
    disk.volume.save_to(file, report).with_context(|| format!("cannot save to {}", shown(path)))?;
    Ok(disk.guest_of_image(began))
}

/// The image that a new disk starts from. A disk that is saved on exit starts from that file, or
/// the next exit would replace what was saved with a blank disk.
fn first_image(config: &DiskConfig) -> Option<&Path> {
    let path = config.load.as_ref().or(config.save_on_exit.as_ref())?;
    let holds_nothing = match path.metadata() {
        Ok(file) => file.len() == 0,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    if holds_nothing && Some(path) == config.save_on_exit.as_ref() {
        log::info!("{}: its image does not exist yet, so it starts blank", config.name());
        return None;
    }
    Some(path)
}

/// A guest may write anything to its disk, such as another format's signature. So only an image
/// of unknown origin is judged by its bytes.
fn is_known_raw(image: &Image, path: &Path, config: &DiskConfig) -> bool {
    let saved_here = config.save_on_exit.as_deref() == Some(path) && image.resembles_a_saved_one();
    // A container is not exactly as long as the disk in it.
    let fills_the_disk = config.size.is_some_and(|size| image.len() == Some(size.0));
    config.assume_raw || image.is_marked() || saved_here || fills_the_disk
}

fn loads_are_cancelled() -> bool {
    LOADS_CANCELLED.load(Relaxed)
}

/// An image's file, and the note that lies beside it.
pub struct OpenedImage {
    pub file: File,
    pub note: Option<GuestNote>,
}

fn open_image(
    path: &Path,
    opened: Option<OpenedImage>,
    config: &DiskConfig,
) -> Result<(Image, Origin)> {
    let OpenedImage { file, note } = match opened {
        Some(opened) => opened,
        None => OpenedImage { file: Image::open_file(path)?, note: GuestNote::beside(path) },
    };
    // From here on the image notices if it is changed, so the checksum is of what is loaded.
    let image = Image::new(file.try_clone()?, loads_are_cancelled)?;
    if !is_known_raw(&image, path, config) {
        image.check_raw(&shown(path))?;
    }
    ensure!(
        image.len().is_some() || config.size.is_some() || config.is_sized_by_shares(),
        "it is a pipe, which does not tell its length: add --size"
    );
    let Some(note) = note else { return Ok((image, Origin::Image(None))) };
    let guest = note.guest_of(&file, loads_are_cancelled)?;
    if guest.is_none() {
        log::warn!(
            "{}: {} is not the image that the note beside it was written for, so no running guest \
             can carry on with it",
            config.name(),
            shown(path)
        );
    }
    Ok((image, Origin::Image(guest)))
}

/// Where a new disk's contents have come from.
#[must_use]
pub enum Origin {
    Blank,
    Image(Option<ImageGuest>),
}

impl Origin {
    /// Call this before any front end can connect.
    pub fn tell(self, disk: &Disk) -> Result<()> {
        match self {
            Self::Blank => Ok(()),
            Self::Image(guest) => disk.note_image(guest),
        }
    }
}

/// What a new disk needs besides its settings.
#[derive(Default)]
pub struct Start {
    /// The file of `--load`, if the client has opened it.
    pub image: Option<OpenedImage>,
    /// Where the daemon's disks are parked, if they are. The new one joins them.
    pub parked_on: Option<Spec>,
}

fn load(volume: &Volume, image: Image, path: &Path, config: &DiskConfig) -> Result<()> {
    // A disk that was resized since its settings were written must still start.
    if config.save_on_exit.as_deref() == Some(path)
        && let Some(len) = image.len().filter(|&len| len > volume.size())
    {
        volume.resize(len.next_multiple_of(config.block_size()))?;
        log::warn!("{}: it starts with the {} that it was saved with", config.name(), Size(len));
    }
    volume.load(image)?;
    log::info!("{}: loaded from {}", config.name(), shown(path));
    Ok(())
}

/// Makes the volume that the settings ask for, and fills it from its image.
pub fn start(
    config: &DiskConfig,
    pool: &Arc<Pool>,
    ledger: Ledger,
    start: Start,
) -> Result<(Volume, ExitImage, Origin)> {
    let path = config.save_on_exit.clone();
    let exit_image =
        ExitImage::resume(&config.name(), path, &mut Records::default(), ledger.clone())?;
    exit_image.claim()?;
    let create = |len| Volume::create(&config.blueprint(len, start.parked_on), pool, ledger);
    let path = match start.image {
        Some(_) => Some(config.load.as_deref().unwrap_or(Path::new("the image"))),
        None => first_image(config),
    };
    let Some(path) = path else { return Ok((create(None)?, exit_image, Origin::Blank)) };
    let cannot = || format!("cannot load {}", shown(path));
    let (image, origin) = open_image(path, start.image, config).with_context(cannot)?;
    let volume = create(image.len())?;
    load(&volume, image, path, config).inspect_err(|_| volume.release()).with_context(cannot)?;
    Ok((volume, exit_image, origin))
}

/// With an `attached` file, it is the client that puts the image at `path` afterwards, with a note
/// of the guest that the result names.
pub fn save_for_client(
    disk: &Disk,
    path: &Path,
    attached: Option<File>,
    report: Report<'_>,
) -> Result<Value> {
    disk.make_whole()?;
    let mut result = json!({ "bytes": disk.volume.size() });
    if let Some(file) = attached {
        if let Some(guest) = save_to(disk, &file, path, report)? {
            result["guest"] = to_value(guest)?;
        }
    } else {
        save(disk, path, report)?;
    }
    log::info!("{}: saved to {}", disk.name(), shown(path));
    Ok(result)
}
