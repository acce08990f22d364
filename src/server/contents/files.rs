//! Opening, locking and replacing image files by their paths.
//!
//! A confined serving process has the file broker do each step that needs a path. The broker, and a
//! subcommand, call the same functions and do the work themselves.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::note::{Description, GuestNote};
use crate::disk::ImageGuest;
use crate::image::Mark;
use crate::sys::attributes::Readers;
use crate::sys::broker::{Call, Session};
use crate::sys::claim::{self, Lock};
use crate::sys::new_file::NewFile;
use crate::sys::{open_without_waiting, process};
use crate::text::quote::shown;

pub fn cannot_save(path: &Path) -> String {
    format!("cannot save to {}", shown(path))
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

pub fn open(path: &Path) -> io::Result<File> {
    match Session::open()? {
        Some(broker) => broker.ask_for_file(&Call::OpenImage(path.into()), None),
        None => open_without_waiting(path),
    }
}

/// Keeps other disks from saving to `path`, until the result is closed.
pub fn claim(path: &Path) -> io::Result<File> {
    match Session::open()? {
        Some(broker) => broker.ask_for_file(&Call::ClaimImage(path.into()), None),
        None => claim::claim(path),
    }
}

pub fn mark_in_use(path: &Path, is_in_use: bool) -> io::Result<()> {
    if let Some(broker) = Session::open()? {
        return broker.ask(&Call::MarkInUse { image: path.into(), is_in_use });
    }
    let image = open_without_waiting(path)?;
    if is_in_use {
        Mark::InUse.set(&image)
    } else {
        Mark::InUse.clear(&image)
    }
    // The mark must outlast a power cut, and so must its removal.
    image.sync_all()
}

/// An exclusive lock on the file that a path leads to, if there is one.
#[derive(Default)]
pub struct PathLock(pub Option<File>);

impl PathLock {
    /// Moves the lock to the file that is at `path` now.
    pub fn renew(&mut self, path: &Path) -> io::Result<()> {
        let present = path.metadata().ok().filter(Metadata::is_file);
        if let (Some(locked), Some(present)) = (&self.0, &present)
            && is_same_file(&locked.metadata()?, present)
        {
            return Ok(());
        }
        self.0 = None;
        if present.is_some() {
            let file = open(path)?;
            claim::lock(&file, Lock::Exclusive)?;
            self.0 = Some(file);
        }
        Ok(())
    }
}

/// An image that is being written, and replaces the file of its name only once it is whole.
/// Dropping it leaves nothing behind.
pub enum NewImage {
    Here(NewFile),
    AtBroker(File, Session),
}

impl NewImage {
    /// The only copy of a disk that is ending is saved even if the old file has meanwhile been
    /// write-protected or given to another user.
    pub fn create(path: &Path, is_only_copy: bool) -> io::Result<Self> {
        if let Some(broker) = Session::open()? {
            let call = Call::NewImage { path: path.into(), is_only_copy };
            return Ok(Self::AtBroker(broker.ask_for_file(&call, None)?, broker));
        }
        let new = NewFile::create(path)?;
        if !is_only_copy {
            new.check_may_replace()?;
        }
        Ok(Self::Here(new))
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Here(new) => &new.file,
            Self::AtBroker(file, _) => file,
        }
    }

    /// Puts the image and its note in place. A kill at any step leaves the old image or the new
    /// one, with a note that describes it.
    pub fn commit(self, description: Description) -> Result<()> {
        self.file().sync_all()?;
        let new = match self {
            Self::Here(new) => new,
            Self::AtBroker(_, broker) => return Ok(broker.ask(&description)?),
        };
        let (path, image) = (new.target().to_owned(), new.file.try_clone()?);
        Mark::Raw.set(&image);
        if description.guest.is_private {
            Mark::Private.set(&image);
            new.inherit(Readers::OnlyTheOwner)?;
        } else {
            new.inherit(Readers::AsBefore)?;
        }
        // Writing in place would keep the links, and a kill would then leave half an image.
        if path.metadata().is_ok_and(|old| old.nlink() > 1) {
            log::warn!("the other hard links to {} keep the old image", shown(&path));
        }
        GuestNote::during_replacement(&path, description).write(&path, &image)?;
        exit_if_a_test_asks("exit-before-image");
        new.commit()?;
        exit_if_a_test_asks("exit-after-image");
        // If this fails, the note that stays describes the new image too.
        let _ = GuestNote::from(description).write(&path, &image);
        Ok(())
    }
}

fn exit_if_a_test_asks(switch: &str) {
    if crate::sys::test_switch::on(switch) {
        process::exit_now(1);
    }
}

/// A `save`: the new image, with the locks that keep others from the old one.
pub struct Replacement {
    path: PathBuf,
    image: NewImage,
    old: PathLock,
    _claim: File,
}

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        let begin = || {
            let (claim, mut old) = (claim(path)?, PathLock::default());
            old.renew(path)?;
            let image = NewImage::create(path, false)?;
            io::Result::Ok(Self { path: path.into(), image, old, _claim: claim })
        };
        begin().with_context(|| cannot_save(path))
    }

    pub fn file(&self) -> &File {
        self.image.file()
    }

    pub fn commit(mut self, guest: Option<ImageGuest>, block_size: Option<u64>) -> Result<()> {
        let failed = || cannot_save(&self.path);
        let description =
            Description::of(self.image.file(), guest, block_size).with_context(failed)?;
        self.old.renew(&self.path).with_context(failed)?;
        self.image.commit(description).with_context(failed)
    }
}

impl AsFd for Replacement {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}
