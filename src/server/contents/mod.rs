//! A disk's contents at both ends of its life: the image that it starts from, and the one that it
//! is saved to.

mod exit_image;
pub mod files;
mod note;

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};

use self::exit_image::Occasion;
use self::files::{Replacement, cannot_save, is_same_file};
use self::note::no_guest;
use super::served::ServedDisk;
use crate::api::Saved;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::{Disk, ImageGuest};
use crate::image::{Image, Mark};
use crate::records::RecordStore;
use crate::store::{Report, Store};
use crate::sys::claim::{self, Lock};
use crate::sys::new_file::{folder_of, follow_links};
use crate::sys::private_tmp;
use crate::text::quote::shown;
use crate::text::size::Size;
use crate::transfer::Pool;

pub use self::exit_image::{ExitImage, StartedFrom};
pub use self::note::GuestNote;

static LOADS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// Makes every load fail from now on, or no longer. A slow pipe must not hold up a process that is leaving.
pub fn cancel_loads(are_cancelled: bool) {
    LOADS_CANCELLED.store(are_cancelled, Relaxed);
}

fn loads_are_cancelled() -> bool {
    LOADS_CANCELLED.load(Relaxed)
}

/// Fails if an image at `path` would end with the daemon.
fn check_lasts(path: &Path) -> Result<()> {
    ensure!(
        !follow_links(path).is_ok_and(|file| private_tmp::contains(folder_of(&file))),
        "{}: the service has a /tmp and a /var/tmp of its own, which systemd deletes when it \
         stops. Choose a file in its state folder, such as /var/lib/vhost-user-vram",
        cannot_save(path)
    );
    Ok(())
}

/// Fills the new `file` that is meant for `path`. Returns the guest that may carry on with it.
fn save_to(
    disk: &Disk,
    file: &File,
    path: &Path,
    report: Report<'_>,
) -> Result<Option<ImageGuest>> {
    let began = disk.presence();
    disk.store.save_to(file, report).with_context(|| cannot_save(path))?;
    Ok(disk.guest_of_image(began))
}

/// An image's file, and the note that lies beside it.
pub struct OpenedImage {
    pub file: File,
    pub note: Option<GuestNote>,
}

/// The image that a new disk starts from.
struct Source<'a> {
    path: &'a Path,
    opened: OpenedImage,
    /// It is the file of `--save-on-exit`.
    is_own: bool,
}

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", shown(path))
}

impl<'a> Source<'a> {
    /// A disk that is saved on exit starts from that file, or the next exit would replace what was
    /// saved with something else.
    fn find(
        config: &'a DiskConfig,
        attached: Option<OpenedImage>,
        exit_image: &ExitImage,
    ) -> Result<Option<Self>> {
        let own = match config.save_on_exit.as_deref().zip(exit_image.file()?) {
            Some((path, file)) => Self::own(path, file).with_context(|| cannot_load(path))?,
            None => None,
        };
        let path = match config.load.as_deref() {
            Some(path) if attached.is_some() || !exit_image.is_at(path) => path,
            None if attached.is_some() => Path::new("the image"),
            _ => return Ok(own),
        };
        let open = || Ok(OpenedImage { file: files::open(path)?, note: GuestNote::beside(path)? });
        let opened: Result<_> = attached.map_or_else(open, Ok);
        let opened = opened.with_context(|| cannot_load(path))?;
        let Some(own) = own else { return Ok(Some(Self { path, opened, is_own: false })) };
        if is_same_file(&opened.file.metadata()?, &own.opened.file.metadata()?) {
            return Ok(Some(own));
        }
        bail!(
            "{0} holds an image, which --save-on-exit would overwrite with a disk that starts from \
             {1}. Leave --load out to start from {0}, or move that file away",
            shown(own.path),
            shown(path)
        )
    }

    /// `None` for an empty file that was made ready for the first save.
    fn own(path: &'a Path, file: File) -> Result<Option<Self>> {
        let note = GuestNote::beside(path)?;
        if let Some(note) = &note {
            note.check_length(&file, path)?;
        }
        let holds_data = file.metadata()?.len() > 0;
        Ok(holds_data.then_some(Self { path, opened: OpenedImage { file, note }, is_own: true }))
    }

    /// A guest may write anything to its disk, such as another format's signature. So only an image
    /// of unknown origin is judged by its bytes.
    fn is_known_raw(&self, image: &Image, config: &DiskConfig) -> bool {
        let saved_here = self.is_own && image.resembles_a_saved_one();
        // A container is not exactly as long as the disk in it.
        let fills_the_disk = config.size.is_some_and(|size| image.len() == Some(size.0));
        config.assume_raw || image.is_marked() || saved_here || fills_the_disk
    }

    /// Fails unless the image is whole, at rest and fit for the disk.
    fn examine(&self, config: &DiskConfig) -> Result<(Image, Origin)> {
        let OpenedImage { file, note } = &self.opened;
        let file_type = file.metadata()?.file_type();
        if file_type.is_file() || file_type.is_block_device() {
            claim::lock(file, Lock::Shared)?;
        }
        if let Some(note) = note {
            note.check_length(file, self.path)?;
        }
        // From here on the image notices if it is changed, so the checksum is of what is loaded.
        let image = Image::new(file.try_clone()?, loads_are_cancelled)?;
        let described = match note {
            Some(note) => note.describe(file, loads_are_cancelled)?,
            None => None,
        };
        if described.is_none() && !self.is_known_raw(&image, config) {
            image.check_raw(&shown(self.path))?;
        }
        ensure!(
            image.len().is_some() || config.size.is_some() || config.is_sized_by_shares(),
            "it is a pipe, which does not tell its length: add --size"
        );
        if !config.assume_raw {
            let saved_with = described.and_then(|it| it.block_size);
            image.check_partitions(config.block_size(), saved_with, config.size.map(|it| it.0))?;
        }
        let guest = described.map(|it| it.guest).or_else(|| self.guest_in_doubt(config));
        Ok((image, Origin::Image(guest)))
    }

    /// For an image that no note describes. It stays private if anything says that it was.
    fn guest_in_doubt(&self, config: &DiskConfig) -> Option<ImageGuest> {
        let OpenedImage { file, note } = &self.opened;
        let (name, path) = (config.name(), shown(self.path));
        if note.is_some() {
            log::warn!(
                "{name}: {path} is not the image that the note beside it was written for, so no \
                 running guest can carry on with it"
            );
        }
        let is_private =
            note.as_ref().is_some_and(GuestNote::is_private) || Mark::Private.is_on(file);
        if is_private {
            log::warn!(
                "{name}: {path} was saved from a private disk, so a guest that boots finds the disk \
                 blank. To serve it to any guest, load a copy that is made with `cp`"
            );
        }
        is_private.then(|| no_guest(true))
    }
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

/// Makes the volume that the settings ask for, and fills it from its image.
pub fn start(
    config: &DiskConfig,
    pool: &Arc<Pool>,
    record_store: RecordStore,
    start: Start,
) -> Result<(Store, ExitImage, Origin)> {
    let name = config.name();
    let mut exit_image = ExitImage::take(&name, config.save_on_exit.clone(), record_store.clone())?;
    let create = |len| Store::create(&config.blueprint(len, start.parked_on), pool, record_store);
    let Some(source) = Source::find(config, start.image, &exit_image)? else {
        if config.save_on_exit.is_some() {
            log::info!("{name}: its image does not exist yet, so it starts blank");
        }
        return Ok((create(None)?, exit_image, Origin::Blank));
    };
    let failed = || cannot_load(source.path);
    let (image, origin) = source.examine(config).with_context(failed)?;
    let store = create(image.len())?;
    let load = || -> Result<()> {
        if !source.is_own {
            store.load(image)?;
            log::info!("{name}: loaded from {}", shown(source.path));
            return Ok(());
        }
        // A disk that was resized since its settings were written must still start.
        if let Some(len) = image.len().filter(|&len| len > store.size()) {
            store.resize(len.next_multiple_of(config.block_size()))?;
            log::warn!("{name}: it starts with the {} that it was saved with", Size(len));
        }
        store.load(image)?;
        exit_image.note_loaded(&source.opened.file)
    };
    load().inspect_err(|_| store.release()).with_context(failed)?;
    Ok((store, exit_image, origin))
}

/// With an `attached` file, it is the client that puts the image at `path` afterwards, with a note
/// of what the result says.
pub fn save_for_client(
    served: &ServedDisk,
    path: &Path,
    attached: Option<File>,
    report: Report<'_>,
) -> Result<Saved> {
    let disk = &served.disk;
    disk.make_whole()?;
    let (bytes, block_size) = (disk.store.size(), Some(disk.settings.block_size.into()));
    let mut guest = None;
    if let Some(file) = attached {
        guest = save_to(disk, &file, path, report)?;
    } else if served.exit_image.is_at(path) {
        served.exit_image.replace(disk, Occasion::Command, report)?;
    } else {
        check_lasts(path)?;
        let replacement = Replacement::begin(path)?;
        guest = save_to(disk, replacement.file(), path, report)?;
        replacement.commit(guest, block_size)?;
    }
    log::info!("{}: saved to {}", disk.name(), shown(path));
    Ok(Saved { bytes, block_size, guest })
}
