//! The subcommands that move data: `move`, `park` and `unpark`.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};

use super::args::{Daemon, Park};
use super::ask::{ask, ask_until_signal};
use super::signals::Caught;
use crate::daemon::control::{Moved, Request};
use crate::daemon::status::DiskStatus;
use crate::quote::quoted;
use crate::size::Size;

/// The statuses that a shell gives for a command that it cannot run, or cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

fn describe(moved: &Moved) -> String {
    let Moved { bytes, seconds, .. } = *moved;
    let mut text = if bytes == 0 {
        "Nothing had to move.".into()
    } else {
        format!(
            "Moved {} in {seconds:.2} s ({:.1} GB/s).",
            Size(bytes),
            bytes as f64 / seconds / 1e9
        )
    };
    for device in &moved.released {
        text += &format!(" {device} is released.");
    }
    for device in &moved.lost_in_a_crash {
        text += &format!("\nThe data on {device} is LOST if the serving process crashes.");
    }
    for hold in &moved.holds {
        text += &format!("\nData stays parked for '{hold}', until: unpark --hold {hold}");
    }
    text
}

/// Where each disk's data is.
fn whereabouts(daemon: &Daemon) -> Result<String> {
    let disks: Vec<DiskStatus> = ask(daemon, &Request::List {})?;
    let of_disk = |disk: &DiskStatus| {
        let homes = disk.homes.iter().filter(|home| home.bytes > 0);
        let parts: Vec<_> =
            homes.map(|home| format!("{} on {}", Size(home.bytes), home.device)).collect();
        (!parts.is_empty()).then(|| format!("'{}' has {}", disk.name, parts.join(" and ")))
    };
    Ok(disks.iter().filter_map(of_disk).collect::<Vec<_>>().join("; "))
}

/// The same, once the pieces that were on their way have arrived.
fn final_whereabouts(daemon: &Daemon) -> Result<String> {
    let mut last = whereabouts(daemon)?;
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(250));
        let now = whereabouts(daemon)?;
        if now == last {
            break;
        }
        last = now;
    }
    Ok(last)
}

/// Makes a request that moves data, and waits until the GPUs that it has released are closed.
fn ask_to_move(daemon: &Daemon, request: &Request, signals: &Caught) -> Result<Moved> {
    let moved = ask_until_signal(daemon, request, signals)?;
    // A serving process that ends in order to close a GPU's device nodes leaves this to the next.
    // The data has moved, whatever the answer.
    let _ = whereabouts(daemon);
    Ok(moved)
}

/// Returns what to tell the user. If the move stops, the error says where the data is.
pub fn run(daemon: &Daemon, request: &Request, signals: &Caught) -> Result<String> {
    let before = whereabouts(daemon)?;
    let error = match ask_to_move(daemon, request, signals) {
        Ok(moved) => return Ok(describe(&moved)),
        Err(error) => error,
    };
    match final_whereabouts(daemon) {
        Ok(now) if now == before => Err(anyhow!("{error:#}. Nothing has moved: {now}")),
        Ok(now) => Err(anyhow!("{error:#}. Part of the data has moved: {now}")),
        Err(_) => Err(error),
    }
}

/// It is no error, since a hook unparks whether or not its `park` has come through.
pub fn warn_if_unknown(daemon: &Daemon, hold: &str, disk: Option<&str>) -> Result<()> {
    let mut disks: Vec<DiskStatus> = ask(daemon, &Request::List {})?;
    disks.retain(|status| disk.is_none_or(|name| name == status.name));
    if !disks.iter().any(|status| status.life.holds.iter().any(|name| name == hold)) {
        log::warn!("no disk is parked under the name {}", quoted(hold));
    }
    Ok(())
}

/// Standard output is the command's, so we speak on standard error.
fn remark(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Parks, runs the command and unparks, however the command ends. Returns the command's status.
pub fn park_around(park: Park, signals: &Caught) -> Result<ExitCode> {
    let Park { to, hold, command, target } = park;
    if !program_exists(Path::new(&command[0])) {
        log::error!("cannot find {}, so nothing is parked", quoted(&command[0].to_string_lossy()));
        return Ok(NOT_FOUND.into());
    }
    let hold = Some(hold.unwrap_or(format!("command-{}", std::process::id())));
    let request = Request::Park {
        disk: target.disk.clone(),
        to,
        hold: hold.clone(),
        while_client_lives: true,
    };
    // A park that fails halfway is undone like one that has served its purpose.
    let status = ask_to_move(&target.daemon, &request, signals).map(|moved| {
        remark(&describe(&moved));
        run_command(&command, signals)
    });
    // A signal that was meant for the command must not cancel this.
    signals.take();
    let unparked = run(&target.daemon, &Request::Unpark { disk: target.disk, hold }, signals);
    match (status?, unparked) {
        (status, Ok(text)) => {
            remark(&text);
            Ok(status.into())
        }
        (status, Err(error)) => {
            log::error!("the data stays parked until `unpark`: {error:#}");
            Ok(status.max(1).into())
        }
    }
}

/// A mistyped name should not cost two moves of all the data.
fn program_exists(program: &Path) -> bool {
    let is_a_path = program.as_os_str().as_encoded_bytes().contains(&b'/');
    match std::env::var_os("PATH") {
        _ if is_a_path => program.exists(),
        Some(path) => std::env::split_paths(&path).any(|folder| folder.join(program).exists()),
        // The C library then has a search path of its own.
        None => true,
    }
}

/// Returns the status as a shell would give it.
fn run_command(words: &[OsString], signals: &Caught) -> u8 {
    let mut child = match Command::new(&words[0]).args(&words[1..]).spawn() {
        Ok(child) => child,
        Err(error) => {
            log::error!("cannot run {}: {error}", quoted(&words[0].to_string_lossy()));
            return if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
        }
    };
    loop {
        // The terminal sends its own signals to the command too, and twice might mean more.
        let to_pass_on = match signals.take() {
            Some(libc::SIGTERM) => Some(Signal::TERM),
            Some(libc::SIGHUP) => Some(Signal::HUP),
            _ => None,
        };
        if let Some(signal) = to_pass_on {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
        match child.try_wait() {
            Ok(None) => std::thread::sleep(Duration::from_millis(50)),
            Ok(Some(status)) => {
                return status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
                    as u8;
            }
            Err(_) => return 1,
        }
    }
}
