//! The files of `--backing` and `--base`, which a disk holds and locks for all its life.
//!
//! The parent holds them too, so the next serving process has the very same files, whatever has
//! become of their names.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::image::Qcow2;
use crate::image::chain::Layer;
use crate::records::{RecordStore, Records};
use crate::store::{BasePart, HostFile};
use crate::sys::direct_file::DirectFile;

/// The folder of the records: one for each file of a chain, from the top down.
pub const FILES: &str = "file";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct FileRecord {
    is_qcow2: bool,
}

pub fn persist(layers: &[Layer], record_store: &RecordStore) -> Result<()> {
    layers.iter().enumerate().try_for_each(|(depth, Layer { file, is_qcow2 })| {
        let record = FileRecord { is_qcow2: *is_qcow2 };
        record_store.folder(FILES).put(&depth.to_string(), &record, Some(file.as_fd()))
    })
}

/// `None` for a disk that has no such file.
pub fn restore(records: &mut Records, is_backed: bool) -> Result<Option<HostFile>> {
    let (mut folder, mut layers) = (records.take_folder(FILES), Vec::new());
    while let Some((FileRecord { is_qcow2 }, fd)) = folder.take(&layers.len().to_string())? {
        layers.push(Layer { file: File::from(fd.context("its file is missing")?), is_qcow2 });
    }
    (!layers.is_empty()).then(|| host_file(&layers, is_backed)).transpose()
}

pub fn host_file(layers: &[Layer], is_backed: bool) -> Result<HostFile> {
    let raw = || DirectFile::new(layers[0].file.try_clone()?).map(Arc::new);
    if is_backed {
        return Ok(HostFile::Backing(raw()?));
    }
    let identity = |&Layer { ref file, is_qcow2 }| {
        file.metadata().map(|it| BasePart { device: it.dev(), version: it.into(), is_qcow2 })
    };
    let identity = layers.iter().map(identity).collect::<Result<_, _>>()?;
    Ok(match layers[0].is_qcow2 {
        true => HostFile::Base(Arc::new(Qcow2::new(layers)?), identity),
        false => HostFile::Base(raw()?, identity),
    })
}
