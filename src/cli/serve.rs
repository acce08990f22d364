//! Starting the daemon.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::args::Serve;
use super::output::{say, say_json};
use super::{images, locate, render, sweep};
use crate::config::Config;
use crate::daemon::DaemonRecord;
use crate::daemon::status::DiskStatus;
use crate::daemon::supervisor::{self, Launch};
use crate::sys::{process, socket};
use crate::ublk::Lease;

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
    let here = std::env::current_dir().unwrap_or_default();
    flags.daemon.anchor(&here);
    let park_to_flag = flags.daemon.park_to.clone();
    let (config, record) = if let Some(path) = &flags.config {
        let in_file = Config::read(path)?;
        let config = in_file.clone().overridden_by(flags.daemon);
        let record = DaemonRecord::new(&config, Some((&here.join(path), &in_file)), park_to_flag);
        (config, record)
    } else {
        let has_disk = flags.disk.socket_path.is_some() || flags.fd.is_some() || flags.disk.ublk;
        ensure!(has_disk || !flags.daemon.host_disks, "--host-disks needs --ublk or --config");
        ensure!(has_disk, "say where to listen: --socket-path, --fd or --config, or give --ublk");
        images::check_not_standard_output(flags.disk.save_on_exit.as_deref())?;
        flags.disk.anchor(&here);
        let config = Config { disk: vec![flags.disk], ..flags.daemon };
        let record = DaemonRecord::new(&config, None, park_to_flag);
        (config, record)
    };
    config.validate()?;
    if config.serves_host() && !flags.check {
        crate::ublk::leave_mount_namespace_of_container();
    }
    for disk in &config.disk {
        disk.warnings().iter().for_each(|warning| log::warn!("{}: {warning}", disk.name()));
    }
    let lease = config.serves_host().then(Lease::take).transpose()?;
    if flags.check {
        config.check_host()?;
        return say_json(&config);
    }
    let default_controls = if config.control.is_some() { Vec::new() } else { default_controls() };
    if let Some(lease) = &lease {
        sweep::after(lease, config.lock_memory)?;
    }
    let lease = lease.map(|lease| (lease.number, lease.file.into()));
    supervisor::run(Launch { config, record, inherited, lease, default_controls, announce })
}

fn default_controls() -> Vec<PathBuf> {
    locate::default_sockets().map(Vec::from).unwrap_or_else(|error| {
        log::warn!("{error:#}. So this daemon has no control socket: name one with --control");
        Vec::new()
    })
}

fn announce(disks: Vec<serde_json::Value>) {
    let disks: Vec<DiskStatus> =
        disks.into_iter().filter_map(|disk| serde_json::from_value(disk).ok()).collect();
    let mut text: String = disks.iter().map(render::introduction).collect();
    if let Some(disk) = disks.first() {
        text += &render::how_to_use(disk);
    }
    say(text + "Ready.");
}
