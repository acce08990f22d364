//! The `restart` subcommand, which also sees whether the front ends have come through.
//!
//! That is done here rather than in the daemon, so that it works under a parent of any release.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::args::Daemon;
use super::ask::{ask, ask_with_file};
use crate::api::{ErrorCode, Failure, Reloaded, Request, Restarted};
use crate::export::vhost::Client;
use crate::sys::process::open_without_reading;
use crate::text::quote::shown;

/// Front ends that reconnect try at least every few seconds.
const COME_BACK: Duration = Duration::from_secs(5);

/// What every release says of a disk.
#[derive(Deserialize)]
struct Listed {
    name: String,
    client: Option<Client>,
}

struct FrontEnd {
    disk: String,
    client: Client,
}

fn front_ends(daemon: &Daemon) -> Result<Vec<FrontEnd>> {
    let disks: Vec<Listed> = ask(daemon, &Request::List {})?;
    let connected = |disk: Listed| Some(FrontEnd { disk: disk.name, client: disk.client? });
    Ok(disks.into_iter().filter_map(connected).collect())
}

fn names<'a>(front_ends: impl IntoIterator<Item = &'a FrontEnd>) -> String {
    let name = |it: &FrontEnd| format!("{} on disk '{}'", it.client.who(), it.disk);
    front_ends.into_iter().map(name).collect::<Vec<_>>().join(", ")
}

/// Those of `expected` that are not connected, after a moment for them to reconnect.
fn missing(daemon: &Daemon, mut expected: Vec<FrontEnd>) -> Vec<FrontEnd> {
    let began = Instant::now();
    while !expected.is_empty() && began.elapsed() < COME_BACK {
        for present in front_ends(daemon).unwrap_or_default() {
            expected.retain(|it| it.disk != present.disk || it.client.pid != present.client.pid);
        }
        if !expected.is_empty() {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
    expected
}

/// People expect a restart to apply all of the file.
fn warn_if_the_config_differs(daemon: &Daemon) {
    let request = Request::Reload { config: None, attached: false, dry_run: true };
    match ask::<Reloaded>(daemon, &request) {
        Ok(difference) if difference.applied.is_empty() && difference.not_applied.is_empty() => {}
        Ok(_) => log::warn!(
            "the config file differs from what is running, and a restart does not change disks: \
             `vhost-user-vram reload` does"
        ),
        Err(error) if ErrorCode::of(&error) == ErrorCode::NoConfigFile => {}
        Err(error) => log::warn!("the config file would not load: {error:#}"),
    }
}

pub fn run(daemon: &Daemon, binary: Option<PathBuf>) -> Result<String> {
    // In a crash loop no process can say, and a restart may be the cure.
    let before = front_ends(daemon).unwrap_or_default();
    let request = |attached| Request::Restart { binary: binary.clone(), attached };
    let new: Restarted = match &binary {
        Some(path) => {
            let open = || {
                open_without_reading(path).with_context(|| format!("cannot open {}", shown(path)))
            };
            match ask_with_file(daemon, path, open, request) {
                // Only an earlier release sends no code, and a parent of version 0.1 takes no file.
                Err(error)
                    if error.downcast_ref().is_some_and(|it: &Failure| it.code.is_none()) =>
                {
                    ask(daemon, &request(false))?
                }
                outcome => outcome?.0,
            }
        }
        None => ask(daemon, &request(false))?,
    };
    let moved =
        new.control.filter(|path| daemon.socket().is_ok_and(|old| !old.exists() && old != path));
    let moved = moved.map(|path| Daemon::at(path));
    let daemon = moved.as_ref().unwrap_or(daemon);
    match new.not_applied {
        Some(why) => log::warn!("the config file is not applied: {why}"),
        None => warn_if_the_config_differs(daemon),
    }
    let mut text = format!("Version {} serves, as process {}.", new.version, new.pid);
    if new.parent_pid.is_none() {
        text += " Its parent stays at an earlier version until the daemon's next start.";
    }
    let missing = missing(daemon, before);
    if !missing.is_empty() {
        text += &format!(
            "\nA front end has not come back: {}. Its data is kept, but a guest that does not \
             reconnect gets the disk again only when it is plugged in anew.",
            names(&missing)
        );
    }
    Ok(text)
}
