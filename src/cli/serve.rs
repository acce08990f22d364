//! Starting the daemon, and `sweep`, which clears up after daemons that have gone.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::client::{default_sockets, socket_in_environment};
use super::output::{remark, say};
use super::{manage, render, sleep};
use crate::api::link::Manner;
use crate::config::{Config, DiskConfig};
use crate::device::catalog;
use crate::export::ublk::{self, Lease};
use crate::server::stow;
use crate::supervisor::{self, Callbacks, Launch, Parent, Sockets};
use crate::sys::process::{self, Role};
use crate::sys::{signals, socket};

pub const CALLBACKS: Callbacks = Callbacks { announce, on_control: sleep::guard };

#[derive(clap::Args)]
pub struct Serve {
    /// Serve the disks of this TOML file, whose keys are the flags' names
    #[arg(long, value_name = "FILE", conflicts_with_all = ["DiskConfig", "fd"])]
    config: Option<PathBuf>,
    /// Check the settings, and that the disks fit this host; print them as JSON and exit
    #[arg(long)]
    check: bool,
    /// Use this inherited Unix socket, listening or connected, in place of --socket-path
    #[arg(long, value_name = "N", conflicts_with_all = ["socket_path", "socket_group", "ublk"])]
    fd: Option<i32>,
    /// Print the back end's capabilities as JSON and exit
    #[arg(long)]
    print_capabilities: bool,
    #[command(flatten)]
    disk: DiskConfig,
    #[command(flatten)]
    daemon: Config,
}

pub fn run(Serve { config, check, fd, mut disk, mut daemon, .. }: Serve) -> Result<()> {
    let (sockets, stored) = inherit(fd)?;
    let here = std::env::current_dir().unwrap_or_default();
    daemon.anchor(&here);
    if config.is_none() && !daemon.transient {
        ensure!(disk.ublk || !daemon.host_disks, "--host-disks needs --ublk or --config");
        if fd.is_none() {
            let control = daemon.control.clone().or_else(socket_in_environment);
            disk.choose_socket(control.as_deref())?;
        }
        manage::check_not_standard_output(disk.save_on_exit.as_deref())?;
        disk.anchor(&here);
        daemon.disk = vec![disk];
    }
    let mut launch = Launch {
        flags: daemon,
        config_file: config.map(|path| here.join(path)),
        default_controls: Vec::new(),
        installed: std::env::current_exe()?,
        on_signal: Manner::of_a_signal_to(std::process::id()),
    };
    let earlier = (!stored.is_empty()).then(|| Parent::new(stored)).transpose()?;
    if let Some(parent) = earlier.as_ref().filter(|parent| parent.has_disks()) {
        log::debug!("systemd's descriptor store has the disks of the last run");
        launch.default_controls = default_sockets().unwrap_or_default();
        return parent.start_again(&launch, sockets, CALLBACKS);
    }
    let (config, record) = launch.read()?;
    if config.serves_host() && !check {
        ublk::leave_mount_namespace_of_container();
    }
    for disk in &config.disk {
        disk.warnings().iter().for_each(|warning| log::warn!("{}: {warning}", disk.name()));
    }
    let lease = config.serves_host().then(Lease::take).transpose()?;
    if check {
        config.check_host()?;
        config.check_fit()?.iter().for_each(|verdict| remark(verdict));
        return Ok(serde_json::to_string_pretty(&config).map(say)?);
    }
    // The folder may yet be mounted, and the disks are of use without it.
    if let Some(Err(error)) = config.park_to.as_ref().map(catalog::resolve) {
        log::warn!("park-to: {error:#}. Until that is mended, no data can leave a card");
    }
    if config.control.is_none() {
        launch.default_controls = default_sockets().unwrap_or_else(|error| {
            log::warn!("{error:#}. So this daemon has no control socket: name one with --control");
            Vec::new()
        });
    }
    if let Some(lease) = &lease {
        // This process sweeps once the daemon has gone, however that happens.
        let mut sweeper = Command::new("/proc/self/exe");
        sweeper.arg0("vram-sweep").args(["sweep", "--after", &lease.number.to_string()]);
        sweeper.args(config.lock_memory.then_some("--lock-memory"));
        sweeper.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        sweeper.spawn().context("cannot start the process that clears up after a kill")?;
    }
    let lease = lease.map(|lease| (lease.number, lease.file.into()));
    let parent = earlier.map_or_else(|| Parent::new(Vec::new()), Ok)?;
    parent.start(&launch, (config, record), sockets, lease, CALLBACKS)
}

/// Takes the descriptors that the process was started with: the disks' sockets, and by name what
/// systemd's descriptor store holds.
///
/// `sd_notify::listen_fds` will not do here. It sets close-on-exec, which `process::inherit` takes
/// as the sign that a descriptor has an owner already.
fn inherit(flag: Option<i32>) -> Result<(Sockets, Vec<(String, OwnedFd)>)> {
    let take_socket = |fd: i32| {
        let socket = process::inherit(fd)?;
        socket::is_listening(&socket).with_context(|| format!("descriptor {fd}"))?;
        anyhow::Ok(socket)
    };
    let (mut sockets, mut stored) = (Sockets::new(), Vec::new());
    sockets.extend(flag.map(take_socket).transpose()?.map(|socket| (None, socket)));
    let variable = |name| std::env::var(name).unwrap_or_default();
    let is_for_us = variable("LISTEN_PID") == std::process::id().to_string();
    let count = if is_for_us { variable("LISTEN_FDS").parse().unwrap_or(0) } else { 0 };
    let names = variable("LISTEN_FDNAMES");
    let names = names.split(':').chain(std::iter::repeat(""));
    for (fd, name) in (3..).zip(names).take(count).filter(|(fd, _)| Some(*fd) != flag) {
        if supervisor::is_held_descriptor(name) {
            stored.push((name.into(), process::inherit(fd)?));
            continue;
        }
        let socket = take_socket(fd)?;
        let path = socket::bound_path(&socket).context("systemd passed a socket with no path")?;
        sockets.push((Some(path), socket));
    }
    Ok((sockets, stored))
}

fn announce(disks: Vec<serde_json::Value>) {
    let disks: Vec<_> = disks.into_iter().flat_map(serde_json::from_value).collect();
    say(render::introduction(&disks) + "Ready.");
}

#[derive(clap::Args)]
pub struct Sweep {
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

pub fn sweep(options: &Sweep) -> Result<()> {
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
            // If swapped out to a dead disk, this process could never wake. An error is ignored,
            // since the daemon gets the same error and reports it.
            let _ = process::lock_memory(Role::Host);
        }
        Lease::await_end(lease)?;
    }
    ublk::sweep()
}
