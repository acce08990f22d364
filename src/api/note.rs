//! The note beside a saved image: how long the image is, and whose data it holds.
//!
//! The image stays raw. The note has a checksum of the image, so the two can be copied by any tool
//! and in any order, and no running guest is served by other bytes than it left.

use std::fs::File;
use std::io::ErrorKind::{InvalidFilename, NotFound};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::disk::ImageGuest;
use crate::store::is_zero;
use crate::sys::broker::{BrokerCall, BrokerSession};
use crate::sys::file::{self, NewFile, Readers, follow_links};
use crate::sys::{direct_file, open_without_waiting};
use crate::text::quote::shown;

const BLOCK: usize = 4096;
const CHUNK: usize = 1 << 20;
const LONGEST_NOTE: u64 = 16 << 10;
/// A note gains a description with each save in a row that is killed at the same step.
const MOST_EARLIER: usize = 8;

/// What is known of one image. Later releases read it, so neither its fields nor its checksum may
/// change.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Description {
    pub guest: ImageGuest,
    image_bytes: u64,
    image_checksum: u32,
    /// Of the disk that was saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<u64>,
}

impl Description {
    pub fn of(image: &File, guest: Option<ImageGuest>, block_size: Option<u64>) -> Result<Self> {
        Ok(Self {
            guest: guest.unwrap_or_default(),
            image_bytes: image.metadata()?.len(),
            image_checksum: checksum(image, || false)?,
            block_size,
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GuestNote {
    #[serde(flatten)]
    newest: Description,
    /// Two files cannot be replaced in one step. So while an image is being replaced, its note
    /// describes the old image too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Description>,
}

impl GuestNote {
    pub fn of(newest: Description) -> Self {
        Self { newest, earlier: Vec::new() }
    }

    pub fn path_beside(image: &Path) -> PathBuf {
        image.with_added_extension("guest")
    }

    /// An image that is named by a link has its note beside the file itself.
    fn path_for(image: &Path) -> PathBuf {
        Self::path_beside(&follow_links(image).unwrap_or(image.into()))
    }

    /// A note that cannot be read is an error, since it may say that the data is private.
    pub fn beside(image: &Path) -> Result<Option<Self>> {
        if let Some(broker) = BrokerSession::open()? {
            return Ok(broker.ask(&BrokerCall::ReadNote(image.into()))?);
        }
        let path = Self::path_for(image);
        let read = || {
            let mut text = String::new();
            open_without_waiting(&path)?.take(LONGEST_NOTE).read_to_string(&mut text)?;
            io::Result::Ok(serde_json::from_str(&text)?)
        };
        match read() {
            Ok(note) => Ok(Some(note)),
            Err(error) if matches!(error.kind(), NotFound | InvalidFilename) => Ok(None),
            Err(error) => Err(error).context(format!(
                "its note {} cannot be read (restore it, or delete it to load the image for a \
                 guest that boots)",
                shown(&path)
            )),
        }
    }

    /// The note that is true both before and after the image at `path` is replaced by `newest`.
    pub fn during_replacement(path: &Path, newest: Description) -> Self {
        let Ok(old_image) = path.metadata() else { return Self::of(newest) };
        let earlier = match Self::beside(path) {
            // The oldest are kept, since the oldest is the last that was known to be in place.
            Ok(Some(old)) => old.descriptions().tail(MOST_EARLIER).collect(),
            // The length keeps the old image from being taken for a part of the new one.
            unknown => vec![Description {
                guest: ImageGuest { is_private: unknown.is_err(), ..ImageGuest::default() },
                image_bytes: old_image.len(),
                image_checksum: 0,
                block_size: None,
            }],
        };
        Self { newest, earlier }
    }

    fn descriptions(&self) -> impl Iterator<Item = Description> {
        [self.newest].into_iter().chain(self.earlier.iter().copied())
    }

    pub fn is_private(&self) -> bool {
        self.descriptions().any(|it| it.guest.is_private)
    }

    /// The newest description of an image of this length.
    pub fn of_length(&self, len: u64) -> Option<Description> {
        self.descriptions().find(|it| it.image_bytes == len)
    }

    /// Fails if the image at `path`, which is open as `image`, is shorter than it was saved.
    pub fn check_length(&self, image: &File, path: &Path) -> Result<()> {
        let metadata = image.metadata()?;
        ensure!(
            !metadata.is_file() || self.descriptions().any(|it| it.image_bytes <= metadata.len()),
            "it is truncated: it has {} of the {} bytes that were saved. Copy it again, or delete \
             its note {} if you have put another image there",
            metadata.len(),
            self.newest.image_bytes,
            shown(&Self::path_for(path))
        );
        Ok(())
    }

    /// `None` unless `image` has exactly the bytes that the note was written for.
    pub fn describe(&self, image: &File, cancelled: fn() -> bool) -> Result<Option<Description>> {
        let metadata = image.metadata()?;
        let as_long = || self.descriptions().filter(|it| it.image_bytes == metadata.len());
        if !metadata.is_file() || as_long().next().is_none() {
            return Ok(None);
        }
        let sum = checksum(image, cancelled)?;
        Ok(as_long().find(|it| it.image_checksum == sum))
    }

    /// Puts the note beside `path`, with the same access rights as `image`.
    pub fn write(&self, path: &Path, image: &File) -> Result<()> {
        let path = Self::path_beside(path);
        let write = || {
            // The user has not named this path, so a link that lies there is not followed.
            let mut new = NewFile::in_place_of(path.clone())?;
            new.file.write_all((serde_json::to_string(self)? + "\n").as_bytes())?;
            file::copy_attributes(image, &new.file, Readers::AsBefore)?;
            new.commit()
        };
        write().with_context(|| format!("cannot write its note {}", shown(&path)))
    }
}

/// Sums the blocks that are not all zeros, each with its offset. So holes are not read, and a copy
/// that has filled them in has the same sum.
fn checksum(image: &File, is_cancelled: fn() -> bool) -> Result<u32> {
    let len = image.metadata()?.len();
    let mut sum = crc32fast::Hasher::new();
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    while offset < len {
        ensure!(!is_cancelled(), "cancelled");
        let Some(data) = direct_file::next_data(image, offset) else { break };
        offset = data.min(len);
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
