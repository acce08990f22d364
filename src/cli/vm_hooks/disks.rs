//! Has the daemon add and remove a VM's disks, and keep those that a saved or migrating VM needs.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::images::{self, Save};
use super::managers::KEYWORD;
use super::vm::{HookSettings, Name, Vm, Wants};
use crate::api::status::{DiskStatus, Status};
use crate::api::{self, HandOverAction, HandedOver, Request, Saved};
use crate::config::DiskConfig;
use crate::disk::OwnershipStatus;
use crate::text::quote::shown;
use crate::text::size::Size;

const TRIES: usize = 3;

/// Which guest a start brings, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum StartReason {
    /// The guest of a managed save.
    Restore,
    /// A guest that boots or migrates here.
    NoRestore,
    /// libvirt calls the hook in the same way for a boot and for `virsh restore`.
    Unknown,
}

/// Why a VM has stopped, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum StopReason {
    Saved(Save),
    Migrated,
    /// It has shut down, crashed or been destroyed.
    ForGood,
    /// Its manager has not said, or its start has failed. A saved guest may need its disks.
    Unknown,
}

/// The disks of one VM.
pub struct Disks<'a> {
    pub vm: &'a Vm,
    pub settings: &'a HookSettings,
}

impl Disks<'_> {
    fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        api::call(&self.settings.control, &request)
    }

    fn status(&self) -> Result<Status> {
        self.ask(Request::Status {})
    }

    /// Runs `work`, and runs it again if it failed while the serving process was being replaced.
    fn despite_crashes(&self, work: impl Fn() -> Result<()>) -> Result<()> {
        for _ in 1..TRIES {
            let before = self.status()?.pid;
            let outcome = work();
            if outcome.is_ok() || self.status()?.pid == before {
                return outcome;
            }
            log::debug!("the serving process was replaced, so the hook tries again: {outcome:?}");
        }
        work()
    }

    /// Sets or shows a disk's reservation for its guest.
    fn reservation(&self, disk: &str, action: HandOverAction) -> Result<OwnershipStatus> {
        Ok(self.ask::<HandedOver>(Request::HandOver { disk: Some(disk.into()), action })?.claims)
    }

    /// `None` for a disk with no reservation, whose data is not needed once its VM has stopped.
    fn ownership_of(&self, disk: &DiskStatus) -> Result<Option<OwnershipStatus>> {
        let status = self.reservation(&disk.name, HandOverAction::Show)?;
        Ok(status.has_reservation.then_some(status))
    }

    fn removable(&self) -> Result<impl Iterator<Item = DiskStatus>> {
        Ok(self.status()?.disks.into_iter().filter(|disk| self.vm.may_remove(owner_of(disk))))
    }

    /// The daemon refuses for a disk that anyone is using, or that a mirror still needs.
    fn remove(&self, disk: &DiskStatus) -> Result<()> {
        let (disk, owner) = (disk.name.clone(), Some(owner_of(disk).into()));
        self.ask::<IgnoredAny>(Request::Remove { disk, force: false, owner }).map(drop)
    }

    /// Checks that something will listen at each of our sockets that the VM attaches, once the
    /// `coming` disks are made. A QEMU that is told to reconnect silently waits for ever otherwise.
    pub fn check_sockets(&self, wants: &Wants, coming: &[DiskConfig]) -> Result<()> {
        for socket in &wants.attached {
            let is_disks = |path: &Option<_>| path.as_ref() == Some(socket);
            let is_ours = socket.parent() == Some(self.settings.socket_folder());
            if !is_ours || coming.iter().any(|disk| is_disks(&disk.socket_path)) {
                continue;
            }
            let path = shown(socket);
            if !self.vm.could_own(socket) {
                UnixStream::connect(socket).context(format!(
                    "it attaches {path}, where no disk is served (start the service \
                     vhost-user-vram, or see `vhost-user-vram list`)"
                ))?;
                continue;
            }
            let advice = match self.vm.name {
                Name::Libvirt(_) => "put back the <metadata> of `vhost-user-vram snippet libvirt`",
                Name::Proxmox(_) => &format!(
                    "its notes need a line of their own like '{KEYWORD} swap 4G', which a tool \
                     that rewrites notes may have removed"
                ),
            };
            // A disk that a hook has made will not do: it may be left from a VM of the same name.
            let disks = self.status().map(|status| status.disks).unwrap_or_default();
            let is_operators =
                disks.iter().any(|it| is_disks(&it.socket_path) && it.life.owner.is_none());
            ensure!(is_operators, "it attaches {path}, but does not ask for that disk: {advice}");
        }
        Ok(())
    }

    /// The VM gets all of `disks`, or no new one. They are blank, unless the guest that is coming
    /// may be a saved or a migrating one.
    pub fn add(&self, disks: &[DiskConfig], reason: StartReason) -> Result<()> {
        let added = self.despite_crashes(|| {
            let kept = self.clear_leftovers(disks, reason)?;
            for disk in disks.iter().filter(|disk| !kept.contains(&disk.name())) {
                self.add_one(disk.clone(), reason).context(format!("disk '{}'", disk.name()))?;
            }
            Ok(())
        });
        let undo = match reason {
            StartReason::Restore => StopReason::Saved(Save::Managed),
            StartReason::NoRestore => StopReason::ForGood,
            StartReason::Unknown => StopReason::Unknown,
        };
        // The first error says why the VM does not start, and the stop that follows tries again.
        added.inspect_err(|_| drop(self.release(undo)))
    }

    /// The disk starts from the image that its guest may need, if there is one.
    fn add_one(&self, mut disk: DiskConfig, reason: StartReason) -> Result<()> {
        let name = disk.name();
        let save = if reason == StartReason::Restore { Save::Managed } else { Save::ToFile };
        let path = save.image(self.vm, &name, self.settings);
        if reason != StartReason::NoRestore
            && disk.image().is_none()
            && let Ok(image) = path.metadata()
        {
            // The disk may have been grown while the VM ran.
            disk.size = disk.size().map(|size| Size(size.0.max(image.len())).into());
            disk.load = Some(path);
            disk.assume_raw = true;
            disk.block_size = None;
            // The guest was saved with such a disk, whatever the settings have become since.
            disk.migratable = true;
        }
        let (is_migratable, owner) = (disk.migratable, Some(self.vm.owner.clone()));
        let request = Request::Add {
            while_client_lives: false,
            disk: Box::new(disk),
            owner,
            attached: false,
            note: None,
            backing_files: 0,
        };
        self.ask::<IgnoredAny>(request)?;
        if is_migratable {
            // No hook runs before a VM is saved, so the reservation has to stand from the start.
            self.reservation(&name, HandOverAction::Always)?;
        }
        Ok(())
    }

    /// Removes the disks that the VM has already, except those that may hold the data of the guest
    /// that is coming. Returns the names of the disks that stay.
    ///
    /// Disks are left over if the last stop's hook did not run, as on the source of a migration in
    /// Proxmox, or had to keep a disk, or if they were made ahead of a migration for its mirror.
    fn clear_leftovers(&self, wanted: &[DiskConfig], reason: StartReason) -> Result<Vec<String>> {
        let mut kept = Vec::new();
        for disk in self.removable()? {
            let is_own = self.vm.is(owner_of(&disk));
            let config = wanted.iter().find(|it| is_own && it.name() == disk.name);
            let is_kept = config.zip(self.ownership_of(&disk)?).is_some_and(|(config, state)| {
                // A disk with an unconfirmed mirror would turn a booting guest away. Its removal is
                // refused, which fails the start.
                let suits_a_boot = config.size().is_some_and(|size| size.0 <= disk.size)
                    && !state.is_unconfirmed
                    && disk.client.is_none();
                state.is_received
                    || reason == StartReason::Restore
                    || (reason == StartReason::Unknown && suits_a_boot)
            });
            log::debug!("'{}' is left over, and is kept for this start: {is_kept}", disk.name);
            if is_kept { kept.push(disk.name) } else { self.remove(&disk)? }
        }
        Ok(kept)
    }

    /// Frees the disks of a VM that has stopped. If one cannot be freed, the others still are.
    pub fn release(&self, reason: StopReason) -> Result<()> {
        // This runs for every VM that stops. A VM that has no disk must not depend on the daemon.
        let sockets = std::fs::read_dir(self.settings.socket_folder()).into_iter().flatten();
        if !sockets.flatten().any(|socket| self.vm.could_own(&socket.path())) {
            return Ok(());
        }
        self.despite_crashes(|| {
            self.removable()?.map(|disk| self.release_one(&disk, reason)).fold(Ok(()), Result::and)
        })
    }

    fn release_one(&self, disk: &DiskStatus, reason: StopReason) -> Result<()> {
        let name = &disk.name;
        let state = self.ownership_of(disk)?;
        let Some(state) = state.filter(|it| !it.is_incomplete && self.vm.is(owner_of(disk))) else {
            return self.remove(disk);
        };
        if let StopReason::Saved(save) = reason {
            return self.save_image(name, save).and_then(|_| self.remove(disk));
        }
        let may_have_migrated = reason == StopReason::Migrated || state.was_migrating;
        // While a mirror is unconfirmed, it is the daemon that waits for it, and decides.
        let was_mirrored = state.is_delivered || state.is_unconfirmed;
        ensure!(
            !may_have_migrated || was_mirrored,
            "'{name}' is kept, since its guest may have migrated without it: run `mirror`, or `remove`"
        );
        // If the guest never came, its restore has failed, and may be tried again from the image.
        let mut keeps_image = state.awaits_guest;
        if reason == StopReason::Unknown && !was_mirrored && !state.awaits_guest {
            keeps_image = self.save_image(name, Save::ToFile)?;
        }
        self.remove(disk)?;
        if keeps_image { Ok(()) } else { images::delete_all(self.vm, name, self.settings) }
    }

    /// Returns whether some guest could carry on with the image.
    fn save_image(&self, disk: &str, save: Save) -> Result<bool> {
        let file = save.image(self.vm, disk, self.settings);
        let saved = self.ask(Request::Save { disk: Some(disk.into()), file, attached: false });
        let saved: Saved =
            saved.context(format!("'{disk}' stays in the daemon for the saved VM"))?;
        Ok(saved.guest.is_some_and(|guest| guest.fingerprint.is_some()))
    }
}

fn owner_of(disk: &DiskStatus) -> &str {
    disk.life.owner.as_deref().unwrap_or_default()
}
