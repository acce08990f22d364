//! Starting the daemon.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::args::Serve;
use super::{render, say, say_json};
use crate::config::Config;
use crate::daemon::status::DiskStatus;
use crate::daemon::supervisor;
use crate::sys::{process, socket};

/// The socket of `--fd`, and systemd's by their paths.
fn inherited_sockets(fd: Option<i32>) -> Result<Vec<(Option<PathBuf>, OwnedFd)>> {
    let take = |fd: i32| {
        let socket = process::inherit(fd)?;
        socket::is_listening(&socket).with_context(|| format!("descriptor {fd}"))?;
        anyhow::Ok(socket)
    };
    let number = |name| std::env::var(name).ok().and_then(|text| text.parse::<u16>().ok());
    let for_us = std::env::var("LISTEN_PID") == Ok(std::process::id().to_string());
    let activated = (3..).take(number("LISTEN_FDS").filter(|_| for_us).unwrap_or(0).into());
    let by_path = activated.filter(|&it| Some(it) != fd).map(|fd| {
        let socket = take(fd)?;
        Ok((
            Some(socket::bound_path(&socket).context("systemd passed a socket with no path")?),
            socket,
        ))
    });
    fd.map(|fd| Ok((None, take(fd)?))).into_iter().chain(by_path).collect()
}

pub fn run(mut flags: Serve) -> Result<()> {
    let inherited = inherited_sockets(flags.fd)?;
    flags.daemon.control = flags.daemon.control.map(std::path::absolute).transpose()?;
    let config = if let Some(path) = &flags.config {
        Config::read(path)?.overridden_by(flags.daemon)
    } else {
        ensure!(
            flags.disk.socket_path.is_some() || flags.fd.is_some(),
            "say where to listen: --socket-path, --fd or --config"
        );
        flags.disk.anchor(&std::env::current_dir().unwrap_or_default());
        Config { disk: vec![flags.disk], ..flags.daemon }
    };
    config.validate()?;
    if flags.check {
        return say_json(&config);
    }
    supervisor::run(&config, inherited, announce)
}

fn announce(disks: Vec<serde_json::Value>) {
    let disks = disks.into_iter().filter_map(|disk| serde_json::from_value(disk).ok());
    let text: String = disks.map(|disk: DiskStatus| render::introduction(&disk)).collect();
    say(text + "Ready.");
}
