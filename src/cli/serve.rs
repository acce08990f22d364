//! Starting the daemon.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::args::Serve;
use super::output::{say, say_json};
use super::{images, locate, render, sleep, sweep};
use crate::api::link::Manner;
use crate::api::status::DiskStatus;
use crate::export::ublk::Lease;
use crate::supervisor::{self, Callbacks, Inheritance, Launch, Parent, Sockets};
use crate::sys::{process, socket};

const CALLBACKS: Callbacks = Callbacks { announce, on_control: sleep::guard };

/// What the process was started with.
#[derive(Default)]
struct Inherited {
    sockets: Sockets,
    /// From systemd's descriptor store, by name.
    held: Vec<(String, OwnedFd)>,
}

impl Inherited {
    fn take(flag: Option<i32>) -> Result<Self> {
        let take_socket = |fd: i32| {
            let socket = process::inherit(fd)?;
            socket::is_listening(&socket).with_context(|| format!("descriptor {fd}"))?;
            anyhow::Ok(socket)
        };
        let mut inherited = Self::default();
        if let Some(fd) = flag {
            inherited.sockets.push((None, take_socket(fd)?));
        }
        let variable = |name| std::env::var(name).unwrap_or_default();
        let is_for_us = variable("LISTEN_PID") == std::process::id().to_string();
        let count = if is_for_us { variable("LISTEN_FDS").parse().unwrap_or(0) } else { 0 };
        let names = variable("LISTEN_FDNAMES");
        let names = names.split(':').chain(std::iter::repeat(""));
        for (fd, name) in (3..).zip(names).take(count).filter(|(fd, _)| Some(*fd) != flag) {
            if supervisor::is_held_descriptor(name) {
                inherited.held.push((name.into(), process::inherit(fd)?));
            } else {
                let socket = take_socket(fd)?;
                let path =
                    socket::bound_path(&socket).context("systemd passed a socket with no path")?;
                inherited.sockets.push((Some(path), socket));
            }
        }
        Ok(inherited)
    }
}

fn launch_of(flags: Serve) -> Result<Launch> {
    let Serve { config, fd, mut disk, mut daemon, .. } = flags;
    let here = std::env::current_dir().unwrap_or_default();
    daemon.anchor(&here);
    if config.is_none() {
        let has_disk = disk.socket_path.is_some() || fd.is_some() || disk.ublk;
        ensure!(has_disk || !daemon.host_disks, "--host-disks needs --ublk or --config");
        ensure!(has_disk, "say where to listen: --socket-path, --fd or --config, or give --ublk");
        images::check_not_standard_output(disk.save_on_exit.as_deref())?;
        disk.anchor(&here);
        daemon.disk = vec![disk];
    }
    Ok(Launch {
        flags: daemon,
        config_file: config.map(|path| here.join(path)),
        default_controls: Vec::new(),
        installed: std::env::current_exe()?,
        on_signal: Manner::of_a_signal_to(std::process::id()),
    })
}

pub fn run(flags: Serve) -> Result<()> {
    let Inherited { sockets, held } = Inherited::take(flags.fd)?;
    let is_a_check = flags.check;
    let mut launch = launch_of(flags)?;
    let earlier = (!held.is_empty()).then(|| Parent::new(held)).transpose()?;
    if let Some(parent) = earlier.as_ref().filter(|parent| parent.has_disks()) {
        launch.default_controls = locate::default_sockets().map(Vec::from).unwrap_or_default();
        return parent.start_again(&launch, sockets, CALLBACKS);
    }
    let (config, record) = launch.read()?;
    if config.serves_host() && !is_a_check {
        crate::export::ublk::leave_mount_namespace_of_container();
    }
    for disk in &config.disk {
        disk.warnings().iter().for_each(|warning| log::warn!("{}: {warning}", disk.name()));
    }
    let lease = config.serves_host().then(Lease::take).transpose()?;
    if is_a_check {
        config.check_host()?;
        return say_json(&config);
    }
    if config.control.is_none() {
        launch.default_controls = default_controls();
    }
    if let Some(lease) = &lease {
        sweep::after(lease, config.lock_memory)?;
    }
    let lease = lease.map(|lease| (lease.number, lease.file.into()));
    let parent = earlier.map_or_else(|| Parent::new(Vec::new()), Ok)?;
    parent.start(&launch, (config, record), sockets, lease, CALLBACKS)
}

/// Runs the daemon that this process has inherited. Its flags were read when that daemon started.
pub fn resume(inheritance: Inheritance) -> Result<()> {
    supervisor::resume(inheritance, CALLBACKS)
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
