//! Taking over a disk from the records of an earlier process.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::backing::{Backing, Contents};
use super::records::StoredVolume;
use super::table::Volume;
use crate::device::Spec;
use crate::ledger::{Ledger, Records};
use crate::size::Size;
use crate::transfer::{Extent, OpenDevice, Pool};

/// The last process's context may take a moment to give its memory back, so this tries again.
fn open_patiently(pool: &Pool, spec: &Spec) -> Result<Arc<OpenDevice>> {
    let retries = if pool.is_banned(spec) { 0 } else { 4 };
    for _ in 0..retries {
        if let Ok(device) = pool.open_stored(spec) {
            return Ok(device);
        }
        std::thread::sleep(Duration::from_millis(250));
    }
    pool.open_stored(spec)
}

impl Volume {
    /// Writes no record, so the binary that wrote them can still take over instead.
    ///
    /// A piece that cannot be had gives I/O errors. Its record stays, for a later process to try.
    pub fn restore(records: &mut Records, pool: &Arc<Pool>, ledger: Ledger) -> Result<Self> {
        let mut stored = StoredVolume::take(records)?;
        let volume = Self::empty(&stored.record, pool, ledger);
        volume.seals.lock().extend(stored.seals.keys().map(|device| (device.clone(), false)));
        let mut devices: HashMap<Spec, Result<Arc<OpenDevice>, String>> = HashMap::new();
        let mut losses: HashMap<String, u64> = HashMap::new();
        for (index, piece) in volume.pieces.iter().enumerate() {
            let Some(record) = stored.pieces.remove(&index) else {
                ensure!(volume.is_thin(), "the record of piece {index} is missing");
                continue;
            };
            let spec = &record.placement.device;
            let len = volume.layout.piece_len(index);
            let had_memory = record.export.is_some();
            let mut open = || {
                let device = open_patiently(pool, spec)?;
                if *spec != Spec::RAM {
                    volume.check_seal(&device, stored.seals.remove(spec))?;
                }
                anyhow::Ok(device)
            };
            let import = || {
                let export = record
                    .export
                    .ok_or_else(|| format!("memory on {spec} dies with its process"))?;
                let device = devices
                    .entry(spec.clone())
                    .or_insert_with(|| open().map_err(|error| format!("{error:#}")));
                Extent::import(&device.clone()?, export, len)
                    .map_err(|error| format!("{spec}: {error}"))
            };
            let contents = match import() {
                Ok(extent) => Contents::Held(extent),
                Err(why) => {
                    *losses.entry(why).or_default() += len as u64;
                    if had_memory { Contents::OutOfReach } else { Contents::Lost }
                }
            };
            // The mark of a discard was lost with the old process.
            piece.trimmed.store(true, Relaxed);
            piece.fill(Backing { placement: record.placement, contents });
        }
        for (why, bytes) in losses {
            log::error!("{} of a disk is lost and gives I/O errors: {why}", Size(bytes));
        }
        Ok(volume)
    }

    /// Does the writing that [`Self::restore`] left, once there is no way back to an older binary.
    /// It is safe to kill and to repeat.
    #[allow(dead_code)]
    pub fn finish_takeover(&self) -> Result<()> {
        let _maintenance = self.maintain();
        // A kill can leave a seal on a device that holds nothing else.
        self.prune_seals()
    }
}
