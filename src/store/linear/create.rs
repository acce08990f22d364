//! Making a new disk, and reserving its memory.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::blueprint::{Blueprint, Home};
use super::descriptors::check_descriptors;
use super::layout::LARGEST_PIECE;
use super::records::{Format, Role, TierRecord, VolumeRecord};
use super::room::{Need, check_room};
use super::table::PlainVolume;
use super::targets::Targets;
use super::tier::Tier;
use crate::records::RecordStore;
use crate::text::size::{MIB, Size};
use crate::transfer::{Extent, Pool};

pub const SMALLEST_PIECE: u64 = 4 * MIB;
/// Each piece costs a descriptor and time at a takeover, so pieces grow to stay this few.
const PREFERRED_PIECES: u64 = 256;
/// Even a piece without memory costs some bytes, so a limit makes them at most this much smaller.
const FINEST: u64 = 128;

/// For a tier of `len` bytes: a power of two that can be allocated at once in each of the `homes`.
pub fn piece_size<'a>(len: u64, homes: impl IntoIterator<Item = &'a Home>) -> u64 {
    let preferred = (len / PREFERRED_PIECES).next_power_of_two();
    let mut size = preferred.clamp(SMALLEST_PIECE, LARGEST_PIECE);
    for home in homes {
        size = size.min(1 << home.max_allocation.max(4096).ilog2());
    }
    size
}

impl PlainVolume {
    pub fn create(
        blueprint: &Blueprint,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (homes, columns) = blueprint.columns(pool)?;
        let spill = blueprint.spill(pool)?;
        let size: u64 = columns.iter().sum();
        // A limit is met in whole pieces, so it sets their size.
        let most_memory = blueprint.memory_limit.unwrap_or(u64::MAX).min(size);
        let mut record = VolumeRecord {
            format: Format::Two,
            first_tier: TierRecord {
                piece_size: piece_size(most_memory.max(size / FINEST), homes.iter().chain(&spill)),
                columns,
                role: Role::Columns,
            },
            later_tiers: Vec::new(),
            stripe_size: blueprint.stripe_size,
            targets: Vec::new(),
            memory_limit: blueprint.memory_limit,
        };
        if let Some(limit) = blueprint.memory_limit {
            let piece = record.first_tier.piece_size;
            ensure!(
                piece <= limit,
                "the disk takes memory in pieces of {}, so its memory limit cannot be {}",
                Size(piece),
                Size(limit)
            );
        }
        if blueprint.thin {
            let all = homes.iter().chain(&spill);
            record.targets = all.map(|home| home.placement.clone()).collect();
        }
        let volume = Self::empty(&record, pool, record_store);
        *volume.targets.lock() = Targets::open(&record, pool);
        if !blueprint.thin {
            volume.reserve(&volume.tiers, &homes)?;
        } else if let Some(folder) = blueprint.reserve_folder(pool)? {
            volume.make_reservations(&volume.tiers, &folder.device)?;
        }
        volume.start_journal()?;
        volume.record_store.put_volume(&record)?;
        Ok(volume)
    }

    /// Gives every piece of a new tier blank memory, in the home of its column.
    pub(super) fn reserve(&self, tier: &Tier, homes: &[Home]) -> Result<()> {
        let devices = homes.iter().map(|home| home.device.clone());
        let needs: Vec<Need> = devices.zip(tier.layout.columns.iter().copied()).collect();
        check_room(&needs)?;
        for (column, (device, len)) in needs.iter().enumerate() {
            let failed = || format!("cannot reserve {} on {}", Size(*len), device.spec);
            self.reserve_column(tier, column, &homes[column]).with_context(failed)?;
        }
        Ok(())
    }

    fn reserve_column(&self, tier: &Tier, column: usize, home: &Home) -> Result<()> {
        let pieces = tier.pieces_of(column);
        if pieces.is_empty() {
            return Ok(());
        }
        if self.outlives_process(&home.device) {
            check_descriptors(pieces.len() as u64)?;
        }
        let lens: Vec<_> = pieces.clone().map(|index| tier.piece_len(index)).collect();
        for (index, extent) in pieces.zip(Extent::allocate(&home.device, &lens)?) {
            tier.piece(index).fill(self.commit_blank(index, extent, home.placement.clone())?);
        }
        Ok(())
    }
}
