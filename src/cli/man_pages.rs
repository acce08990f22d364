//! The manual pages.

use std::path::Path;

use anyhow::Result;

pub fn write(command: clap::Command, folder: &Path) -> Result<()> {
    Ok(clap_mangen::generate_to(command, folder)?)
}
