//! The `sweep` subcommand, which clears up after a daemon of host disks that was killed.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::sys::process::{Role, ignore_signals, lock_memory};
use crate::ublk::{self, Lease};

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Options {
    /// Keep doing so, as for daemons that run in containers
    #[arg(long, conflicts_with = "after")]
    watch: bool,
    /// First wait until the daemon with this lease has gone
    #[arg(long, hide = true)]
    after: Option<u32>,
    /// Stay in memory while waiting
    #[arg(long, hide = true)]
    lock_memory: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.watch {
        return ublk::keep_sweeping();
    }
    if let Some(lease) = options.after {
        // Whatever ends the daemon by its name, or with its terminal, must leave this process.
        let _ = rustix::thread::set_name(c"vram-sweep");
        ignore_signals(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGTTOU]);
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
