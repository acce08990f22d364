//! Taking over a disk from the records of an earlier process.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Backing, PieceRecord, Volume, piece_key};
use crate::device::{Export, Spec};
use crate::ledger::{Ledger, Records};
use crate::size::Size;
use crate::transfer::{Extent, OpenDevice, Pool};

impl Volume {
    /// A piece that cannot be had gives I/O errors. Its record stays, for a later process to try.
    pub fn restore(records: &mut Records, pool: &Arc<Pool>, ledger: Ledger) -> Result<Self> {
        let record = records.take_value("volume")?.context("the volume's record is missing")?;
        let volume = Self::blank(record, pool, ledger);
        let mut devices: HashMap<Spec, Result<Arc<OpenDevice>, String>> = HashMap::new();
        let mut losses: HashMap<String, u64> = HashMap::new();
        for (index, piece) in volume.pieces.iter().enumerate() {
            let Some((record, fd)) = records.take::<PieceRecord>(&piece_key(index))? else {
                anyhow::ensure!(volume.thin, "the record of piece {index} is missing");
                continue;
            };
            let (device, len) = (&record.placement.device, volume.layout.piece_len(index));
            let had_memory = fd.is_some();
            let import = || {
                let fd = fd.ok_or_else(|| format!("memory on {device} dies with its process"))?;
                let open = || volume.unseal(device, records).map_err(|error| format!("{error:#}"));
                let slot = devices.entry(device.clone()).or_insert_with(open).clone()?;
                let extent = Extent::import(&slot, Export { fd, detail: record.detail }, len);
                extent.map_err(|error| format!("{device}: {error}"))
            };
            let extent = import().map_err(|why| *losses.entry(why).or_default() += len as u64).ok();
            // The mark of a discard was lost with the old process.
            piece.trimmed.store(true, std::sync::atomic::Ordering::Relaxed);
            let _empty = piece.backing.replace(Some(Arc::new(Backing {
                placement: record.placement,
                recoverable: had_memory && extent.is_none(),
                extent,
            })));
        }
        // A kill can leave a token on a device that holds nothing else.
        for name in records.take_folder("seal").names() {
            if !devices.keys().any(|device| device.to_string() == name) {
                volume.ledger.delete(&super::seal::key(&name))?;
            }
        }
        for (why, bytes) in losses {
            log::error!("{} of a disk is lost and gives I/O errors: {why}", Size(bytes));
        }
        Ok(volume)
    }
}
