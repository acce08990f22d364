//! Making a new disk, and reserving its memory.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::blueprint::Blueprint;
use super::descriptors::check_descriptors;
use super::records::{Format, Placement, VolumeRecord};
use super::room::check_room;
use super::table::Volume;
use super::targets::Targets;
use crate::ledger::Ledger;
use crate::size::{MIB, Size};
use crate::transfer::{Extent, OpenDevice, Pool};

/// The most that a move holds writes back for.
const LARGEST_PIECE: u64 = 32 * MIB;
const SMALLEST_PIECE: u64 = 4 * MIB;
/// Each piece costs a descriptor and time at a takeover, so pieces grow to stay this few.
const PREFERRED_PIECES: u64 = 256;

/// A power of two that each of the `devices` can allocate at once.
fn piece_size(disk_size: u64, devices: &[&Arc<OpenDevice>]) -> u64 {
    let preferred = (disk_size / PREFERRED_PIECES).next_power_of_two();
    let mut size = preferred.clamp(SMALLEST_PIECE, LARGEST_PIECE);
    for device in devices {
        size = size.min(1 << device.info.max_allocation.max(4096).ilog2());
    }
    size
}

impl Volume {
    pub fn create(blueprint: &Blueprint, pool: &Arc<Pool>, ledger: Ledger) -> Result<Self> {
        let columns = blueprint.columns(pool)?;
        let spill = blueprint.spill.as_ref().map(|spec| pool.open(spec)).transpose()?;
        let devices: Vec<_> = columns.iter().map(|(device, _)| device).chain(&spill).collect();
        let lengths: Vec<u64> = columns.iter().map(|(_, length)| *length).collect();
        let mut record = VolumeRecord {
            format: Format::Two,
            piece_size: piece_size(lengths.iter().sum(), &devices),
            columns: lengths,
            stripe_size: blueprint.stripe_size,
            targets: Vec::new(),
        };
        if blueprint.thin {
            record.targets = devices.iter().map(|device| device.spec.clone().into()).collect();
        }
        let volume = Self::empty(&record, pool, ledger);
        *volume.targets.lock() = Targets::open(&record, pool);
        if !blueprint.thin {
            check_room(&columns)?;
            for (column, (device, length)) in columns.iter().enumerate() {
                let failed = || format!("cannot reserve {} on {}", Size(*length), device.spec);
                volume.reserve(column, device).with_context(failed)?;
            }
        }
        volume.start_journal()?;
        volume.ledger.put_volume(&record)?;
        Ok(volume)
    }

    fn reserve(&self, column: usize, device: &Arc<OpenDevice>) -> Result<()> {
        let pieces = self.layout.pieces_of(column);
        if self.outlives_process(device) {
            check_descriptors(pieces.len() as u64)?;
        }
        let lens: Vec<_> = pieces.clone().map(|index| self.layout.piece_len(index)).collect();
        for (index, extent) in pieces.zip(Extent::allocate(device, &lens)?) {
            let backing = self.commit_blank(index, extent, Placement::from(device.spec.clone()))?;
            self.pieces[index].fill(backing);
        }
        Ok(())
    }
}
