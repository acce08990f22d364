//! The `snippet` subcommand.

use anyhow::{Result, bail};

#[derive(clap::Args)]
#[group(id = "snippet")]
pub struct Options {}

pub fn run(_: &Options) -> Result<()> {
    bail!("there is no snippet to print")
}
