//! Making a new disk: dividing it among devices, and reserving its memory.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Placement, Volume, VolumeRecord};
use crate::device::{Spec, catalog};
use crate::ledger::Ledger;
use crate::size::{GIB, MIB, Size};
use crate::transfer::{Extent, OpenDevice, Pool};

const DEFAULT_SIZE: u64 = 2 * GIB;
const MAX_SIZE: Size = Size(4 << 40);
/// The most that a move holds writes back for. Each piece also costs a descriptor.
const LARGEST_PIECE: u64 = 32 * MIB;
const SMALLEST_PIECE: u64 = 4 * MIB;

/// A device, and perhaps how much of the disk it should hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Share {
    pub device: Spec,
    pub size: Option<Size>,
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (device, size) =
            text.split_once('=').map_or((text, None), |(it, size)| (it, Some(size)));
        Ok(Self { device: device.parse()?, size: size.map(str::parse).transpose()? })
    }
}

impl TryFrom<String> for Share {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Share> for String {
    fn from(Share { device, size }: Share) -> String {
        size.map_or_else(|| device.to_string(), |size| format!("{device}={}", size.0))
    }
}

pub struct Blueprint {
    /// Without one, the sum of the shares if all are given.
    pub size: Option<u64>,
    pub shares: Vec<Share>,
    pub block_size: u64,
    pub stripe_size: u64,
    pub thin: bool,
    pub spill: Option<Spec>,
}

/// Splits `size` by `weights` into whole stripes. The odd end goes to the first.
fn divide(size: u64, weights: &[u64], stripe: u64) -> Vec<u64> {
    let total: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
    let (mut sum, mut before) = (0, 0);
    let mut parts = Vec::new();
    for &weight in weights {
        sum += u128::from(weight);
        let upto = (u128::from(size / stripe) * sum).div_ceil(total) as u64 * stripe;
        parts.push(upto - before + if parts.is_empty() { size % stripe } else { 0 });
        before = upto;
    }
    parts
}

impl Blueprint {
    /// The size of each share.
    fn sizes(&self) -> Result<Vec<u64>> {
        let given = || self.shares.iter().filter_map(|share| share.size);
        let fixed = given().fold(0, |sum: u64, size| sum.saturating_add(size.0));
        let open = self.shares.len() - given().count();
        let size = self.size.unwrap_or(if open == 0 { fixed } else { DEFAULT_SIZE });
        for Size(bytes) in given().chain([Size(size)]) {
            let block = self.block_size;
            ensure!(
                bytes > 0 && bytes.is_multiple_of(block),
                "{bytes} bytes is not a positive number of {block}-byte blocks (sizes take units, like 4G)"
            );
        }
        ensure!(size <= MAX_SIZE.0, "a disk holds at most {MAX_SIZE}, not {}", Size(size));
        if (open == 0 && fixed != size) || (open > 0 && fixed >= size) {
            let rest = if open == 0 { "" } else { ", which leaves nothing for the other devices" };
            bail!("the shares add up to {} and the size is {}{rest}", Size(fixed), Size(size));
        }
        let mut rest = divide(size - fixed, &vec![1; open], self.stripe_size).into_iter();
        Ok(self
            .shares
            .iter()
            .filter_map(|it| it.size.map(|size| size.0).or_else(|| rest.next()))
            .collect())
    }

    fn columns(&self, pool: &Pool) -> Result<Vec<(Arc<OpenDevice>, u64)>> {
        let mut columns = Vec::new();
        for (share, size) in self.shares.iter().zip(self.sizes()?) {
            let devices = catalog::resolve(&share.device)?;
            let weights: Vec<_> = devices.iter().map(|info| info.total.max(1)).collect();
            for (info, size) in devices.into_iter().zip(divide(size, &weights, self.stripe_size)) {
                let slot = pool.open_found(info)?;
                columns.extend((size > 0).then_some((slot, size)));
            }
        }
        Ok(columns)
    }
}

/// Refuses what cannot fit, before anything is allocated.
pub(super) fn check_room(needs: &[(Arc<OpenDevice>, u64)]) -> Result<()> {
    for (index, (slot, _)) in needs.iter().enumerate() {
        if needs[..index].iter().any(|(earlier, _)| Arc::ptr_eq(earlier, slot)) {
            continue;
        }
        let same_card = |other: &OpenDevice| {
            other.spec == slot.spec || (slot.info.pci.is_some() && other.info.pci == slot.info.pci)
        };
        let wanted: u64 =
            needs.iter().filter(|(other, _)| same_card(other)).map(|(_, size)| size).sum();
        let free = slot.free_memory().unwrap_or(slot.info.total);
        let (device, name) = (&slot.spec, &slot.info.name);
        ensure!(
            wanted <= free,
            "{device} ({name}) has {} free, and {} is needed",
            Size(free),
            Size(wanted)
        );
    }
    Ok(())
}

impl Volume {
    pub fn create(blueprint: &Blueprint, pool: &Arc<Pool>, ledger: Ledger) -> Result<Self> {
        let columns = blueprint.columns(pool)?;
        let spill = blueprint.spill.as_ref().map(|spec| pool.open(spec)).transpose()?;
        let slots = || columns.iter().map(|(slot, _)| slot).chain(&spill);
        let size: u64 = columns.iter().map(|(_, size)| size).sum();
        let piece_size = (size / 256).next_power_of_two().clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let record = VolumeRecord {
            columns: columns.iter().map(|(_, size)| *size).collect(),
            stripe_size: blueprint.stripe_size,
            piece_size: slots().fold(piece_size, |size, slot| {
                size.min(1 << slot.info.max_allocation.max(4096).ilog2())
            }),
            targets: slots()
                .filter(|_| blueprint.thin)
                .map(|slot| slot.spec.clone().into())
                .collect(),
        };
        let volume = Self::blank(record, pool, ledger);
        if !blueprint.thin {
            check_room(&columns)?;
            for (column, (slot, size)) in columns.iter().enumerate() {
                let failed = || format!("cannot reserve {} on {}", Size(*size), slot.spec);
                volume.reserve(column, slot).with_context(failed)?;
            }
        }
        volume.record(&volume.targets.lock())?;
        Ok(volume)
    }

    fn reserve(&self, column: usize, slot: &Arc<OpenDevice>) -> Result<()> {
        let pieces = self.layout.pieces_of(column);
        let lens: Vec<_> = pieces.clone().map(|index| self.layout.piece_len(index)).collect();
        for (index, extent) in pieces.zip(Extent::allocate(slot, &lens)?) {
            let backing = self.commit(index, extent, Placement::from(slot.spec.clone()))?;
            let _empty = self.pieces[index].backing.replace(Some(backing));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(size: Option<u64>, shares: &[Option<u64>]) -> Result<Vec<u64>> {
        let shares =
            shares.iter().map(|size| Share { device: Spec::RAM, size: size.map(Size) }).collect();
        Blueprint { size, shares, block_size: 512, stripe_size: MIB, thin: false, spill: None }
            .sizes()
    }

    #[test]
    fn devices_without_a_share_split_the_rest() {
        assert_eq!(sizes(None, &[None, None]).unwrap(), [GIB, GIB]);
        assert_eq!(sizes(None, &[Some(6 * GIB), Some(GIB)]).unwrap(), [6 * GIB, GIB]);
        assert_eq!(
            sizes(Some(9 * MIB + 512), &[None, Some(4 * MIB), None]).unwrap(),
            [3 * MIB + 512, 4 * MIB, 2 * MIB]
        );
    }

    #[test]
    fn shares_that_do_not_fit_the_size_are_refused() {
        assert!(sizes(Some(GIB), &[Some(2 * GIB)]).is_err());
        assert!(sizes(Some(GIB), &[Some(GIB), None]).is_err());
        assert!(sizes(Some(1000), &[None]).is_err());
        assert!(sizes(Some(0), &[None]).is_err());
    }
}
