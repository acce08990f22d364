//! The `sweep` subcommand, which clears up after daemons that have gone.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::export::ublk::{self, Lease};
use crate::server::stow;
use crate::sys::process::{Role, lock_memory};
use crate::sys::signals;

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Options {
    /// Keep doing so, as for daemons that run in containers
    #[arg(long, conflicts_with = "after")]
    watch: bool,
    /// Delete the copies that stopped daemons have kept for guests, as each guest goes
    #[arg(long, conflicts_with_all = ["watch", "after"])]
    stowed: bool,
    /// First wait until the daemon with this lease has gone
    #[arg(long, hide = true)]
    after: Option<u32>,
    /// Stay in memory while waiting
    #[arg(long, hide = true)]
    lock_memory: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.stowed {
        while stow::delete_unneeded() {
            std::thread::sleep(Duration::from_secs(1));
        }
        return Ok(());
    }
    if options.watch {
        return ublk::keep_sweeping();
    }
    if let Some(lease) = options.after {
        // Whatever ends the daemon by its name, or with its terminal, must leave this process.
        let _ = rustix::thread::set_name(c"vram-sweep");
        signals::ignore();
        if options.lock_memory {
            // Swapped to a dead disk, it could never wake. The daemon reports it if this fails.
            let _ = lock_memory(Role::Host);
        }
        Lease::await_end(lease)?;
    }
    ublk::sweep()
}

/// Starts a process that sweeps once the daemon has gone, however that happens.
pub fn after(lease: &Lease, locks_memory: bool) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vram-sweep").args(["sweep", "--after", &lease.number.to_string()]);
    command.args(locks_memory.then_some("--lock-memory"));
    command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
    command.spawn().map(drop).context("cannot start the process that clears up after a kill")
}
