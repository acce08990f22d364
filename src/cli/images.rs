//! The subcommands that may open an image for the daemon: `add` and `save`.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, absolute};

use anyhow::{Context, Result};
use serde_json::Value;

use super::args::{Daemon, Target};
use super::ask::{ask, ask_with_file};
use super::render;
use crate::config::DiskConfig;
use crate::daemon::GuestNote;
use crate::daemon::control::Request;
use crate::quote::shown;
use crate::volume::{Image, NewImage};

pub fn add(daemon: &Daemon, mut disk: Box<DiskConfig>) -> Result<String> {
    disk.anchor(&std::env::current_dir()?);
    disk.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let request = |attached| {
        let note = disk.load.as_deref().filter(|_| attached).and_then(GuestNote::beside);
        Request::Add { disk: disk.clone(), owner: None, attached, note }
    };
    // The file of --save-on-exit is the daemon's own, and need not exist yet.
    let status = match disk.load.as_ref().filter(|_| disk.load != disk.save_on_exit) {
        Some(path) => {
            let open =
                || Image::open_file(path).with_context(|| format!("cannot load {}", shown(path)));
            ask_with_file(daemon, path, open, request)?.0
        }
        None => ask(daemon, &request(false))?,
    };
    Ok(render::introduction(&status) + &render::how_to_use(&status))
}

/// The file that the daemon writes, and that we then put in place.
struct Attached(NewImage);

impl AsFd for Attached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.file().as_fd()
    }
}

pub fn save(target: &Target, file: &Path) -> Result<String> {
    let path = &absolute(file)?;
    let create = || Ok(Attached(NewImage::create(path)?));
    let request =
        |attached| Request::Save { disk: target.disk.clone(), file: path.into(), attached };
    let (mut saved, attached): (Value, _) = ask_with_file(&target.daemon, path, create, request)?;
    if let Some(Attached(image)) = attached {
        GuestNote::commit_with(image, path, serde_json::from_value(saved["guest"].take())?)?;
    }
    Ok(format!("Saved {}.", shown(file)))
}
