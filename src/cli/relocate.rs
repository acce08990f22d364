//! The subcommands that move data: `move`, `park` and `unpark`.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::client::{Daemon, Signals, Target};
use super::output::{ProgressMeter, remark, say};
use super::{child, render};
use crate::api::status::DiskStatus;
use crate::api::{Call, Moved, Request};
use crate::device::Spec;
use crate::text::quote::quoted;
use crate::text::size::Size;

#[derive(clap::Args)]
pub struct Park {
    /// Where to: ram or file:DIR [default: the daemon's --park-to]
    #[arg(long, value_name = "SPEC")]
    to: Option<Spec>,
    /// Park under this name, which only an `unpark` of the same name ends [default: user]
    #[arg(long, value_name = "NAME")]
    hold: Option<String>,
    #[command(flatten)]
    target: Target,
    /// Run this, unpark however it ends, and exit with its status
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn move_between(target: Target, from: Spec, to: Spec) -> Result<String> {
    let request = Request::Move { disk: target.disk(), from: anchored(from)?, to: anchored(to)? };
    move_data(&target.daemon, &request, &Signals::catch()?).map(|moved| describe(&moved))
}

/// With a command, this unparks however the command ends, and returns the command's status.
pub fn park(Park { to, hold, target, command }: Park) -> Result<ExitCode> {
    let (disk, daemon) = (target.disk(), target.daemon);
    let (to, signals) = (to.map(anchored).transpose()?, &Signals::catch()?);
    let Some(program) = command.first() else {
        let request = Request::Park { disk, to, hold, while_client_lives: false };
        say(describe(&move_data(&daemon, &request, signals)?));
        return Ok(ExitCode::SUCCESS);
    };
    // A mistyped name should not cost two moves of all the data.
    if let Err(status) = child::check(program, "nothing is parked") {
        return Ok(status.into());
    }
    // Standard output is the command's, so ours goes to standard error.
    if daemon.is_absent() {
        remark("No daemon is running, so nothing has to be parked.");
        return Ok(child::run(child::command(&command), signals).into());
    }
    let hold = Some(hold.unwrap_or(format!("command-{}", std::process::id())));
    let unpark = Request::Unpark { disk: disk.clone(), hold: hold.clone() };
    let park = Request::Park { disk, to, hold, while_client_lives: true };
    // The unpark below also runs if the park fails, since part of the data may have moved.
    let parked = ask(&daemon, &park, signals, &mut ProgressMeter::default());
    let status = parked.map(|moved| {
        remark(&describe(&moved));
        child::run(child::command(&command), signals)
    });
    // A signal that was meant for the command must not cancel the unpark.
    signals.take();
    if daemon.is_absent() {
        return Ok(status?.into());
    }
    let unparked = move_data(&daemon, &unpark, signals);
    let status = status?;
    match &unparked {
        Ok(moved) => remark(&describe(moved)),
        Err(error) => log::error!("the data stays parked for now: {error:#}"),
    }
    Ok(if unparked.is_ok() { status } else { status.max(1) }.into())
}

/// Fails if no disk has a park request of that name, unless data was waiting to go back anyway.
pub fn unpark(target: &Target, hold: Option<String>) -> Result<String> {
    let disks = target.disks()?;
    // A daemon with no disk may still have a park request, for the disks that are added later.
    let is_known = |name| disks.is_empty() || disks.iter().any(|it| it.life.holds.contains(name));
    let request = Request::Unpark { disk: target.disk(), hold: hold.clone() };
    let moved = move_data(&target.daemon, &request, &Signals::catch()?)?;
    if let Some(name) = hold.as_ref().filter(|name| moved.bytes == 0 && !is_known(name)) {
        bail!("no disk is parked under the name {}: `status` lists the names", quoted(name));
    }
    Ok(describe(&moved))
}

fn anchored(mut device: Spec) -> Result<Spec> {
    device.anchor(&std::env::current_dir()?);
    Ok(device)
}

fn describe(moved: &Moved) -> String {
    let (seconds, rate) = (moved.seconds, moved.bytes as f64 / moved.seconds / 1e9);
    let mut text = match moved.bytes {
        0 => "Nothing had to move.".into(),
        bytes => format!("Moved {} in {seconds:.2} s ({rate:.1} GB/s).", Size(bytes)),
    };
    for device in &moved.released {
        text += &format!(" {device} is released.");
    }
    for device in &moved.lost_in_a_crash {
        text += &format!("\nThe data on {device} is LOST if the serving process crashes.");
    }
    for name in &moved.holds {
        text += &format!("\nData stays parked for '{name}', until: unpark --hold {name}");
    }
    for remark in moved.crowded_cards.iter().flat_map(render::card_remarks) {
        text += &format!("\n{remark}.");
    }
    text
}

/// Makes a request that moves data, and waits until the GPUs that it has released are closed.
fn ask(
    daemon: &Daemon,
    request: &Request,
    cancel: &Signals,
    bar: &mut ProgressMeter,
) -> Result<Moved> {
    let is_cancelled = &|| cancel.take().is_some();
    let call = Call { path: daemon.socket()?, request, files: &[], is_cancelled };
    // A serving process may exit in order to close a GPU's device nodes, and then only its
    // successor can list the disks. The data has moved, whatever the answer.
    call.make(|done, total| bar.show(done, total)).inspect(|_| drop(daemon.disks()))
}

/// Like [`ask`], with an error that says where the data is.
fn move_data(daemon: &Daemon, request: &Request, signals: &Signals) -> Result<Moved> {
    let (before, mut progress) = (daemon.disks()?, ProgressMeter::default());
    let outcome = ask(daemon, request, signals, &mut progress);
    let Err(error) = outcome else { return outcome };
    let has_begun = progress.has_begun();
    drop(progress);
    let Ok(now) = disks_at_rest(daemon) else { return Err(error) };
    // A disk can grow on a device faster than data leaves it.
    let has_moved = has_shrunk(&before, &now) || (has_begun && has_shrunk(&now, &before));
    let what = if has_moved { "Part of the data" } else { "Nothing" };
    bail!("{error:#}. {what} has moved: {}", now.iter().filter_map(placement).join("; "))
}

/// Waits until the pieces that were being moved have arrived.
fn disks_at_rest(daemon: &Daemon) -> Result<Vec<DiskStatus>> {
    let mut now = daemon.disks()?;
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(250));
        let last = std::mem::replace(&mut now, daemon.disks()?);
        if !has_shrunk(&last, &now) {
            break;
        }
    }
    Ok(now)
}

/// Whether some disk has less data on some device in `new` than in `old`.
fn has_shrunk(old: &[DiskStatus], new: &[DiskStatus]) -> bool {
    old.iter().cartesian_product(new).filter(|(old, new)| old.name == new.name).any(|(old, new)| {
        old.homes.iter().any(|was| {
            let now = new.homes.iter().find(|it| it.device == was.device && it.bytes > 0);
            now.map_or(0, |it| it.bytes) < was.bytes
        })
    })
}

fn placement(disk: &DiskStatus) -> Option<String> {
    let parts = disk.homes.iter().filter(|part| part.bytes > 0);
    let parts = parts.map(|part| format!("{} on {}", Size(part.bytes), part.device)).join(" and ");
    (!parts.is_empty()).then(|| format!("'{}' has {parts}", disk.name))
}
