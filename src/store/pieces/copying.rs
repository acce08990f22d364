//! Moving one live piece to other memory.
//!
//! A piece is copied while writes go on. It is then frozen against them, the parts that they
//! touched are copied again, and it is recorded and switched. Until the record is written the old
//! memory is the piece, and afterwards the new, so a kill at any point loses nothing.
//!
//! Meanwhile two allocations hold the data, and the piece's record names only one. So both are also
//! recorded as copies, and after a kill the next process scrubs the one that is left over.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::gate::{Frozen, Tracked};
use super::memory::{DISPLACED_LEN, Location, PieceMemory};
use super::records::{COPIES, CopyRecord, Placement, put_export};
use super::table::{MoveLock, Pieces};
use crate::device::Spec;
use crate::store::request::is_zero;
use crate::transfer::{Allocation, OpenDevice, PieceContents};

/// Each copy to or from a file waits for the storage, so it pays to make them long.
const FILE_CHUNK: usize = 2 << 20;

/// Where a piece is to go.
pub enum Goal {
    Device(Placement, Arc<OpenDevice>),
    /// The daemon's parking place. If that has nothing to spare, the move fails, or with
    /// `or_any_ram` takes whatever RAM there is.
    ParkingPlace {
        or_any_ram: bool,
    },
}

/// One piece that is to be moved.
pub struct Move {
    pub index: usize,
    pub goal: Goal,
    /// Allocated beforehand, on devices that prefer that.
    pub allocation: Option<Allocation>,
}

impl Move {
    pub(super) fn device(&self) -> Option<&Arc<OpenDevice>> {
        if let Goal::Device(_, device) = &self.goal { Some(device) } else { None }
    }
}

pub fn move_piece(pieces: &Pieces, _: &MoveLock<'_>, planned: Move) -> Result<()> {
    let index = planned.index;
    let move_it = || {
        let old = pieces.location(index).context("the piece has gone")?;
        let tracked = pieces.piece(index).gate.track(&pieces.grace);
        let zeros = old.live()?.leading_zeros().with_context(|| old.placement.device.clone())?;
        let is_blank = zeros == pieces.piece_len(index) as usize;
        let contents = if is_blank { PieceContents::Blank } else { PieceContents::Data };
        let (allocation, to) = allocate_for(pieces, planned, &old.placement, contents)?;
        let mut new = pieces.prepare(index, allocation).with_context(|| to.device.clone())?;
        persist_copies(pieces, index, &old, &mut new, &to)?;
        let copied = copy_twice(pieces, index, tracked, zeros, &old, &new);
        let frozen = copied.inspect_err(|_| new.allocation.scrub())?;
        // The table's own reference must be the last, so that `switch` frees the old memory.
        drop(old);
        let location = pieces.commit(index, new, &to)?;
        if crate::sys::test_switch::on("die-before-scrub") {
            crate::sys::process::exit_now(1);
        }
        pieces.switch(index, frozen, Some(location));
        anyhow::Ok(())
    };
    move_it().and(pieces.record_store.delete(&format!("{COPIES}/{index}")))
}

/// Blank memory at the move's goal, for a piece that is `at` some other place.
fn allocate_for(
    pieces: &Pieces,
    Move { index, goal, allocation }: Move,
    at: &Placement,
    contents: PieceContents,
) -> Result<(Allocation, Placement)> {
    match goal {
        Goal::Device(to, device) => {
            Ok((allocation.map_or_else(|| pieces.allocate(&device, index), Ok)?, to))
        }
        Goal::ParkingPlace { or_any_ram } => {
            match pieces.allocate_parked(pieces.piece_len(index), at, contents) {
                Err(_) if or_any_ram => {
                    let allocation = pieces.allocate(&pieces.pool.open(&Spec::RAM)?, index)?;
                    let parked_from = Some(at.own_device().clone());
                    Ok((allocation, Placement { device: Spec::RAM, parked_from }))
                }
                outcome => outcome,
            }
        }
    }
}

/// Records those of a moving piece's two memories that are on GPUs.
fn persist_copies(
    pieces: &Pieces,
    index: usize,
    old: &Location,
    new: &mut PieceMemory,
    to: &Placement,
) -> Result<()> {
    if pieces.record_store.is_persistent() && !new.device().capabilities.scrubbed {
        new.allocation.export()?;
    }
    for (side, memory, placement) in [("old", old.live()?, &old.placement), ("new", new, to)] {
        if let Some(&marker) = memory.marker.get()
            && let Some(export) = &memory.allocation.kept_export
        {
            let record = CopyRecord { placement: placement.clone(), marker };
            let key = format!("{COPIES}/{index}/{side}");
            put_export(&pieces.record_store, &key, record, Some(export))?;
        }
    }
    Ok(())
}

/// Leaves the piece frozen, and `new` equal to it. The first `zeros` bytes were found blank
/// while the piece was `tracked`.
fn copy_twice<'a>(
    pieces: &Pieces,
    index: usize,
    tracked: Tracked<'a>,
    zeros: usize,
    old: &Location,
    new: &PieceMemory,
) -> Result<Frozen<'a>> {
    let old = old.live()?;
    // Two memories that both have a displaced page have the same one. Copying it onto itself
    // could undo a write that comes in between.
    let len = old.len_on_device().max(new.len_on_device());
    // A part is small enough to stay in the CPU's cache between being read and written.
    let part_len = pieces.sections.of(index).part_len();
    let chunk = if is_file(old) || is_file(new) { FILE_CHUNK } else { part_len };
    let mut buffer = vec![0; chunk];
    // New memory is blank, except for its displaced page.
    let start = zeros.min(old.allocation.len.saturating_sub(DISPLACED_LEN));
    for offset in (start..len).step_by(chunk) {
        let part = &mut buffer[..(len - offset).min(chunk)];
        read(old, offset, part)?;
        if offset + part.len() > new.len_on_device() || !is_zero(part) {
            write(new, offset, part)?;
        }
    }
    let (frozen, written) = tracked.freeze(&pieces.grace);
    for (number, offset) in (0..len).step_by(part_len).enumerate() {
        if written & (1 << number) != 0 {
            let part = &mut buffer[..(len - offset).min(part_len)];
            read(old, offset, part)?;
            write(new, offset, part)?;
        }
    }
    // Neither side may have been blanked by a reset on the way.
    for memory in [old, new] {
        memory.check_marker().with_context(|| memory.device().spec.clone())?;
    }
    Ok(frozen)
}

fn is_file(memory: &PieceMemory) -> bool {
    matches!(memory.device().spec, Spec::File(_))
}

fn read(old: &PieceMemory, offset: usize, part: &mut [u8]) -> Result<()> {
    old.read(offset, part).with_context(|| old.device().spec.clone())
}

fn write(new: &PieceMemory, offset: usize, part: &mut [u8]) -> Result<()> {
    if new.displaced.get().is_none() && new.allocation.memory.write_new(offset, part) {
        return Ok(());
    }
    new.write(offset, part).with_context(|| new.device().spec.clone())
}
