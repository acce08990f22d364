//! The hidden subcommand of the units' `ExecStop`, which tells the daemon what the signal that follows
//! means. systemd sends the same one for a restart, a stop and the host's shutdown.

use anyhow::Result;
use serde_json::Value;

use super::args::Daemon;
use super::ask::ask;
use super::output::say;
use crate::api::Request;
use crate::api::link::Manner;
use crate::sys::systemd::Manager;

#[derive(clap::Args)]
#[group(id = "expect-stop")]
pub struct Options {
    unit: String,
    /// It is a unit of the user's own systemd
    #[arg(long)]
    user: bool,
    #[command(flatten)]
    daemon: Daemon,
}

/// Prints `restart` if the disks are going to stay, and otherwise `stop`.
pub fn run(options: &Options) -> Result<()> {
    let manager = if options.user { Manager::User } else { Manager::System };
    // The runtime folder ends with its manager, and the key of a stow with it.
    let manner =
        if manager.is_shutting_down() || (options.user && Manager::System.is_shutting_down()) {
            Manner::Discard
        } else if manager.is_restarting(&options.unit) {
            Manner::Detach
        } else {
            Manner::Stow
        };
    // systemd also runs this after the daemon has ended, and starts one that was killed again.
    let is_running = std::env::var_os("MAINPID").is_some();
    let was_killed = !is_running && std::env::var("SERVICE_RESULT").is_ok_and(|it| it != "success");
    say(if manner == Manner::Detach || (was_killed && manner != Manner::Discard) {
        "restart"
    } else {
        "stop"
    });
    if is_running {
        ask::<Value>(&options.daemon, &Request::ExpectStop { manner })?;
    }
    Ok(())
}
