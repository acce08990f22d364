//! The `restart` subcommand, which also sees whether the front ends have come through.
//!
//! That is done here rather than in the daemon, so that it works under a parent of any release.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::args::Daemon;
use super::ask::{ask, ask_with_file};
use crate::api::{NO_CONFIG_FILE, Reloaded, Request};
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
        Err(error) if error.to_string() == NO_CONFIG_FILE => {}
        Err(error) => log::warn!("the config file would not load: {error:#}"),
    }
}

pub fn run(daemon: &Daemon, binary: Option<PathBuf>, only_unseen: bool) -> Result<String> {
    let before = match front_ends(daemon) {
        Ok(before) => before,
        Err(error) if only_unseen => return Err(error.context("cannot tell who is connected")),
        // In a crash loop no process can say, and a restart may be the cure.
        Err(_) => Vec::new(),
    };
    let unkept: Vec<_> = before.iter().filter(|it| !it.client.kept).collect();
    if only_unseen && !unkept.is_empty() {
        bail!(
            "the serving process that is running would have to hang up on {}, and a front end that \
             does not reconnect then loses its disk. So it serves on. Restart without \
             --only-unseen once those guests have stopped, or if you know that they reconnect",
            names(unkept)
        );
    }
    let request = |attached| Request::Restart { binary: binary.clone(), attached };
    let new: Value = match &binary {
        Some(path) => {
            let open = || {
                open_without_reading(path).with_context(|| format!("cannot open {}", shown(path)))
            };
            ask_with_file(daemon, path, open, request)?.0
        }
        None => ask(daemon, &request(false))?,
    };
    let moved = new["control"]
        .as_str()
        .filter(|path| daemon.socket().is_ok_and(|old| !old.exists() && old != Path::new(path)));
    let moved = moved.map(|path| Daemon::at(path.into()));
    let daemon = moved.as_ref().unwrap_or(daemon);
    match new["not-applied"].as_str() {
        Some(why) => log::warn!("the config file is not applied: {why}"),
        None => warn_if_the_config_differs(daemon),
    }
    let version = new["version"].as_str().unwrap_or("?");
    let mut text = format!("Version {version} serves, as process {}.", new["pid"]);
    if new["parent-pid"].is_null() {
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
