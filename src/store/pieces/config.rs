//! What a new store should be like, and how that divides it among devices.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::layout::LARGEST_PIECE;
use super::records::Placement;
use crate::device::{Engine, Spec, catalog};
use crate::sys::folders;
use crate::text::size::{GIB, MIB, Size};
use crate::transfer::{OpenDevice, Pool};

pub const SMALLEST_PIECE: u64 = 4 * MIB;
/// Each piece costs a descriptor and time at a takeover, so pieces grow to stay this few.
const PREFERRED_PIECES: u64 = 256;
const DEFAULT_SIZE: u64 = 2 * GIB;
const MAX_SIZE: Size = Size(4 << 40);
/// Below this, what a compressed disk keeps free would be most of its memory.
pub const MIN_MEMORY_LIMIT: Size = Size(4 * MIB);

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
        match text.split_once('=') {
            Some((device, size)) => Ok(Self { device: device.parse()?, size: Some(size.parse()?) }),
            None => Ok(Self { device: text.parse()?, size: None }),
        }
    }
}

impl From<Spec> for Share {
    fn from(device: Spec) -> Self {
        Self { device, size: None }
    }
}

impl TryFrom<String> for Share {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Share> for String {
    fn from(share: Share) -> String {
        match share.size {
            Some(Size(bytes)) => format!("{}={bytes}", share.device),
            None => share.device.to_string(),
        }
    }
}

#[derive(Clone, Default)]
pub struct StoreConfig {
    /// Without one, the sum of the shares if all are given.
    pub size: Option<u64>,
    pub shares: Vec<Share>,
    pub block_size: u64,
    pub stripe_size: u64,
    pub thin: bool,
    /// The most memory that a thin or compressed disk takes on its own devices.
    pub memory_limit: Option<u64>,
    pub spill: Option<Spec>,
    /// Preallocate room for the whole of a thin or compressed disk, so that no write can fail for
    /// lack of it: in the spill if that is a folder, and otherwise in the daemon's state folder.
    pub preallocates: bool,
    pub compresses: bool,
    /// In seconds, where 0 is never.
    pub recompress_after: Option<u64>,
    /// For a paged store, how its devices move data while no guest asks them to.
    pub engine: Engine,
    /// Make the disk as if it had been parked there, and leave its GPUs alone. `auto` is the
    /// daemon's default place.
    pub parked_on: Option<Spec>,
}

/// Where new pieces go.
pub struct Destination {
    pub placement: Placement,
    pub device: Arc<OpenDevice>,
    /// The most that can be allocated at once there, and where the pieces are parked from.
    pub max_allocation: u64,
    /// All the memory of the pieces' own device, even if they are parked.
    total: u64,
}

impl Destination {
    fn new(placement: Placement, device: Arc<OpenDevice>) -> Self {
        let (max_allocation, total) = (device.info.max_allocation, device.info.total);
        Self { placement, device, max_allocation, total }
    }

    pub fn open(placement: Placement, pool: &Pool) -> Result<Self> {
        pool.open(&placement.device).map(|device| Self::new(placement, device))
    }
}

/// For a section of `len` bytes: a power of two that each destination can allocate at once.
pub fn piece_size<'a>(len: u64, destinations: impl IntoIterator<Item = &'a Destination>) -> u64 {
    let preferred = (len / PREFERRED_PIECES).next_power_of_two();
    let largest = destinations.into_iter().map(|it| 1 << it.max_allocation.max(4096).ilog2());
    largest.fold(preferred.clamp(SMALLEST_PIECE, LARGEST_PIECE), u64::min)
}

/// Refuses allocations that cannot fit, before any is made. Each need is a device and its bytes.
/// Caches that are in the way are emptied.
pub fn check_room(pool: &Pool, needs: &[(Arc<OpenDevice>, u64)]) -> Result<()> {
    for (device, _) in needs.iter().unique_by(|(device, _)| Arc::as_ptr(device)) {
        let OpenDevice { spec, info, .. } = &**device;
        // Two APIs may lead to one card.
        let is_same_card =
            |it: &OpenDevice| it.spec == *spec || (info.pci.is_some() && it.info.pci == info.pci);
        let wanted = Size(needs.iter().filter(|(it, _)| is_same_card(it)).map(|it| it.1).sum());
        // Where the driver does not tell what is free, only what exceeds the card can be refused.
        let free = || Size(device.free_memory().unwrap_or(info.total));
        let (caches, before) = (pool.budget.caches_on(spec), free());
        let cached: u64 = caches.iter().map(|cache| cache.bytes_on(spec)).sum();
        if wanted > before && wanted.0 <= before.0 + cached {
            caches.iter().for_each(|cache| cache.reclaim(spec));
        }
        let free = free();
        ensure!(wanted <= free, "{spec} ({}) has {free} free, and {wanted} is needed", info.name);
    }
    Ok(())
}

/// What to say when `len` bytes cannot be preallocated.
pub fn cannot_preallocate(len: u64, folder: &Spec) -> String {
    format!(
        "cannot set {} aside on {folder}, which ensures that no write fails (free some room there, \
         name another folder with --spill file:DIR, or choose a smaller size)",
        Size(len)
    )
}

/// Fails unless a disk can have this size.
pub fn check_size(bytes: u64, block: u64) -> Result<()> {
    ensure!(
        bytes > 0 && bytes.is_multiple_of(block),
        "{bytes} bytes is not a positive number of {block}-byte blocks (sizes take units, like 4G)"
    );
    ensure!(bytes <= MAX_SIZE.0, "a disk holds at most {MAX_SIZE}, not {}", Size(bytes));
    Ok(())
}

/// Splits `size` by `weights` into whole stripes. What is left of a stripe goes to the first.
pub fn divide(size: u64, weights: &[u64], stripe: u64) -> Vec<u64> {
    let stripes = u128::from(size / stripe);
    let total_weight: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
    let mut parts = Vec::new();
    let mut weight_so_far = 0;
    let mut start = 0;
    // Rounding each part's end, rather than its length, keeps the sum exact.
    for &weight in weights {
        weight_so_far += u128::from(weight);
        let end = (stripes * weight_so_far).div_ceil(total_weight) as u64 * stripe;
        parts.push(end - start);
        start = end;
    }
    if let Some(first) = parts.first_mut() {
        *first += size % stripe;
    }
    parts
}

impl StoreConfig {
    /// The size of each share. Those that give none split the rest evenly.
    fn sizes(&self) -> Result<Vec<u64>> {
        let given: Vec<Size> = self.shares.iter().filter_map(|share| share.size).collect();
        let fixed = given.iter().fold(0, |sum: u64, size| sum.saturating_add(size.0));
        let open = self.shares.len() - given.len();
        let size = self.size.unwrap_or(if open == 0 { fixed } else { DEFAULT_SIZE });
        for Size(bytes) in given.into_iter().chain([Size(size)]) {
            check_size(bytes, self.block_size)?;
        }
        if (open == 0 && fixed != size) || (open > 0 && fixed >= size) {
            let rest = if open == 0 { "" } else { ", which leaves nothing for the other devices" };
            bail!("the shares add up to {} and the size is {}{rest}", Size(fixed), Size(size));
        }
        let mut rest = divide(size - fixed, &vec![1; open], self.stripe_size).into_iter();
        let size_of = |share: &Share| share.size.map(|size| size.0).or_else(|| rest.next());
        Ok(self.shares.iter().filter_map(size_of).collect())
    }

    pub fn total_size(&self) -> Result<u64> {
        Ok(self.sizes()?.iter().sum())
    }

    /// All the memory of the disk's own devices.
    pub fn memory_of_devices(&self, pool: &Pool) -> Result<u64> {
        let of_share = |share: &Share| self.destinations(&share.device, pool);
        self.shares.iter().map(of_share).flatten_ok().map_ok(|it| it.total).sum()
    }

    /// The places that `spec` means.
    fn destinations(&self, spec: &Spec, pool: &Pool) -> Result<Vec<Destination>> {
        let Some(parking) = &self.parked_on else {
            let devices = pool.open_all(spec)?.into_iter();
            return Ok(devices.map(|it| Destination::new(it.spec.clone().into(), it)).collect());
        };
        let parking = if *parking == Spec::PARKING_PLACE { &Spec::RAM } else { parking };
        let mut all = Vec::new();
        for info in catalog::resolve(spec)? {
            let own = info.spec();
            let parked_from = Some(own.clone()).filter(Spec::is_gpu);
            let device = pool.open(if parked_from.is_some() { parking } else { &own })?;
            let placement = Placement { device: device.spec.clone(), parked_from };
            let max_allocation = info.max_allocation.min(device.info.max_allocation);
            all.push(Destination { placement, device, max_allocation, total: info.total });
        }
        Ok(all)
    }

    /// Opens the devices, and returns the columns' destinations and lengths. The GPUs that `auto`
    /// means split its share in proportion to their memory.
    pub fn columns(&self, pool: &Pool) -> Result<(Vec<Destination>, Vec<u64>)> {
        let mut columns = Vec::new();
        for (share, size) in self.shares.iter().zip(self.sizes()?) {
            let found = self.destinations(&share.device, pool)?;
            let weights: Vec<_> = found.iter().map(|it| it.total.max(1)).collect();
            let lengths = divide(size, &weights, self.stripe_size);
            columns.extend(found.into_iter().zip(lengths).filter(|(_, len)| *len > 0));
        }
        Ok(columns.into_iter().unzip())
    }

    /// The folder in which a thin or compressed disk preallocates its room, if it does.
    pub fn preallocation_folder(&self, pool: &Pool) -> Result<Option<Destination>> {
        let folder = match &self.spill {
            _ if !self.preallocates => return Ok(None),
            Some(folder @ Spec::File(_)) => folder.clone(),
            // Preallocating RAM or a second card would take what a thin disk is to leave free.
            _ => Spec::File(folders::create_state()?),
        };
        Ok(self.destinations(&folder, pool)?.into_iter().next())
    }

    pub fn spill(&self, pool: &Pool) -> Result<Option<Destination>> {
        let Some(spec) = &self.spill else { return Ok(None) };
        Ok(self.destinations(spec, pool)?.into_iter().next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(size: Option<u64>, shares: &[Option<u64>]) -> Result<Vec<u64>> {
        let shares =
            shares.iter().map(|size| Share { device: Spec::RAM, size: size.map(Size) }).collect();
        StoreConfig { size, shares, block_size: 512, stripe_size: MIB, ..Default::default() }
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
