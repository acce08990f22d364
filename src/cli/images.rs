//! The subcommands that may open an image for the daemon: `add` and `save`.

use std::path::{Path, absolute};

use anyhow::{Context, Result, ensure};

use super::args::{Daemon, Target};
use super::ask::{ask, ask_with_file};
use super::files::is_ours_to_open;
use super::render;
use crate::api::{Request, Saved};
use crate::config::DiskConfig;
use crate::server::{GuestNote, Replacement};
use crate::sys::claim::is_claimed;
use crate::sys::open_without_waiting;
use crate::text::quote::shown;

/// Many programs take `-` for standard output, so nobody means a file by it.
pub fn check_not_standard_output(image: Option<&Path>) -> Result<()> {
    ensure!(
        image.is_none_or(|path| path.as_os_str() != "-"),
        "an image cannot go to standard output, since it is not written in order: name a file (./- \
         for one of that name)"
    );
    Ok(())
}

pub fn add(daemon: &Daemon, mut disk: Box<DiskConfig>) -> Result<String> {
    check_not_standard_output(disk.save_on_exit.as_deref())?;
    disk.anchor(&std::env::current_dir()?);
    disk.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let request = |attached, note| Request::Add { disk: disk.clone(), owner: None, attached, note };
    // The file of --save-on-exit is the daemon's own, and need not exist yet.
    let status = match disk.load.as_ref().filter(|_| disk.load != disk.save_on_exit) {
        Some(path) if is_ours_to_open(daemon, path)? => {
            let failed = || format!("cannot load {}", shown(path));
            let file = open_without_waiting(path).with_context(failed)?;
            let note = GuestNote::beside(path).with_context(failed)?;
            let request = |attached| request(attached, note.clone().filter(|_| attached));
            ask_with_file(daemon, path, || Ok(file), request)?.0
        }
        _ => ask(daemon, &request(false, None))?,
    };
    Ok(render::introduction(&status) + &render::how_to_use(&status))
}

pub fn save(target: &Target, file: &Path) -> Result<String> {
    check_not_standard_output(Some(file))?;
    let path = &absolute(file)?;
    let request =
        |attached| Request::Save { disk: target.disk.clone(), file: path.into(), attached };
    // Only the daemon can tell whether it is this disk that has the file for --save-on-exit.
    let (saved, attached): (Saved, _) = if is_claimed(path) {
        (ask(&target.daemon, &request(false))?, None)
    } else {
        ask_with_file(&target.daemon, path, || Replacement::begin(path), request)?
    };
    if let Some(replacement) = attached {
        replacement.commit(saved.guest, saved.block_size)?;
    }
    Ok(format!("Saved {}.", shown(file)))
}
