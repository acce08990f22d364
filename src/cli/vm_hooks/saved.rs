//! The images that hold a saved VM's disks until it is restored.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::settings::Settings;
use super::vm::Vm;
use crate::config::DiskConfig;
use crate::server::GuestNote;
use crate::text::quote::shown;
use crate::text::size::Size;

/// How a VM was saved. Each kind has images of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Save {
    /// By `virsh managedsave`, or by hibernation in Proxmox. The VM's next start restores it, unless
    /// the saved state has been dropped.
    Managed,
    /// To a file of the user's, which may be restored at any later start, or never.
    ToFile,
}

impl Save {
    pub const ALL: [Self; 2] = [Self::Managed, Self::ToFile];

    /// How the names of its images end.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Managed => ".managed.img",
            Self::ToFile => ".saved.img",
        }
    }
}

/// Which guest a start brings, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Beginning {
    /// The guest of a managed save.
    Restore,
    /// A guest that boots or migrates here.
    NoRestore,
    /// libvirt calls the hook in the same way for a boot and for `virsh restore`.
    Unknown,
}

/// Why a VM has stopped, as far as the hook can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Saved(Save),
    Migrated,
    /// It has shut down, crashed or been destroyed.
    ForGood,
    /// Its manager has not said, or its start has failed. A saved guest may need its disks.
    Unknown,
}

impl Ending {
    pub fn from_libvirt(reason: &str) -> Self {
        match reason {
            "saved" => Self::Saved(Save::ToFile),
            "migrated" => Self::Migrated,
            "shutdown" | "destroyed" | "crashed" => Self::ForGood,
            _ => Self::Unknown,
        }
    }
}

/// How the names of a VM's images start, up to the first dot.
pub fn stem_of(vm: &Vm) -> String {
    vm.owner.replace(':', "-")
}

/// It has the VM's identity in its name, since another VM may get the same name, and so the same disks.
pub fn image_of(vm: &Vm, disk: &str, save: Save, settings: &Settings) -> PathBuf {
    settings.images.join(format!("{}.{disk}{}", stem_of(vm), save.suffix()))
}

/// The settings with which a disk starts from the image that its guest may need, if there is one.
pub fn with_image(
    vm: &Vm,
    disk: &DiskConfig,
    beginning: Beginning,
    settings: &Settings,
) -> DiskConfig {
    let mut disk = disk.clone();
    let save = match beginning {
        Beginning::Restore => Save::Managed,
        Beginning::Unknown => Save::ToFile,
        Beginning::NoRestore => return disk,
    };
    let path = image_of(vm, &disk.name(), save, settings);
    if let Ok(image) = path.metadata() {
        // It may have been grown while the VM ran.
        disk.size = disk.size.map(|size| Size(size.0.max(image.len())));
        disk.load = Some(path);
        disk.assume_raw = true;
        // The guest was saved with such a disk, whatever the settings have become since.
        disk.migratable = true;
    }
    disk
}

pub fn delete_images(vm: &Vm, disk: &str, settings: &Settings) -> Result<()> {
    Save::ALL.into_iter().try_for_each(|save| delete_image(&image_of(vm, disk, save, settings)))
}

/// The note goes first, so that a failure leaves nothing that [`super::orphans`] would overlook.
pub fn delete_image(image: &Path) -> Result<()> {
    // The folder is the daemon's, so no link in it is followed.
    for path in [&GuestNote::path_beside(image), image] {
        match std::fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot delete {}", shown(path)))?,
        }
    }
    Ok(())
}
