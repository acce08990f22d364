//! An image that is being written, and replaces the file of its name only once it is whole.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::mark;
use crate::quote::shown;
use crate::sys::new_file::NewFile;

/// Dropping it leaves nothing behind.
pub struct NewImage {
    new: NewFile,
    path: PathBuf,
}

fn cannot_save(path: &Path) -> String {
    format!("cannot save to {}", shown(path))
}

impl NewImage {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            new: NewFile::create(path).with_context(|| cannot_save(path))?,
            path: path.into(),
        })
    }

    /// For `Volume::save_to`, in this process or another.
    pub fn file(&self) -> &File {
        &self.new.file
    }

    /// Marks it as a raw image of ours, and puts it in its place for good.
    pub fn commit(self) -> Result<()> {
        let failed = || cannot_save(&self.path);
        mark::set(self.file(), self.file().metadata().with_context(failed)?.len());
        self.new.commit().with_context(failed)
    }
}
