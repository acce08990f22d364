//! For `--check`: whether the disks fit their devices.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::{Config, label};
use crate::device::catalog;
use crate::text::size::Size;
use crate::transfer::Pool;

impl Config {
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
                needs.entry(catalog::card_of(&place.device.spec)).or_insert((place.device, 0)).1 +=
                    len;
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
