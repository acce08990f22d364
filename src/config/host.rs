//! Whether this host has what the settings name. Nothing is made, opened for use or allocated.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::daemon::Config;
use super::disk::DiskConfig;
use crate::device::{Spec, catalog};
use crate::store::check_size;
use crate::sys::new_file::folder_of;
use crate::sys::socket::group_id;
use crate::sys::state_folder;
use crate::text::quote::{quoted, shown};

fn check_folder_of(path: &Path) -> Result<()> {
    let folder = folder_of(path);
    let missing = || format!("the folder {} is needed for {}", shown(folder), shown(path));
    ensure!(folder.metadata().with_context(missing)?.is_dir(), "{}: it is no folder", missing());
    Ok(())
}

/// What has been found already. Looking for a device starts its driver, which is slow.
#[derive(Default)]
struct Found<'a> {
    devices: HashSet<&'a Spec>,
    groups: HashSet<&'a String>,
}

impl<'a> Found<'a> {
    fn check(&mut self, disk: &'a DiskConfig) -> Result<()> {
        if let Some(size) = disk.size {
            check_size(size.0, disk.block_size())?;
        }
        for path in disk.socket_path.iter().chain(&disk.save_on_exit) {
            check_folder_of(path)?;
        }
        // A disk's own image need not exist yet.
        if let Some(path) = disk.load.as_ref().filter(|_| disk.load != disk.save_on_exit) {
            path.metadata().with_context(|| format!("cannot load {}", shown(path)))?;
        }
        if disk.needs_state_folder() {
            state_folder::path()?;
        }
        self.check_groups(&disk.socket_group)?;
        self.check_devices(disk.device.iter().map(|share| &share.device).chain(&disk.spill))
    }

    fn check_groups(&mut self, groups: impl IntoIterator<Item = &'a String>) -> Result<()> {
        for group in groups {
            if self.groups.insert(group) {
                group_id(group)?;
            }
        }
        Ok(())
    }

    fn check_devices(&mut self, specs: impl IntoIterator<Item = &'a Spec>) -> Result<()> {
        for spec in specs {
            // `auto` always finds something, if only RAM.
            if *spec != Spec::Auto && self.devices.insert(spec) {
                catalog::resolve(spec)?;
            }
        }
        Ok(())
    }
}

impl Config {
    /// Fails at the first folder, image, group or device that is missing.
    pub fn check_host(&self) -> Result<()> {
        if let Some(path) = &self.control {
            check_folder_of(path)?;
        }
        let mut found = Found::default();
        found.check_groups(&self.control_group).context("control-group")?;
        found.check_devices(&self.park_to).context("park-to")?;
        if let Some(defaults) = &self.defaults {
            found.check_groups(&defaults.socket_group).context("[defaults]")?;
            found
                .check_devices(defaults.device.iter().map(|share| &share.device))
                .context("[defaults]")?;
        }
        for disk in &self.disk {
            found.check(disk).with_context(|| format!("disk {}", quoted(&disk.name())))?;
        }
        Ok(())
    }
}
