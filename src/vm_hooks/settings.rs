//! The operator's rules for the disks that VMs ask for.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::device::Spec;
use crate::quote::shown;
use crate::size::Size;

pub const DEFAULT_FILE: &str = "/etc/vhost-user-vram/hooks.toml";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub control: PathBuf,
    /// For all the disks of one VM.
    pub max_size: Option<Size>,
    pub device: Option<Spec>,
    pub compress: bool,
    /// For each disk.
    pub memory_limit: Option<Size>,
    pub spill: Option<Spec>,
    /// Whether VMs may be saved and migrated with their disks.
    pub migratable: bool,
    /// Where the daemon keeps the disks of saved VMs.
    pub images: PathBuf,
    /// Where libvirt keeps the memory of VMs under `virsh managedsave`.
    pub managed_saves: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            control: "/run/vhost-user-vram/control.sock".into(),
            max_size: None,
            device: None,
            compress: false,
            memory_limit: None,
            spill: None,
            migratable: false,
            images: "/var/lib/vhost-user-vram".into(),
            managed_saves: "/var/lib/libvirt/qemu/save".into(),
        }
    }
}

impl Settings {
    /// A missing file means the defaults. One that cannot be read does not, since it may hold a cap.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let settings: Self = match std::fs::read_to_string(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
                text => toml::from_str(&text?)?,
            };
            ensure!(settings.control.is_absolute(), "control must be an absolute path");
            ensure!(settings.images.is_absolute(), "images must be an absolute path");
            let has_limit = settings.memory_limit.is_some() || settings.spill.is_some();
            ensure!(settings.compress || !has_limit, "memory-limit and spill need compress = true");
            Ok(settings)
        };
        read().with_context(|| format!("cannot use {}", shown(path)))
    }

    /// The daemon can write there, and QEMU is allowed to look there.
    pub fn socket_folder(&self) -> &Path {
        self.control.parent().unwrap_or(Path::new("/"))
    }
}
