//! The subcommands that move data: `move`, `park` and `unpark`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt;
use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::args::{Daemon, Park};
use super::ask::{ask, ask_until_signal};
use super::locate::NoDaemon;
use super::progress::Progress;
use super::signals::Caught;
use crate::api::status::DiskStatus;
use crate::api::{Moved, Request};
use crate::device::Spec;
use crate::text::quote::quoted;
use crate::text::size::Size;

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

/// The bytes that each disk has on each of its devices.
#[derive(PartialEq)]
struct Whereabouts(Vec<(String, Vec<(Spec, u64)>)>);

impl Whereabouts {
    fn now(daemon: &Daemon) -> Result<Self> {
        let disks: Vec<DiskStatus> = ask(daemon, &Request::List {})?;
        let of_disk = |disk: DiskStatus| {
            let homes = disk.homes.into_iter().filter(|home| home.bytes > 0);
            (disk.name, homes.map(|home| (home.device, home.bytes)).collect())
        };
        Ok(Self(disks.into_iter().map(of_disk).collect()))
    }

    /// Waits until the pieces that were on their way have arrived.
    fn at_rest(daemon: &Daemon) -> Result<Self> {
        let mut last = Self::now(daemon)?;
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(250));
            let now = Self::now(daemon)?;
            if !now.has_less_somewhere_than(&last) {
                return Ok(now);
            }
            last = now;
        }
        Ok(last)
    }

    /// Whether data has left a device. A disk that grows has only more.
    fn has_less_somewhere_than(&self, earlier: &Self) -> bool {
        earlier.0.iter().any(|(name, old_homes)| {
            let Some((_, homes)) = self.0.iter().find(|(other, _)| other == name) else {
                return false;
            };
            let bytes_on = |device| homes.iter().find(|(it, _)| it == device).map_or(0, |it| it.1);
            old_homes.iter().any(|(device, old_bytes)| bytes_on(device) < *old_bytes)
        })
    }
}

impl fmt::Display for Whereabouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of_disk = |(name, homes): &(String, Vec<(Spec, u64)>)| {
            let parts: Vec<_> = homes
                .iter()
                .map(|(device, bytes)| format!("{} on {device}", Size(*bytes)))
                .collect();
            (!parts.is_empty()).then(|| format!("'{name}' has {}", parts.join(" and ")))
        };
        f.write_str(&self.0.iter().filter_map(of_disk).collect::<Vec<_>>().join("; "))
    }
}

/// Makes a request that moves data, and waits until the GPUs that it has released are closed.
fn ask_to_move(
    daemon: &Daemon,
    request: &Request,
    signals: &Caught,
    progress: &mut Progress,
) -> Result<Moved> {
    let moved = ask_until_signal(daemon, request, signals, progress)?;
    // A serving process that ends in order to close a GPU's device nodes leaves this to the next.
    // The data has moved, whatever the answer.
    let _ = Whereabouts::now(daemon);
    Ok(moved)
}

/// If the move stops, the error says where the data is.
fn move_data(daemon: &Daemon, request: &Request, signals: &Caught) -> Result<Moved> {
    let before = Whereabouts::now(daemon)?;
    let mut progress = Progress::new();
    let error = match ask_to_move(daemon, request, signals, &mut progress) {
        Ok(moved) => return Ok(moved),
        Err(error) => error,
    };
    let has_begun = progress.has_begun();
    drop(progress);
    match Whereabouts::at_rest(daemon) {
        // A disk can grow on a device faster than data leaves it.
        Ok(now) if now.has_less_somewhere_than(&before) || (has_begun && now != before) => {
            Err(anyhow!("{error:#}. Part of the data has moved: {now}"))
        }
        Ok(now) => Err(anyhow!("{error:#}. Nothing has moved: {now}")),
        Err(_) => Err(error),
    }
}

/// Returns what to tell the user.
pub fn run(daemon: &Daemon, request: &Request, signals: &Caught) -> Result<String> {
    move_data(daemon, request, signals).map(|moved| describe(&moved))
}

/// Fails if a hold is named that no disk has, unless data was waiting to go back all the same.
pub fn unpark(daemon: &Daemon, disk: Option<String>, hold: Option<String>) -> Result<String> {
    let mut disks: Vec<DiskStatus> = ask(daemon, &Request::List {})?;
    disks.retain(|status| disk.as_ref().is_none_or(|name| *name == status.name));
    let holds: BTreeSet<_> = disks.iter().flat_map(|status| &status.life.holds).collect();
    // With no disk to show it, a hold may still stand for the disks to come.
    let unknown = hold.clone().filter(|hold| !disks.is_empty() && !holds.contains(hold));
    let moved = move_data(daemon, &Request::Unpark { disk, hold }, &Caught::new()?)?;
    if let Some(hold) = unknown.filter(|_| moved.bytes == 0) {
        bail!("no disk is parked under the name {}: `status` lists the holds", quoted(&hold));
    }
    Ok(describe(&moved))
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
    if is_absent(&target.daemon) {
        remark("No daemon is running, so nothing has to be parked.");
        return Ok(run_command(&command, signals).into());
    }
    let hold = Some(hold.unwrap_or(format!("command-{}", std::process::id())));
    let request = Request::Park {
        disk: target.disk.clone(),
        to,
        hold: hold.clone(),
        while_client_lives: true,
    };
    // A park that fails halfway is undone like one that has served its purpose.
    let status = ask_to_move(&target.daemon, &request, signals, &mut Progress::new());
    let status = status.map(|moved| {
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

fn is_absent(daemon: &Daemon) -> bool {
    match daemon.socket() {
        Ok(socket) => UnixStream::connect(socket).is_err_and(|it| {
            matches!(it.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
        }),
        Err(error) => error.is::<NoDaemon>(),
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
