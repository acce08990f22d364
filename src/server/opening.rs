//! Opening the image of `--load`, `--base` or `--backing`, and telling its format.
//!
//! A client opens the files itself and attaches them, so that the daemon needs no access of its
//! own. Otherwise the serving process does so, through the file broker if it is confined.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};

use super::saving;
use crate::api::GuestNote;
use crate::config::DiskConfig;
use crate::image::{Attribute, chain};
use crate::sys::broker::{BrokerCall, BrokerSession};
use crate::sys::file;
use crate::text::quote::shown;

/// An image's file, the note that lies beside it, and the backing files that it names.
pub struct OpenedImage {
    pub file: File,
    pub note: Option<GuestNote>,
    pub backing_files: Vec<File>,
}

impl OpenedImage {
    /// `path` is the [`DiskConfig::image`].
    pub fn open(path: &Path, config: &DiskConfig) -> Result<Self> {
        let is_written = config.writes_backing_file();
        let file = if is_written { open_for_writing(path)? } else { saving::open_image(path)? };
        let mut image = Self { file, note: GuestNote::beside(path)?, backing_files: Vec::new() };
        if image.is_qcow2(config) {
            image.backing_files =
                open_backing_files(path, &image.file, config.trust_backing_names)?;
        }
        Ok(image)
    }

    /// A guest may write anything to its disk, such as another format's header. So only an image of
    /// unknown origin is judged by its bytes.
    pub fn is_qcow2(&self, config: &DiskConfig) -> bool {
        let Ok(len) = self.file.metadata().map(|it| it.len()) else { return false };
        // A container is not exactly as long as the disk in it.
        let fills_the_disk =
            config.load.is_some() && config.size().is_some_and(|size| size.0 == len);
        let is_raw = config.assume_raw || config.backing.is_some() || fills_the_disk;
        !is_raw && may_be_qcow2(&self.file, self.note.as_ref())
    }
}

fn may_be_qcow2(file: &File, note: Option<&GuestNote>) -> bool {
    let was_saved =
        note.zip(file.metadata().ok()).is_some_and(|(note, it)| note.of_length(it.len()).is_some());
    !was_saved && chain::looks_like_qcow2(file)
}

/// Whether there is a qcow2 image at `path`, and not a raw one whose guest has written that header.
pub fn is_foreign_qcow2(path: &Path) -> bool {
    let note = GuestNote::beside(path).unwrap_or_default();
    path.is_file() && File::open(path).is_ok_and(|file| may_be_qcow2(&file, note.as_ref()))
}

/// Opens and locks the file of `--backing`.
pub(super) fn open_for_writing(path: &Path) -> io::Result<File> {
    if let Some(broker) = BrokerSession::open()? {
        return broker.ask_for_file(&BrokerCall::OpenForWriting(path.into()), None);
    }
    let file = file::open_for_writing(path)?;
    Attribute::claim_as_raw(&file);
    Ok(file)
}

fn open_backing_files(image: &Path, top: &File, trusts_names: bool) -> Result<Vec<File>> {
    let Some(broker) = BrokerSession::open()? else {
        return chain::open_backing_files(image, top, trusts_names);
    };
    Ok(broker.ask_for_files(&BrokerCall::OpenBackingFiles(image.into()))?)
}

/// The broker's side of [`open_backing_files`]. It takes nobody's word for the image's format.
pub(super) fn backing_files_of(image: &Path, trusts_names: bool) -> Result<Vec<File>> {
    let top = saving::open_image(image)?;
    ensure!(may_be_qcow2(&top, GuestNote::beside(image)?.as_ref()), "{} is raw", shown(image));
    chain::open_backing_files(image, &top, trusts_names)
}
