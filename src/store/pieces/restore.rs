//! Taking the pieces over from the records of an earlier process.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::descriptors::PersistedDescriptor;
use super::layout::Address;
use super::memory::{Location, PieceMemory};
use super::records::{
    COPIES, DISPLACED_PAGES, Evidence, PIECES, PREALLOCATIONS, PieceRecord, PreallocationRecord,
    StoreRecord, take_exports,
};
use super::table::Pieces;
use super::targets::Preallocation;
use crate::device::{Engine, ExportedMemory, Spec};
use crate::records::{RecordStore, Records};
use crate::text::size::Size;
use crate::transfer::{Allocation, OpenDevice, Pool};

/// Looks at each piece before its memory is imported, and may change what its record asks to have
/// checked. An error makes the piece lost. An export that it returns becomes
/// [`PieceMemory::spare_export`].
pub type Inspect<'a> = &'a mut dyn FnMut(
    &Arc<OpenDevice>,
    &mut PieceRecord,
    &ExportedMemory,
) -> Result<Option<ExportedMemory>>;

/// The last process's context may take a moment to give its memory back, so this tries again.
fn open_with_retries(pool: &Pool, spec: &Spec) -> Result<Arc<OpenDevice>> {
    let retries = if pool.is_banned(spec) { 0 } else { 4 };
    for _ in 0..retries {
        match pool.open_stored(spec) {
            Ok(device) => return Ok(device),
            Err(error) => log::debug!("{spec} does not open yet: {error:#}"),
        }
        std::thread::sleep(Duration::from_millis(250));
    }
    pool.open_stored(spec)
}

/// Replaces each memory whose marker does not read back by the reason for its loss.
fn check_markers(spec: &Spec, memories: &mut [Result<PieceMemory, String>]) {
    let has_marker =
        |it: &Result<PieceMemory, _>| it.as_ref().is_ok_and(|it| it.marker.get().is_some());
    let with_marker: Vec<_> = memories.iter().filter(|it| has_marker(it)).flatten().collect();
    let are_intact = PieceMemory::are_intact(&with_marker, Engine::Copy);
    // The control of the test for this: any marker that reads back counts for the rest.
    let one_is_enough = crate::sys::test_switch::on("one-marker");
    for (number, memory) in memories.iter_mut().filter(|it| has_marker(it)).enumerate() {
        match &are_intact {
            Ok(intact) if intact[number] => {}
            Ok(intact) if one_is_enough && intact[..number].contains(&true) => {}
            Ok(_) => *memory = Err(format!("{spec} has lost its contents, as after a reset")),
            Err(error) => *memory = Err(format!("{spec}: {error}")),
        }
    }
}

/// Changes no record, so the binary that wrote them can still take over instead.
///
/// A piece that cannot be had gives I/O errors. Its record stays, for a later process to try.
pub fn restore(
    records: &mut Records,
    pool: &Arc<Pool>,
    record_store: RecordStore,
    inspect: Inspect<'_>,
) -> Result<Pieces> {
    let record = StoreRecord::take(records)?;
    let pieces = Pieces::new(&record, pool, record_store);
    let count = pieces.sections.piece_count();
    if let Some(fd) = records.take_fd(DISPLACED_PAGES)? {
        pieces.displaced_pages.adopt(fd).context("cannot map the displaced pages")?;
    }
    let mut stored = take_exports::<PieceRecord>(records, PIECES)?;
    stored.sort_unstable_by_key(|it| it.0);
    pieces.strays.lock().extend(stored.extract_if(.., |it| it.0 >= count).map(|it| it.0));
    let missing = (0..count).find(|&index| stored.get(index).is_none_or(|it| it.0 != index));
    if let Some(index) = missing {
        ensure!(pieces.is_thin, "the record of piece {index} is missing");
    }
    take_over_memory(&pieces, stored, inspect);
    pieces.open_targets(&record);

    let mut device = None;
    for (index, record, file) in take_exports(records, PREALLOCATIONS)? {
        let (PreallocationRecord { folder }, Some(file)) = (record, file) else { continue };
        let device = device.get_or_insert_with(|| pool.open_stored(&folder).ok());
        let preallocation = Preallocation::new(folder, file, device.clone());
        pieces.preallocations.lock().insert(index, preallocation);
        pieces.strays.lock().extend((index >= count).then_some(index));
    }
    for (index, record, export) in take_exports(records, COPIES)? {
        pieces.stale_copies.lock().extend(export.map(|export| (index, record, export)));
    }
    Ok(pieces)
}

fn take_over_memory(
    pieces: &Pieces,
    stored: Vec<(usize, PieceRecord, Option<ExportedMemory>)>,
    inspect: Inspect<'_>,
) {
    // The bytes that are lost, by the reason.
    let mut losses: HashMap<String, u64> = HashMap::new();
    let mut fill = |index, record: PieceRecord, memory: Result<PieceMemory, String>, descriptor| {
        let memory =
            memory.map_err(|why| *losses.entry(why).or_default() += pieces.piece_len(index));
        let location = Location { placement: record.placement, memory: memory.ok(), descriptor };
        pieces.piece(index).fill(location);
    };
    let mut by_device: HashMap<Spec, (Vec<_>, Vec<_>)> = HashMap::new();
    for (index, record, export) in stored {
        let device = record.placement.device.clone();
        if let Some(export) = export {
            let (records, exports) = by_device.entry(device).or_default();
            records.push((index, record));
            exports.push(export);
        } else {
            let why = format!("memory on {device} ended with its process, or was given up");
            fill(index, record, Err(why), None);
        }
    }
    for (spec, (mut records, exports)) in by_device {
        let device = open_with_retries(&pieces.pool, &spec).map_err(|why| format!("{why:#}"));
        let take_over = |((index, record), export): (&mut (usize, PieceRecord), ExportedMemory)| {
            let device = device.as_ref().map_err(String::clone)?;
            let spare = inspect(device, record, &export).map_err(|why| format!("{why:#}"))?;
            let memory = import(pieces, device, *index, record, export);
            let memory = memory.map_err(|why| format!("{spec}: {why:#}"))?;
            Ok(PieceMemory { spare_export: spare.into(), ..memory })
        };
        let mut memories: Vec<_> = records.iter_mut().zip(exports).map(take_over).collect();
        check_markers(&spec, &mut memories);
        for ((index, record), memory) in records.into_iter().zip(memories) {
            fill(index, record, memory, Some(PersistedDescriptor::new()));
        }
    }
    for (why, bytes) in losses {
        log::error!("{} of a disk is lost and gives I/O errors: {why}", Size(bytes));
    }
}

fn import(
    pieces: &Pieces,
    device: &Arc<OpenDevice>,
    index: usize,
    record: &PieceRecord,
    export: ExportedMemory,
) -> Result<PieceMemory> {
    // After a full reset amdgpu trusts none of the VRAM, even where some bytes have survived.
    // So a marker that reads back is no proof then.
    if let Some(recorded) = record.vram_losses {
        let now = device.vram_losses.context("its driver does not tell whether it was reset")?;
        ensure!(now == recorded, "its driver says that a reset has cost the VRAM its contents");
    }
    let len = pieces.piece_len(index) as usize;
    let mut memory = PieceMemory::new(Allocation::import(device, export, len)?);
    memory.allocation.journal_position = Address::new(index, 0).0;
    if record.evidence != Evidence::None {
        memory.displaced = pieces.displaced_pages.get(index, len)?.into();
    }
    if let Evidence::Marker(marker) = record.evidence {
        memory.set_marker(marker);
    }
    Ok(memory)
}
