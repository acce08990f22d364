//! The note beside a saved image that says which guest may carry on with it.
//!
//! The image stays raw. The note has a checksum of the image, so the two can be copied by any tool
//! and in any order, and a note that has come to lie beside other bytes counts for nothing.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;
use serde::{Deserialize, Serialize};

use crate::disk::ImageGuest;
use crate::quote::shown;
use crate::sys::new_file::{folder_of, follow_links};
use crate::sys::open_without_waiting;
use crate::volume::{NewImage, is_zero};

const BLOCK: usize = 4096;
const CHUNK: usize = 1 << 20;
const LONGEST_NOTE: u64 = 4096;

/// Later releases read it, so neither its fields nor its checksum may change.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct GuestNote {
    guest: ImageGuest,
    image_bytes: u64,
    image_checksum: u32,
}

impl GuestNote {
    pub fn path_beside(image: &Path) -> PathBuf {
        image.with_added_extension("guest")
    }

    /// An image that is named by a link has its note beside the file itself.
    fn path_for(image: &Path) -> PathBuf {
        Self::path_beside(&follow_links(image).unwrap_or(image.into()))
    }

    /// An image is loaded all the same without its note, so a bad one only gets a warning.
    pub fn beside(image: &Path) -> Option<Self> {
        let path = Self::path_for(image);
        let read = || {
            let mut text = String::new();
            open_without_waiting(&path)?.take(LONGEST_NOTE).read_to_string(&mut text)?;
            std::io::Result::Ok(serde_json::from_str(&text)?)
        };
        let is_missing = |error: &std::io::Error| {
            matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename)
        };
        let note = read().inspect_err(|error| {
            if !is_missing(error) {
                log::warn!("{} is ignored: {error}", shown(&path));
            }
        });
        note.ok()
    }

    /// `None` unless `image` has exactly the bytes that the note was written for.
    pub fn guest_of(self, image: &File, is_cancelled: fn() -> bool) -> Result<Option<ImageGuest>> {
        let metadata = image.metadata()?;
        let is_same = metadata.is_file()
            && metadata.len() == self.image_bytes
            && checksum(image, is_cancelled)? == self.image_checksum;
        Ok(is_same.then_some(self.guest))
    }

    /// Puts `image` in its place at `path`, and then gives it a note of its `guest`, or none.
    pub fn commit_with(image: NewImage, path: &Path, guest: Option<ImageGuest>) -> Result<()> {
        let written = image.file().metadata()?;
        image.commit()?;
        let note_path = Self::path_for(path);
        let Some(guest) = guest else {
            if Self::beside(path).is_some() {
                // An old note that stays does no harm, since its checksum binds it.
                let _ = std::fs::remove_file(note_path);
            }
            return Ok(());
        };
        let write = || {
            let image = open_without_waiting(path)?;
            let found = image.metadata()?;
            let is_ours = (found.dev(), found.ino()) == (written.dev(), written.ino());
            ensure!(is_ours, "something else has replaced the image");
            let image_checksum = checksum(&image, || false)?;
            Self { guest, image_bytes: written.len(), image_checksum }.write(&note_path)
        };
        write().with_context(|| {
            format!("the image is saved, but no guest can carry on with it: {}", shown(&note_path))
        })
    }

    /// The user has not named this path, so a link that lies there is replaced, and not followed.
    fn write(&self, path: &Path) -> Result<()> {
        let mut new = tempfile::NamedTempFile::new_in(folder_of(path))?;
        new.write_all((serde_json::to_string(self)? + "\n").as_bytes())?;
        new.as_file().sync_all()?;
        new.persist(path)?;
        Ok(File::open(folder_of(path))?.sync_all()?)
    }
}

/// Of the blocks that are not all zeros, each with its offset. So holes are not read, and a copy
/// that has filled them in has the same sum.
fn checksum(image: &File, is_cancelled: fn() -> bool) -> Result<u32> {
    let len = image.metadata()?.len();
    let mut sum = crc32fast::Hasher::new();
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    while offset < len {
        ensure!(!is_cancelled(), "cancelled");
        match rustix::fs::seek(image, SeekFrom::Data(offset)) {
            Ok(data) => offset = offset.max(data - data % BLOCK as u64).min(len),
            Err(rustix::io::Errno::NXIO) => break,
            // The file system cannot tell where its holes are.
            Err(_) => {}
        }
        let chunk = &mut buffer[..(len - offset).min(CHUNK as u64) as usize];
        image.read_exact_at(chunk, offset)?;
        for block in chunk.chunks(BLOCK) {
            if !is_zero(block) {
                sum.update(&offset.to_le_bytes());
                sum.update(block);
            }
            offset += block.len() as u64;
        }
    }
    Ok(sum.finalize())
}
