//! Reading a qcow2 image and its backing files, through the `imago` crate.

use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;
use imago::{FormatAccess, Mapping, Storage};

use super::chain::{Header, Layer};
use crate::device::block::PAGE;
use crate::store::{Source, check_size};
use crate::sys::direct_file::DirectFile;

const PAST_THE_END: &str = "a table points past the end of the file";

/// One file of the chain, as `imago` wants it.
#[derive(Debug)]
struct ImageFile {
    file: DirectFile,
    /// The last cluster of a qcow2 file may be cut short, but none starts past its end.
    is_qcow2: bool,
    helper: CommonStorageHelper,
}

impl fmt::Display for ImageFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the image")
    }
}

impl Storage for ImageFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.len)
    }

    unsafe fn pure_readv(&self, buffers: IoVectorMut<'_>, mut offset: u64) -> io::Result<()> {
        if self.is_qcow2 && offset >= self.file.len && !buffers.is_empty() {
            return Err(io::Error::other(PAST_THE_END));
        }
        for mut buffer in buffers.into_inner() {
            self.file.read(offset, &mut buffer)?;
            offset += buffer.len() as u64;
        }
        Ok(())
    }

    unsafe fn pure_writev(&self, _: IoVector<'_>, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.helper
    }
}

pub struct Qcow2 {
    chain: FormatAccess<ImageFile>,
    /// The largest cluster size in the chain.
    cluster_size: u64,
}

impl Qcow2 {
    /// `layers` are from `chain::follow`.
    pub fn new(layers: &[Layer]) -> Result<Self> {
        let (mut chain, mut cluster_size) = (None, PAGE as u64);
        for &Layer { ref file, is_qcow2 } in layers.iter().rev() {
            let helper = CommonStorageHelper::default();
            let storage = ImageFile { file: DirectFile::new(file.try_clone()?)?, is_qcow2, helper };
            chain = Some(if is_qcow2 {
                cluster_size = cluster_size.max(Header::read(file)?.cluster_size);
                let mut layer =
                    imago::qcow2::Qcow2::open_image(storage, false).context("it is corrupt")?;
                layer.set_backing(chain);
                layer.set_data_file(None);
                FormatAccess::new(layer)
            } else {
                FormatAccess::new(imago::raw::Raw::open_image(storage, false)?)
            });
        }
        let chain = chain.context("it has no file")?;
        check_size(chain.size().checked_next_multiple_of(512).unwrap_or(u64::MAX - 511), 512)?;
        Ok(Self { chain, cluster_size })
    }

    /// Reads all tables, so that a truncated or corrupt image is refused before a guest runs on it.
    pub fn check(&self, is_cancelled: impl Fn() -> bool) -> Result<()> {
        let (mut offset, mut last_compressed) = (0, None);
        while offset < self.chain.size() {
            ensure!(!is_cancelled(), "the daemon is stopping");
            let found = self.chain.get_mapping(offset, self.chain.size() - offset);
            let (mapping, len) = found.context("it is corrupt")?;
            if let Mapping::Raw { storage, offset: at, .. } = mapping {
                let end = storage.file.len.next_multiple_of(self.cluster_size);
                ensure!(at + len <= end, "it is truncated or corrupt: {PAST_THE_END}");
            } else if let Mapping::Special { .. } = mapping {
                last_compressed = Some(offset + len.saturating_sub(1));
            }
            ensure!(len > 0, "it is corrupt: its tables end at byte {offset}");
            offset += len;
        }
        // `qemu-img` writes compressed clusters in order, so a download that was cut short lacks
        // the last of them.
        let Some(offset) = last_compressed else { return Ok(()) };
        self.read(offset, &mut [0]).context("it is truncated or corrupt")
    }
}

impl Source for Qcow2 {
    fn size(&self) -> u64 {
        self.chain.size().next_multiple_of(512)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let present = self.chain.size().saturating_sub(offset).min(buffer.len() as u64);
        let (present, past_the_end) = buffer.split_at_mut(present as usize);
        past_the_end.fill(0);
        self.chain.read(present, offset)
    }

    fn next_data(&self, mut offset: u64) -> Option<u64> {
        while offset < self.chain.size() {
            match self.chain.get_mapping(offset, self.chain.size() - offset) {
                Ok((Mapping::Zero { .. }, len @ 1..)) => offset += len,
                // A read there reports any error.
                _ => return Some(offset),
            }
        }
        None
    }

    /// A compressed cluster can only be read whole.
    fn read_unit(&self, offset: u64) -> u64 {
        match self.chain.get_mapping(offset, 1) {
            Ok((Mapping::Special { .. }, _)) => self.cluster_size,
            _ => PAGE as u64,
        }
    }
}
