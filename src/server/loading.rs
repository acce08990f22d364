//! Filling a new disk from an image: that of `--load`, or else that of `--save-on-exit`.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::saving::{self, ExitImage};
use crate::api::GuestNote;
use crate::config::DiskConfig;
use crate::disk::ImageGuest;
use crate::image;
use crate::image::{Image, Mark};
use crate::store::Store;
use crate::sys::file::{self, Lock};
use crate::text::quote::shown;
use crate::text::size::Size;

static LOADS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// While this is set every load fails, so that a slow pipe cannot hold up a shutdown.
pub fn cancel_loads(are_cancelled: bool) {
    LOADS_CANCELLED.store(are_cancelled, Relaxed);
}

/// An image's file, and the note that lies beside it.
pub struct OpenedImage {
    pub file: File,
    pub note: Option<GuestNote>,
}

/// Where a new disk's contents have come from.
pub enum Contents {
    Blank,
    Image(Option<ImageGuest>),
}

/// Has `create` make the store for an image of some length, and fills the store from that image.
pub fn load(
    config: &DiskConfig,
    attached: Option<OpenedImage>,
    exit_image: &mut Option<ExitImage>,
    create: impl FnOnce(Option<u64>) -> Result<Store>,
) -> Result<(Store, Contents)> {
    let name = config.name();
    let Some(source) = Source::find(config, attached, exit_image.as_ref())? else {
        if exit_image.is_some() {
            log::info!("{name}: its image does not exist yet, so it starts blank");
        }
        return Ok((create(None)?, Contents::Blank));
    };
    let failed = || cannot_load(source.path);
    let (image, guest) = source.examine(config).with_context(failed)?;
    let store = create(image.len())?;
    let fill = || {
        let Some(exit_image) = exit_image.as_mut().filter(|_| source.is_own) else {
            image::load(&store, image)?;
            log::info!("{name}: loaded from {}", shown(source.path));
            return Ok(());
        };
        // A disk that was resized since its settings were written must still start.
        if let Some(len) = image.len().filter(|&len| len > store.size()) {
            store.resize(len.next_multiple_of(config.block_size()))?;
            log::warn!("{name}: it starts with the {} that it was saved with", Size(len));
        }
        image::load(&store, image)?;
        exit_image.note_loaded(&source.opened.file)
    };
    fill().inspect_err(|_| store.release()).with_context(failed)?;
    Ok((store, Contents::Image(guest)))
}

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", shown(path))
}

/// The image that a new disk starts from.
struct Source<'a> {
    path: &'a Path,
    opened: OpenedImage,
    /// It is the file of `--save-on-exit`.
    is_own: bool,
}

impl<'a> Source<'a> {
    /// A disk that is saved on exit starts from that file, or the next exit would replace what was
    /// saved with something else.
    fn find(
        config: &'a DiskConfig,
        attached: Option<OpenedImage>,
        exit_image: Option<&ExitImage>,
    ) -> Result<Option<Self>> {
        let own_file = exit_image.map(ExitImage::file).transpose()?.flatten();
        let own = match config.save_on_exit.as_deref().zip(own_file) {
            Some((path, file)) => Self::own(path, file).with_context(|| cannot_load(path))?,
            None => None,
        };
        let is_exit_image = |path| exit_image.is_some_and(|image| image.is_at(path));
        let path = match config.load.as_deref() {
            Some(path) if attached.is_some() || !is_exit_image(path) => path,
            None if attached.is_some() => Path::new("the image"),
            _ => return Ok(own),
        };
        let open = || {
            anyhow::Ok(OpenedImage {
                file: saving::open_image(path)?,
                note: GuestNote::beside(path)?,
            })
        };
        let opened = attached.map_or_else(open, Ok).with_context(|| cannot_load(path))?;
        let Some(own) = own else { return Ok(Some(Self { path, opened, is_own: false })) };
        ensure!(
            saving::is_same_file(&opened.file.metadata()?, &own.opened.file.metadata()?),
            "{0} holds an image, which --save-on-exit would overwrite with a disk that starts from \
             {1}. Leave --load out to start from {0}, or move that file away",
            shown(own.path),
            shown(path)
        );
        Ok(Some(own))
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

    /// Fails unless the image is whole, at rest and fit for the disk. Also returns its guest.
    fn examine(&self, config: &DiskConfig) -> Result<(Image, Option<ImageGuest>)> {
        let OpenedImage { file, note } = &self.opened;
        let file_type = file.metadata()?.file_type();
        if file_type.is_file() || file_type.is_block_device() {
            file::lock(file, Lock::Shared)?;
        }
        if let Some(note) = note {
            note.check_length(file, self.path)?;
        }
        // From here on the image notices if it is changed, so the checksum is of what is loaded.
        let is_cancelled = || LOADS_CANCELLED.load(Relaxed);
        let image = Image::new(file.try_clone()?, is_cancelled)?;
        let described = match note {
            Some(note) => note.describe(file, is_cancelled)?,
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
        Ok((image, described.map(|it| it.guest).or_else(|| self.guest_in_doubt(config))))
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
        let is_private = note.iter().any(GuestNote::is_private) || Mark::Private.is_on(file);
        if is_private {
            log::warn!(
                "{name}: {path} was saved from a private disk, so a guest that boots finds the disk \
                 blank. To serve it to any guest, load a copy that is made with `cp`"
            );
        }
        is_private.then(|| ImageGuest { is_private, ..ImageGuest::default() })
    }
}
