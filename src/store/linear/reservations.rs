//! Room that is set aside for a thin disk, so that no write can fail.
//!
//! Each piece has a *reservation*: a file of the piece's length, whose blocks are allocated. It lasts
//! for the disk's life. A piece that gets no other memory takes its reservation's file as its own.
//! So the room is never given back to the file system, not even for a moment.
//!
//! The record `reservation/N` holds a [`ReservationRecord`], and the file as its descriptor.

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::backing::Backing;
use super::descriptors::{KeptDescriptor, check_descriptors};
use super::room::check_room;
use super::table::PlainVolume;
use super::tier::Tier;
use crate::device::{Export, Spec};
use crate::records::Records;
use crate::text::size::Size;
use crate::transfer::{Extent, OpenDevice};

const RESERVATIONS: &str = "reservation";

#[derive(Serialize, Deserialize)]
struct ReservationRecord {
    folder: Spec,
    /// See [`Export::detail`].
    detail: u64,
}

pub struct Reservation {
    folder: Spec,
    file: Export,
    /// Keeps the folder's device open, since opening it takes room too.
    _device: Option<Arc<OpenDevice>>,
    _descriptor: KeptDescriptor,
}

/// What to say when `len` bytes cannot be set aside.
pub fn cannot_set_aside(len: u64, folder: &Spec) -> String {
    format!(
        "cannot set {} aside on {folder}, which ensures that no write fails (free some room there, \
         name another folder with --spill file:DIR, or choose a smaller size)",
        Size(len)
    )
}

impl PlainVolume {
    /// Where the reservations are, if the disk has any.
    pub(super) fn reserve_folder(&self) -> Option<Spec> {
        Some(self.reservations.lock().values().next()?.folder.clone())
    }

    /// Whether a write could ever find no room.
    pub fn can_run_out(&self) -> bool {
        let pieces = self.tiers.piece_count();
        self.is_thin() && self.reservations.lock().range(..pieces).count() < pieces
    }

    /// Gives each piece of `tier` a reservation in `folder`.
    pub(super) fn make_reservations(&self, tier: &Tier, folder: &Arc<OpenDevice>) -> Result<()> {
        let make_all = || {
            check_room(&[(folder.clone(), tier.layout.size)])?;
            // Each has a descriptor in both processes. That also covers a piece that uses it.
            check_descriptors(2 * tier.pieces().count() as u64)?;
            tier.pieces().try_for_each(|(index, _)| self.make_reservation(tier, index, folder))
        };
        make_all().with_context(|| cannot_set_aside(tier.layout.size, &folder.spec))
    }

    /// Does that for a new tier, if the earlier ones have reservations.
    pub(super) fn extend_reservations(&self, tier: &Tier) -> Result<()> {
        let Some(folder) = self.reserve_folder() else { return Ok(()) };
        self.make_reservations(tier, &self.pool.open(&folder)?)
    }

    fn make_reservation(&self, tier: &Tier, index: usize, folder: &Arc<OpenDevice>) -> Result<()> {
        let mut extents = Extent::allocate(folder, &[tier.piece_len(index)])?;
        let mut extent = extents.pop().context("the folder gave no file")?;
        let file = extent.export()?.context("the file cannot be kept")?;
        let record = ReservationRecord { folder: folder.spec.clone(), detail: file.detail };
        self.record_store.0.put(
            &format!("{RESERVATIONS}/{index}"),
            &record,
            Some(file.fd.as_fd()),
        )?;
        self.add_reservation(index, record.folder, file, Some(folder.clone()));
        Ok(())
    }

    fn add_reservation(
        &self,
        index: usize,
        folder: Spec,
        file: Export,
        _device: Option<Arc<OpenDevice>>,
    ) {
        let reservation = Reservation { folder, file, _device, _descriptor: KeptDescriptor::new() };
        self.reservations.lock().insert(index, reservation);
    }

    pub(super) fn delete_reservation(&self, index: usize) -> Result<()> {
        if self.reservations.lock().contains_key(&index) {
            self.record_store.0.delete(&format!("{RESERVATIONS}/{index}"))?;
            self.reservations.lock().remove(&index);
        }
        Ok(())
    }

    /// Takes the reservations out of an earlier process's records.
    pub(super) fn restore_reservations(&self, records: &mut Records) -> Result<()> {
        let mut records = records.take_folder(RESERVATIONS);
        let mut device = None;
        for name in records.names() {
            if let Some((ReservationRecord { folder, detail }, Some(fd))) = records.take(&name)? {
                let index = name.parse().with_context(|| format!("'{name}' names no piece"))?;
                let device = device.get_or_insert_with(|| self.pool.open_stored(&folder).ok());
                self.add_reservation(index, folder, Export { fd, detail }, device.clone());
                if index >= self.tiers.piece_count() {
                    self.strays.lock().push(index);
                }
            }
        }
        Ok(())
    }

    /// Makes its reservation the memory of an empty piece.
    pub(super) fn place_in_reservation(&self, index: usize) -> Result<Backing> {
        let extent = self.blank_reservation(index)?;
        let placement = extent.device.spec.clone().into();
        self.commit_blank(index, extent, placement)
    }

    /// Zeroes the reservation of an empty piece. It may still hold what the piece had when it was
    /// moved away or wiped.
    fn blank_reservation(&self, index: usize) -> Result<Extent> {
        let reservations = self.reservations.lock();
        let reservation = reservations.get(&index).context("the piece has no room set aside")?;
        let (folder, file) = (reservation.folder.clone(), reservation.file.try_clone()?);
        drop(reservations);
        let device = self.pool.open_stored(&folder)?;
        let extent = Extent::import(&device, file, self.tiers.piece_len(index))?;
        extent.zero_front(extent.len).with_context(|| folder)?;
        Ok(extent)
    }

    /// All pieces must be empty. A file that cannot be zeroed now is zeroed before its next use.
    pub(super) fn blank_reservations(&self) {
        let pieces = ..self.tiers.piece_count();
        let indexes: Vec<_> = self.reservations.lock().range(pieces).map(|(&it, _)| it).collect();
        let _ = indexes.into_iter().try_for_each(|index| self.blank_reservation(index).map(drop));
    }
}
