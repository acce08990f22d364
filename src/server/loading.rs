//! A new disk's store and its first contents: a copy of the image of `--load` or `--save-on-exit`,
//! or the file of `--base` or `--backing`.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};

use super::host_files;
use super::opening::OpenedImage;
use super::saving::ExitImage;
use crate::api::GuestNote;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::ImageGuest;
use crate::image::chain::{self, Layer};
use crate::image::{Attribute, Image, Qcow2};
use crate::records::RecordStore;
use crate::store::Store;
use crate::sys::file::{self, Lock};
use crate::text::quote::shown;
use crate::text::size::Size;
use crate::transfer::Pool;
use crate::{image, upgrade};

/// The extensions of files that are not raw.
const CONTAINERS: [&str; 7] = ["qcow2", "qcow", "qed", "vmdk", "vdi", "vhd", "vhdx"];

static LOADS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// While this is set every load fails, so that a slow pipe cannot hold up a shutdown.
pub fn cancel_loads(are_cancelled: bool) {
    LOADS_CANCELLED.store(are_cancelled, Relaxed);
}

/// Where a new disk's contents have come from.
pub enum Origin {
    Blank,
    Image(Option<ImageGuest>),
}

pub struct NewStore {
    pub store: Store,
    pub origin: Origin,
    pub block_size: u64,
}

/// An image that has been found fit for its disk.
struct Examined {
    image: Image,
    layers: Vec<Layer>,
    guest: Option<ImageGuest>,
    block_size: u64,
}

pub fn create_store(
    config: &DiskConfig,
    attached: Option<OpenedImage>,
    parked_on: Option<Spec>,
    exit_image: &mut Option<ExitImage>,
    pool: &Arc<Pool>,
    record_store: &RecordStore,
) -> Result<NewStore> {
    let name = config.name();
    let create = |image_len, block_size, file| {
        let config = DiskConfig { block_size: Some(Size(block_size)), ..config.clone() };
        let config = config.store_config(image_len, parked_on.clone());
        let store = Store::create(&config, file, pool, record_store.clone())?;
        Ok(NewStore { store, origin: Origin::Blank, block_size })
    };
    let Some(mut initial) = InitialImage::find(config, attached, exit_image.as_ref())? else {
        if exit_image.is_some() {
            log::info!("{name}: its image does not exist yet, so it starts blank");
        }
        return create(None, config.block_size(), None);
    };
    let path = initial.path;
    let failed = || cannot_load(path);
    let Examined { image, layers, guest, block_size } =
        initial.examine(config).with_context(failed)?;
    if config.is_cached() {
        check_fits(config, &image, guest, block_size).with_context(failed)?;
        let file = host_files::host_file(&layers, config.backing.is_some()).with_context(failed)?;
        host_files::persist(&layers, record_store)?;
        return create(image.len(), block_size, Some(file));
    }

    let NewStore { store, .. } = create(image.len(), block_size, None)?;
    let fill = || {
        let Some(exit_image) = exit_image.as_mut().filter(|_| initial.is_own) else {
            image::load(&store, image)?;
            log::info!("{name}: loaded from {}", shown(path));
            return Ok(());
        };
        // A disk that was resized since its settings were written must still start.
        if let Some(len) = image.len().filter(|&len| len > store.size()) {
            store.resize(len.next_multiple_of(block_size))?;
            log::warn!("{name}: it starts with the {} that it was saved with", Size(len));
        }
        image::load(&store, image)?;
        exit_image.note_loaded(&initial.opened.file)
    };
    fill().inspect_err(|_| store.release()).with_context(failed)?;
    Ok(NewStore { store, origin: Origin::Image(guest), block_size })
}

/// Checks an image that is to be served in place, as a base or a backing file.
fn check_fits(
    config: &DiskConfig,
    image: &Image,
    guest: Option<ImageGuest>,
    block_size: u64,
) -> Result<()> {
    let len = image.len().context("it is neither a file nor a block device")?;
    ensure!(
        !guest.is_some_and(|guest| guest.is_private),
        "it was saved from a private disk. To serve it to any guest, use a copy that is made with `cp`"
    );
    let wanted = config.store_config(Some(len), None).total_size();
    if config.base.is_some() {
        let size = wanted?;
        ensure!(len <= size, "it has {len} bytes, and the disk only {size} ({})", Size(size));
        return Ok(());
    }
    ensure!(
        len.is_multiple_of(block_size),
        "its {len} bytes are not whole blocks of {block_size}: pad it with `truncate -s %{block_size}`"
    );
    ensure!(
        wanted? == len,
        "it has {} ({len} bytes), which is the disk's size: leave --size out",
        Size(len)
    );
    Ok(())
}

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", shown(path))
}

/// The image that a new disk starts from.
struct InitialImage<'a> {
    path: &'a Path,
    opened: OpenedImage,
    /// It is the file of `--save-on-exit`.
    is_own: bool,
}

impl<'a> InitialImage<'a> {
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
        let path = match config.image() {
            Some(path) if attached.is_some() || !is_exit_image(path) => path,
            None if attached.is_some() => Path::new("the image"),
            _ => return Ok(own),
        };
        let opened = attached.map_or_else(|| OpenedImage::open(path, config), Ok);
        let opened = opened.with_context(|| cannot_load(path))?;
        let Some(own) = own else { return Ok(Some(Self { path, opened, is_own: false })) };
        ensure!(
            file::is_same_file(&opened.file.metadata()?, &own.opened.file.metadata()?),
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
        let opened = OpenedImage { file, note, backing_files: Vec::new() };
        Ok(holds_data.then_some(Self { path, opened, is_own: true }))
    }

    /// A guest may write anything to its disk, such as another format's signature. So only an image
    /// of unknown origin is judged by its bytes.
    fn is_known_raw(&self, image: &Image, config: &DiskConfig) -> bool {
        let saved_here = self.is_own && image.resembles_a_saved_one();
        // A container is not exactly as long as the disk in it.
        let fills_the_disk = config.size().is_some_and(|size| image.len() == Some(size.0));
        config.assume_raw
            || image.has_raw_attribute()
            || saved_here
            || (fills_the_disk && config.base.is_none())
    }

    /// Fails unless the image is whole, at rest and fit for the disk.
    fn examine(&mut self, config: &DiskConfig) -> Result<Examined> {
        // A qcow2 file is refused for --save-on-exit, which would replace it with a raw image.
        let is_qcow2 = !self.is_own && self.opened.is_qcow2(config);
        let mut backing_files = std::mem::take(&mut self.opened.backing_files).into_iter();
        let OpenedImage { file, note, .. } = &self.opened;
        let next_file = |_: &Path| backing_files.next().context("it is not attached");
        let layers = match is_qcow2 {
            true => chain::follow(file.try_clone()?, next_file)?,
            false => vec![Layer { file: file.try_clone()?, is_qcow2 }],
        };
        let file_type = file.metadata()?.file_type();
        if file_type.is_file() || file_type.is_block_device() {
            let is_written = config.writes_backing_file();
            let lock = if is_written { Lock::Writer } else { Lock::Shared };
            layers.iter().try_for_each(|layer| file::lock(&layer.file, lock))?;
        }
        // From here on the image notices if it is changed, so the checksum is of what is loaded.
        let is_cancelled = || LOADS_CANCELLED.load(Relaxed);
        let mut image = if is_qcow2 {
            let qcow2 = Qcow2::new(&layers)?;
            qcow2.check(is_cancelled)?;
            Image::of_qcow2(file.try_clone()?, qcow2.into(), is_cancelled)?
        } else {
            note.iter().try_for_each(|note| note.check_length(file, self.path))?;
            Image::new(file.try_clone()?, is_cancelled)?
        };
        let described = match note {
            // Only a copy can serve the guest that was saved, so only a copy needs the checksum.
            Some(note) if config.is_cached() => image.len().and_then(|len| note.of_length(len)),
            Some(note) => note.describe(file, is_cancelled)?,
            None => None,
        };
        if !is_qcow2 && described.is_none() && !self.is_known_raw(&image, config) {
            self.check_raw(&image, config)?;
        }
        let has_size = image.len().is_some() || config.size().is_some();
        ensure!(
            has_size || config.is_sized_by_shares() || config.load.is_none(),
            "it is a pipe, which does not tell its length: add --size"
        );
        let saved_with = described.and_then(|it| it.block_size);
        let block_size = self.block_size(&mut image, saved_with, config)?;
        let format = if is_qcow2 { "qcow2" } else { "raw" };
        log::debug!("{} is {format}, with blocks of {block_size} bytes", shown(self.path));
        let guest = described.map(|it| it.guest).or_else(|| self.guest_in_doubt(config));
        Ok(Examined { image, layers, guest, block_size })
    }

    /// A backing file is raw whatever is in it, so only its name can show that it is a mistake.
    fn check_raw(&self, image: &Image, config: &DiskConfig) -> Result<()> {
        let Err(why) = image.check_raw(&shown(self.path)) else { return Ok(()) };
        let extension = self.path.extension().unwrap_or_default().to_ascii_lowercase();
        if config.backing.is_none() || CONTAINERS.iter().any(|it| extension == *it) {
            return Err(why);
        }
        log::warn!("{}: its backing file is served as raw bytes, although {why}", config.name());
        Ok(())
    }

    /// An image keeps the block size that it was `saved_with`, unless the settings give one.
    fn block_size(
        &self,
        image: &mut Image,
        saved_with: Option<u64>,
        config: &DiskConfig,
    ) -> Result<u64> {
        let given = config.block_size.map(|size| size.0).or(saved_with);

        let was_saved = self.is_own || image.has_raw_attribute() || self.opened.note.is_some();
        let size = config.size().map(|size| size.0);
        let may_be_large = upgrade::may_have_had_large_blocks(config, size.or(image.len()));
        let preferred = given.unwrap_or(if may_be_large && was_saved { 4096 } else { 512 });
        // A guest can write the table of a backing file, and must not keep its disk from starting.
        if config.assume_raw || config.backing.is_some() || saved_with == Some(preferred) {
            return Ok(preferred);
        }
        match image.partition_table(preferred, saved_with, size) {
            Some((_, needed)) if given.is_none() && may_be_large => Ok(needed),
            Some((table, needed)) if needed != preferred => bail!(
                "its {table} is for blocks of {needed} bytes and the disk has blocks of {preferred}, so a \
                 guest would not find its partitions: use --block-size {needed}, or add \
                 --assume-raw to load it anyway"
            ),
            _ => Ok(preferred),
        }
    }

    /// For an image that no note describes. It stays private if anything says that it was.
    fn guest_in_doubt(&self, config: &DiskConfig) -> Option<ImageGuest> {
        let OpenedImage { file, note, .. } = &self.opened;
        let (name, path) = (config.name(), shown(self.path));
        if note.is_some() && !config.is_cached() {
            log::warn!(
                "{name}: {path} is not the image that the note beside it was written for, so no \
                 running guest can carry on with it"
            );
        }
        let is_private = note.iter().any(GuestNote::is_private) || Attribute::Private.is_on(file);
        if is_private {
            log::warn!(
                "{name}: {path} was saved from a private disk, so a guest that boots finds the disk \
                 blank. To serve it to any guest, load a copy that is made with `cp`"
            );
        }
        is_private.then(|| ImageGuest { is_private, ..ImageGuest::default() })
    }
}
