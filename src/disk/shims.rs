// SHIM: the whole file.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

pub use super::{DependentGuest as Mark, ExclusiveAccess as Occupied, IdlePolicy as Pace};
use super::{Disk, Refusal, Reservation};
pub use super::{ObservedGuest as Evidence, OwnershipStatus as Claims};

pub fn delete_marks_of_ended_guests() {
    Mark::delete_ended();
}

impl Refusal {
    pub fn patience(self) -> Duration {
        self.timeout()
    }
}

impl Disk {
    pub fn claims(&self) -> Claims {
        self.ownership_status()
    }
    pub fn announce(&self, reservation: Reservation) -> Result<()> {
        self.reserve(reservation)
    }
    pub fn give_up_claims(&self) -> Result<bool> {
        self.cancel_reservations()
    }
    pub fn mark_guests_at(&self, socket: &Path) {
        self.resume_guest_file(socket)
    }
    pub fn take_from_front_ends(&self) -> Occupied {
        self.wait_for_access()
    }
    pub fn vacate_for(&self, action: super::Action) -> Result<Occupied> {
        self.access_for(action)
    }
    pub fn make_whole(&self) -> Result<()> {
        self.ensure_whole()
    }
}
