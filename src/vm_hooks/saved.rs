//! The images that hold a saved VM's disks until it is restored.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::settings::Settings;
use super::vm::Vm;
use crate::config::DiskConfig;
use crate::daemon::GuestNote;
use crate::quote::shown;
use crate::size::Size;

/// Why a VM has stopped, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Saved,
    Migrated,
    /// It has shut down or crashed, or its manager has not said.
    Other,
}

impl Ending {
    /// libvirt gives a `reason` only from version 10.5. A managed save shows by its file in any
    /// version, and that file is also still there after a restore that has failed.
    pub fn of(vm: &Vm, reason: Option<&str>, settings: &Settings) -> Self {
        match reason {
            _ if has_managed_save(vm, settings) => Self::Saved,
            Some("saved") => Self::Saved,
            Some("migrated") => Self::Migrated,
            _ => Self::Other,
        }
    }
}

pub fn has_managed_save(vm: &Vm, settings: &Settings) -> bool {
    let file = |name| settings.managed_saves.join(format!("{name}.save"));
    vm.libvirt_name.as_ref().is_some_and(|name| file(name).is_file())
}

/// It has the VM's identity in its name, since another VM may get the same name, and so the same disks.
pub fn image_of(vm: &Vm, disk: &str, settings: &Settings) -> PathBuf {
    settings.images.join(format!("{}.{disk}.img", vm.owner.replace(':', "-")))
}

/// Has a disk start from its image, if it has one. The hook cannot tell a restore from a boot, but
/// the daemon can, and wipes the disk for a guest that boots.
pub fn with_image(vm: &Vm, disk: &DiskConfig, settings: &Settings) -> DiskConfig {
    let mut disk = disk.clone();
    let path = image_of(vm, &disk.name(), settings);
    if let Some(image) = path.metadata().ok().filter(|_| disk.migratable) {
        // It may have been grown while the VM ran.
        disk.size = disk.size.map(|size| Size(size.0.max(image.len())));
        disk.load = Some(path);
        disk.assume_raw = true;
    }
    disk
}

pub fn delete_image(vm: &Vm, disk: &str, settings: &Settings) -> Result<()> {
    let image = image_of(vm, disk, settings);
    // The folder is the daemon's, so no link in it is followed.
    for path in [GuestNote::path_beside(&image), image] {
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot delete {}", shown(&path)))?,
        }
    }
    Ok(())
}
