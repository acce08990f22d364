//! The folder on the host's storage where the daemon keeps files for its own purposes.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::broker::{Call, Session};
use crate::text::quote::shown;

/// The one that systemd has made for the service, or else the user's by the XDG convention.
pub fn path() -> Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    if let Some(folders) = absolute("STATE_DIRECTORY") {
        return std::env::split_paths(&folders).next().context("STATE_DIRECTORY is empty");
    }
    let states = absolute("XDG_STATE_HOME")
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .context("there is no state folder: set HOME or XDG_STATE_HOME")?;
    Ok(states.join("vhost-user-vram"))
}

/// Returns the folder, which is made if it is missing.
pub fn create() -> Result<PathBuf> {
    if let Some(broker) = Session::open()? {
        return Ok(broker.ask(&Call::MakeStateFolder)?);
    }
    let folder = path()?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot make the state folder {}", shown(&folder)))?;
    Ok(folder)
}
