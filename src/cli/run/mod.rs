//! `run`: a VMM in the foreground, with a disk that lasts as long as it does.
//!
//! The disk goes into the user's usual daemon, where other commands see it and disks on one base
//! share its cache. If there is none, `run` starts one that ends with its last disk. The daemon
//! itself removes the disk if `run` is killed.

pub mod cloud_hypervisor;
pub mod qemu;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::client::{Daemon, SERVICE, Signals, default_sockets, wait_until};
use super::output::{for_shell, remark, say};
use super::{child, manage, render};
use crate::api::status::DiskStatus;
use crate::api::{self, ErrorCode, Request};
use crate::config::DiskConfig;
use crate::disk::Process;
use crate::sys::file::folder_of;
use crate::sys::process;
use crate::text::quote::shown;

/// The daemon notices within this time that a VMM has exited.
const EXIT_NOTICED: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// Print the VMM's command line, and start nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    daemon: Daemon,
    /// QEMU or cloud-hypervisor, with its arguments
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<String>,
    #[command(flatten)]
    disk: Box<DiskConfig>,
}

pub fn run(Options { dry_run, daemon, command, mut disk }: Options) -> Result<ExitCode> {
    ensure!(!disk.ublk, "--ublk makes a disk for this host, and not for a VM: leave it out");
    let control = control_socket(&daemon)?;
    let daemon = Daemon::at(control.clone());
    // Two of these commands must not both start a daemon, or choose the same name.
    let turn = take_turn(&control)?;
    choose_name(&daemon, &mut disk);
    disk.anchor(&std::env::current_dir()?);
    // The VMM of an earlier `run` may still be trying its own socket, and must not find this disk.
    let socket = control.with_file_name(format!("run-{}.sock", std::process::id()));
    disk.socket_path.get_or_insert(socket);
    disk.validate()?;
    let words = with_disk(command, &disk)?;
    if dry_run {
        say(words.iter().map(|word| for_shell(word)).collect::<Result<Vec<_>>>()?.join(" "));
        return Ok(ExitCode::SUCCESS);
    }
    let words = words.into_iter().map(OsString::from).collect_vec();
    if let Err(status) = child::check(&words[0], "nothing is started") {
        return Ok(status.into());
    }

    let owner = format!("run-{}", std::process::id());
    let added = add(&daemon, disk, &owner).inspect_err(|_| stop_if_unused(&daemon))?;
    drop(turn);
    remark(render::description(&added).trim_end());
    let mut vmm = child::command(&words);
    process::end_with_this_thread(&mut vmm);
    let status = child::run(vmm, &Signals::catch()?);

    let removed = remove(&daemon, &added.name, &owner);
    let _turn = take_turn(&control);
    stop_if_unused(&daemon);
    match removed {
        // The VMM has gone into the background, or has saved its guest.
        Err(error) if ErrorCode::of(&error) == ErrorCode::DataNeeded => {
            remark(&format!("The disk stays for as long as it is needed: {error:#}"));
        }
        removed => removed?,
    }
    Ok(status.into())
}

/// The first of the control sockets that other commands try, among those where we may add a disk.
fn control_socket(daemon: &Daemon) -> Result<PathBuf> {
    if let Some(path) = daemon.named_socket() {
        return Ok(std::path::absolute(path)?);
    }
    let has_service = rustix::process::geteuid().is_root() && UnixStream::connect(SERVICE).is_ok();
    Ok(if has_service { SERVICE.into() } else { default_sockets()?.remove(0) })
}

/// Locks the control socket's folder, until the result is dropped.
fn take_turn(control: &Path) -> Result<File> {
    let cannot_open = || format!("cannot open the folder of the control socket {}", shown(control));
    let folder = File::open(folder_of(control)).with_context(cannot_open)?;
    folder.lock()?;
    Ok(folder)
}

/// Numbers the default name if another disk has it. The guest sees the same serial either way.
fn choose_name(daemon: &Daemon, disk: &mut DiskConfig) {
    if disk.name.is_some() || disk.socket_path.is_some() {
        return;
    }
    let usual = disk.default_name();
    let others = daemon.disks().unwrap_or_default();
    let mut names =
        [usual.into()].into_iter().chain((2..).map(|number| format!("{usual}-{number}")));
    disk.name = Some(usual.into());
    disk.serial = Some(disk.serial());
    disk.name = names.find(|name| others.iter().all(|other| other.name != *name));
}

/// The VMM's command line, with the disk. Words before the VMM, such as `taskset 3`, stay.
fn with_disk(mut words: Vec<String>, disk: &DiskConfig) -> Result<Vec<String>> {
    let socket = disk.socket_path.as_deref().and_then(Path::to_str);
    let socket = socket.context("the socket's path is not UTF-8")?;
    let name = |word: &str| word.rsplit('/').next().unwrap_or_default().to_owned();
    let is_qemu = |word: &str| {
        name(word).starts_with("qemu-system-")
            || matches!(name(word).as_str(), "qemu" | "qemu-kvm" | "kvm")
    };
    let at = words.iter().position(|it| is_qemu(it) || name(it).starts_with("cloud-hypervisor"));
    let at = at.context(
        "`run` knows qemu-system-* and cloud-hypervisor. For another VMM, serve the disk with \
         `vhost-user-vram --socket-path PATH`, and give the VMM that socket and shared memory",
    )?;
    let mut arguments = words.split_off(at + 1);
    if is_qemu(&words[at]) {
        qemu::attach(&words[at], &mut arguments, socket, disk.num_queues)?;
    } else {
        cloud_hypervisor::attach(&mut arguments, socket)?;
    }
    Ok([words, arguments].concat())
}

/// Adds the disk, to a new daemon if there is none.
fn add(daemon: &Daemon, disk: Box<DiskConfig>, owner: &str) -> Result<DiskStatus> {
    let attempt = || {
        if daemon.is_absent() {
            start_daemon(daemon.socket()?)?;
        }
        manage::add(daemon, disk.clone(), Some(owner.into()))
    };
    attempt().or_else(|error| {
        // A daemon whose last `run` was killed may have been about to end.
        let is_leaving = ErrorCode::of(&error) == ErrorCode::Unavailable || daemon.is_absent();
        let has_left = is_leaving && wait_until(EXIT_NOTICED, || daemon.is_absent());
        if has_left { attempt() } else { Err(error) }
    })
}

fn start_daemon(control: &Path) -> Result<()> {
    let (log, passing_on) = child::pass_on_log(|line| {
        let is_trouble = line.starts_with("warning: ") || line.starts_with("error: ");
        is_trouble || std::env::var_os("RUST_LOG").is_some()
    })?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--transient", "--control"]).arg(control);
    command.current_dir("/").env_remove("NOTIFY_SOCKET");
    // It may outlive this command, so it gets neither our terminal's signals nor our output.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).process_group(0);
    let daemon = command.spawn().context("cannot start a daemon")?;
    drop(command);
    if !child::await_ready(daemon.stdout.context("the daemon has no output")?) {
        let _ = passing_on.join();
        anyhow::bail!("the daemon did not start: `vhost-user-vram doctor` may say why");
    }
    Ok(())
}

/// Removes the disk, unless somebody else has already.
fn remove(daemon: &Daemon, name: &str, owner: &str) -> Result<()> {
    let is_ours = |disk: &DiskStatus| disk.life.owner.as_deref() == Some(owner);
    if daemon.is_absent() || !daemon.disks()?.iter().any(is_ours) {
        return Ok(());
    }
    let mut outcome = Ok(());
    wait_until(EXIT_NOTICED, || {
        outcome = daemon.tell(&Request::Remove { disk: name.into(), force: false, owner: None });
        outcome.as_ref().err().is_none_or(|error| ErrorCode::of(error) != ErrorCode::DataNeeded)
    });
    outcome
}

fn stop_if_unused(daemon: &Daemon) {
    let request = Request::Stop { discard: false, if_unused: true };
    if let Ok(api::Stopped { pid }) = daemon.ask(&request) {
        wait_until(EXIT_NOTICED, || Process::with_id(pid).is_none_or(|it| it.started.is_none()));
    }
}
