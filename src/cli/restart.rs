//! The `restart` subcommand, which also sees whether the front ends have come through.
//!
//! That is done here rather than in the daemon, so that it works under a parent of any release.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::args::Daemon;
use super::ask::ask;
use crate::daemon::control::Request;
use crate::vhost::Client;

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
    let name = |it: &FrontEnd| format!("process {} on disk '{}'", it.client.pid, it.disk);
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

pub fn run(daemon: &Daemon, binary: Option<PathBuf>, only_unseen: bool) -> Result<String> {
    // In a crash loop no process can say who is connected, and a restart may be the cure.
    let before = front_ends(daemon).unwrap_or_default();
    let unkept: Vec<_> = before.iter().filter(|it| !it.client.kept).collect();
    if only_unseen && !unkept.is_empty() {
        bail!(
            "the serving process that is running would have to hang up on {}, and a front end that \
             does not reconnect then loses its disk. So it serves on. Restart without \
             --only-unseen once those guests have stopped, or if you know that they reconnect",
            names(unkept)
        );
    }
    let new: Value = ask(daemon, &Request::Restart { binary })?;
    let version = new["version"].as_str().unwrap_or("?");
    let mut text = format!("Version {version} serves, as process {}.", new["pid"]);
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
