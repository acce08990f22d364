//! Making a live disk larger.
//!
//! The new tier's pieces are recorded first, and the volume's record then takes them in. A kill in
//! between leaves the old size, and records of blank pieces that the next process deletes.

use anyhow::{Context, Result, ensure};

use super::blueprint::{Home, check_size, divide};
use super::create::{SMALLEST_PIECE, piece_size};
use super::records::{Format, LISTED_TIERS, Role, TierRecord, VolumeRecord};
use super::table::{Maintenance, PlainVolume};
use super::targets::Targets;
use super::tier::Tier;
use crate::text::size::Size;

/// Fails unless a disk of `old` bytes can grow to `size`.
pub fn check_growth(old: u64, size: u64, block: u64) -> Result<()> {
    ensure!(
        size > old,
        "a disk cannot shrink: it has {} ({old} bytes), and {} was asked for",
        Size(old),
        Size(size)
    );
    check_size(size, block)
}

/// Fails unless a memory limit can change from `old` to `limit`.
pub fn check_higher_limit(old: Option<u64>, limit: u64) -> Result<()> {
    let old =
        old.context("the disk has no memory limit, and can only be given one when it is made")?;
    ensure!(
        limit >= old,
        "a memory limit can only be raised: it is {}, and {} was asked for",
        Size(old),
        Size(limit)
    );
    Ok(())
}

impl PlainVolume {
    pub fn raise_memory_limit(&self, limit: u64) -> Result<()> {
        let _maintenance = self.maintain()?;
        check_higher_limit(self.memory_limit(), limit)?;
        let targets = self.targets.lock();
        self.record_store
            .put_volume(&VolumeRecord { memory_limit: Some(limit), ..self.describe(&targets) })?;
        *self.memory_limit.lock() = Some(limit);
        Ok(())
    }

    /// Adds zeros to the disk's end, divided among its columns as it is now. If that fails, the
    /// disk is as it was.
    pub fn resize(&self, size: u64) -> Result<()> {
        let maintenance = self.maintain()?;
        let old = self.size();
        if size == old {
            return Ok(());
        }
        check_growth(old, size, 512)?;
        ensure!(self.format() == Format::Two, "its upgrade is not finished: `restart` first");
        let homes = self.homes()?;
        let tier = self.next_tier(size - old, &homes);
        self.append_tier(&maintenance, tier, (!self.is_thin()).then_some(&homes))
    }

    /// Makes `tier` part of the volume, with memory from `reserve_in` if that is given.
    pub(super) fn append_tier(
        &self,
        maintenance: &Maintenance<'_>,
        tier: Tier,
        reserve_in: Option<&[Home]>,
    ) -> Result<()> {
        let mut outcome = match reserve_in {
            Some(homes) => self.reserve(&tier, homes),
            None => self.extend_reservations(&tier),
        };
        // The lock keeps anything from recording the volume without this tier meanwhile.
        let targets = self.targets.lock();
        if outcome.is_ok() {
            outcome = self.record_with(&targets, &tier);
        }
        if outcome.is_ok() {
            self.tiers.append(tier);
        } else {
            drop(targets);
            self.strays.lock().extend(tier.pieces().map(|(index, _)| index));
            // What cannot be deleted now stays listed, and harms nothing.
            let _ = self.delete_strays(maintenance);
        }
        outcome
    }

    /// Puts a new tier on record, in one step.
    fn record_with(&self, targets: &Targets, tier: &Tier) -> Result<()> {
        let position = self.tiers.count();
        if position >= LISTED_TIERS {
            return self.record_store.put_tier(position, &tier.record());
        }
        let mut record = self.describe(targets);
        record.later_tiers.push(tier.record());
        self.record_store.put_volume(&record)
    }

    /// Where each column goes on: at its target, or else where its last piece is.
    pub(super) fn homes(&self) -> Result<Vec<Home>> {
        let mut placements = self.targets.lock().placements();
        if !self.is_thin() {
            for column in 0..self.tiers.layout.columns.len() {
                let last =
                    self.tiers.chain().filter_map(|tier| tier.pieces_of(column).last()).last();
                let backing = last.and_then(|index| self.tiers.piece(index).backing.snapshot());
                placements.push(backing.context("the disk has been released")?.placement.clone());
            }
        }
        placements.into_iter().map(|placement| Home::open(placement, &self.pool)).collect()
    }

    fn next_tier(&self, len: u64, homes: &[Home]) -> Tier {
        let first = &self.tiers.layout;
        let mut piece_size = piece_size(len, homes);
        if first.piece_size < SMALLEST_PIECE {
            // Some device can allocate no more at once, though the disk may be parked away from it.
            piece_size = piece_size.min(first.piece_size);
        }
        if self.memory_limit().is_some() {
            piece_size = piece_size.min(first.piece_size);
        }
        let columns = divide(len, &first.columns, first.stripe_size);
        Tier::new(
            &TierRecord { columns, piece_size, role: Role::Columns },
            first.stripe_size,
            Some(&self.tiers),
        )
    }

    /// Deletes the records of pieces that a resize made and the disk never took in.
    pub(super) fn delete_strays(&self, _: &Maintenance<'_>) -> Result<()> {
        let mut strays = self.strays.lock();
        // A later resize has replaced those that are part of the disk by now.
        strays.retain(|&index| index >= self.tiers.piece_count());
        while let Some(&index) = strays.last() {
            self.record_store.delete_piece(index)?;
            self.delete_reservation(index)?;
            self.tails.discard(index);
            strays.pop();
        }
        Ok(())
    }
}
