//! For `--check`: whether this host has all that the settings name, and room for the disks.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Config, DiskConfig, label};
use crate::device::{Spec, catalog};
use crate::store::check_size;
use crate::sys::file::folder_of;
use crate::sys::{folders, socket};
use crate::text::quote::shown;
use crate::text::size::Size;
use crate::transfer::Pool;

impl Config {
    /// Fails at the first folder, image, group or device that this host lacks. Nothing is made,
    /// opened for use or allocated.
    pub fn check_host(&self) -> Result<()> {
        self.control.iter().try_for_each(|path| check_folder_of(path))?;
        let mut found = Found::default();
        found.check(&self.control_group, []).context("control-group")?;
        found.check(&None, &self.park_to).context("park-to")?;
        if let Some(defaults) = &self.defaults {
            let devices = defaults.device.iter().map(|share| &share.device);
            found.check(&defaults.socket_group, devices).context("[defaults]")?;
        }
        self.disk.iter().try_for_each(|disk| found.check_disk(disk).with_context(|| label(disk)))
    }

    /// A sentence for each device on which disks take their memory at once. It fails if they could
    /// never fit. What is free now may be less, since this very daemon may be running.
    pub fn check_fit(&self) -> Result<Vec<String>> {
        let (pool, mut needs) = (Pool::default(), BTreeMap::new());
        for disk in self.disk.iter().filter(|disk| !disk.grows()) {
            // The size of a qcow2 image's disk is not that of its file, but is seldom less.
            let image =
                disk.image().or(disk.save_on_exit.as_deref()).and_then(|it| it.metadata().ok());
            let image_len = image.map(|it| it.len()).filter(|&len| len > 0);
            let columns =
                disk.in_bytes().and_then(|it| it.store_config(image_len, None).columns(&pool));
            let (places, lens) = columns.with_context(|| label(disk))?;
            for (place, len) in places.into_iter().zip(lens) {
                let card = catalog::card_of(&place.device.spec);
                needs.entry(card).or_insert((place.device, 0)).1 += len;
            }
        }
        let mut verdicts = Vec::new();
        for (device, len) in needs.into_values() {
            let limit = self.sharing().limit().filter(|_| device.spec.is_gpu());
            let (spec, need) = (&device.spec, Size(len.min(limit.unwrap_or(len))));
            let total = Size(device.info.total);
            ensure!(
                need <= total,
                "the disks need {need} of {spec}, which has only {total}: make them smaller, or \
                 add --thin or --compress"
            );
            verdicts.push(match device.free_memory().map(Size) {
                Some(free) if need > free => format!(
                    "The disks DO NOT FIT right now, unless they are running already: they need \
                     {need} of {spec}, and {free} is free."
                ),
                _ => format!("The disks fit: they need {need} of the {total} of {spec}."),
            });
        }
        Ok(verdicts)
    }
}

fn check_folder_of(path: &Path) -> Result<()> {
    let folder = folder_of(path);
    let missing = || format!("the folder {} is needed for {}", shown(folder), shown(path));
    ensure!(folder.metadata().with_context(missing)?.is_dir(), "{}: it is no folder", missing());
    Ok(())
}

/// The devices and groups that exist. Looking for a device starts its driver, which is slow.
#[derive(Default)]
struct Found<'a> {
    devices: HashSet<&'a Spec>,
    groups: HashSet<&'a String>,
}

impl<'a> Found<'a> {
    fn check_disk(&mut self, disk: &'a DiskConfig) -> Result<()> {
        if let Some(size) = disk.size() {
            check_size(size.0, disk.block_size())?;
        }
        for path in disk.socket_path.iter().chain(&disk.save_on_exit) {
            check_folder_of(path)?;
        }
        if let Some(path) = disk.required_image() {
            path.metadata().with_context(|| format!("cannot load {}", shown(path)))?;
        }
        // Swap that grows preallocates room in the state folder, unless it names another folder.
        if disk.is_swap() && disk.grows() && !matches!(disk.spill, Some(Spec::File(_))) {
            folders::state()?;
        }
        self.check(&disk.socket_group, disk.devices())
    }

    fn check(
        &mut self,
        group: &'a Option<String>,
        devices: impl IntoIterator<Item = &'a Spec>,
    ) -> Result<()> {
        if let Some(group) = group.as_ref().filter(|group| self.groups.insert(group)) {
            socket::group_id(group)?;
        }
        for spec in devices {
            // `auto` always finds something, if only RAM.
            if *spec != Spec::Auto && self.devices.insert(spec) {
                catalog::resolve(spec)?;
            }
        }
        Ok(())
    }
}
