//! Has the daemon add and remove a VM's disks.

use anyhow::{Context, Result};
use serde_json::Value;

use super::settings::Settings;
use super::vm::Vm;
use crate::config::DiskConfig;
use crate::daemon::control::{self, Request};
use crate::daemon::status::Status;

const TRIES: usize = 3;

fn ask(settings: &Settings, request: &Request) -> Result<Value> {
    control::call(&settings.control, request, |_, _| ())
}

fn status(settings: &Settings) -> Result<Status> {
    Ok(serde_json::from_value(ask(settings, &Request::Status {})?)?)
}

/// Runs `work`, and runs it again if it failed while the serving process was being replaced.
fn despite_crashes(settings: &Settings, work: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 1..TRIES {
        let before = status(settings)?.pid;
        let outcome = work();
        if outcome.is_ok() || status(settings)?.pid == before {
            return outcome;
        }
    }
    work()
}

/// The VM gets all of `disks`, blank, or none.
pub fn add(vm: &Vm, disks: &[DiskConfig], settings: &Settings) -> Result<()> {
    let added = despite_crashes(settings, || {
        // The last stop may have been missed, as on the source of a migration in Proxmox.
        remove_owned(vm, settings)?;
        for disk in disks {
            let owner = Some(vm.owner.clone());
            ask(settings, &Request::Add { disk: Box::new(disk.clone()), owner, attached: false })
                .with_context(|| format!("disk '{}'", disk.name()))?;
        }
        Ok(())
    });
    if added.is_err() {
        // The first error says why the VM does not start, and the stop that follows tries again.
        let _ = remove(vm, settings);
    }
    added
}

pub fn remove(vm: &Vm, settings: &Settings) -> Result<()> {
    // This runs for every VM that stops. One that has no disk must not depend on the daemon.
    let mut sockets = std::fs::read_dir(settings.socket_folder()).into_iter().flatten().flatten();
    if !sockets.any(|socket| vm.implies(&socket.path())) {
        return Ok(());
    }
    despite_crashes(settings, || remove_owned(vm, settings))
}

/// A disk that is in use is never removed, whoever is using it. The others still are.
fn remove_owned(vm: &Vm, settings: &Settings) -> Result<()> {
    let mut outcome = Ok(());
    for disk in status(settings)?.disks {
        if disk.life.owner.as_ref() == Some(&vm.owner) {
            let request = Request::Remove { disk: disk.name, force: false, owner: disk.life.owner };
            outcome = outcome.and(ask(settings, &request).map(drop));
        }
    }
    outcome
}
