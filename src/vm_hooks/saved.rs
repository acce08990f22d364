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

/// How a VM was saved. Each kind has images of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Save {
    /// By `virsh managedsave`. The VM's next start restores it, unless libvirt's file has gone.
    Managed,
    /// To a file of the user's, which may be restored at any later start, or never.
    ToFile,
}

/// Why a VM has stopped, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Saved(Save),
    Migrated,
    /// It has shut down or crashed, or its manager has not said.
    Other,
}

impl Ending {
    /// libvirt gives a `reason` only from version 10.5. A managed save shows by its file in any
    /// version, and that file is also still there after a restore that has failed.
    pub fn of(vm: &Vm, reason: Option<&str>, settings: &Settings) -> Self {
        match reason {
            _ if has_managed_save(vm, settings) => Self::Saved(Save::Managed),
            Some("saved") => Self::Saved(Save::ToFile),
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
pub fn image_of(vm: &Vm, disk: &str, save: Save, settings: &Settings) -> PathBuf {
    let kind = match save {
        Save::Managed => "managed",
        Save::ToFile => "saved",
    };
    settings.images.join(format!("{}.{disk}.{kind}.img", vm.owner.replace(':', "-")))
}

/// The settings with which a disk starts from the image that its guest may need, if there is one.
pub fn with_image(vm: &Vm, disk: &DiskConfig, settings: &Settings) -> DiskConfig {
    let mut disk = disk.clone();
    let save = if has_managed_save(vm, settings) { Save::Managed } else { Save::ToFile };
    let path = image_of(vm, &disk.name(), save, settings);
    if let Some(image) = path.metadata().ok().filter(|_| disk.migratable) {
        // It may have been grown while the VM ran.
        disk.size = disk.size.map(|size| Size(size.0.max(image.len())));
        disk.load = Some(path);
        disk.assume_raw = true;
    }
    disk
}

pub fn delete_images(vm: &Vm, disk: &str, settings: &Settings) -> Result<()> {
    for save in [Save::Managed, Save::ToFile] {
        let image = image_of(vm, disk, save, settings);
        // The folder is the daemon's, so no link in it is followed.
        for path in [GuestNote::path_beside(&image), image] {
            match std::fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed.with_context(|| format!("cannot delete {}", shown(&path)))?,
            }
        }
    }
    Ok(())
}
