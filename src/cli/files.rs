//! Deciding who opens a file that a command names: this process, or the daemon.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::process::geteuid;

use super::args::Daemon;
use crate::text::quote::shown;

/// Whether we should open the absolute `path` for the daemon.
///
/// In a folder of its own the daemon needs no help, and a file that it saves there stays its own.
/// It could also plant a link there, to borrow our rights.
pub fn is_ours_to_open(daemon: &Daemon, path: &Path) -> Result<bool> {
    let us = geteuid().as_raw();
    let daemons_user = daemon.socket()?.metadata().map_or(us, |socket| socket.uid());
    let mut is_daemons = false;
    for step in path.ancestors() {
        let Ok(metadata) = step.symlink_metadata() else { continue };
        let is_trusted = metadata.uid() == us || metadata.uid() == 0;
        is_daemons |= !is_trusted && metadata.uid() == daemons_user;
        ensure!(
            is_trusted || !metadata.is_symlink() || metadata.uid() == daemons_user,
            "{} is a link that another user has made: name what it points to instead",
            shown(step)
        );
    }
    Ok(!is_daemons)
}
