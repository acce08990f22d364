//! A qcow2 image's header, and the chain of backing files that it names.
//!
//! An image may come from anywhere, and so may the names in it. The file broker runs this code with
//! the daemon's full access to files, so it reads no more than the header.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::attribute::Attribute;
use crate::sys::direct_file::AlignedBuffer;
use crate::sys::file::{folder_of, is_same_file};
use crate::sys::open_without_waiting;
use crate::text::quote::{quoted, shown};

pub const MOST_BACKING_FILES: usize = 64;
const MAGIC: &[u8] = b"QFI\xfb";
const LARGEST_CLUSTER: u64 = 2 << 20;
/// The header extension that gives the backing file's format.
const BACKING_FORMAT: u64 = 0xe279_2aca;
/// The header extension that names the feature bits, in entries of 48 bytes.
const FEATURE_NAMES: u64 = 0x6803_f857;
/// What each bit of `incompatible_features` means, and how to be rid of it.
const INCOMPATIBLE: [&str; 5] = [
    "it was not closed cleanly: run `qemu-img check -r all` on it",
    "it is marked as corrupt: run `qemu-img check -r all` on it",
    "it keeps its data in an external data file: copy it with `qemu-img convert -O qcow2`",
    "it is compressed with zstd, and only zlib can be read: copy it with `qemu-img convert -O qcow2`",
    "it has subclusters (extended_l2): copy it with `qemu-img convert -O qcow2`",
];

/// One file of a chain.
pub struct Layer {
    pub file: File,
    pub is_qcow2: bool,
}

/// Whether the file starts like a qcow2 image, and is not one that a guest may have written.
pub fn looks_like_qcow2(file: &File) -> bool {
    let start = read_start(file, 8).unwrap_or_default();
    // Version 1 has the same magic number, and is another format.
    matches!(start.strip_prefix(MAGIC), Some([0, 0, 0, 2..=255])) && !Attribute::Raw.is_on(file)
}

/// Up to `len` bytes. The file may be open for direct I/O, by a client's earlier try.
fn read_start(file: &File, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = AlignedBuffer::new(len as usize);
    let present = file.read_at(&mut bytes, 0)?;
    Ok(bytes[..present.min(len as usize)].to_vec())
}

pub struct Header {
    pub cluster_size: u64,
    backing_name: Option<PathBuf>,
    backing_format: Option<Vec<u8>>,
}

impl Header {
    /// Refuses what cannot be read, with the cause. The crate that reads the rest lets encryption
    /// pass, and skips the extensions of version 2.
    pub fn read(file: &File) -> Result<Self> {
        let bytes = read_start(file, LARGEST_CLUSTER)?;
        let part = |offset: u64, len: u64| {
            let part = bytes.get(offset as usize..).and_then(|rest| rest.get(..len as usize));
            part.context("it is corrupt: its qcow2 header is cut short")
        };
        let number = |offset, len| {
            part(offset, len).map(|it| it.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
        };
        ensure!(part(0, 4)? == MAGIC, "it is no qcow2 image");
        let (version, cluster_bits) = (number(4, 4)?, number(20, 4)?);
        ensure!(
            matches!(version, 2 | 3),
            "it is a qcow image of version {version}: copy it with `qemu-img convert -O qcow2`"
        );
        let is_allowed = (9..=21).contains(&cluster_bits);
        ensure!(is_allowed, "it is corrupt: its clusters would have 2^{cluster_bits} bytes");
        ensure!(number(32, 4)? == 0, "it is encrypted: make a clear copy with `qemu-img convert`");
        let features = if version == 3 { number(72, 8)? } else { 0 };
        if features != 0 {
            let known = INCOMPATIBLE.get(features.trailing_zeros() as usize);
            bail!("{}", known.unwrap_or(&"it has a qcow2 feature that is unknown here"));
        }
        let (size, table_entries) = (number(24, 8)?, number(36, 4)?);
        let is_covered = size.div_ceil(1 << (2 * cluster_bits - 3)) <= table_entries;
        ensure!(is_covered, "it is corrupt: its table of clusters is too short for its size");

        let (name_at, name_len) = (number(8, 8)?, number(16, 4)?);
        let name = (name_at != 0 && name_len != 0).then(|| part(name_at, name_len)).transpose()?;
        let mut backing_format = None;
        let mut offset = if version == 3 { number(100, 4)? } else { 72 };
        let has_extensions = version == 3 || name.is_some();
        let end = if version == 3 { 1 << cluster_bits } else { name_at };
        while has_extensions && offset + 8 <= end && number(offset, 4)? != 0 {
            let (kind, len) = (number(offset, 4)?, number(offset + 4, 4)?);
            // The crate would panic at a part of an entry.
            let is_whole = kind != FEATURE_NAMES || len.is_multiple_of(48);
            ensure!(is_whole, "it is corrupt: its table of feature names is cut short");
            if kind == BACKING_FORMAT {
                backing_format = Some(part(offset + 8, len)?.to_vec());
            }
            offset += 8 + len.next_multiple_of(8);
        }
        let backing_name = name.map(|name| OsStr::from_bytes(name).into());
        Ok(Self { cluster_size: 1 << cluster_bits, backing_name, backing_format })
    }
}

/// The chain under the qcow2 image `top`, which comes first. `open` gets each backing file's name.
pub fn follow(top: File, mut open: impl FnMut(&Path) -> Result<File>) -> Result<Vec<Layer>> {
    let mut header = Header::read(&top)?;
    let mut layers = vec![Layer { file: top, is_qcow2: true }];
    while let Some(name) = header.backing_name.take() {
        let mut descend = || {
            let has_room = layers.len() <= MOST_BACKING_FILES;
            ensure!(has_room, "a chain may have {MOST_BACKING_FILES} backing files");
            let file = open(&name)?;
            for above in &layers {
                let is_repeated = is_same_file(&above.file.metadata()?, &file.metadata()?);
                ensure!(!is_repeated, "the chain is a loop");
            }
            ensure!(!Attribute::Private.is_on(&file), "it was saved from a private disk");
            let is_qcow2 = match header.backing_format.as_deref() {
                Some(b"raw") => false,
                Some(b"qcow2") => true,
                None => looks_like_qcow2(&file),
                Some(other) => bail!(
                    "its format is {}, and only raw and qcow2 can be read",
                    quoted(&String::from_utf8_lossy(other))
                ),
            };
            if is_qcow2 {
                header = Header::read(&file)?;
            }
            layers.push(Layer { file, is_qcow2 });
            Ok(())
        };
        descend().with_context(|| format!("its backing file {}", shown(&name)))?;
    }
    Ok(layers)
}

/// Opens the backing files of the qcow2 image at `path`, which is open as `top`. Unless the
/// operator `trusts_names`, each must be an ordinary file in the image's own folder.
pub fn open_backing_files(path: &Path, top: &File, trusts_names: bool) -> Result<Vec<File>> {
    let own_folder = folder_of(path).canonicalize()?;
    let mut folder = own_folder.clone();
    let layers = follow(top.try_clone()?, |name| {
        let named = folder.join(name);
        let real = named.canonicalize()?;
        let kind = real.metadata()?.file_type();
        ensure!(
            trusts_names || (kind.is_file() && real.parent() == Some(&own_folder)),
            "it is not a file in the image's own folder. If you trust the image, add --trust-backing-names"
        );
        let is_seekable = kind.is_file() || kind.is_block_device();
        ensure!(is_seekable, "it is neither a file nor a block device");
        folder = folder_of(&named).into();
        // A link that has taken the file's place since the check is not followed.
        let file = open_without_waiting(&real)?;
        let is_as_checked = is_same_file(&file.metadata()?, &real.symlink_metadata()?);
        ensure!(is_as_checked, "it has just been replaced");
        Ok(file)
    })?;
    Ok(layers.into_iter().skip(1).map(|layer| layer.file).collect())
}
