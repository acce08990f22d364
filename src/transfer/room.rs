//! Finding room within the budget: on a card, or else in the daemon's parking place.
//!
//! Without `--park-to`, that place is RAM while the host has plenty, and the state folder beyond
//! that. Blank pieces go to the folder first. A file that is never written costs neither RAM nor
//! I/O, and yet sets aside the room that keeps a later write from failing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};

use super::budget::Claim;
use super::{Allocation, OpenDevice, Pool};
use crate::device::{Spec, catalog};
use crate::sys::{folders, host};
use crate::text::quote::shown;
use crate::text::size::{GIB, Size};

/// What a piece that is being parked holds.
#[derive(Clone, Copy, PartialEq)]
pub enum PieceContents {
    Blank,
    Data,
}

/// What a folder can take. Some of its file system stays free for the host.
fn spare_room_in(folder: &OpenDevice) -> u64 {
    let headroom = (folder.info.total / 10).min(4 * GIB);
    folder.free_memory().unwrap_or(0).saturating_sub(headroom)
}

impl Pool {
    /// The open devices that lead to a card.
    pub fn devices_of(&self, card: &str) -> Vec<Arc<OpenDevice>> {
        let mut devices = self.all();
        devices.retain(|it| it.spec.is_gpu() && catalog::card_of(&it.spec) == card);
        devices
    }

    /// What all disks together hold on a card.
    pub fn held_on(&self, card: &str) -> u64 {
        self.devices_of(card).iter().map(|it| it.allocated_bytes.load(Relaxed)).sum()
    }

    /// How much more the budget lets the disks hold on `device`.
    pub fn budget_left_on(&self, device: &Spec) -> u64 {
        let card = catalog::card_of(device);
        let most = self.budget.most_on(&card).filter(|_| device.is_gpu());
        most.map_or(u64::MAX, |most| most.saturating_sub(self.held_on(&card)))
    }

    /// Claims as much of `len` as the budget allows on `device`.
    pub fn claim(&self, device: &Spec, len: u64) -> Claim<'_> {
        self.budget.vram_claims.claim(len, || self.budget_left_on(device))
    }

    /// The state folder, as a device.
    pub fn state_folder(&self) -> Result<Spec> {
        if let Some(folder) = self.budget.state_folder.get() {
            return Ok(folder.clone());
        }
        let folder = folders::create_state()?;
        ensure!(!folders::is_in_memory(&folder), "the state folder {} is in RAM", shown(&folder));
        let folder = Spec::File(folder.components().collect());
        Ok(self.budget.state_folder.get_or_init(|| folder).clone())
    }

    /// What the state folder can take.
    pub fn spare_room_in_state_folder(&self) -> u64 {
        self.state_folder().and_then(|it| self.open(&it)).map_or(0, |it| spare_room_in(&it))
    }

    /// Fails unless the parking place has room for `bytes`, even if that took all the host's RAM.
    pub fn check_parking_room(&self, bytes: u64) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let park_to = self.budget.park_to.lock().clone();
        let place = self.open(park_to.as_ref().unwrap_or(&Spec::RAM))?;
        let (needed, free) = (Size(bytes), Size(place.free_memory().unwrap_or(u64::MAX)));
        if needed <= free {
            return Ok(());
        }
        ensure!(park_to.is_none(), "{} has {free} free, and {needed} is needed", place.spec);
        let in_folder = Size(self.spare_room_in_state_folder());
        ensure!(
            needed.0 - free.0 <= in_folder.0,
            "ram has {free} free and the state folder {in_folder}, and {needed} is needed"
        );
        Ok(())
    }

    /// Blank memory in the parking place, unless that would leave the host short.
    pub fn allocate_parked(&self, len: u64, contents: PieceContents) -> Result<Allocation> {
        let park_to = self.budget.park_to.lock().clone();
        if let Some(place) = park_to {
            return self.allocate_spare(&place, len);
        }
        let in_ram = || self.allocate_spare(&Spec::RAM, len);
        let in_file = || self.allocate_spare(&self.state_folder()?, len);
        let places: [&dyn Fn() -> Result<Allocation>; 2] = match contents {
            PieceContents::Data => [&in_ram, &in_file],
            PieceContents::Blank => [&in_file, &in_ram],
        };
        places[0]().or_else(|first| places[1]().or_else(|last| bail!("{first:#}, and {last:#}")))
    }

    fn allocate_spare(&self, place: &Spec, len: u64) -> Result<Allocation> {
        let device = self.open(place)?;
        let _claim = if *place == Spec::RAM {
            let claim = self.budget.ram_claims.claim(len, host::spare_memory);
            ensure!(claim.granted == len, "the host has no RAM to spare");
            Some(claim)
        } else {
            ensure!(spare_room_in(&device) >= len, "{place} has no room to spare");
            None
        };
        let allocation = Allocation::allocate_one(&device, len as usize);
        allocation.with_context(|| format!("{} on {place}", Size(len)))
    }
}
