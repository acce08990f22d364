//! Proves a card through a daemon's socket.

use anyhow::{Result, bail};

#[derive(clap::Args)]
#[group(id = "selftest")]
pub struct Options {}

pub fn run(_: &Options) -> Result<()> {
    bail!("there are no checks to run")
}
