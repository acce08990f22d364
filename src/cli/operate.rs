//! The subcommands that talk to a running daemon.

use std::io::{IsTerminal, Write};
use std::path::absolute;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::args::{Daemon, Operation, Target, View};
use super::{render, say, say_json, top};
use crate::daemon::control::{self, Moved, Request};
use crate::size::Size;

/// Makes a request. Progress goes to standard error: in place on a terminal, else by tenths.
pub fn ask<T: DeserializeOwned>(daemon: &Daemon, request: &Request) -> Result<T> {
    let (terminal, mut shown) = (std::io::stderr().is_terminal(), None);
    let result = control::call(&daemon.control, request, |done, total| {
        let percent = (done * 100).checked_div(total).unwrap_or(100);
        if shown.replace(percent / 10) != Some(percent / 10) || terminal {
            let (start, end) = if terminal { ("\r\x1b[K", "") } else { ("", "\n") };
            let _ = write!(
                std::io::stderr(),
                "{start}{percent:3}%  {} of {}{end}",
                Size(done),
                Size(total)
            );
        }
    });
    if terminal && shown.is_some() {
        let _ = writeln!(std::io::stderr());
    }
    Ok(serde_json::from_value(result?)?)
}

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
            render::introduction(&ask(&daemon, &Request::Add { disk })?)
        }
        Operation::Remove { name, force, daemon } => {
            ask::<Value>(&daemon, &Request::Remove { disk: name.clone(), force })?;
            format!("Removed {name}.")
        }
        Operation::Move { from, to, target: Target { daemon, disk } } => {
            relocate(&daemon, &Request::Move { disk, from, to })?
        }
        Operation::Park(Target { daemon, disk }) => relocate(&daemon, &Request::Park { disk })?,
        Operation::Unpark(Target { daemon, disk }) => relocate(&daemon, &Request::Unpark { disk })?,
        Operation::Save { file, target: Target { daemon, disk } } => {
            ask::<Value>(&daemon, &Request::Save { disk, file: absolute(&file)? })?;
            format!("Saved {}.", file.display())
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
        Operation::Restart { binary, daemon } => {
            let new: Value =
                ask(&daemon, &Request::Restart { binary: binary.map(absolute).transpose()? })?;
            format!(
                "Version {} serves, as process {}.",
                new["version"].as_str().unwrap_or("?"),
                new["pid"]
            )
        }
    });
    Ok(())
}
