//! Disks that come and go with their VM.

use anyhow::{Result, bail};

#[derive(clap::Args)]
#[group(id = "hook")]
pub struct Options {}

pub fn run(_: &Options) -> Result<()> {
    bail!("there is no hook to run")
}
