//! The subcommands that talk to a running daemon.

use std::path::absolute;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::args::{Daemon, Operation, Target, View};
use super::ask::ask;
use super::{render, restart, say, say_json, top};
use crate::daemon::control::{Moved, Request};
use crate::quote::shown;
use crate::size::Size;

fn view<T: DeserializeOwned>(
    view: &View,
    request: &Request,
    render: fn(&T) -> String,
) -> Result<()> {
    if view.json {
        return say_json(&ask::<Value>(&view.daemon, request)?);
    }
    say(render(&ask(&view.daemon, request)?));
    Ok(())
}

fn relocate(daemon: &Daemon, request: &Request) -> Result<String> {
    let Moved { bytes, seconds, released } = ask(daemon, request)?;
    let released: String =
        released.iter().map(|device| format!(" {device} is released.")).collect();
    Ok(format!(
        "Moved {} in {seconds:.2} s ({:.1} GB/s).{released}",
        Size(bytes),
        bytes as f64 / seconds / 1e9
    ))
}

pub fn run(operation: Operation) -> Result<()> {
    say(match operation {
        Operation::Status(options) => return view(&options, &Request::Status {}, render::status),
        Operation::List(options) => {
            return view(&options, &Request::List {}, |disks: &Vec<_>| render::list(disks));
        }
        Operation::Top(daemon) => return top::run(&daemon),
        Operation::Add { daemon, mut disk } => {
            disk.anchor(&std::env::current_dir()?);
            render::introduction(&ask(&daemon, &Request::Add { disk, owner: None })?)
        }
        Operation::Remove { name, force, daemon } => {
            ask::<Value>(&daemon, &Request::Remove { disk: name.clone(), force, owner: None })?;
            format!("Removed {name}.")
        }
        Operation::Move { from, to, target: Target { daemon, disk } } => {
            relocate(&daemon, &Request::Move { disk, from, to })?
        }
        Operation::Park(Target { daemon, disk }) => relocate(&daemon, &Request::Park { disk })?,
        Operation::Unpark(Target { daemon, disk }) => relocate(&daemon, &Request::Unpark { disk })?,
        Operation::Save { file, target: Target { daemon, disk } } => {
            ask::<Value>(&daemon, &Request::Save { disk, file: absolute(&file)? })?;
            format!("Saved {}.", shown(&file))
        }
        Operation::Wipe(Target { daemon, disk }) => {
            ask::<Value>(&daemon, &Request::Wipe { disk }).map(|_| "Wiped.".into())?
        }
        Operation::Limit { max_iops, max_bandwidth, target: Target { daemon, disk } } => {
            format!(
                "Limits: {}.",
                render::limits(ask(&daemon, &Request::Limit { disk, max_iops, max_bandwidth })?)
            )
        }
        Operation::Restart { binary, only_unseen, daemon } => {
            restart::run(&daemon, binary.map(absolute).transpose()?, only_unseen)?
        }
    });
    Ok(())
}
