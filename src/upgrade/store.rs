//! Taking over a disk's memory from an earlier release.
//!
//! In format 1 the pieces have no reset markers. One *device marker*, in an allocation of its own,
//! stands for all pieces on a GPU. It is recorded as `seal/DEVICE`. Once the takeover is finished,
//! the pieces get their markers in place. Format 2 lacks the card's count of VRAM losses, and has
//! left the files of `file:` devices unencrypted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::device::{ExportedMemory, Spec};
use crate::records::{RecordStore, Records};
use crate::store::pieces::{
    Evidence, Goal, Location, Maintenance, Marker, Move, PieceMemory, PieceRecord, Pieces,
    WriteGate, move_piece, spare_descriptors,
};
use crate::store::{HostFile, Leftovers, Store};
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Allocation, OpenDevice, Pool};

const DEVICE_MARKERS: &str = "seal";
const DEVICE_MARKER_LEN: usize = 4096;
/// Pieces that get their markers together. Writes to them wait for a few milliseconds.
const AT_ONCE: usize = 32;
/// Files are encrypted in turns of this length. Commands for the disk, and the housekeeping of
/// other disks, wait for a turn to end.
const TURN: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct DeviceMarkerRecord {
    token: Marker,
    /// See [`ExportedMemory::detail`].
    detail: u64,
}

/// Takes over the store in `records`, whichever release has written them. It writes nothing.
pub fn restore(
    records: &mut Records,
    file: Option<HostFile>,
    pool: &Arc<Pool>,
    record_store: RecordStore,
) -> Result<Store> {
    let is_format_1 = records.0.get("volume").is_some_and(|(value, _)| value["format"] != "2");
    let mut markers = HashMap::new();
    let mut folder = records.take_folder(DEVICE_MARKERS);
    for name in folder.names() {
        if let Some((DeviceMarkerRecord { token, detail }, Some(fd))) = folder.take(&name)? {
            let device: Spec = name.parse().map_err(anyhow::Error::msg)?;
            markers.insert(device, (token, ExportedMemory { fd, detail }));
        }
    }
    let device_markers = markers.keys().cloned().collect();
    let mut verdicts = HashMap::new();
    // How many more pieces may keep a second descriptor. It is worked out when the first needs one.
    let mut spare = None;
    let mut inspect =
        |device: &Arc<OpenDevice>, piece: &mut PieceRecord, export: &ExportedMemory| {
            let spec = &piece.placement.device;
            let lacks_marker = spec.is_gpu() && !matches!(piece.evidence, Evidence::Marker(_));
            if lacks_marker {
                let check = || check_device_marker(device, markers.remove(spec));
                let verdict = verdicts.entry(spec.clone()).or_insert_with(check);
                verdict.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            }
            let lacks_count =
                spec.is_gpu() && piece.vram_losses.is_none() && device.vram_losses.is_some();
            if !lacks_marker && !lacks_count || *spare.get_or_insert_with(spare_descriptors) == 0 {
                return Ok(None);
            }
            spare = spare.map(|count| count - 1);
            Ok(export.try_clone().ok())
        };
    let store = Store::restore(records, file, pool, record_store, &mut inspect)?;
    *store.leftovers.lock() =
        Leftovers { is_format_1, device_markers, may_have_unencrypted_files: true };
    Ok(store)
}

fn check_device_marker(
    device: &Arc<OpenDevice>,
    stored: Option<(Marker, ExportedMemory)>,
) -> Result<()> {
    let (marker, export) =
        stored.with_context(|| format!("the reset marker of {} is missing", device.spec))?;
    let mut found = Marker::default();
    Allocation::import(device, export, DEVICE_MARKER_LEN)?.read(0, &mut found)?;
    ensure!(found == marker, "{} has lost its contents, as after a reset", device.spec);
    Ok(())
}

/// Does the writing that [`restore`] has left. Call it once there is no way back to the older
/// binary. It is safe to kill and to repeat, and the disk serves on whatever it returns.
pub fn finish_takeover(store: &Store) -> Result<()> {
    let mut converted = Ok(());
    if store.leftovers.lock().is_format_1 {
        log::debug!("converting a disk's memory from format 1");
        converted = store.pieces().persist(store.memory_limit());
    }
    let finished = store.finish_takeover();
    converted.and_then(|()| complete_records(store)).and(finished)
}

fn lacks_marker(memory: &PieceMemory) -> bool {
    memory.device().spec.is_gpu() && memory.marker.get().is_none()
}

/// Gives every piece on a GPU a marker, and a record with the card's count of VRAM losses.
fn complete_records(store: &Store) -> Result<()> {
    let pieces = store.pieces();
    let maintenance = pieces.maintain()?;
    let unmarked = || pieces.locations().filter(|(_, it)| it.live().is_ok_and(lacks_marker));
    let mut first_error = Ok(());
    // Each step is on record before the next begins: a piece's last page is in host memory before
    // the marker overwrites it, and the marker is there before a later process looks for it.
    for group in unmarked().collect::<Vec<_>>().chunks(AT_ONCE) {
        let gates = group.iter().map(|(index, _)| &pieces.piece(*index).gate);
        let frozen = WriteGate::freeze_all(gates, &pieces.grace);
        for ((index, location), _frozen) in group.iter().zip(frozen) {
            first_error = first_error.and(displace_page(pieces, *index, location));
        }
        // A read that began before its piece's page was displaced must not find the marker.
        pieces.grace.synchronize();
        for (index, location) in group {
            first_error = first_error.and(add_marker(pieces, *index, location));
        }
    }
    prune_device_markers(store, &maintenance)?;
    for (index, location) in pieces.locations() {
        let Ok(memory) = location.live() else { continue };
        if !lacks_marker(memory) && memory.spare_export.lock().is_some() {
            persist_again(pieces, index, &location, memory.record(&location.placement).evidence)?;
            *memory.spare_export.lock() = None;
        }
    }
    first_error.with_context(|| {
        let left = Size(unmarked().map(|(index, _)| pieces.piece_len(index)).sum());
        format!(
            "until the next `restart` or `move`, a reset that blanks only some of {left} could go \
             unnoticed"
        )
    })
}

fn displace_page(pieces: &Pieces, index: usize, location: &Location) -> Result<()> {
    let memory = location.live()?;
    if memory.displaced.get().is_some() {
        // An earlier process got this far.
        return Ok(());
    }
    pieces.displaced_pages.allocate(index, &pieces.record_store)?;
    let page = pieces.displaced_pages.get(index, memory.allocation.len)?;
    let mut bytes = vec![0; page.len];
    memory.allocation.read(page.start, &mut bytes)?;
    page.bytes(page.start, page.len)?.copy_from(&bytes);
    persist_again(pieces, index, location, Evidence::PageDisplaced)?;
    memory.displaced.get_or_init(|| page);
    Ok(())
}

fn add_marker(pieces: &Pieces, index: usize, location: &Location) -> Result<()> {
    let memory = location.live()?;
    ensure!(memory.displaced.get().is_some(), "the piece has no room for a reset marker");
    let marker = memory.write_marker()?;
    persist_again(pieces, index, location, Evidence::Marker(marker))?;
    memory.set_marker(marker);
    *memory.spare_export.lock() = None;
    Ok(())
}

/// Changes a piece's record, and leaves it the same memory.
fn persist_again(
    pieces: &Pieces,
    index: usize,
    location: &Location,
    evidence: Evidence,
) -> Result<()> {
    let memory = location.live()?;
    let export = memory.spare_export.lock();
    ensure!(
        export.is_some() || !pieces.outlives_process(memory.device()),
        "too many files are open: raise the limit (ulimit -Hn, or LimitNOFILE=)"
    );
    let record = PieceRecord { evidence, ..memory.record(&location.placement) };
    pieces.persist_piece(index, &record, export.as_ref())
}

/// Frees the device markers that no piece relies on any more.
fn prune_device_markers(store: &Store, _: &Maintenance<'_>) -> Result<()> {
    let relies =
        |it: &Location| it.is_out_of_reach() || it.memory.as_ref().is_some_and(lacks_marker);
    let is_unused = |device: &mut Spec| {
        !store.pieces().locations().any(|(_, it)| it.placement.device == *device && relies(&it))
    };
    for device in store.leftovers.lock().device_markers.extract_if(.., is_unused) {
        store.pieces().record_store.delete(&format!("{DEVICE_MARKERS}/{device}"))?;
    }
    Ok(())
}

/// Does the rest of an upgrade, a little at a time. Call it regularly.
pub fn tidy(store: &Store) {
    let leftovers = store.leftovers.lock();
    let has_work = leftovers.may_have_unencrypted_files || !leftovers.device_markers.is_empty();
    drop(leftovers);
    let Some(maintenance) = has_work.then(|| store.pieces().try_maintain()).flatten() else {
        return;
    };
    if let Err(error) = prune_device_markers(store, &maintenance) {
        warn_throttled!("cannot free an earlier release's reset marker: {error:#}");
    }
    match encrypt_files(store.pieces(), &maintenance) {
        Ok(is_done) => store.leftovers.lock().may_have_unencrypted_files = !is_done,
        Err(error) => {
            warn_throttled!("an earlier release's files cannot be encrypted yet: {error:#}")
        }
    }
}

/// Moves pieces from unencrypted files into new ones for one turn, and says whether that was all.
/// The move overwrites each old file before it lets it go.
fn encrypt_files(pieces: &Pieces, maintenance: &Maintenance<'_>) -> Result<bool> {
    let began = Instant::now();
    for (index, location) in pieces.locations() {
        let Ok(memory) = location.live() else { continue };
        if !memory.allocation.memory.is_unencrypted_file() {
            continue;
        }
        if began.elapsed() >= TURN {
            return Ok(false);
        }
        let goal = Goal::Device(location.placement.clone(), memory.device().clone());
        move_piece(pieces, &maintenance.moves, Move { index, goal, allocation: None })?;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use serde_json::json;

    use super::*;
    use crate::store::tests::Parent;

    /// A thin disk as format 1 has recorded it, and its contents. It has two whole pieces, and one
    /// that is shorter than a displaced page.
    fn old_store() -> (Arc<Parent>, Vec<u8>) {
        let parent = Parent::new(|records, pool, folder| restore(records, None, pool, folder));
        let records = RecordStore::new(parent.clone());
        let device = Pool::default().open(&"sim:0".parse().unwrap()).unwrap();
        let put = |key: &str, value, bytes: &mut [u8]| {
            let mut allocation = Allocation::allocate_one(&device, bytes.len()).unwrap();
            allocation.write(0, bytes).unwrap();
            let export = allocation.export().unwrap().unwrap();
            records.put(key, &value, Some(export.fd.as_fd())).unwrap();
        };
        let placement = json!({ "device": "sim:0", "parked_from": null });
        let mut contents = vec![0; 8193 << 10];
        fastrand::Rng::with_seed(1).fill(&mut contents);
        for (index, bytes) in contents.chunks_mut(4 << 20).enumerate() {
            put(&format!("piece/{index}"), json!({ "detail": 0, "placement": placement }), bytes);
        }
        let marker = json!({ "detail": 0, "token": vec![7; 16] });
        put("seal/sim:0", marker, &mut [7; DEVICE_MARKER_LEN]);
        let volume = json!({
            "columns": [contents.len()], "piece_size": 4 << 20, "stripe_size": 1 << 20,
            "targets": [placement],
        });
        records.put("volume", &volume, None).unwrap();
        (parent, contents)
    }

    #[test]
    fn until_the_takeover_is_finished_the_records_stay_in_format_1() {
        let (parent, _) = old_store();
        let before = parent.text();
        parent.take_over();
        assert_eq!(parent.text(), before);
    }

    #[test]
    fn pieces_get_their_markers_and_a_kill_at_any_step_leaves_them_whole() {
        let (parent, contents) = old_store();
        parent.expect(&[&contents]);
        finish_takeover(&parent.take_over()).unwrap();
        let after = parent.text();
        assert_eq!(after.matches("\"token\"").count(), 3, "{after}");
        assert!(!after.contains("seal/") && after.contains(r#""format":"2""#));
        finish_takeover(&parent.take_over()).unwrap();
        assert_eq!(parent.text(), after);
    }

    #[test]
    fn a_conversion_that_was_cut_short_is_finished_by_the_next_process() {
        let (parent, contents) = old_store();
        let store = parent.take_over();
        store.pieces().persist(None).unwrap();
        let first = store.pieces().location(0).unwrap();
        displace_page(store.pieces(), 0, &first).unwrap();
        first.live().unwrap().write_marker().unwrap();
        parent.expect(&[&contents]);
        finish_takeover(&parent.take_over()).unwrap();
        assert_eq!(parent.text().matches("\"token\"").count(), 3);
    }
}
