//! Moving the pieces whose files an earlier release has left unencrypted into new files.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::mover::Move;
use super::table::PlainVolume;

/// Commands for this disk, and the upkeep of other disks, wait for a turn to end.
const TURN: Duration = Duration::from_millis(200);

impl PlainVolume {
    /// Moves some of those pieces. The move overwrites each old file before it lets it go.
    pub fn encrypt_old_files(&self) -> Result<()> {
        if self.is_all_encrypted.load(Relaxed) {
            return Ok(());
        }
        let Some(maintenance) = self.try_maintain() else { return Ok(()) };
        let began = Instant::now();
        for (index, backing) in self.backings() {
            let Ok(memory) = backing.live() else { continue };
            if !memory.extent.is_unencrypted_file() {
                continue;
            }
            if began.elapsed() >= TURN {
                return Ok(());
            }
            let (to, device) = (backing.placement.clone(), memory.device().clone());
            let planned = Move { index, to, device, adds_descriptor: false, extent: None };
            self.move_piece(&maintenance, planned)?;
        }
        self.is_all_encrypted.store(true, Relaxed);
        Ok(())
    }
}
