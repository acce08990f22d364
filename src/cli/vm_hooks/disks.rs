//! Has the daemon add and remove a VM's disks, and keep those that a saved or migrating VM needs.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use super::saved::{self, Beginning, Ending, Save};
use super::settings::Settings;
use super::vm::Vm;
use crate::api::status::{DiskStatus, Status};
use crate::api::{self, Done, HandOverAction, HandedOver, Request, Saved};
use crate::config::DiskConfig;
use crate::disk::Claims;

const TRIES: usize = 3;

fn ask<T: DeserializeOwned>(settings: &Settings, request: &Request) -> Result<T> {
    api::call(&settings.control, request)
}

pub fn status(settings: &Settings) -> Result<Status> {
    ask(settings, &Request::Status {})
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

fn hand_over(settings: &Settings, disk: &str, action: HandOverAction) -> Result<Claims> {
    let request = Request::HandOver { disk: Some(disk.into()), action };
    Ok(ask::<HandedOver>(settings, &request)?.claims)
}

/// `None` for a disk that ends with its VM's process, whatever becomes of the VM.
fn claims_on(disk: &DiskStatus, settings: &Settings) -> Result<Option<Claims>> {
    let claims = hand_over(settings, &disk.name, HandOverAction::Show)?;
    Ok(claims.is_spared.then_some(claims))
}

fn owner_of(disk: &DiskStatus) -> &str {
    disk.life.owner.as_deref().unwrap_or_default()
}

fn removable_for(vm: &Vm, settings: &Settings) -> Result<Vec<DiskStatus>> {
    let mut disks = status(settings)?.disks;
    disks.retain(|disk| vm.may_remove(owner_of(disk)));
    Ok(disks)
}

/// The daemon refuses for a disk that is in use, whoever is using it, or that a mirror still needs.
fn remove(disk: &DiskStatus, settings: &Settings) -> Result<()> {
    let owner = Some(owner_of(disk).into());
    ask(settings, &Request::Remove { disk: disk.name.clone(), force: false, owner })
        .map(|Done {}| ())
}

/// The VM gets all of `disks`, or no new one. They are blank, unless it may be a saved or migrating
/// guest that is coming.
pub fn add(vm: &Vm, disks: &[DiskConfig], beginning: Beginning, settings: &Settings) -> Result<()> {
    let added = despite_crashes(settings, || {
        let kept = clear_leftovers(vm, disks, beginning, settings)?;
        for disk in disks.iter().filter(|disk| !kept.contains(&disk.name())) {
            add_one(vm, saved::with_image(vm, disk, beginning, settings), settings)
                .with_context(|| format!("disk '{}'", disk.name()))?;
        }
        Ok(())
    });
    if added.is_err() {
        let ending = match beginning {
            Beginning::Restore => Ending::Saved(Save::Managed),
            Beginning::NoRestore => Ending::ForGood,
            Beginning::Unknown => Ending::Unknown,
        };
        // The first error says why the VM does not start, and the stop that follows tries again.
        let _ = release(vm, ending, settings);
    }
    added
}

fn add_one(vm: &Vm, disk: DiskConfig, settings: &Settings) -> Result<()> {
    let (name, is_migratable) = (disk.name(), disk.migratable);
    let owner = Some(vm.owner.clone());
    ask::<DiskStatus>(
        settings,
        &Request::Add { disk: Box::new(disk), owner, attached: false, note: None },
    )?;
    if is_migratable {
        // No hook runs before a VM is saved, so the announcement has to stand from the start.
        hand_over(settings, &name, HandOverAction::Always)?;
    }
    Ok(())
}

/// Removes the disks that the VM has already, except those that may hold the data of the guest that
/// is coming. Returns the names of those.
///
/// The last stop may have been missed, as on the source of a migration in Proxmox. It may have kept
/// a disk. Or the disks were made ahead of a migration, for its mirror.
fn clear_leftovers(
    vm: &Vm,
    wanted: &[DiskConfig],
    beginning: Beginning,
    settings: &Settings,
) -> Result<Vec<String>> {
    let mut kept = Vec::new();
    for disk in removable_for(vm, settings)? {
        let config = wanted.iter().find(|it| it.name() == disk.name && vm.is(owner_of(&disk)));
        let is_kept = config.zip(claims_on(&disk, settings)?).is_some_and(|(config, claims)| {
            // A disk that is owed would turn a booting guest away, so its removal fails the start.
            let suits_a_boot = config.size.is_some_and(|size| size.0 <= disk.size)
                && !claims.is_owed
                && disk.client.is_none();
            claims.is_received
                || beginning == Beginning::Restore
                || (beginning == Beginning::Unknown && suits_a_boot)
        });
        if is_kept {
            kept.push(disk.name);
        } else {
            remove(&disk, settings)?;
        }
    }
    Ok(kept)
}

/// Frees the disks of a VM that has stopped. One that fails or must stay does not keep the others.
pub fn release(vm: &Vm, ending: Ending, settings: &Settings) -> Result<()> {
    // This runs for every VM that stops. One that has no disk must not depend on the daemon.
    let mut sockets = std::fs::read_dir(settings.socket_folder()).into_iter().flatten().flatten();
    if !sockets.any(|socket| vm.implies(&socket.path())) {
        return Ok(());
    }
    despite_crashes(settings, || {
        let mut outcome = Ok(());
        for disk in removable_for(vm, settings)? {
            outcome = outcome.and(release_one(vm, &disk, ending, settings));
        }
        outcome
    })
}

fn release_one(vm: &Vm, disk: &DiskStatus, ending: Ending, settings: &Settings) -> Result<()> {
    let name = &disk.name;
    let Some(claims) = claims_on(disk, settings)? else { return remove(disk, settings) };
    if claims.is_incomplete || !vm.is(owner_of(disk)) {
        return remove(disk, settings);
    }
    if let Ending::Saved(save) = ending {
        save_image(vm, name, save, settings)?;
        return remove(disk, settings);
    }
    let may_have_migrated = ending == Ending::Migrated || claims.was_migrating;
    let was_mirrored = claims.is_delivered || claims.is_owed;
    // For a disk that is owed, it is the daemon that waits for the mirror, and decides.
    ensure!(
        !may_have_migrated || was_mirrored,
        "'{name}' is kept, since its guest may have migrated without it: run `mirror`, or `remove`"
    );
    // If the guest never came, its restore has failed, and may be tried again from the same image.
    let mut keeps_image = claims.awaits_guest;
    if ending == Ending::Unknown && !was_mirrored && !claims.awaits_guest {
        keeps_image = save_image(vm, name, Save::ToFile, settings)?;
    }
    remove(disk, settings)?;
    if keeps_image { Ok(()) } else { saved::delete_images(vm, name, settings) }
}

/// Returns whether some guest could carry on with the image.
fn save_image(vm: &Vm, disk: &str, save: Save, settings: &Settings) -> Result<bool> {
    let file = saved::image_of(vm, disk, save, settings);
    let saved: Saved =
        ask(settings, &Request::Save { disk: Some(disk.into()), file, attached: false })
            .with_context(|| format!("'{disk}' stays in the daemon for the saved VM"))?;
    Ok(saved.guest.is_some_and(|guest| guest.fingerprint.is_some()))
}
