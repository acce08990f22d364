//! The subcommands that talk to a running daemon.

use std::fs::File;
use std::path::{PathBuf, absolute};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::args::{Daemon, Operation, Target, View};
use super::ask::{ask, ask_with_file, check_no_other_daemon};
use super::output::{say, say_json};
use super::signals::Caught;
use super::{images, migrate, relocate, render, restart, top};
use crate::api::{Done, HandOverAction, HandedOver, Reloaded, Request, Resized, Stopped};
use crate::device::Spec;
use crate::disk::Process;
use crate::text::quote::{quoted, shown};

/// How long a daemon whose disks are wiped may take to exit.
const EXIT: Duration = Duration::from_secs(5);

pub fn run(operation: Operation) -> Result<ExitCode> {
    let text = match operation {
        Operation::Status(view) => {
            let mut status: Value = ask(&view.target.daemon, &Request::Status {})?;
            keep_only(&mut status["disks"], &view)?;
            if view.json {
                return say_json(&status).map(|()| ExitCode::SUCCESS);
            }
            render::status(&serde_json::from_value(status)?)
        }
        Operation::List(view) => {
            let mut disks: Value = ask(&view.target.daemon, &Request::List {})?;
            keep_only(&mut disks, &view)?;
            if view.json {
                return say_json(&disks).map(|()| ExitCode::SUCCESS);
            }
            render::list(&serde_json::from_value::<Vec<_>>(disks)?)
        }
        Operation::Top(daemon) => return top::run(&daemon).map(|()| ExitCode::SUCCESS),
        Operation::Add { daemon, disk } => images::add(&daemon, disk)?,
        Operation::Remove { name, force, target } => {
            let name = name.or(target.disk).context("say which disk to remove, with --disk")?;
            check_no_other_daemon(&target.daemon, Some(&name))?;
            ask::<Done>(
                &target.daemon,
                &Request::Remove { disk: name.clone(), force, owner: None },
            )?;
            format!("Removed {name}.")
        }
        Operation::Move { from, to, target: Target { daemon, disk } } => {
            let request = Request::Move { disk, from: anchored(from)?, to: anchored(to)? };
            relocate::run(&daemon, &request, &Caught::new()?)?
        }
        Operation::Park(mut park) => {
            park.to = park.to.map(anchored).transpose()?;
            if !park.command.is_empty() {
                return relocate::park_around(park, &Caught::new()?);
            }
            let Target { daemon, disk } = park.target;
            let request =
                Request::Park { disk, to: park.to, hold: park.hold, while_client_lives: false };
            relocate::run(&daemon, &request, &Caught::new()?)?
        }
        Operation::Unpark { hold, target: Target { daemon, disk } } => {
            relocate::unpark(&daemon, disk, hold)?
        }
        Operation::Save { file, target } => images::save(&target, &file)?,
        Operation::Mirror(options) => migrate::mirror(&options)?,
        Operation::Receive(options) => return migrate::receive(options),
        Operation::HandOver { cancel, target } => hand_over(target, cancel)?.into(),
        Operation::Wipe { force, target: Target { daemon, disk } } => {
            check_no_other_daemon(&daemon, disk.as_deref())?;
            ask::<Done>(&daemon, &Request::Wipe { disk, force })?;
            "Wiped.".into()
        }
        Operation::Limit { max_iops, max_bandwidth, memory_limit, target } => {
            let request =
                Request::Limit { disk: target.disk, max_iops, max_bandwidth, memory_limit };
            let limits = render::limits(ask(&target.daemon, &request)?);
            match memory_limit {
                Some(size) => format!("Limits: {limits}. The disk may take {size} of memory."),
                None => format!("Limits: {limits}."),
            }
        }
        Operation::Resize { size, target: Target { daemon, disk } } => {
            let Resized { disk: name, .. } = ask(&daemon, &Request::Resize { disk, size })?;
            format!("'{name}' has {size}. What the guest keeps on it has to be grown there.")
        }
        Operation::Reload { config, dry_run, daemon } => return reload(&daemon, config, dry_run),
        Operation::Stop { discard, daemon } => stop(&daemon, discard)?.into(),
        Operation::Restart { binary, daemon } => {
            restart::run(&daemon, binary.map(absolute).transpose()?)?
        }
    };
    say(text);
    Ok(ExitCode::SUCCESS)
}

fn anchored(mut device: Spec) -> Result<Spec> {
    device.anchor(&std::env::current_dir()?);
    Ok(device)
}

/// Leaves only the disk that the user has named, if any, in a list of statuses.
fn keep_only(disks: &mut Value, view: &View) -> Result<()> {
    if let (Some(name), Some(disks)) = (&view.target.disk, disks.as_array_mut()) {
        disks.retain(|disk| disk["name"] == name.as_str());
        ensure!(!disks.is_empty(), "there is no disk {}", quoted(name));
    }
    Ok(())
}

fn hand_over(Target { daemon, disk }: Target, cancel: bool) -> Result<&'static str> {
    let action = if cancel { HandOverAction::Cancel } else { HandOverAction::Announce };
    if cancel {
        check_no_other_daemon(&daemon, disk.as_deref())?;
    }
    let outcome: HandedOver = ask(&daemon, &Request::HandOver { disk, action })?;
    Ok(if !cancel {
        "The disk is kept for its guest, until that is back."
    } else if outcome.was_wiped {
        "Wiped, since the disk has --wipe-on-disconnect and its guest has left."
    } else {
        "No hand-over or mirror is pending now. The disk's contents are unchanged."
    })
}

/// Returns once the daemon has gone, so that the next can have its sockets.
fn stop(daemon: &Daemon, discard: bool) -> Result<&'static str> {
    check_no_other_daemon(daemon, None)?;
    let stopped: Stopped = ask(daemon, &Request::Stop { discard })?;
    let process = Process::with_id(stopped.pid);
    let began = Instant::now();
    // In another process namespace, the id is not the daemon's.
    while process.is_some_and(|it| it.started.is_some() && !it.has_ended())
        && began.elapsed() < EXIT
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok("Stopped.")
}

fn reload(daemon: &Daemon, config: Option<PathBuf>, dry_run: bool) -> Result<ExitCode> {
    let config = config.map(absolute).transpose()?;
    let request = |attached| Request::Reload { config: config.clone(), attached, dry_run };
    let outcome: Reloaded = match &config {
        Some(path) => {
            let open = || File::open(path).with_context(|| shown(path));
            ask_with_file(daemon, path, open, request)?.0
        }
        None => ask(daemon, &request(false))?,
    };
    say(render::reloaded(&outcome, dry_run));
    Ok(if outcome.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
