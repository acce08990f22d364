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
}

impl Default for Settings {
    fn default() -> Self {
        Self { control: "/run/vhost-user-vram/control.sock".into(), max_size: None, device: None }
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
            Ok(settings)
        };
        read().with_context(|| format!("cannot use {}", shown(path)))
    }

    /// The daemon can write there, and QEMU is allowed to look there.
    pub fn socket_folder(&self) -> &Path {
        self.control.parent().unwrap_or(Path::new("/"))
    }
}
