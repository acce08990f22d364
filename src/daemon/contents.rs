//! A new disk's contents: the volume that its settings ask for, and the image that it starts from.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::config::DiskConfig;
use crate::device::Spec;
use crate::ledger::{Ledger, Records};
use crate::sys::new_file::NewFile;
use crate::transfer::Pool;
use crate::volume::{Blueprint, Share, Volume, image_size};

/// The file that a disk is saved to when it ends. Without `--save-on-exit` it does nothing.
#[allow(dead_code)]
pub struct ExitImage {
    disk: String,
    path: Option<PathBuf>,
}

#[allow(dead_code)]
impl ExitImage {
    /// Writes no record.
    pub fn take_over(config: &DiskConfig, _: &mut Records, _: Ledger) -> Result<Self> {
        Ok(Self { disk: config.name(), path: config.save_on_exit.clone() })
    }

    pub fn finish_takeover(&self) -> Result<()> {
        Ok(())
    }

    pub fn save(&self, volume: &Volume) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        volume.save(path, &|_, _| true)?;
        log::info!("{}: saved to {}", self.disk, path.display());
        Ok(())
    }

    pub fn release(&self) {}
}

#[allow(dead_code)]
pub fn create(
    config: &DiskConfig,
    pool: &Arc<Pool>,
    ledger: Ledger,
) -> Result<(Volume, ExitImage)> {
    let exit_image = ExitImage::take_over(config, &mut Records::default(), ledger.clone())?;
    Ok((new_volume(config, pool, ledger)?, exit_image))
}

#[allow(dead_code)]
pub fn new_volume(config: &DiskConfig, pool: &Arc<Pool>, ledger: Ledger) -> Result<Volume> {
    if let Some(path) = &config.save_on_exit {
        NewFile::create(path).with_context(|| format!("cannot save to {}", path.display()))?;
    }
    // Otherwise the next exit would replace a saved disk with a blank one.
    let image = config.load.as_ref().or(config.save_on_exit.as_ref());
    let is_blank = |path: &PathBuf| match path.metadata() {
        Ok(file) => file.len() == 0,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    let first_run = image == config.save_on_exit.as_ref() && image.is_some_and(is_blank);
    if first_run {
        log::info!("{}: its image does not exist yet, so it starts blank", config.name());
    }
    let (image, size) = (image.filter(|_| !first_run), config.size.map(|size| size.0));
    let image_len = image.map(|path| image_size(path, size)).transpose()?;
    let auto = vec![Share { device: Spec::Auto, size: None }];
    let shares = if config.device.is_empty() { auto } else { config.device.clone() };
    let sized_by_shares = shares.iter().all(|share| share.size.is_some());
    let blueprint = Blueprint {
        size: size.or(image_len
            .filter(|_| !sized_by_shares)
            .map(|len| len.next_multiple_of(config.block_size.0))),
        shares,
        block_size: config.block_size.0,
        stripe_size: config.stripe_size.0,
        thin: config.thin,
        spill: config.spill.clone(),
    };
    let volume = Volume::create(&blueprint, pool, ledger)?;
    if let Some(path) = image {
        volume
            .load(path)
            .inspect_err(|_| volume.release())
            .with_context(|| format!("cannot load {}", path.display()))?;
    }
    Ok(volume)
}
