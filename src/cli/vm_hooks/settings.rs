//! The operator's rules for the disks that VMs ask for.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cli::client::SERVICE;
use crate::config::{lenient, read_toml};
use crate::device::Spec;
use crate::text::quote::shown;
use crate::text::size::Size;

pub const DEFAULT_FILE: &str = "/etc/vhost-user-vram/hooks.toml";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub control: PathBuf,
    /// For all the disks of one VM.
    pub max_size: Option<Size>,
    pub device: Option<Spec>,
    #[serde(deserialize_with = "lenient::switch")]
    pub compress: bool,
    /// For each disk.
    pub memory_limit: Option<Size>,
    pub spill: Option<Spec>,
    /// Whether VMs may be saved and migrated with their disks.
    #[serde(deserialize_with = "lenient::switch")]
    pub migratable: bool,
    /// Where the daemon keeps the disks of saved VMs.
    pub images: PathBuf,
    /// Where libvirt keeps the memory of VMs under `virsh managedsave`.
    pub managed_saves: PathBuf,
    /// Where libvirt keeps the XML of the domains that are defined.
    pub libvirt_domains: PathBuf,
    /// Where libvirt keeps a log for each domain.
    pub libvirt_logs: PathBuf,
    /// Where Proxmox has a folder for each node of the cluster.
    pub proxmox_nodes: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            control: SERVICE.into(),
            max_size: None,
            device: None,
            compress: false,
            memory_limit: None,
            spill: None,
            migratable: false,
            images: "/var/lib/vhost-user-vram".into(),
            managed_saves: "/var/lib/libvirt/qemu/save".into(),
            libvirt_domains: "/etc/libvirt/qemu".into(),
            libvirt_logs: "/var/log/libvirt/qemu".into(),
            proxmox_nodes: "/etc/pve/nodes".into(),
        }
    }
}

impl Settings {
    /// A missing file means the defaults. An unreadable one does not, since it may hold a cap.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut settings: Self = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
                file => read_toml(file?)?,
            };
            let path = std::path::absolute(path)?;
            settings.anchor(path.parent().unwrap_or(&path));
            let has_limit = settings.memory_limit.is_some() || settings.spill.is_some();
            ensure!(settings.compress || !has_limit, "memory-limit and spill need compress = true");
            Ok(settings)
        };
        read().with_context(|| format!("cannot use {}", shown(path)))
    }

    /// Makes relative paths relative to `folder`, as those of the daemon's config are.
    fn anchor(&mut self, folder: &Path) {
        let paths = [&mut self.control, &mut self.images, &mut self.proxmox_nodes];
        let libvirts = [&mut self.managed_saves, &mut self.libvirt_domains, &mut self.libvirt_logs];
        for path in paths.into_iter().chain(libvirts) {
            *path = folder.join(&path);
        }
        for device in self.device.iter_mut().chain(&mut self.spill) {
            device.anchor(folder);
        }
    }

    /// The daemon can write there, and QEMU is allowed to look there.
    pub fn socket_folder(&self) -> &Path {
        self.control.parent().unwrap_or(Path::new("/"))
    }
}
